"""The identity of a strategy's code changes with every edit that can change a result, and with no other."""

import ast
import importlib
import linecache
import os
import random
import re
import runpy
import shutil
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

from cilbench.records.schema import compute_digest
from cilbench.records.syntax import normalize_syntax, parse_source
from cilbench.records.versions import STRATEGY_VERSIONS
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.registry.fingerprint import compute_fingerprint
from cilbench.registry.local_modules import is_user_file
from cilbench.registry.options import MIXINS, configure_strategy_class
from cilbench.strategies.der import DER
from cilbench.strategies.replay import Replay
from tests.support.paths import ROOT
from tests.support.user_code import format_strategy, get_version, load_strategy_class, write_files

USES_VALUE = "def loss(self, batch):\n    return get_value() * super().loss(batch)"


def test_built_in_classes_declare_the_versions_that_reports_read():
    classes = get_builtin_strategies() | MIXINS
    assert {name: vars(cls).get("version") for name, cls in classes.items()} == STRATEGY_VERSIONS


def test_versions_name_the_strategy_its_mixins_and_a_users_built_in_bases(tmp_path):
    der, exits, joint, replay = (
        f"{name}@{STRATEGY_VERSIONS[name]}" for name in ("der", "exits", "joint", "replay")
    )
    assert compute_fingerprint(DER).version == der and not compute_fingerprint(DER).sources
    assert compute_fingerprint(configure_strategy_class(DER, {"exits": "plain"})).version == f"{der}+{exits}"

    source = "from cilbench.strategies.joint import Joint\n"
    source += "class Mine(Joint):\n    name = 'mine'\n    version = 7\n"
    strategy_class = load_strategy_class(write_files(tmp_path, {"mine.py": source}))
    version = compute_fingerprint(strategy_class).version
    assert re.fullmatch(rf"source:[0-9a-f]{{12}}\+{joint}", version)
    with_exits = configure_strategy_class(strategy_class, {"exits": "plain"})
    assert compute_fingerprint(with_exits).version == f"{version}+{exits}"
    subclass = type("Subclass", (DER,), {"name": "subclass"})
    assert {der, replay} < set(compute_fingerprint(subclass).version.split("+"))


def test_a_patched_built_in_is_not_taken_for_the_original(monkeypatch):
    versions = [compute_fingerprint(DER).version]
    for owner, name, value in ((DER, "auxiliary_weight", 0.5), (Replay, "predict", lambda self, x: x)):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            versions.append(compute_fingerprint(DER).version)
    assert len(set(versions)) == 3 and compute_fingerprint(DER).version == versions[0]


def test_renaming_a_variable_in_a_built_in_changes_no_identity(tmp_path):
    shutil.copytree(ROOT / "cilbench", tmp_path / "copy/cilbench", ignore=shutil.ignore_patterns("*.pyc"))
    path = tmp_path / "copy/cilbench/strategies/der.py"
    assert "batch" in path.read_text()
    path.write_text(re.sub(r"(?<![.\w])batch\b", "minibatch", path.read_text()))
    # The set, the path and the tensor must also be described alike by another process.
    top = (
        "from cilbench.strategies.der import DER as Replay\nVALUES = {'a', 'b', 'c'}, __file__, torch.ones(2)"
    )
    source = format_strategy("def loss(self, batch):\n    return VALUES and super().loss(batch)", top)
    script = (
        "from cilbench.registry import discovery, fingerprint\n"
        "for name in ('der', 'mine.py'):\n"
        "    found = fingerprint.compute_fingerprint(*discovery.resolve(name))\n"
        "    print(found.version, found.digest)"
    )
    write_files(tmp_path / "copy", {"mine.py": source})
    environment = os.environ | {"PYTHONPATH": "", "PYTHONHASHSEED": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path / "copy", env=environment, text=True
    )

    classes = DER, load_strategy_class(write_files(tmp_path, {"mine.py": source}))
    for line, strategy_class in zip(output.splitlines(), classes, strict=True):
        (version, digest), expected = line.split(), compute_fingerprint(strategy_class)
        assert version == expected.version and digest != expected.digest


# In each, <a|b> is a before the edit and b after it.
EDITS = {
    "default argument": {"top": "EPS = <0.1|0.2>\ndef get_value(eps=EPS): return eps"},
    "alias": {"top": "LOSS = F.<cross_entropy|nll_loss>\ndef get_value(): return LOSS"},
    "closure": {"top": "def make_loss(x): return lambda: x\nget_value = make_loss(<0.0|0.5>)"},
    "dotted import": {
        "top": "import utils.losses\ndef get_value(): return utils.losses.compute()",
        "utils/losses.py": "def compute(): return <1|2>",
    },
    "relative import inside a function of a helper": {
        "top": "from utils import get_value",
        "utils/__init__.py": "def get_value():\n    from .inner import deep\n    return deep.X",
        "utils/inner/deep.py": "X = <1|2>",
    },
    "import for a side effect": {
        "top": "import patches\ndef get_value(): return 1",
        "patches.py": "import torch\ntorch.set_printoptions(precision=<4|None>)",
    },
    "computed import at the top": {
        "top": "import importlib\nhelper = importlib.import_module('help' + 'er'.lower())\n"
        "def get_value(): return getattr(helper, 'x'.upper())",
        "helper.py": "X = <1|2>",
    },
    "import from another directory": {
        "top": "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parent / '../common'))\n"
        "from common_values import get_value\ndel sys.path[0]",
        "../common/common_values.py": "def get_value(): return <1|2>",
    },
}
CONFIGURED = (
    "import json, pathlib\nCONFIG = json.loads(pathlib.Path(__file__).with_name('config.json').read_text())\n"
)
EDITS |= {
    name: {"top": CONFIGURED + top, "config.json": '{"x": <0|1>}'}
    for name, top in {
        "value from a data file": "def get_value(): return CONFIG['x']",
        "default from a data file": "def get_value(x=CONFIG['x']): return x",
        "tensor from a data file": "T = torch.tensor(CONFIG['x'])\ndef get_value(): return T",
        "partial from a data file": "import functools\nget_value = functools.partial(abs, CONFIG['x'])",
        "branch on a data file": "if CONFIG['x']:\n    def get_value(): return 1\n"
        "else:\n    def get_value(): return 2",
    }.items()
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_changes_the_version_and_undoing_it_restores_that(tmp_path, name):
    files = dict(EDITS[name])
    files["mine.py"] = format_strategy(USES_VALUE, files.pop("top"))
    versions = []
    for choice in (r"\1", r"\2", r"\1"):
        edited = {path: re.sub(r"<(.+?)\|(.+?)>", choice, text) for path, text in files.items()}
        versions.append(get_version(write_files(tmp_path / "code", edited)))
    assert versions[0] == versions[2] != versions[1]


def test_another_strategy_in_the_directory_changes_no_version(tmp_path):
    files = {
        "mine.py": format_strategy(USES_VALUE, "from helper import get_value"),
        "helper.py": "def get_value(): return 1",
        "other.py": format_strategy("", "import unrelated"),
        "unrelated.py": "X = 1",
    }
    alone = get_version(write_files(tmp_path / "first", files))
    path = write_files(tmp_path / "second", files)
    load_strategy_class(path.with_name("other.py"))
    fingerprint = compute_fingerprint(load_strategy_class(path))
    assert fingerprint.version == alone
    assert fingerprint.sources == {name: files[name] for name in ("helper.py", "mine.py")}


def test_packages_installed_in_any_directory_are_not_a_users_files(tmp_path):
    write_files(tmp_path, {"target/library-1.0.dist-info/RECORD": "library/layers.py,,\nsingle.py,,\n"})
    expected = {
        "target/library/layers.py": False,
        "target/single.py": False,
        "other/site-packages/torch/nn.py": False,
        "target/mine.py": True,
        "library/layers.py": True,
    }
    assert {name: is_user_file(str(tmp_path / name)) for name in expected} == expected


def run_notebook_cell(monkeypatch, source, *, keeps_source):
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    filename = f"<cell {compute_digest(source)}>"
    if keeps_source:
        monkeypatch.setitem(linecache.cache, filename, (len(source), None, source.splitlines(True), filename))
    exec(compile(source, filename, "exec"), vars(module))
    return compute_fingerprint(module.Mine).version


@pytest.mark.parametrize("keeps_source", [True, False])
def test_in_a_notebook_only_what_the_class_reaches_counts(monkeypatch, keeps_source):
    top = """
    from dataclasses import dataclass, field
    images, seeds, EPS = [1], [0], 0.125
    @dataclass
    class Config:
        weights: list = field(default_factory=lambda: [3])
    def make(scale):
        return lambda eps=EPS: scale + eps + Config().weights[0]
    get_value = make(0.5)
    """
    source = format_strategy("def loss(self, batch):\n    return get_value() * batch.images", top)
    original = run_notebook_cell(monkeypatch, source, keeps_source=keeps_source)
    edits = {"[1], [0]": "[2], [0, 1]", "0.125": "0.25", "0.5": "0.75", "[3]": "[4]", "scale +": "scale -"}
    is_same = [
        run_notebook_cell(monkeypatch, source.replace(old, new), keeps_source=keeps_source) == original
        for old, new in edits.items()
    ]
    assert is_same == [True, False, False, False, False]


def test_a_script_has_one_fingerprint_in_its_workers_and_after_its_calls_change(tmp_path):
    top = "import helper\ndef get_value(): return helper.X"
    call = (
        "from cilbench.registry.fingerprint import compute_fingerprint\nRESULT = compute_fingerprint(Mine)\n"
    )
    digests = []
    for run_name, seeds, value in [
        ("__main__", 0, 1),
        ("__mp_main__", 0, 1),
        ("__main__", 1, 1),
        ("__main__", 1, 22),
    ]:
        source = f"{format_strategy(USES_VALUE, top)}SEEDS = {seeds}\n{call}"
        path = write_files(tmp_path, {"mine.py": source, "helper.py": f"X = {value}"})
        with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(tmp_path), *sys.path]):
            sys.modules.pop("helper", None)
            digests.append(runpy.run_path(str(path), run_name=run_name)["RESULT"].digest)
    assert digests[0] == digests[1] == digests[2] != digests[3]


def test_an_imported_class_is_identified_by_the_code_that_is_loaded(tmp_path, monkeypatch):
    source = format_strategy("def loss(self, batch):\n    return 2 * super().loss(batch)")
    path = write_files(tmp_path, {"imported_strategy.py": source}).with_name("imported_strategy.py")
    monkeypatch.syspath_prepend(tmp_path)
    strategy_class = importlib.import_module("imported_strategy").Mine
    try:
        assert compute_fingerprint(strategy_class).version == get_version(path)
        path.write_text(source.replace("2 *", "3 *"))
        assert compute_fingerprint(strategy_class).version != get_version(path)
    finally:
        del sys.modules["imported_strategy"]


def test_normalized_syntax_has_one_digest_in_every_python_version():
    source = (
        "class A[T]:\n    x: int = 1\n    def f(self, a, /, *b, c=1e-3):\n"
        "        return f'{a!r:>{c}} {b[\"k\"]}' if a else [i for i in b if i is not None]\n"
    )
    assert compute_digest(normalize_syntax(parse_source(source))) == "4e7a98840a80"


PROJECT = {
    "mine.py": format_strategy(
        """
        weight: float = 1.5
        def loss(self, batch):
            from utils.late import OFFSET
            logits = utils.losses.rescale(batch.images) + OFFSET * batch.images.square()
            return self.weight * criterion(logits, batch.labels) + regularize(logits) + Penalty()(logits)
        """,
        """
        import functools, json, pathlib
        import utils.losses
        from utils.losses import Penalty, make_loss
        CONFIG = json.loads(pathlib.Path(__file__).with_name("config.json").read_text())
        criterion = make_loss(0.25)
        regularize = functools.partial(utils.losses.compute_norm, power=CONFIG["power"] + 1)
        """,
    ),
    "config.json": '{"power": 2.0}',
    "utils/late.py": "OFFSET = 0.5 * 0.25\n",
    "utils/losses.py": """\
import torch.nn.functional as F
EPS = 0.125
LOSS = F.cross_entropy
ACTIVATIONS = {"first": lambda x: x.relu() + 0.5}
def rescale(x, eps=EPS, *, gain=2.0):
    return gain * x / (x.abs() + eps)
def make_loss(smoothing):
    return lambda logits, labels: LOSS(logits * (1 + smoothing), labels)
def compute_norm(x, power):
    return ACTIVATIONS["first"](x).pow(power).mean()
class Penalty:
    strength = 0.75
    def __call__(self, x):
        return self.strength * x.sum()
""",
}
MUTATIONS = {
    r"\d\.\d+": lambda text: str(float(text) + 0.125),
    r" \+ ": lambda text: " * ",
    r" \* ": lambda text: " + ",
    r"cross_entropy": lambda text: "nll_loss",
    r"\.(relu|abs|square)\(": lambda text: ".exp(",
    r"\.(mean|sum)\(": lambda text: ".max(",
}


def evaluate_project(directory, files):
    strategy_class = load_strategy_class(write_files(directory, files))
    batch = types.SimpleNamespace(
        images=torch.linspace(-1, 2, 12).view(4, 3), labels=torch.tensor([0, 1, 2, 0])
    )
    return compute_fingerprint(strategy_class).version, strategy_class().loss(batch).item()


def add_comments(source, generator):
    """Return `source` laid out anew, with docstrings and comments at random."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and generator.random() < 0.5:
            node.body.insert(generator.randrange(2), ast.Expr(ast.Constant(f"Note {generator.random()}")))
    lines = ast.unparse(tree).splitlines()
    return "".join(line + generator.choice(["\n", "\n\n", "  # A comment.\n"]) for line in lines)


def test_no_random_edit_that_changes_the_loss_keeps_the_version(tmp_path):
    generator, losses_by_version = random.Random(0), {}
    edits = [
        (name, match, mutate)
        for name, text in PROJECT.items()
        for pattern, mutate in MUTATIONS.items()
        for match in re.finditer(pattern, text)
    ]
    for name, match, mutate in [(None, None, None), *generator.sample(edits, len(edits))]:
        files = dict(PROJECT)
        if name:
            files[name] = files[name][: match.start()] + mutate(match[0]) + files[name][match.end() :]
        version, loss = evaluate_project(tmp_path, files)
        assert losses_by_version.setdefault(version, loss) == loss
        commented = {
            name: add_comments(text, generator) for name, text in files.items() if name.endswith(".py")
        }
        assert evaluate_project(tmp_path, commented) == (version, loss)
    # Every edit ran, and changed the loss.
    assert len(set(losses_by_version.values())) == len(edits) + 1 > 20
