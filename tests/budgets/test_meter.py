import array
import copy
import io
import threading
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cilbench.budgets.ledger import sum_bytes
from cilbench.budgets.meter import UnstorableError, measure


def cost(**attributes):
    return sum_bytes(measure(attributes).ledger)


def closure_over(value):
    return lambda: value


def with_attribute(holder, value):
    holder.hidden = value
    return holder


FLOATS = [float(number) for number in range(1000)]


@pytest.mark.parametrize(
    "value",
    [
        torch.zeros(2000),
        torch.zeros(2000)[:1],
        torch.zeros(4000, dtype=torch.bfloat16),
        np.zeros(1000),
        np.zeros((10, 100))[3, ::2],
        np.zeros((10, 100), order="F"),
        torch.zeros(2000).numpy()[:1],
        bytes(8000),
        bytearray(8000),
        "x" * 8000,
        1 << 63_999,
        FLOATS,
        set(FLOATS),
        deque(FLOATS),
        [(number,) for number in FLOATS],
        [np.float64(number) for number in FLOATS],
        OrderedDict((number, None) for number in FLOATS),
        defaultdict(list, key=FLOATS),
        with_attribute(nn.ReLU(), FLOATS),
        with_attribute(torch.empty(0), FLOATS),
    ],
    ids=lambda value: type(value).__name__,
)
def test_8000_bytes_cost_8000_in_any_form(value):
    assert cost(hidden=value) == 8000


@pytest.mark.parametrize(
    "value",
    [
        array.array("d", FLOATS),
        io.BytesIO(bytes(8000)),
        [SimpleNamespace(value=number) for number in FLOATS],
        closure_over(torch.zeros(2000)),
        pd.DataFrame({"loss": FLOATS}),
        np.array(FLOATS, dtype=object),
        np.frombuffer(bytes(8000)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_wrapped_data_is_billed(value):
    assert 8000 <= cost(hidden=value) < 9000
    assert type(measure({"hidden": value}).restore()["hidden"]) is type(value)


def test_a_module_costs_its_tensors_and_not_its_configuration():
    module = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(0.5))
    module(torch.ones(2, 3, 4, 4)).sum().backward()
    assert cost(network=module, rate=0.1, mode="fast") == 4 * (108 + 4 + 4 * 4) + 8
    assert measure({"network": module}).restore()["network"][0].weight.grad is None


def test_many_lone_numbers_are_data():
    assert cost(**{f"weight{index}": 0.5 for index in range(100)}) == 800


@pytest.mark.parametrize(
    "make_holder",
    [
        dict.fromkeys,
        OrderedDict.fromkeys,
        lambda keys: [{key: None} for key in keys],
        lambda keys: SimpleNamespace(**dict.fromkeys(keys)),
    ],
)
def test_many_string_keys_are_data(make_holder):
    keys = [f"{number:032}" for number in range(5000)]
    assert 5000 * 32 <= cost(seen=make_holder(keys)) < 5001 * 32
    assert cost(seen=make_holder(keys[:100])) < 32


def test_the_keys_of_a_state_dict_and_repeated_keys_are_names():
    network = nn.Sequential(*(nn.Linear(1, 1) for _ in range(200)))
    importances = {name: torch.zeros(1) for name in network.state_dict()}
    history = [{"loss": 0.5} for _ in range(1000)]
    assert cost(network=network, importances=importances, history=history) == 2 * 400 * 4 + 1000 * 8


def test_aliases_are_billed_once_and_survive():
    tensor = torch.arange(10.0)
    stored = measure({"whole": tensor, "view": tensor[2:4], "array": tensor.numpy()[3:]})
    assert sum_bytes(stored.ledger) == 40
    restored = stored.restore()
    restored["whole"][3] = -1
    assert restored["view"][1] == restored["array"][0] == -1
    assert tensor[3] == stored.restore()["whole"][3] == 3


def test_an_identical_teacher_is_free_and_comes_back_separate():
    network = nn.Linear(10, 10)
    teacher = copy.deepcopy(network).requires_grad_(False)
    assert cost(network=network, teacher=teacher) == 440
    restored = measure({"network": network, "teacher": teacher}).restore()
    restored["network"].weight.data.zero_()
    assert restored["teacher"].weight.equal(network.weight)
    assert not restored["teacher"].weight.requires_grad
    teacher.weight[0, 0] += 1
    assert cost(network=network, teacher=teacher) == 840


def hooked():
    tensor = torch.ones(1, requires_grad=True)
    tensor.register_hook(print)
    return tensor


@pytest.mark.parametrize("value", [hooked(), threading.Lock(), (x for x in ()), torch.eye(2).to_sparse()])
def test_what_cannot_be_stored_is_refused_by_name(value):
    with pytest.raises(UnstorableError, match="'culprit'"):
        measure({"fine": torch.ones(1), "culprit": [value]})


sizes = st.integers(0, 50)
leaves = st.one_of(
    sizes.map(lambda size: (torch.rand(size), 4 * size)),
    sizes.map(lambda size: (np.arange(size, dtype=np.int16), 2 * size)),
    sizes.map(lambda size: (bytearray(size), size)),
    st.floats(allow_nan=False).map(lambda number: (number, 8)),
)


def containers(children):
    def build(kind, items):
        return kind([value for value, _ in items]), sum(size for _, size in items)

    kinds = st.sampled_from([list, deque, lambda values: {f"k{i}": value for i, value in enumerate(values)}])
    return st.builds(build, kinds, st.lists(children, max_size=4))


@given(containers(st.recursive(leaves, containers, max_leaves=12)))
def test_any_nesting_costs_the_sum_of_its_parts_and_comes_back(graph):
    value, size = graph
    stored = measure({"value": value})
    assert sum_bytes(stored.ledger) == size
    assert repr(stored.restore()["value"]) == repr(value)
    assert measure(stored.restore()).ledger == stored.ledger
