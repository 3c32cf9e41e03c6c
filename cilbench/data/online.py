"""The batches of an online stream, from Avalanche's generator."""

import numpy as np
import torch
from torch import Tensor

from cilbench.data.scenario import Scenario
from cilbench.quiet import suppress_avalanche_warnings


def split_task(scenario: Scenario, task_index: int, *, batch_size: int, seed: int) -> list[Tensor]:
    """Return the batches of one task in order of arrival, as indices into `scenario.get_train_data`.

    Each image is in one batch. `seed` shuffles the images, and only the last batch may be below `batch_size`.
    """
    with suppress_avalanche_warnings():
        from avalanche.benchmarks.scenarios.online import split_online_stream

    stream = split_online_stream([scenario.benchmark.train_stream[task_index]], batch_size, seed=seed)
    train_indices = scenario.experiences[task_index].train_indices
    return [
        torch.from_numpy(np.searchsorted(train_indices, list(experience.dataset.subset_index)))
        for experience in stream
    ]
