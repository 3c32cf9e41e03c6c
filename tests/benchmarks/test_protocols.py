"""The CPU time of each kind of budget, scenario and backbone, through the CLI and the Python API.

Run with `pytest tests/benchmarks/test_protocols.py -s`. Each command has its own process and one thread.
"""

import json
import os
import resource
import subprocess
import sys

import pytest

from cilbench.records import store
from tests.support.helpers import write_npz
from tests.support.tiny_vit import get_tiny_vit_settings

# The number of classes, and of training images in each.
INPUTS = {"small": (10, 50), "large": (50, 400)}
TASK_COUNT = 5
PROTOCOLS = {
    "bytes": {},
    "match": {"budgets": ["match:der:500"]},
    "model-fraction": {"model_fraction": 0.2},
    "long-tail": {"imbalance_ratio": 10},
    "rotations": {"scenario": "domain-incremental", "rotations": [0, 45, 90], "tasks": None},
    "online": {"scenario": "online", "steps": None, "backbone": "small4"},
    "features": {"strategies": ["ranpac"]},
}


def measure_cpu_seconds(*arguments, cache_directory):
    environment = os.environ | {"CILBENCH_CACHE": str(cache_directory), "OMP_NUM_THREADS": "1"}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *map(str, arguments)], env=environment, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@pytest.mark.parametrize("size", INPUTS)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_protocol(add_figures, tmp_path, monkeypatch, protocol, size):
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
    class_count, image_count = INPUTS[size]
    settings = {
        "data": str(write_npz(tmp_path, [image_count] * class_count, (32, 32, 3))),
        "tasks": [class_count // TASK_COUNT] * TASK_COUNT,
        "strategies": ["replay"],
        "budgets": ["2MiB"],
        "backbone": "small8",
        "steps": 5,
    } | PROTOCOLS[protocol]
    if protocol == "features":
        settings |= get_tiny_vit_settings()
    suite_path = tmp_path / "suite.toml"
    suite_path.write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value)
    )

    # The second command finds the caches that the first has filled.
    script = f"import cilbench; cilbench.run({str(suite_path)!r}, out={str(tmp_path / 'api')!r})"
    cli_seconds, api_seconds = (
        measure_cpu_seconds(*arguments, cache_directory=tmp_path / "cache")
        for arguments in (("-m", "cilbench", "run", suite_path, "--out", tmp_path / "cli"), ("-c", script))
    )
    [cli_run], [api_run] = store.find(tmp_path / "cli"), store.find(tmp_path / "api")
    figures = {f"{size.capitalize()}, CLI (s)": cli_seconds, f"{size.capitalize()}, Python (s)": api_seconds}
    add_figures("protocols", "Protocol", protocol, figures)
    assert cli_run.status == "done", cli_run.message
    assert [task.accuracy for task in cli_run.tasks] == [task.accuracy for task in api_run.tasks]
