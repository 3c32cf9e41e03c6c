"""The protocol that a job's record gets."""

import numpy as np

from cilbench.planning.jobs import make_jobs
from cilbench.planning.planner import make_plan
from cilbench.runtime.device import Hardware
from cilbench.suites.loader import load_suite
from tests.support.helpers import make_noise


def make_protocol(**settings):
    suite = load_suite("quickstart", {"strategy": "finetune", "budget": "1MB", "tasks": [2]} | settings)
    [job] = make_jobs(suite, make_plan(suite), Hardware.choose("cpu"))
    return job.record.protocol


def test_a_validation_split_that_moved_copies_is_another_protocol(tmp_path):
    images, labels = make_noise(20, (8, 8)).repeat(3, axis=0), np.arange(20).repeat(3) % 2
    test_split = {"x_test": make_noise(2, (8, 8), seed=1), "y_test": np.arange(2)}
    np.savez(tmp_path / "copies.npz", x_train=images, y_train=labels, **test_split)
    protocol = make_protocol(data=tmp_path / "copies.npz", validation=0.2)
    assert protocol.moved_copies > 0
    assert protocol.id != protocol.model_copy(update={"moved_copies": 0}).id
    assert make_protocol(validation=0.2).moved_copies == 0
