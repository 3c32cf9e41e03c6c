"""Helpers that run strategies and read their results."""

import numpy as np

import cilbench
from cilbench.data import sources
from tests.support.helpers import get_results


def run_uninterrupted(run, seed=0):
    return [task[0] for task in get_results(run("icarl", seed=seed).iloc[0])]


def load_accuracies(directory):
    return [
        [task[0] for task in get_results(row)]
        for row in cilbench.load(directory).sort_values("seed").itertuples()
    ]


def run_and_save(run, directory, strategy, **settings):
    row = run(strategy, out=directory, save_model=True, **settings).iloc[0]
    [path] = directory.glob("*.safetensors")
    return row, path


def measure_accuracy(model):
    test = sources.load("digits").test
    seen = np.isin(test.labels, model.classes)
    return 100 * np.mean(model.predict(test.images[seen]) == test.labels[seen])
