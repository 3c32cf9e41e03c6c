"""A checkpoint that is damaged, or that another version of the package wrote, is ignored."""

import sys
import types

import pytest
import torch

from cilbench.budgets.meter import measure
from cilbench.engine import checkpoint
from cilbench.runtime.device import Hardware
from cilbench.strategies.replay import Replay
from tests.support.records import make_record

CPU = torch.device("cpu")
DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-100],
    "partly zeroed": lambda content: content[:20_000] + bytes(4096) + content[24_096:],
    "without a checksum": lambda content: content[4:],
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_checkpoint_is_ignored(tmp_path, name):
    path, tasks = tmp_path / "checkpoint", make_record().tasks
    checkpoint.save(path, Replay, measure({"weights": torch.ones(10_000)}), tasks)
    snapshot, loaded_tasks = checkpoint.load(path, Replay, CPU)
    assert snapshot.restore()["weights"].sum() == 10_000 and loaded_tasks == tasks
    path.write_bytes(DAMAGES[name](path.read_bytes()))
    assert checkpoint.load(path, Replay, CPU) == (None, [])


def test_a_checkpoint_that_names_a_removed_module_is_ignored(tmp_path, monkeypatch):
    module = types.ModuleType("removed_module")
    module.State = type("State", (), {"__module__": module.__name__})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        checkpoint.save(tmp_path / "checkpoint", Replay, module.State(), [])
    assert checkpoint.load(tmp_path / "checkpoint", Replay, CPU) == (None, [])


@pytest.mark.parametrize("function", ["compute_package_digest", "version"])
def test_another_version_of_the_package_uses_another_path(tmp_path, monkeypatch, function):
    arguments = {"output_directory": tmp_path, "record": make_record(), "hardware": Hardware.choose("cpu")}
    original = checkpoint.get_checkpoint_path(**arguments)
    assert checkpoint.get_checkpoint_path(**arguments) == original
    monkeypatch.setattr(checkpoint, function, lambda *name: "other")
    assert checkpoint.get_checkpoint_path(**arguments) != original
