"""Appending tasks to a finished run continues from its saved model, with an uninterrupted run's numbers."""

import pytest

from cilbench.serialization.saved_model import SavedModel
from tests.support.helpers import make_noise

SHORT, LONG = {"tasks": [2, 2]}, {"tasks": [2, 2, 2]}


def get_reuse_flags(table):
    return [task["trained_by_another_run"] for task in table.iloc[0].tasks]


def get_results(table):
    """A saved model lists a buffer's parts in another order, so each ledger is sorted."""
    names = "task_accuracies", "anytime_accuracies", "train_macs", "logs", "exemplars"
    return [[*map(task.get, names), sorted(map(str, task["ledger"]))] for task in table.iloc[0].tasks]


def load_scores(directory):
    """Return the three-task model's scores for fixed images, which show any difference in its weights."""
    models = [SavedModel(path, None, "cpu") for path in directory.glob("*.safetensors")]
    [model] = [model for model in models if len(model.record.tasks) == 3]
    return model.scores(make_noise(4, (8, 8))).tolist()


@pytest.mark.parametrize(
    "strategy, settings",
    [
        ("der", {"budget": "40KiB"}),
        ("ewc", {}),
        ("icarl", {"weights": "int8", "exemplars": "webp"}),
        ("dark-replay", {"scenario": "online", "evaluation_interval": 300}),
    ],
)
def test_appended_tasks_give_the_numbers_of_an_uninterrupted_run(run, tmp_path, strategy, settings):
    settings = settings | {"save_model": True}
    run(strategy, out=tmp_path / "continued", **SHORT, **settings)
    continued = run(strategy, out=tmp_path / "continued", **LONG, **settings)
    uninterrupted = run(strategy, out=tmp_path / "uninterrupted", **LONG, **settings)
    assert get_reuse_flags(continued) == [True, True, False]
    assert get_results(continued) == get_results(uninterrupted)
    assert load_scores(tmp_path / "continued") == load_scores(tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    "body, is_continued",
    [
        ("pass", True),
        ("self.room = 100 // task.total_tasks", False),
        ("self.room = task.context.scenario.image_count", False),
        ("self.first_row = self.network.head.weight.detach()[0]", False),
    ],
    ids=["nothing", "task count", "image count", "view"],
)
def test_a_strategy_is_continued_only_if_that_is_exact(run, strategy_file, tmp_path, body, is_continued):
    path = strategy_file(f"def after_task(self, task):\n    if task.index == 0:\n        {body}")
    run(path, out=tmp_path / "out", save_model=True, **SHORT)
    assert get_reuse_flags(run(path, out=tmp_path / "out", **LONG)) == [is_continued, is_continued, False]


@pytest.mark.parametrize(
    "first, second",
    [
        ({}, {"seed": 1}),
        ({}, {"tasks": [3, 1, 2]}),
        ({"class_order": [0, 1, 2, 3]}, {"class_order": [0, 1, 2, 4, 3, 5]}),
        ({"imbalance_ratio": 2}, {"imbalance_ratio": 2}),
        # This rule derives the exemplar limit of every task from the last task's model.
        ({"accounting": "paper"}, {"accounting": "paper"}),
    ],
)
def test_a_run_whose_first_tasks_would_differ_is_trained_again(run, tmp_path, first, second):
    run("der", out=tmp_path, save_model=True, budget="40KiB", **SHORT | first)
    assert get_reuse_flags(run("der", out=tmp_path, budget="40KiB", **LONG | second)) == [False] * 3


def test_a_damaged_model_is_trained_again(run, tmp_path):
    run(out=tmp_path, save_model=True, **SHORT)
    [path] = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    assert get_reuse_flags(run(out=tmp_path, **LONG)) == [False] * 3
