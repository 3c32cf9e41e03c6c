"""Progress bars and log lines."""

import pytest

from cilbench.engine.callbacks import ProgressUpdate
from cilbench.execution import progress
from cilbench.execution.events import CompletedTask
from cilbench.records import store
from tests.support.paths import REFERENCE


@pytest.fixture(scope="module")
def record():
    return store.find(REFERENCE / "cifar100-paper")[0]


@pytest.mark.parametrize(("restored_count", "remaining_time"), [(0, "1:30:00"), (6, "0:30:00")])
def test_the_remaining_time_follows_the_duration_of_whole_tasks(
    monkeypatch, capsys, record, restored_count, remaining_time
):
    reporter = progress.ProgressReporter([record], 0, is_enabled=True)
    for index in range(restored_count):
        reporter.complete_task(record, CompletedTask(index=index, record=record.tasks[0], is_restored=True))
    # A task of ten minutes, whose short second phase counts from 0 again.
    for second, fraction in [(0, 1e-9), (550, 0.95), (551, 0.01), (590, 0.95), (600, 1)]:
        monkeypatch.setattr(progress, "monotonic", lambda second=second: second)
        reporter.advance(record, ProgressUpdate(completed_tasks=restored_count + fraction))
        assert second < 550 or reporter.bars.tasks[0].completed >= restored_count + 0.949
    task = CompletedTask(index=restored_count, record=record.tasks[0], is_restored=False)
    reporter.complete_task(record, task)
    [line] = capsys.readouterr().err.splitlines()
    assert f"task {restored_count + 1} of 10" in line and line.endswith(f"about {remaining_time} left in all")


def test_the_bar_shows_the_latest_values_as_plain_text(record, capsys):
    reporter = progress.ProgressReporter([record], 0, is_enabled=True)
    reporter.advance(record, ProgressUpdate(completed_tasks=0.9, values={"loss": 2.0}))
    reporter.advance(record, ProgressUpdate(completed_tasks=0.1, values={"loss": 1.23456, "[/b]": 3}))
    reporter.console.print(reporter.bars.get_renderable(), width=200)
    assert "loss 1.235, [/b] 3" in capsys.readouterr().err


def test_each_task_prints_its_loss_and_logged_values(run, strategy_file, capsys):
    path = strategy_file(
        "def loss(self, batch):\n    self.task.log('kd', 0.25)\n    return super().loss(batch)"
    )
    tasks = run(path, progress=True).tasks[0]
    output = capsys.readouterr().err
    for number, task in enumerate(tasks, 1):
        loss = task["logs"]["loss"][-1][1]
        assert f"task {number} of 3; accuracy {task['accuracy']:.1f}; loss {loss:.4g}, kd 0.25" in output
