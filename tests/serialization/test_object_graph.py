"""An object graph comes back whole, or is refused."""

import json

import pytest
import torch
from torch import nn

from cilbench.serialization.object_graph import Reader, Writer


class Table(dict):
    pass


TYPE_NAMES = {nn.Linear: "torch.nn.Linear", Table: "Table"}


def round_trip(value):
    writer = Writer(type_names=TYPE_NAMES, owner=None)
    node = json.loads(json.dumps(writer.write(value, "value")))
    return Reader(type_names=TYPE_NAMES, tensors=writer.tensors, owner=None, device=torch.device("cpu")).read(
        node
    )


def test_the_attributes_of_a_parameter_are_saved():
    layer = nn.Linear(2, 2)
    layer.weight.importance, layer.weight.partner = torch.arange(4.0), layer.bias
    loaded = round_trip(layer)
    assert loaded.weight.importance.equal(torch.arange(4.0)) and loaded.weight.partner is loaded.bias


def test_what_would_be_lost_is_refused_by_its_path():
    layer = nn.Linear(2, 2)
    for value, type_name in ((Table(key=torch.ones(1)), "Table"), (lambda: None, "function")):
        layer.weight.extra = value
        with pytest.raises(TypeError, match=f"value.weight.extra is a {type_name}"):
            round_trip(layer)
