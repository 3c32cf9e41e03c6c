"""The choice of threads, of concurrent runs and of the kind of worker."""

import os
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from cilbench.execution.backends.cuda_streams import CudaStreamWorker
from cilbench.execution.backends.in_process import InProcessWorker
from cilbench.execution.backends.local import LocalBackend
from cilbench.execution.backends.processes import ProcessWorker
from cilbench.execution.job_queue import JobQueue
from cilbench.execution.options import ExecutionOptions
from cilbench.execution.resources import CpuAllocation, choose_stream_count
from cilbench.execution.scheduler import execute
from cilbench.planning.jobs import make_jobs
from cilbench.planning.planner import make_plan
from cilbench.registry import discovery
from cilbench.runtime.device import Hardware
from cilbench.strategies.replay import Replay
from cilbench.suites.loader import load_suite
from tests.support.runs import load_accuracies, run_uninterrupted
from tests.support.settings import TINY
from tests.support.strategies import Scaled


def load_plan(suite, **settings):
    return make_plan(load_suite(suite, {"strategy": "replay"} | settings))[0]


def simulate_cores(monkeypatch, core_count):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("torch.get_num_threads", lambda: core_count)
    monkeypatch.setattr("joblib.cpu_count", lambda: core_count)
    monkeypatch.setattr("psutil.virtual_memory", lambda: Mock(total=2**40))


@pytest.mark.parametrize(
    ("backbone", "core_count", "is_explicit", "requested_jobs", "expected_threads", "expected_jobs"),
    [
        ("small4", 8, False, None, 1, 8),
        ("small16", 8, False, None, 2, 4),
        ("resnet32", 8, False, None, 8, 1),
        ("resnet32", 8, False, 4, 2, None),
        ("small4", 8, True, None, 8, 1),
        ("small4", 8, True, 3, 2, None),
    ],
)
def test_threads_and_jobs_follow_the_network_unless_they_are_explicit(
    monkeypatch, backbone, core_count, is_explicit, requested_jobs, expected_threads, expected_jobs
):
    simulate_cores(monkeypatch, core_count)
    plan = load_plan("cifar100-paper", backbone=backbone, budget="24MiB")
    allocation = CpuAllocation(core_count=core_count, is_explicit=is_explicit, requested_jobs=requested_jobs)
    assert allocation.choose_thread_count(plan) == expected_threads
    assert requested_jobs or allocation.choose_job_count([plan]) == expected_jobs


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_a_containers_cpu_quota_limits_the_cores(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("300000 100000")
    context, exists = "joblib.externals.loky.backend.context", os.path.exists
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("torch.get_num_threads", lambda: 64)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda process_id: set(range(64)))
    monkeypatch.setattr("os.path.exists", lambda path: path == "/sys/fs/cgroup/cpu.max" or exists(path))
    monkeypatch.setattr(f"{context}.open", lambda path: (tmp_path / "cpu.max").open(), raising=False)
    assert CpuAllocation.detect(None).core_count == 3


def make_workers(tmp_path, strategy="replay", steps=1000, gpu_count=0, cuda_graphs=False, **options):
    suite = load_suite("quickstart", TINY | {"strategy": strategy, "steps": steps, "seed": [0, 1, 2]})
    with closing(LocalBackend(suite, ExecutionOptions(out=tmp_path, **options))) as backend:
        jobs = make_jobs(suite, make_plan(suite), backend.hardware)
        if gpu_count:
            backend.hardware = replace(backend.hardware, device=torch.device("cuda"), cuda_graphs=cuda_graphs)
            backend.gpu_count = gpu_count
        return backend.make_workers(jobs)


@pytest.mark.parametrize(
    ("settings", "expected_types"),
    [
        ({}, [InProcessWorker, ProcessWorker]),
        ({"steps": 10}, [InProcessWorker]),
        ({"debug": True}, [InProcessWorker]),
        ({"strategy": Scaled}, [InProcessWorker]),
        ({"save_model": True}, [ProcessWorker] * 2),
        ({"jobs": 1}, [InProcessWorker]),
        ({"jobs": 8}, [ProcessWorker] * 3),
        ({"gpu_count": 1, "cuda_graphs": True}, [CudaStreamWorker] * 3),
        ({"gpu_count": 1, "cuda_graphs": True, "debug": True}, [InProcessWorker]),
        ({"gpu_count": 1, "cuda_graphs": True, "strategy": Scaled}, [InProcessWorker]),
        ({"gpu_count": 1, "cuda_graphs": True, "jobs": 2}, [CudaStreamWorker] * 2),
        ({"gpu_count": 1, "cuda_graphs": True, "jobs": 2, "strategy": Scaled}, [ProcessWorker] * 2),
        ({"gpu_count": 2, "cuda_graphs": True, "jobs": 2}, [ProcessWorker] * 2),
        ({"gpu_count": 1, "jobs": 2}, [ProcessWorker] * 2),
    ],
)
def test_the_kind_of_worker(monkeypatch, tmp_path, settings, expected_types):
    simulate_cores(monkeypatch, 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**36, 2**36))
    assert list(map(type, make_workers(tmp_path, **settings))) == expected_types


@pytest.mark.parametrize(
    ("max_macs", "memory_bytes", "expected"),
    [(10**10, 2**36, 4), (10**10, 7 * 2**30, 3), (10**10, 2**30, 1), (1000, 2**36, 1)],
)
def test_the_stream_count_follows_from_the_network_and_the_memory(
    monkeypatch, max_macs, memory_bytes, expected
):
    monkeypatch.setattr("cilbench.execution.resources.MAX_MACS_FOR_STREAMS", max_macs)
    assert choose_stream_count(make_plan(load_suite("quickstart", TINY)), memory_bytes) == expected


class Declared(Replay):
    name = "declared"
    supports_cuda_graph = True


@pytest.mark.parametrize(
    ("strategy", "options", "is_patched", "expected"),
    [
        ("replay", {}, False, True),
        ("replay", {}, True, False),
        (Scaled, {}, False, False),
        (Scaled, {"exits": "plain"}, False, False),
        (Declared, {}, False, True),
    ],
)
def test_graphs_are_the_default_only_for_code_that_is_known_to_allow_them(
    monkeypatch, strategy, options, is_patched, expected
):
    if is_patched:
        monkeypatch.setattr(Replay, "transform_batch", lambda self, batch: batch, raising=False)
    overrides = {"strategy": strategy, "options": {getattr(strategy, "name", strategy): options}}
    suite = load_suite("quickstart", TINY | overrides | {"compile_layers": True})
    hardware = replace(Hardware.choose("cpu"), cuda_graphs=suite.cuda_graphs)
    [job] = make_jobs(suite, make_plan(suite), hardware)
    assert job.hardware.cuda_graphs == expected
    assert job.hardware.compiles_layers == (expected and strategy == "replay")


def test_processes_take_the_gpus_in_turn(tmp_path):
    assert [worker.gpu_index for worker in make_workers(tmp_path, gpu_count=2, jobs=3)] == [0, 1, 0]


def test_built_in_strategies_have_no_state_for_threads_to_share():
    mutable_types = list | dict | set | bytearray | torch.Tensor | torch.nn.Module | torch.Generator
    strategy_classes = [discovery.resolve(name)[0] for name in discovery.get_builtin_strategies()]
    modules = [module for name, module in sys.modules.items() if name.startswith("cilbench.strategies.")]
    classes = [base for strategy_class in strategy_classes for base in strategy_class.__mro__]
    classes += [value for module in modules for value in vars(module).values() if type(value) is type]
    mutable_names = {
        f"{owner.__name__}.{name}"
        for owner in [*modules, *(each for each in classes if each.__module__.startswith("cilbench."))]
        for name, value in vars(owner).items()
        if isinstance(value, mutable_types) and not name.startswith("__") and not name.isupper()
    }
    assert not mutable_names and len(modules) >= len(strategy_classes) // 2


def test_ctrl_c_stops_the_workers_in_other_threads(run, monkeypatch, tmp_path):
    has_started = threading.Event()

    class InterruptedWorker(InProcessWorker):
        def start(self):
            has_started.wait(60)
            raise KeyboardInterrupt

    def make_thread_workers(backend, jobs):
        settings = backend._make_settings(2)
        return [InterruptedWorker(settings), InProcessWorker(settings)]

    monkeypatch.setattr(LocalBackend, "make_workers", make_thread_workers)
    monkeypatch.setattr("cilbench.execution.progress.ProgressReporter.advance", lambda *_: has_started.set())
    with pytest.raises(KeyboardInterrupt):
        run(steps=10_000, out=tmp_path)
    assert has_started.is_set() and not list(tmp_path.glob("*.json"))


UNGUARDED_SCRIPT = """
import joblib, sys, torch
import cilbench, cilbench.execution.resources as resources

joblib.cpu_count = lambda: 2
torch.set_num_threads(2)
resources.MIN_STEPS_FOR_WORKERS = 0
print("started", flush=True)
runs = cilbench.run("quickstart", strategy="icarl", seed=[0, 1], out="out", **{settings})
print([(each["threads"], each["concurrent_runs"]) for each in runs.environment], torch.get_num_threads())
print(sorted({{"jax", "qpsolvers", "torchmetrics", "wandb"}} & sys.modules.keys()))
"""


def test_an_unguarded_script_runs_in_parallel_without_unused_libraries(run, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT.format(settings=TINY))
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.stdout.splitlines() == ["started", "[(1, 2), (1, 2)] 2", "[]"], process.stderr
    assert load_accuracies(tmp_path / "out") == [run_uninterrupted(run, 0), run_uninterrupted(run, 1)]


def test_auto_never_chooses_an_apple_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    assert [Hardware.choose(name).device.type for name in ("auto", "mps")] == ["cpu", "mps"]


@pytest.mark.parametrize(
    ("jobs", "expected_order"), [(1, ["replay", "pnc", "icarl"]), (2, ["pnc", "replay", "icarl"])]
)
def test_concurrent_workers_start_the_long_runs_of_each_seed_first(
    monkeypatch, tmp_path, jobs, expected_order
):
    queued = []

    def record_order(queue, workers):
        queued.extend((job.record.seed, job.record.strategy) for job in queue.pending)
        return {}

    monkeypatch.setattr(JobQueue, "run", record_order)
    monkeypatch.setattr("cilbench.execution.backends.local.start_fork_server", lambda: None)
    suite = load_suite(
        "quickstart", {"strategy": ["replay", "pnc", "icarl"], "budget": "56KiB", "seed": [0, 1]}
    )
    execute(suite, ExecutionOptions(out=tmp_path, jobs=jobs))
    assert queued == [(seed, name) for seed in (0, 1) for name in expected_order]
