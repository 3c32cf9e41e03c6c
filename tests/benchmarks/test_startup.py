"""Wall-clock targets of the CPU path. They need an idle Linux machine, and take about eight minutes.

    CILBENCH_BASELINE=PATH pytest tests/benchmarks/test_startup.py -s

PATH is a checkout of release 0.5.0. Without it, the comparisons with that release are skipped.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import median

import pytest

from tests.support.helpers import write_npz
from tests.support.paths import ROOT

QUICKSTART_REPEATS = 3
# torch is imported first, as in most scripts, so that no environment variable can configure its threads.
API_SCRIPT = """
import json, sys, torch, cilbench

def measure_step_ms(seed):
    [run] = cilbench.run(
        "cifar100-cpu", data=sys.argv[1], tasks=[2, 2], class_order=[0, 1, 2, 3], strategy="finetune",
        budget="8MiB", backbone="small32", batch_size=128, steps=12, seed=seed, out=sys.argv[2],
    ).itertuples()
    task = run.tasks[-1]
    return {"ms": 1000 * task["train_seconds"] / task["train_steps"], "threads": run.environment["threads"]}

for line in sys.stdin:
    print(json.dumps(measure_step_ms(int(line))), flush=True)
"""


def make_environment(source_directory, cache_directory, **variables):
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    return (
        inherited | {"PYTHONPATH": str(source_directory), "CILBENCH_CACHE": str(cache_directory)} | variables
    )


def time_command(source_directory, working_directory, *arguments):
    working_directory.mkdir(exist_ok=True)
    environment = make_environment(source_directory, working_directory / "cache")
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "cilbench", *arguments],
        cwd=working_directory,
        env=environment,
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - start


@contextmanager
def occupy_one_core():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def baseline():
    return os.environ.get("CILBENCH_BASELINE") or pytest.skip("CILBENCH_BASELINE is not set")


def make_figures(old_seconds, new_seconds):
    return {
        "This release (s)": new_seconds,
        "Release 0.5.0 (s)": old_seconds,
        "Ratio": new_seconds / old_seconds,
    }


def test_a_one_step_run_ends_sooner_than_in_the_baseline(add_figures, baseline, tmp_path):
    command = ["run", "quickstart", "--strategy=replay", "--budget=32KiB", "--set=steps=1"]
    # The first command of each fills the data cache and the operating system's file cache.
    old, new = (
        min(time_command(source, tmp_path / name, *command, f"--seed={seed}") for seed in (0, 1))
        for name, source in (("old", baseline), ("new", ROOT))
    )
    add_figures("startup", "Command", "A run of one step a task", make_figures(old, new))
    assert new < old


def test_quickstart_takes_half_the_time_of_the_baseline(add_figures, baseline, tmp_path):
    # The two alternate, since a shared machine's speed drifts.
    sources = {"old": baseline, "new": ROOT}
    repeats = [
        [time_command(sources[name], tmp_path / f"{name}{index}", "run", "quickstart") for name in sources]
        for index in range(QUICKSTART_REPEATS)
    ]
    old, new = map(median, zip(*repeats, strict=True))
    add_figures("startup", "Command", "The suite quickstart", make_figures(old, new))
    assert new <= old / 2


def measure_idle_and_loaded(add_figures, tmp_path, name, **variables):
    """Return the milliseconds of a step on an idle machine, and with one core busy."""
    data_path = write_npz(tmp_path, [128] * 4, (32, 32, 3))
    with subprocess.Popen(
        [sys.executable, "-c", API_SCRIPT, data_path, tmp_path / name],
        env=make_environment(ROOT, tmp_path / "cache", **variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def measure_step(seed):
            print(seed, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        idle = measure_step(0)
        with occupy_one_core():
            loaded = measure_step(1)
    add_figures("load", "Setting", name, {"Idle (ms)": idle["ms"], "One core busy (ms)": loaded["ms"]})
    return idle["ms"], loaded["ms"]


def test_one_busy_core_at_most_doubles_the_step_time(add_figures, tmp_path):
    measure_idle_and_loaded(
        add_figures, tmp_path, "GOMP_SPINCOUNT=300000 (OpenMP's default)", GOMP_SPINCOUNT="300000"
    )
    measure_idle_and_loaded(add_figures, tmp_path, "OMP_WAIT_POLICY=PASSIVE", OMP_WAIT_POLICY="PASSIVE")
    idle, loaded = measure_idle_and_loaded(add_figures, tmp_path, "cilbench's default")
    assert loaded <= 2 * idle
