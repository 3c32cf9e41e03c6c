"""docs/reference/strategy-api.md covers every name that a strategy can use."""

import inspect
import re

import pytest

from cilbench.memory.buffer import ReplayBuffer
from cilbench.networks.network import ExpandableNetwork
from cilbench.training.batch import Batch
from cilbench.training.recipes import Phase
from cilbench.training.strategy import Rehearsal, Strategy
from cilbench.training.task import Task
from tests.support.paths import ROOT

SECTIONS = dict(
    re.findall(
        r"^## `(\w+)`\n(.*?)(?=^## )", (ROOT / "docs/reference/strategy-api.md").read_text(), re.M | re.S
    )
)
# Members that only the harness uses. A new public member must be documented or listed here.
HARNESS_MEMBERS = {
    Task: {"trainer", "context", "get_strategy_modules", "measure_strategy"},
    ReplayBuffer: {
        "add",
        "shrink",
        "shrink_to_budget",
        "estimate_min_exemplar_bytes",
        "get_stored_tensors",
        "begin_task",
    },
    ExpandableNetwork: {"forward", "train"},
    Phase: {"compute_lr_factors"},
}


@pytest.mark.parametrize(
    "api_class", [Strategy, Rehearsal, Task, Batch, ReplayBuffer, ExpandableNetwork, Phase]
)
def test_every_public_member_is_in_its_section(api_class):
    section = SECTIONS["Strategy" if api_class is Rehearsal else api_class.__name__]
    names = {*vars(api_class), *inspect.get_annotations(api_class)} - HARNESS_MEMBERS.get(api_class, set())
    missing = [name for name in names if name[0] != "_" and not re.search(rf"`{name}[`(]", section)]
    assert missing == []


@pytest.mark.parametrize("api_class", [Strategy, Task, ReplayBuffer, ExpandableNetwork, Phase])
def test_documented_signatures_are_the_real_ones(api_class):
    signatures = re.findall(r"^\| `(\w+)\((.*?)\)`", SECTIONS[api_class.__name__], re.M)
    assert signatures
    for name, parameters in signatures:
        expected = [name for name in inspect.signature(getattr(api_class, name)).parameters if name != "self"]
        assert re.findall(r"(?:^|, )(\w+)", parameters) == expected, name
