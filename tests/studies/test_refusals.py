"""Suites and models that the studies cannot use."""

import pytest

import cilbench
from cilbench.errors import InputError
from tests.support.tiny_vit import get_tiny_vit_settings

ROTATED = {"scenario": "domain-incremental", "rotations": [0], "tasks": None}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (ROTATED, 'expects "class-incremental" and 1'),
        ({"imbalance_ratio": 10}, 'expects "class-incremental" and 1'),
        ({"budget": "20/class"}, "expects a size"),
    ],
)
def test_search_refuses_what_its_proxy_stream_cannot_represent(settings, message):
    with pytest.raises(InputError, match=message):
        cilbench.search("quickstart", **{"strategy": "replay", "budget": "64KiB"} | settings)


def test_probe_refuses_an_online_stream():
    with pytest.raises(InputError, match="probe expects tasks that are trained in phases"):
        cilbench.probe("cifar100-online")


@pytest.mark.parametrize(
    ("get_settings", "message"),
    [(ROTATED.copy, "model of a domain-incremental run"), (get_tiny_vit_settings, "has the backbone timm/")],
)
def test_clone_refuses_a_model(run, tmp_path, get_settings, message):
    settings = {"tasks": [2], "class_order": [0, 1], "steps": 1, "budget": "8MiB"} | get_settings()
    run("finetune", out=tmp_path, save_model=True, **settings)
    with pytest.raises(InputError, match=message):
        cilbench.clone(tmp_path, [0, 1, 2], "digits")
