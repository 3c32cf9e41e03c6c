import os
import shutil
import signal
import tempfile
from unittest.mock import Mock

import pytest

import cilbench
from cilbench.runtime.device import Hardware
from tests.support.runs import load_accuracies, run_uninterrupted
from tests.support.tensorboard import read_scalars

ray = pytest.importorskip("ray")
ray_backend = pytest.importorskip("cilbench.execution.backends.ray")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Two nodes on loopback, each with its own cache, as if they shared no disk."""
    # Without this file, a head node asks the cloud providers' metadata services where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    ray_directory = tempfile.mkdtemp()  # Ray's socket paths must be short.
    environment = {
        "HOME": str(tmp_path),
        "RAY_TMPDIR": ray_directory,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    cluster = pytest.importorskip("ray.cluster_utils").Cluster()
    try:
        for node in ("head", "second"):
            with monkeypatch.context() as patch:
                patch.setenv("CILBENCH_CACHE", str(tmp_path / node))
                cluster.add_node(num_cpus=1, num_gpus=0, node_ip_address="127.0.0.1", include_dashboard=False)
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster
    finally:
        cluster.shutdown()
        shutil.rmtree(ray_directory, ignore_errors=True)


def test_a_suite_survives_ctrl_c_a_killed_worker_and_a_lost_node(cluster, commands, run, tmp_path):
    commands.pause_at_task(1)
    commands.pause_at_task(2)
    stopped = commands.start("--seed=0,1", f"--ray={cluster.address}")
    commands.wait_for_task(1, count=2)
    stopped.send_signal(signal.SIGINT)
    assert stopped.wait(60) == 130, commands.read_log()
    driver = commands.start("--seed=0,1", f"--ray={cluster.address}", "--save-model", "--log=tensorboard")
    paused = commands.wait_for_task(1, count=4)[2:]
    assert {entry.cache_directory for entry in paused} == {str(tmp_path / "head"), str(tmp_path / "second")}
    assert all(list(tmp_path.glob(f"{node}/strategies/*/tracing.py")) for node in ("head", "second"))
    os.kill(paused[0].process_id, signal.SIGKILL)
    commands.resume_task(1)
    commands.wait_for_task(2, count=2)
    cluster.remove_node(*cluster.worker_nodes)
    commands.resume_task(2)
    assert driver.wait(240) == 0, commands.read_log()
    assert sorted(entry.task_index for entry in commands.read_trace()) == [0, 0, 1, 1, 1, 1, 1, 2, 2, 2]
    assert load_accuracies(commands.output_directory) == [
        run_uninterrupted(run, 0),
        run_uninterrupted(run, 1),
    ]
    models = [
        cilbench.load_model(path, commands.strategy_path)
        for path in commands.output_directory.glob("*.safetensors")
    ]
    assert [model.strategy.counter.tasks for model in models] == [3, 3]
    curves = [read_scalars(path, "train/loss") for path in commands.output_directory.glob("tensorboard/*")]
    assert [[step for step, _ in curve] for curve in curves] == [[5, 6, 11, 12, 17, 18]] * 2


@pytest.mark.parametrize(
    ("gpu_counts", "job_count", "gpu_fraction", "max_calls"),
    [([0, 0], 16, 0, 0), ([1, 1], 2, 1, 0), ([1, 2], 3, 1, 1)],
)
def test_a_process_is_reused_only_on_nodes_with_one_gpu(gpu_counts, job_count, gpu_fraction, max_calls):
    nodes = [{"CPU": 8, "GPU": count} for count in gpu_counts]
    allocation = ray_backend.allocate_cluster(nodes, uses_gpus=True, job_count=None)
    options = allocation.get_remote_options()
    assert (allocation.job_count, options["num_gpus"], options["max_calls"]) == (
        job_count,
        gpu_fraction,
        max_calls,
    )


def test_out_of_memory_kills_are_retried_three_times(run, monkeypatch):
    calls = []

    def run_out_of_memory(reference, stop_event):
        calls.append(reference)
        raise ray.exceptions.OutOfMemoryError("the node is low on memory")

    monkeypatch.setattr(ray, "init", Mock())
    monkeypatch.setattr(ray, "wait", Mock())
    monkeypatch.setattr(ray, "remote", remote := Mock())
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 1}}])
    monkeypatch.setattr(ray, "get", lambda reference: Hardware.choose("cpu"))
    monkeypatch.setattr(ray_backend, "_wait_for_result", run_out_of_memory)
    [result] = run(ray="mock", share_first_task=False).itertuples()
    assert result.message == "Ray: OutOfMemoryError: the node is low on memory" and len(calls) == 4
    assert remote.call_args_list[1].kwargs["max_retries"] == 0


def test_an_exception_without_a_message_is_described_by_its_type():
    error = ray.exceptions.RayTaskError("train_task", "Traceback", MemoryError())
    assert ray_backend.describe_ray_error(error) == "MemoryError"
