"""State outside the strategy's instance is billed or refused, and never outlives a run."""

import importlib
import sys

import pytest
import torch

import cilbench
from cilbench.budgets.ledger import sum_bytes
from cilbench.budgets.meter import measure
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.registry.module_state import ModuleState
from cilbench.registry.options import configure_strategy_class
from tests.support.helpers import get_results
from tests.support.user_code import format_strategy, load_strategy_class, write_files

HELPERS = {
    "utils/bank.py": "SEEN = []\ndef keep(x, seen=[]):\n    seen.append(x)",
    "utils/relay.py": "def keep(x):\n    from .bank import SEEN\n    SEEN.append(x)",
}
# The code at the top of the file, and a statement that keeps `x`.
HIDING_METHODS = {
    "dotted import": ("import utils.bank", "utils.bank.SEEN.append(x)"),
    "deferred relative import": ("from utils.relay import keep", "keep(x)"),
    "import in the method": ("", "import utils.bank as b; b.SEEN.append(x)"),
    "import_module": ("import importlib", "importlib.import_module('utils.bank').SEEN.append(x)"),
    "getattr": ("from utils import bank", "getattr(bank, 'SEEN').append(x)"),
    "new global by a computed name": ("", "globals()[f'task{len(x)}'] = x"),
    "default argument": ("from utils.bank import keep", "keep(x)"),
    "keyword-only default": ("def keep(x, *, seen={}): seen[0] = x", "keep(x)"),
    "closure": ("def make(seen): return lambda x: seen.append(x)\nkeep = make([])", "keep(x)"),
    "nonlocal": (
        "def make(kept=None):\n def keep(x):\n  nonlocal kept\n  kept = x\n return keep\nkeep = make()",
        "keep(x)",
    ),
    "function attribute": ("def helper(): pass", "helper.seen = x"),
    "attribute of a method": ("", "Mine.keep.seen = x"),
    "bound method": ("keep = [].append", "keep(x)"),
    "partial": ("import functools\nkeep = functools.partial(list.append, [])", "keep(x)"),
    "rebound function": ("def recall(): pass", "global recall; recall = lambda: x"),
    "function in a table": (
        "def keep(x, seen=[]): seen.append(x)\nTABLE = {'keep': keep}",
        "TABLE['keep'](x)",
    ),
    "decorated function": ("@torch.no_grad()\ndef keep(x, seen=[]): seen.append(x)", "keep(x)"),
    "class of a global": ("class Bank:\n    seen = []\nBANK = Bank()", "BANK.seen.append(x)"),
    "built-in base": ("", "Replay.seen = x"),
    "class with a mixin": ("", "type(self).seen = x"),
}


def count_state_bytes(strategy_class):
    return sum_bytes(measure(ModuleState(strategy_class).get_state()).ledger)


@pytest.mark.parametrize("name", HIDING_METHODS)
def test_hidden_state_is_billed_restored_and_gone_after_the_run(tmp_path, name):
    top, statement = HIDING_METHODS[name]
    source = format_strategy(f"def keep(self, x):\n    {statement}", top)
    strategy_class = load_strategy_class(write_files(tmp_path, HELPERS | {"mine.py": source}))
    strategy_class = configure_strategy_class(strategy_class, {"exits": "plain"})
    module_state = ModuleState(strategy_class)
    initial_bytes = count_state_bytes(strategy_class)
    with module_state.isolate_state():
        strategy_class().keep(torch.zeros(2000))
        snapshot = measure(module_state.get_state())
    assert 8000 <= sum_bytes(snapshot.ledger) - initial_bytes < 8500
    assert sum_bytes(measure(module_state.get_state()).ledger) == initial_bytes < 100

    # As in a resumed run, which finds the variables anew.
    resumed = ModuleState(strategy_class)
    with resumed.isolate_state():
        resumed.set_state(snapshot.restore())
        assert measure(resumed.get_state()).ledger == snapshot.ledger


def test_ordinary_code_and_unused_globals_cost_nothing(tmp_path):
    top = """
    import abc, dataclasses, enum, functools, threading, typing
    from random import random
    from numpy.random import beta
    UNUSED, images, LOCK = torch.zeros(1000), torch.zeros(1000), threading.Lock()
    LOG, EPS, T = logging.getLogger(), 1e-5, typing.TypeVar("T")
    class Mode(enum.Enum):
        FAST = 1
    class Pair(typing.NamedTuple):
        first: int = 0
    @dataclasses.dataclass(slots=True)
    class Config(abc.ABC):
        rate: float = 0.1
    """
    body = """
    @functools.cached_property
    def size(self): return 1
    @staticmethod
    def helper(betas=(0.9, 0.999), eps=EPS): pass
    def loss(self, batch):
        return batch.images, random, beta, LOG, T, Mode.FAST, Pair(), Config()
    """
    strategy_class = load_strategy_class(write_files(tmp_path, {"mine.py": format_strategy(body, top)}))
    with ModuleState(strategy_class).isolate_state():
        assert count_state_bytes(strategy_class) == 0
        assert strategy_class().loss(type("Batch", (), {"images": 0}))[1] is sys.modules["random"].random


def test_built_in_strategies_have_no_module_state():
    for strategy_class in get_builtin_strategies().values():
        assert ModuleState(configure_strategy_class(strategy_class, {"exits": "plain"})).get_state() == {}


def test_a_run_bills_another_module_and_starts_without_the_dry_runs_leftovers(run, tmp_path):
    body = """
    def after_task(self, task):
        assert len(utils.bank.SEEN) == task.index
        utils.bank.SEEN.append(torch.zeros(100))
    """
    path = write_files(tmp_path, HELPERS | {"mine.py": format_strategy(body, "import utils.bank")})
    row = run(path).iloc[0]
    assert row.status == "done", row.message
    assert {"attribute": "bank:SEEN", "kind": "other", "bytes": 1200} in row.tasks[-1]["ledger"]
    assert sys.modules["utils.bank"].SEEN == []
    assert row.strategy_source.keys() == {"mine.py", "utils/bank.py"}


CACHED_EXTRACTOR = "import functools\n@functools.cache\ndef load_extractor(): return torch.ones(250_000)"


def test_a_cache_that_training_fills_is_refused_before_training(run, strategy_file):
    path = strategy_file("def after_task(self, task):\n    load_extractor()", CACHED_EXTRACTOR)
    with pytest.raises(
        cilbench.InputError, match=r"cache of load_extractor \(mine.py, line 7\) has 1 entries"
    ):
        run(path)


def test_a_cache_that_only_predict_fills_fails_the_run(run, strategy_file):
    body = "def predict(self, images):\n    return load_extractor()[0] * self.network(images)"
    row = run(strategy_file(body, CACHED_EXTRACTOR), tasks=[3]).iloc[0]
    assert row.status == "failed" and "cache of load_extractor" in row.message


def test_a_module_imported_by_a_computed_name_is_refused(run, tmp_path):
    body = "def after_task(self, task):\n    __import__('UTILS.BANK'.lower())"
    path = write_files(tmp_path, HELPERS | {"mine.py": format_strategy(body)})
    for _ in range(2):
        with pytest.raises(cilbench.InputError, match="imported by a computed name"):
            run(path)


def test_outside_a_run_the_caller_may_import_other_local_modules(tmp_path):
    path = write_files(tmp_path, {"mine.py": format_strategy(""), "local_plotting.py": ""})
    module_state = ModuleState(load_strategy_class(path))
    importlib.import_module("local_plotting")
    assert module_state.get_state() == {"Mine.name": "mine"}


def test_a_record_is_reused_after_a_comment_and_not_after_an_edit(run, tmp_path):
    source = format_strategy(
        "def loss(self, batch):\n    return scale(super().loss(batch))", "from helper import scale"
    )
    rows = []
    for helper in (
        "def scale(x, by=1): return by * x",
        'def scale(x, by=1):\n "Doc."\n return by * x # Note',
        "def scale(x, by=0): return by * x",
    ):
        rows.append(
            run(write_files(tmp_path, {"mine.py": source, "helper.py": helper}), out=tmp_path / "out").iloc[0]
        )
    assert rows[0].tasks == rows[1].tasks and get_results(rows[0]) != get_results(rows[2])
    assert len(list(tmp_path.glob("out/*.record.json"))) == 2
