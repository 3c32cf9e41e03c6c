"""Real `cilbench run` processes, with a strategy that traces each task and can be paused at its start."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

from tests.support.settings import TINY

TIMEOUT_SECONDS = 180
STRATEGY_SOURCE = """\
from cilbench.strategies.icarl import ICaRL
from tracing import Counter, trace_task

class Traced(ICaRL):
    name = "traced"

    def train(self, task):
        self.counter = getattr(self, "counter", None) or Counter()
        self.counter.tasks += 1
        if task.recipe.incremental_phase.length > 1:  # Not the dry run.
            trace_task({directory!r}, task.index)
        super().train(task)
"""
TRACING_SOURCE = """\
import os, pathlib, time

class Counter:
    tasks = 0

def trace_task(directory, task_index):
    with open(f"{directory}/trace", "a") as stream:
        print(task_index, os.getpid(), os.environ["CILBENCH_CACHE"], file=stream)
    while pathlib.Path(directory, f"pause{task_index}").exists():
        time.sleep(0.05)
"""


class TraceEntry(NamedTuple):
    task_index: int
    process_id: int
    cache_directory: str


class Commands:
    """Starts commands that share one strategy file, output directory and log in `directory`."""

    def __init__(self, directory):
        self.directory, self.output_directory, self.processes = directory, directory / "out", []
        (directory / "code").mkdir()
        self.strategy_path = directory / "code/traced.py"
        self.strategy_path.write_text(STRATEGY_SOURCE.format(directory=str(directory)))
        (directory / "code/tracing.py").write_text(TRACING_SOURCE)
        (directory / "trace").touch()

    def start(self, *arguments, **environment):
        command = [sys.executable, "-m", "cilbench", "run", "quickstart", f"--out={self.output_directory}"]
        command += [f"--set={key}={value}" for key, value in TINY.items()]
        with (self.directory / "log").open("a") as log:
            process = subprocess.Popen(
                [*command, f"--strategy={self.strategy_path}", *arguments],
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def read_log(self):
        return (self.directory / "log").read_text()

    def read_trace(self):
        """Return an entry for each task that has started training."""
        lines = map(str.split, (self.directory / "trace").read_text().splitlines())
        return [
            TraceEntry(task_index=int(index), process_id=int(process_id), cache_directory=cache)
            for index, process_id, cache in lines
        ]

    def pause_at_task(self, task_index):
        (self.directory / f"pause{task_index}").touch()

    def resume_task(self, task_index):
        (self.directory / f"pause{task_index}").unlink()

    def wait_for_task(self, task_index, count=1):
        """Wait until the task has started `count` times, and return its trace entries."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while len(entries := [each for each in self.read_trace() if each.task_index == task_index]) < count:
            assert time.monotonic() < deadline and self.processes[-1].poll() is None, self.read_log()
            time.sleep(0.05)
        return entries

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
