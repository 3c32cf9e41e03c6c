"""Live logging to TensorBoard and, offline, to Weights & Biases."""

from unittest.mock import Mock

import pytest

import cilbench
from cilbench.engine import checkpoint
from cilbench.execution import loggers
from tests.support.helpers import get_results
from tests.support.tensorboard import read_scalars

LOGGING_LOSS = """
def loss(self, batch):
    self.task.log("task_number", self.task.index + 1)
    return super().loss(batch)
"""
LOGGED_STEPS = [5, 6, 11, 12, 17, 18]


def read_curves(output_directory, tag):
    return [read_scalars(path, tag) for path in sorted(output_directory.glob("tensorboard/*"))]


def get_steps(curves):
    return [[step for step, _ in curve] for curve in curves]


def test_tensorboard_and_wandb_get_training_values_and_results(run, strategy_file, tmp_path, monkeypatch):
    import wandb

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    path, directory = strategy_file(LOGGING_LOSS), tmp_path / "logged"
    unlogged = run(path, out=tmp_path / "plain").iloc[0]
    logged = run(path, out=directory, log=["tensorboard", "wandb"]).iloc[0]
    wandb.teardown()
    assert get_results(logged) == get_results(unlogged) and not list(tmp_path.glob("plain/*/*.*"))
    accuracies = [task["accuracy"] for task in logged.tasks]
    assert read_curves(directory, "accuracy") == [list(enumerate(map(pytest.approx, accuracies), 1))]
    assert read_curves(directory, "train/task_number") == [
        list(zip(LOGGED_STEPS, [1, 1, 2, 2, 3, 3], strict=True))
    ]
    [wandb_path] = directory.glob("wandb/offline-run-*/*.wandb")
    expected_texts = ["train/loss", "train/task_number", *(repr(accuracy)[:8] for accuracy in accuracies)]
    assert all(text.encode() in wandb_path.read_bytes() for text in expected_texts)


def test_the_loss_is_logged_before_its_task_ends(run, monkeypatch):
    writer, write_counts, save = Mock(), [], checkpoint.save

    def save_checkpoint(*arguments):
        write_counts.append(writer.write.call_count)
        save(*arguments)

    monkeypatch.setitem(loggers.WRITERS, "tensorboard", lambda record, directory: writer)
    monkeypatch.setattr(checkpoint, "save", save_checkpoint)
    run(log="tensorboard")
    assert write_counts == [2, 5, 8]


@pytest.mark.parametrize("jobs", [1, 2])
def test_runs_that_share_a_first_task_each_get_its_curve(run, tmp_path, jobs):
    runs = run(["replay", "icarl"], out=tmp_path, log="tensorboard", jobs=jobs)
    assert sorted(tasks[0]["trained_by_another_run"] for tasks in runs.tasks) == [False, True]
    first, second = read_curves(tmp_path, "train/loss")
    assert get_steps([first, second]) == [LOGGED_STEPS] * 2
    assert dict(first[:2]) == pytest.approx(dict(second[:2]), rel=1e-4)


def test_a_resumed_run_shows_each_step_once(run, tmp_path, monkeypatch):
    save = checkpoint.save

    def save_only_first_task(path, *arguments):
        if path.exists():
            raise KeyboardInterrupt
        save(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "save", save_only_first_task)
        run(out=tmp_path, log="tensorboard")
    assert get_steps(read_curves(tmp_path, "train/loss")) == [LOGGED_STEPS[:4]]
    run(out=tmp_path, log="tensorboard")
    assert get_steps(read_curves(tmp_path, "train/loss")) == [LOGGED_STEPS]
    assert get_steps(read_curves(tmp_path, "accuracy")) == [[1, 2, 3]]


def test_a_failing_logger_is_reported_once_and_the_run_finishes(run, monkeypatch, capsys):
    writer = Mock(write=Mock(side_effect=OSError("disconnected")))
    monkeypatch.setitem(loggers.WRITERS, "tensorboard", lambda record, directory: writer)
    assert run(log="tensorboard", progress=True).status[0] == "done"
    assert capsys.readouterr().err.count("to tensorboard failed: disconnected") == 1


def test_the_login_is_left_to_the_wandb_client(monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "setup", lambda: Mock(settings=Mock(mode="online")))
    monkeypatch.setattr(wandb, "login", login := Mock())
    loggers.check_loggers(["wandb"])
    login.assert_called_once()
    login.side_effect = wandb.errors.UsageError("no API key")
    with pytest.raises(cilbench.InputError, match=r"no API key.*WANDB_MODE=offline"):
        loggers.check_loggers(["wandb"])
