"""Where a run's time goes under the `fast` recipe, with encodings, and on a vision transformer.

    pytest tests/benchmarks/test_suites.py -s

Each case is the first two tasks of a built-in suite, on noise. The transformer has random weights. A CPU
takes fewer images and steps and a tiny transformer, which shows that the benchmark runs.
"""

import time

import pytest
import safetensors.torch
import torch

import cilbench
from tests.support.helpers import write_npz
from tests.support.tiny_vit import get_tiny_vit_settings, make_random_timm_model

HAS_GPU = torch.cuda.is_available()
IMAGES_PER_CLASS = 500 if HAS_GPU else 20
TWO_TASKS = {"tasks": [10, 10], "class_order": [*range(20)]}
FAST_SETTINGS = {} if HAS_GPU else {"steps": 3}
ENCODINGS = {"exemplars": "avif", "quality": 70, "weights": "int8"}


@pytest.fixture(scope="module", autouse=True)
def warm_up(tmp_path_factory):
    """Keep the imports and the device's initialization out of the first case."""
    cilbench.run(
        "quickstart", strategy="replay", steps=1, out=tmp_path_factory.mktemp("runs"), progress=False
    )


@pytest.fixture
def time_run(add_figures, tmp_path, monkeypatch):
    """Return a function that times one run with empty caches, and adds its row to the table."""
    monkeypatch.setenv("CILBENCH_CACHE", str(tmp_path / "cache"))
    data_path = write_npz(tmp_path, [IMAGES_PER_CLASS] * 20, (32, 32, 3))

    def time_run(row, suite, **settings):
        start = time.perf_counter()
        runs = cilbench.run(
            suite, data=data_path, out=tmp_path / "runs", progress=False, **TWO_TASKS | settings
        )
        seconds = time.perf_counter() - start

        [run] = runs.itertuples()
        assert run.status == "done", run.message
        figures = {
            "Steps": sum(task["train_steps"] for task in run.tasks),
            "Run (s)": seconds,
            "Training (s)": sum(task["train_seconds"] for task in run.tasks),
            "Scoring and boundaries (s)": sum(task["overhead_seconds"] for task in run.tasks),
        }
        add_figures("gpu-suites" if HAS_GPU else "cpu-suites", "Case", row, figures)

    return time_run


@pytest.fixture(scope="module")
def transformer_settings(tmp_path_factory):
    if not HAS_GPU:
        return get_tiny_vit_settings()
    path = tmp_path_factory.mktemp("weights") / "vit.safetensors"
    safetensors.torch.save_file(make_random_timm_model("vit_base_patch16_224").state_dict(), path)
    return {"pretrained": str(path)}


@pytest.mark.parametrize("strategy", ["replay", "der"])
def test_fast_recipe(time_run, strategy):
    time_run(f"{strategy}, fast recipe", "cifar100-cpu", strategy=strategy, **FAST_SETTINGS)


def test_encodings(time_run):
    time_run("replay, AVIF and int8", "cifar100-cpu", strategy="replay", **FAST_SETTINGS | ENCODINGS)


@pytest.mark.parametrize("strategy", ["simplecil", "l2p"])
def test_transformer(time_run, transformer_settings, strategy):
    time_run(f"{strategy}, ViT", "cifar100-pretrained", strategy=strategy, epochs=1, **transformer_settings)
