from itertools import islice

import pytest

from cilbench.authoring.conformance import check
from cilbench.registry.discovery import get_builtin_strategies
from tests.support.builtins import TRANSFORMER_STRATEGIES, get_small_settings

CHECK_COUNT = 6
FAMILY_REPRESENTATIVES = ["icarl", "memo", "pnc", "auto", "routed", "ranpac"]


@pytest.mark.parametrize("name", FAMILY_REPRESENTATIVES)
def test_one_strategy_of_each_family_passes_every_check(name):
    assert [result.error for result in check(name, get_small_settings(name))] == [""] * CHECK_COUNT


@pytest.mark.parametrize(
    "name", [name for name in get_builtin_strategies() if name not in FAMILY_REPRESENTATIVES]
)
def test_other_strategies_repeat_and_survive_being_stored(name):
    """These checks need few steps. The last check is left out, since it starts a process for each task.

    test_methods.py checks that the convolutional strategies learn. Prompts cannot steer the tiny
    transformer's random weights, so that check does not apply to them.
    """
    settings = get_small_settings(name) | {"steps": 3, "batch_size": 16}
    if name in TRANSFORMER_STRATEGIES:
        settings |= {"tasks": [2, 2]}
    errors = {result.name: result.error for result in islice(check(name, settings), CHECK_COUNT - 1)}
    del errors["learns"]
    assert list(errors.values()) == [""] * (CHECK_COUNT - 2)


def test_exits_pass_every_check(cli):
    code, output, _ = cli("check der --set options.der.exits=imitation --set options.der.exit_freezing=true")
    assert (code, output.count("ok ")) == (0, CHECK_COUNT), output


HIDDEN = """
def before_task(self, task):
    logging.task_count = getattr(logging, 'task_count', 0) + 1 if task.index else 0
    task.scratch.weight = 1 + logging.task_count
    super().before_task(task)
def loss(self, batch):
    return self.task.scratch.weight * super().loss(batch)
"""
STEP_HISTORY = """
def loss(self, batch):
    self.history = [*getattr(self, "history", []), torch.zeros(200)]
    return super().loss(batch)
"""
BATCH_STATISTICS = """
def predict(self, images):
    scores = self.network(images)
    return scores - 0.1 * scores.mean(0)
"""
GRADIENT = """
def before_task(self, task):
    task.scratch.weight = 2 if task.index and self.note.grad is not None else 1
    super().before_task(task)
def loss(self, batch):
    return self.task.scratch.weight * super().loss(batch)
def after_task(self, task):
    self.note = torch.zeros(1)
    self.note.grad = torch.ones(1)
"""


@pytest.mark.parametrize(
    ("body", "check_name", "advice"),
    [
        (STEP_HISTORY, "within its budget", "history"),
        ("def predict(self, images):\n    return images", "within its budget", "scores of shape"),
        ("def predict(self, images):\n    return -self.network(images)", "learns", "on task 1"),
        (
            "def loss(self, b):\n    return super().loss(b) * (1 + np.random.default_rng().random())",
            "same seed",
            "seeded",
        ),
        (BATCH_STATISTICS, "independently of its batch", "predict (mine.py, line"),
        (GRADIENT, "storing and restoring", "a gradient"),
        (HIDDEN, "new process", "another library"),
    ],
)
def test_each_defect_fails_its_own_check_with_advice(strategy_file, body, check_name, advice):
    [result] = [result for result in check(strategy_file(body)) if result.error]
    assert check_name in result.name and advice in result.error


def test_a_new_strategy_is_short_passes_and_is_never_overwritten(cli, tmp_path):
    assert cli("new my-idea")[0] == 0
    source = (tmp_path / "my-idea.py").read_text()
    code, output, _ = cli("check my-idea.py")
    assert (code, output.count("ok "), source.count("\n") < 40) == (0, CHECK_COUNT, True)
    (tmp_path / "my-idea.py").write_text(edited := source.replace("return F.", "return 0 * F."))
    assert cli("check my-idea.py")[0] == 1
    assert [cli(f"new {name}")[0] for name in ("my-idea", "memo", "../up")] == [2, 2, 2]
    assert (tmp_path / "my-idea.py").read_text() == edited


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("x = undefined", 9),
        ("name = 'memo'", 7),
        ("del name", 7),
        ("def loss(self, batch):\n    return self.network(batch.images)", 9),
        ("def predict(self, images):\n    return self.network(images).argmax(1)", 9),
    ],
)
def test_a_mistake_is_shown_at_the_users_own_line(cli, strategy_file, body, line):
    code, output, errors = cli(
        f"run quickstart --strategy {strategy_file(body)} --budget 32KiB --set steps=1"
    )
    assert code and f"mine.py, line {line})" in output + errors
