"""Stock Avalanche plugins in a cilbench strategy."""

import inspect
import re
import warnings

import pytest
import torch

import cilbench
from cilbench.authoring.conformance import check
from cilbench.quiet import hide_avalanche_deprecations, suppress_avalanche_warnings
from cilbench.training.augmentation import denormalize, normalize
from cilbench.training.avalanche.plugin_support import UNSUPPORTED_PLUGINS
from tests.support.helpers import sum_billed_bytes
from tests.support.paths import ROOT

with suppress_avalanche_warnings():
    from avalanche.core import BasePlugin
    from avalanche.training.plugins import EvaluationPlugin

IMPORTS = """\
import torch
from avalanche.training.plugins import *
from avalanche.training.storage_policy import *
from cilbench.training.strategy import Strategy
"""
STRATEGY_TEMPLATE = """
class {name}(Strategy):
    name = "{name}"
    def make_plugins(self):
        return [{plugins}]
"""
HERDING_BUFFER = "ParametricBuffer(21, 'class', HerdingSelectionStrategy(self.network, 'head'))"
SUPPORTED_PLUGINS = {
    "AGEMPlugin": ["10, 8"],
    "CWRStarPlugin": ["self.network, 'head'"],
    "EWCPlugin": ["5"],
    "GEMPlugin": ["10, 0.5"],
    "GSS_greedyPlugin": ["48, mem_strength=1, input_size=[1, 8, 8]"],
    "LwFPlugin": ["5"],
    "MASPlugin": ["5"],
    "MIRPlugin": ["4, mem_size=40, subsample=8"],
    "RARPlugin": ["8, mem_size=20, use_adversarial_replay=False"],
    "ReplayPlugin": ["20", f"21, storage_policy={HERDING_BUFFER}"],
    "RWalkPlugin": ["5, delta_t=1"],
}
SETTINGS = {"steps": 4, "budget": "1MiB", "tasks": [2, 2, 2]}


def find_stock_plugins():
    """Return Avalanche's public plugin classes by name, without the parts of its templates."""
    classes, pending = {}, [BasePlugin, EvaluationPlugin]
    while pending:
        plugin_class = pending.pop()
        pending += plugin_class.__subclasses__()
        if re.match(r"avalanche\.(?!core|training\.templates)", plugin_class.__module__):
            classes[plugin_class.__name__] = plugin_class
    return {name: classes[name] for name in sorted(classes) if not name.startswith("_")}


STOCK_PLUGINS = find_stock_plugins()


def write_strategies(directory, **plugins):
    classes = (STRATEGY_TEMPLATE.format(name=name, plugins=source) for name, source in plugins.items())
    (path := directory / "stock.py").write_text(IMPORTS + "".join(classes))
    return str(path)


@pytest.mark.parametrize("name", STOCK_PLUGINS)
def test_each_stock_plugin_takes_effect_or_is_refused_by_name(run, tmp_path, name):
    if name not in SUPPORTED_PLUGINS:
        # The refusal depends on the class alone, so its constructor is skipped.
        source = f"object.__new__(__import__({STOCK_PLUGINS[name].__module__!r}, fromlist='_').{name})"
        with pytest.raises(cilbench.InputError, match=f"{name} is not supported: .*; "):
            run(write_strategies(tmp_path, refused=source), **SETTINGS)
        return
    plugins = {f"variant{index}": f"{name}({text})" for index, text in enumerate(SUPPORTED_PLUGINS[name])}
    baseline, *results = run(write_strategies(tmp_path, baseline="", **plugins), **SETTINGS).itertuples()
    for result in results:
        assert result.status == "done", result.message
        assert abs(result.tasks[-1]["logs"]["loss"][0][1] - baseline.tasks[-1]["logs"]["loss"][0][1]) > 1e-3
        assert result.tasks[-1]["bytes"] > baseline.tasks[-1]["bytes"]


def test_the_manual_lists_every_stock_plugin():
    manual = (ROOT / "docs/how-to/avalanche.md").read_text()
    supported_table, refused_table = re.findall(r"(?m)^\| Plugin \|.*\n.*\n((?:\|.*\n)+)", manual)
    assert set(parse_plugin_table(supported_table)) == set(SUPPORTED_PLUGINS)
    assert parse_plugin_table(refused_table) == UNSUPPORTED_PLUGINS


def parse_plugin_table(table):
    """Return the second cell of each row for each class name in the first, without its capital."""
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in table.splitlines()]
    return {
        name: text[:1].lower() + text[1:] for names, text in rows for name in re.findall(r"`(\w+)`", names)
    }


def test_stock_buffers_reduce_forgetting_and_are_billed_exactly(run, tmp_path):
    plugins = {
        "baseline": "",
        "disabled": "EWCPlugin(0)",
        "gem": "GEMPlugin(20, 0.5)",
        "buffer": "ReplayPlugin(60)",
    }
    path = write_strategies(tmp_path, **plugins)
    runs = run(path, steps=40, budget="99KiB", backbone="small3").set_index("strategy")
    assert set(runs.status) == {"done"}, runs.message.tolist()
    accuracies = {name: [task["task_accuracies"] for task in tasks] for name, tasks in runs.tasks.items()}
    assert accuracies["disabled"] == accuracies["baseline"]
    assert min(runs.last_accuracy[["gem", "buffer"]]) > runs.last_accuracy["baseline"] + 20
    assert {tasks[-1]["train_steps"] for tasks in runs.tasks} == {40}
    plugin_bytes = {
        name: sum_billed_bytes(tasks[-1], attribute="avalanche_plugins") for name, tasks in runs.tasks.items()
    }
    # Copied pixels, a label and a reservoir weight for each sample; GEM's own floats and two int64s.
    assert 0 <= plugin_bytes["buffer"] - 60 * (64 + 2 + 4) < 200
    assert 0 <= plugin_bytes["gem"] - 60 * (64 * 4 + 16) < 200
    assert 5 * sum_billed_bytes(runs.tasks["baseline"][-1], "weights") < plugin_bytes["disabled"]


def test_a_teacher_that_equals_the_network_is_not_billed_again(run, tmp_path):
    [result] = run(write_strategies(tmp_path, teacher="LwFPlugin(5)"), tasks=[2, 2], steps=2).itertuples()
    assert sum_billed_bytes(result.tasks[-1], attribute="avalanche_plugins") < 200


def test_a_stock_buffer_passes_the_conformance_checks(tmp_path):
    results = check(write_strategies(tmp_path, buffer="ReplayPlugin(60)"))
    assert results and not any(result.error for result in results)


def test_a_stock_buffer_over_the_budget_does_not_fit(run, tmp_path):
    with pytest.raises(cilbench.InputError, match=r"budget is too small.*holds avalanche_plugins"):
        run(write_strategies(tmp_path, oversized="ReplayPlugin(5000)"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("RARPlugin(8)", "RARPlugin is not supported with use_adversarial_replay=True"),
        ("GSS_greedyPlugin(8, input_size=[1, 8, 8])", "GSS_greedyPlugin has mem_size=8; expected"),
        ("EWCPlugin", "expected instances of SupervisedPlugin"),
        ("type('Own', (SupervisedPlugin,), {'after_eval': print})()", "Own overrides after_eval"),
    ],
)
def test_an_unusable_plugin_is_refused_before_training(tmp_path, source, message):
    with pytest.raises(cilbench.InputError, match=message):
        cilbench.plan("quickstart", strategy=write_strategies(tmp_path, mine=source))


@pytest.mark.parametrize("channels", [1, 3])
def test_samples_are_copied_without_rounding_errors(channels):
    pixels = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).repeat(1, channels, 1, 1)
    assert denormalize(normalize(pixels)).equal(pixels)


def test_a_plugins_own_batches_are_refused_on_domains(tmp_path):
    source = IMPORTS + STRATEGY_TEMPLATE.format(name="Stock", plugins="ReplayPlugin(20)")
    (path := tmp_path / "stock.py").write_text(source + '    scenarios = ("domain-incremental",)\n')
    (suite := tmp_path / "suite.toml").write_text(
        'data = "digits"\nscenario = "domain-incremental"\nrotations = [0, 90]\nbackbone = "small2"\n'
        'strategies = ["stock.py"]\nbudgets = ["1MiB"]\n'
    )
    with pytest.raises(cilbench.InputError, match="replaces the data loader"):
        cilbench.plan(suite, strategy=str(path))


def test_only_the_deprecations_inside_avalanche_are_hidden():
    with pytest.warns() as caught, hide_avalanche_deprecations():
        warnings.warn("this call is deprecated", stacklevel=1)
        warnings.warn_explicit("deprecated call", UserWarning, inspect.getfile(BasePlugin), 1)
    assert [str(warning.message) for warning in caught] == ["this call is deprecated"]
