"""Stored type names, and the tables that keep older models readable."""

import importlib
import pkgutil

import pytest
import torch
from torch import nn

from cilbench.networks.units import ConvNormAct
from cilbench.serialization import migrations
from cilbench.serialization.object_graph import Reader, Writer
from cilbench.serialization.type_names import get_registered_types
from cilbench.strategies.icarl import ICaRL
from tests.support.paths import ROOT

LISTED_NAMES = (ROOT / "tests/formats/3/type_names.txt").read_text().split()
# These are built from saved models, and are never part of one.
UNSAVED_PACKAGES = ("cilbench.studies.", "cilbench.training.", "cilbench.integrations.")


def test_every_module_class_of_the_package_is_registered_under_a_listed_name():
    registered = get_registered_types()
    for found in pkgutil.walk_packages([str(ROOT / "cilbench")], "cilbench."):
        if not found.name.startswith((*UNSAVED_PACKAGES, "cilbench.__main__", "cilbench.execution.backends")):
            for value in vars(importlib.import_module(found.name)).values():
                if (
                    isinstance(value, type)
                    and issubclass(value, nn.Module)
                    and value.__module__ == found.name
                ):
                    assert registered[value] in LISTED_NAMES, "add it to tests/formats/3/type_names.txt"
    assert len(set(registered.values())) == len(registered), "two classes have one name"


def test_every_listed_name_still_leads_to_a_class():
    known_names = set(get_registered_types().values())
    missing = [
        name for name in LISTED_NAMES if migrations.migrate_type_name(name, known_names) not in known_names
    ]
    assert not missing, "add the renamed classes to RENAMED_TYPES"
    assert not {f"cilbench.{name}" for name in migrations.RENAMED_TYPES} & known_names, (
        "a retired name is in use"
    )


def test_one_table_line_renames_moves_or_adds_an_attribute(monkeypatch):
    unit = ConvNormAct(1, 2)
    unit.logits, unit.unset = torch.ones(2), None
    type_names = get_registered_types() | {
        nn.Conv2d: "torch.nn.Conv2d",
        nn.BatchNorm2d: "torch.nn.BatchNorm2d",
    }
    writer = Writer(type_names=type_names, owner=None)
    node = writer.write(unit, "unit")
    for old, new in {
        "conv": "convolution",
        "relu": "has_relu",
        "logits": "fields.logits",
        "unset": "fields.unset",
    }.items():
        monkeypatch.setitem(migrations.RENAMED_ATTRIBUTES, ("ConvNormAct", old), new)
    for name in ("fields", "extras"):
        monkeypatch.setitem(migrations.ADDED_ATTRIBUTES, ("ConvNormAct", name), migrations.EMPTY_DICT)

    loaded = Reader(
        type_names=type_names, tensors=writer.tensors, owner=None, device=torch.device("cpu")
    ).read(node)
    assert loaded.convolution.weight.equal(unit.conv.weight) and loaded.has_relu == unit.relu
    assert (
        loaded.fields.keys() == {"logits"}
        and loaded.fields["logits"].equal(unit.logits)
        and loaded.extras == {}
    )
    assert not any(hasattr(loaded, name) for name in ("conv", "relu", "logits", "unset"))


class Hotter(ICaRL):
    name = "hotter"
    temperature: float = 9.0


@pytest.mark.parametrize(
    ("strategy_class", "attributes", "expected"),
    [
        (ICaRL, {"ICaRL.temperature": 3.0, "ICaRL.name": "icarl"}, {"temperature": 3.0}),
        (ICaRL, {"ICaRL.temperature": 3.0, "temperature": 4.0}, {"temperature": 4.0}),
        (Hotter, {"ICaRL.temperature": 3.0, "Hotter.temperature": 8.0}, {"Hotter.temperature": 8.0}),
    ],
)
def test_the_defaults_of_an_older_release_become_options(strategy_class, attributes, expected):
    assert migrations.migrate_class_attributes(strategy_class, attributes) == expected
