"""Commands on small and large inputs. Each runs once, in its own process, and prints its time and memory.

Run with `pytest tests/benchmarks/test_scale.py -s`.
"""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

from cilbench.records import store

# Images, their shape, classes and tasks.
INPUTS = {
    "gray-28": (5_000, (28, 28, 1), 10, 5),
    "64px": (5_000, (64, 64, 3), 10, 5),
    "224px": (1_000, (224, 224, 3), 10, 5),
    "50-tasks": (5_000, (32, 32, 3), 100, 50),
    "usual": (50_000, (32, 32, 3), 100, 10),
    "tenfold": (500_000, (32, 32, 3), 1000, 10),
}
STEPS = 5


def measure_command(*arguments, cache):
    """Return the wall seconds and the peak MiB of `python ARGUMENTS`."""
    start = time.perf_counter()
    environment = os.environ | {"CILBENCH_CACHE": str(cache)}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL
    ) as process:
        # From /proc, since a child's own statistics start at its parent's size.
        peak = 0
        while process.poll() is None:
            with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
                peak = max([peak, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))])
            time.sleep(0.01)
    assert process.returncode == 0
    return time.perf_counter() - start, peak / 2**10


@pytest.mark.parametrize("name", INPUTS)
def test_plan_and_run(add_figures, tmp_path, name):
    images, shape, classes, tasks = INPUTS[name]
    generator, arrays = np.random.default_rng(0), {}
    for split, count in (("train", images), ("test", images // 5)):
        arrays[f"x_{split}"] = generator.integers(0, 256, (count, *shape), dtype=np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % classes
    np.savez(tmp_path / "data.npz", **arrays)
    del arrays
    suite = tmp_path / "suite.toml"
    suite.write_text(
        f'data = "data.npz"\ntasks = {{increment = {classes // tasks}}}\nstrategies = ["icarl"]\n'
        f'budgets = ["8MB"]\nbackbone = "small8"\nsteps = {STEPS}\n'
    )
    plan_seconds, _ = measure_command("-m", "cilbench", "plan", suite, cache=tmp_path)
    run_seconds, mebibytes = measure_command(
        "-m", "cilbench", "run", suite, "--out", tmp_path / "cli", cache=tmp_path
    )
    [run] = store.find(tmp_path / "cli")
    figures = {
        "Decode and plan (s)": plan_seconds,
        "Run (s)": run_seconds,
        "Of which scoring and boundaries (s)": sum(task.overhead_seconds for task in run.tasks),
        "Memory (MiB)": mebibytes,
    }
    call = f"import cilbench; cilbench.run({str(suite)!r}, out={str(tmp_path / 'api')!r}, progress=False)"
    figures["Run from Python (s)"], _ = measure_command("-c", call, cache=tmp_path)
    add_figures("scale", "Input", f"{images:,} at {shape[0]} px, {classes:,} classes, {tasks} tasks", figures)
