"""Suites that are stopped, share a directory, run out of disk, or are spread over processes."""

import errno
import os
import signal
import textwrap
from contextlib import suppress

import psutil
import pytest
from filelock import FileLock

import cilbench
from cilbench.engine import checkpoint
from cilbench.execution.progress import ProgressReporter
from tests.support.helpers import get_results, write_npz
from tests.support.paths import ROOT
from tests.support.runs import load_accuracies, run_uninterrupted
from tests.support.settings import HEADER
from tests.support.strategies import Scaled


def test_a_signal_loses_only_the_task_in_progress(commands, run):
    for task, stop in ((1, signal.SIGINT), (2, signal.SIGKILL)):
        commands.pause_at_task(task)
        process = commands.start()
        commands.wait_for_task(task)
        process.send_signal(stop)
        assert process.wait(60) in (130, -signal.SIGKILL)
        commands.resume_task(task)
    commands.strategy_path.write_text(
        f"# An edit that changes nothing.\n{commands.strategy_path.read_text()}"
    )
    assert commands.start().wait(180) == 0 and "Traceback" not in commands.read_log()
    assert [entry.task_index for entry in commands.read_trace()] == [0, 1, 1, 2, 2]
    assert load_accuracies(commands.output_directory) == [run_uninterrupted(run)]


def test_sigterm_releases_lock_files_and_deletes_temporary_files(commands, tmp_path):
    # Without flock, a lock is a file's existence, and outlives a process that does not unwind.
    (tmp_path / "sitecustomize.py").write_text("import filelock\nfilelock.FileLock = filelock.SoftFileLock")
    python_path = os.pathsep.join([str(tmp_path), str(ROOT)])
    commands.pause_at_task(1)
    process = commands.start(PYTHONPATH=python_path, CILBENCH_CACHE=str(tmp_path / "cache"))
    commands.wait_for_task(1)
    leftovers = ("out/.locks/*", "cache/first-tasks/*")
    assert all(list(tmp_path.glob(pattern)) for pattern in leftovers)
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM and "Traceback" not in commands.read_log()
    assert not any(list(tmp_path.glob(pattern)) for pattern in leftovers)


def test_a_wait_names_its_lock(run, tmp_path, monkeypatch):
    record_id = run(tasks=[2], steps=1).id[0]
    (tmp_path / ".locks").mkdir()
    lock, messages = FileLock(tmp_path / ".locks" / record_id), []
    lock.acquire()
    monkeypatch.setattr(ProgressReporter, "log", lambda _, text: (messages.append(text), lock.release()))
    assert run(tasks=[2], steps=1, out=tmp_path).status[0] == "done"
    assert messages[0].startswith(f"waiting for the lock {lock.lock_file};")


def test_two_commands_divide_the_runs_of_one_directory(commands, run, tmp_path):
    commands.pause_at_task(1)
    processes = [commands.start("--seed=0,1", CILBENCH_CACHE=str(tmp_path / name)) for name in "ab"]
    assert len({entry.process_id for entry in commands.wait_for_task(1, count=2)}) == 2
    commands.resume_task(1)
    assert [process.wait(180) for process in processes] == [0, 0] and len(commands.read_trace()) == 6
    assert load_accuracies(commands.output_directory) == [
        run_uninterrupted(run, 0),
        run_uninterrupted(run, 1),
    ]


def test_a_dead_worker_fails_one_run_and_no_worker_outlives_the_command(commands):
    commands.pause_at_task(1)
    process = commands.start("--seed=0,1,2", "--jobs=2")
    os.kill(commands.wait_for_task(1, count=2)[0].process_id, signal.SIGKILL)
    commands.resume_task(1)
    assert process.wait(180) == 1 and "its process died" in commands.read_log()
    assert sorted(cilbench.load(commands.output_directory).status) == ["done", "done", "failed"]
    commands.pause_at_task(1)
    process = commands.start("--seed=0,1,2,3", "--jobs=2")
    workers = [psutil.Process(entry.process_id) for entry in commands.wait_for_task(1, count=5)[3:]]
    process.kill()
    for worker in psutil.wait_procs(workers, timeout=3)[1]:
        with suppress(psutil.NoSuchProcess):
            assert worker.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("writes", range(4))
def test_a_full_disk_fails_the_run_and_the_next_command_continues(run, tmp_path, monkeypatch, writes):
    expected, remaining_writes, sync = get_results(run("icarl").iloc[0]), iter(range(writes)), os.fsync

    def fail_with_enospc(descriptor):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_with_enospc)
        failed = run("icarl", out=tmp_path, share_first_task=False).iloc[0]
    assert failed.status == "failed" and "No space left" in failed.message
    from cilbench.training.trainer import Trainer

    trained, train = [], Trainer.fit
    monkeypatch.setattr(
        Trainer, "fit", lambda trainer, spec: trained.append(trainer.task_index) or train(trainer, spec)
    )
    assert get_results(run("icarl", out=tmp_path).iloc[0]) == expected and trained == list(range(writes, 3))


@pytest.mark.parametrize("numbers", [(0, 1, 2), (1, 2, 3)])
def test_shards_cover_a_suite_once_counting_from_0_or_1(run, tmp_path, numbers):
    settings = {"seed": [0, 1], "tasks": [2], "steps": 1, "out": tmp_path}
    shards = [list(run(["replay", "memo"], shard=f"{number}/3", **settings).id) for number in numbers]
    assert sorted(map(len, shards)) == [1, 1, 2] and len(cilbench.load(tmp_path)) == 4
    assert run("replay", shard="5/9", **settings).empty


def test_a_checkpoint_follows_the_budget_and_not_the_data(run, tmp_path, monkeypatch):
    sizes, save = [], checkpoint.save
    monkeypatch.setattr(
        checkpoint, "save", lambda path, *rest: save(path, *rest) or sizes.append(path.stat().st_size)
    )
    for count, budget in ((1000, 30_000), (10_000, 30_000), (10_000, 230_000)):
        run(data=write_npz(tmp_path, [count] * 2), tasks=[2], budget=budget)
    assert sizes[1] == pytest.approx(sizes[0], abs=256) and sizes[2] == pytest.approx(
        sizes[1] + 200_000, abs=256
    )


def test_a_class_that_a_worker_would_see_differently_is_not_run(run, monkeypatch):
    monkeypatch.setattr(Scaled, "scale", 0.0)
    assert "on the worker, expected" in run(Scaled, jobs=2).message[0]


def test_the_last_run_left_gets_the_threads_that_the_others_had(run, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    assert run(jobs=2, tasks=[2]).environment[0]["threads"] == 1


def test_a_strategy_that_exits_fails_alone(run, strategy_file):
    exiting = strategy_file("def predict(self, images):\n    raise SystemExit(0)")
    assert list(run([exiting, "replay"]).status) == ["failed", "done"]


def test_files_keep_their_own_imports_and_the_code_that_the_suite_began_with(run, tmp_path):
    body = """
    class Mine(Replay):
        name = "scale{scale}"
        def loss(self, batch):
            import weighting
            if self.task.recipe.incremental_phase.length > 1:
                pathlib.Path({helper!r}).write_text("SCALE = 1000")
            return weighting.SCALE * super().loss(batch)
    """
    for scale in (0, 1):
        (directory := tmp_path / str(scale)).mkdir()
        (directory / "weighting.py").write_text(f"SCALE = {scale}")
        source = textwrap.dedent(body).format(scale=scale, helper=str(tmp_path / "1/weighting.py"))
        (directory / "mine.py").write_text(f"import pathlib\n{HEADER}{source}")
    zero, one, plain = run([tmp_path / "0/mine.py", tmp_path / "1/mine.py", "replay"]).itertuples()
    assert get_results(zero) != get_results(one) == get_results(plain)
