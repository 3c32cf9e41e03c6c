"""The names that release 0.5.0 documents. Users' programs depend on them: add names, but rename none."""

import inspect
import json
import re
import runpy
import sys
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import cilbench
from cilbench.data import sources
from cilbench.data.scenario import Scenario
from cilbench.strategies.replay import Replay

SUITE = Path(__file__).parent / "golden" / "suite.toml"
ZOO = Path(__file__).parent / "formats" / "1" / "zoo"

# The leading parameters, in order.
SIGNATURES = {
    "cilbench:run": "suite",
    "cilbench:plan": "suite",
    "cilbench:probe": "suite",
    "cilbench:search": "suite",
    "cilbench:load_model": "path strategy device",
    "cilbench:clone": "zoo classes data",
    "cilbench:load_clone": "package zoo",
    "cilbench:as_avalanche": "strategy budget",
    "cilbench.budgets.encodings:Encodings": "exemplars weights quality",
    "cilbench.networks.backbones:Backbone": "blocks split feature_size",
    "cilbench.data.scenario:Scenario": "data tasks",
    "cilbench.data.sources:load": "data",
    "cilbench.training.strategy:Strategy.choose_storage": "budget shape images classes",
    "cilbench.training.strategy:Strategy.make_plugins": "self",
    "cilbench.training.strategy:Strategy.before_task": "self task",
    "cilbench.training.strategy:Strategy.train": "self task",
    "cilbench.training.strategy:Strategy.loss": "self batch",
    "cilbench.training.strategy:Strategy.after_task": "self task",
    "cilbench.training.strategy:Strategy.select_exemplars": "self task quotas",
    "cilbench.training.strategy:Strategy.refresh": "self task",
    "cilbench.training.strategy:Strategy.predict": "self images",
    "cilbench.training.strategy:Strategy.operating_points": "self",
}
KEYWORDS = {
    "run": "out jobs shard ray save_model log progress",
    "plan": "estimate",
    "search": "trials out",
    "as_avalanche": "options evaluator",
}
STRATEGY_CLASSES = {
    "auto": "auto.strategy:Auto",
    "bic": "bic:BiC",
    "dark-replay": "dark_replay:DarkReplay",
    "der": "der:DER",
    "der-pruned": "der_pruned:PrunedDER",
    "ewc": "ewc:EWC",
    "finetune": "finetune:Finetune",
    "foster": "foster:FOSTER",
    "gdumb": "gdumb:GDumb",
    "icarl": "icarl:ICaRL",
    "joint": "joint:Joint",
    "lwf": "lwf:LwF",
    "memo": "memo:MEMO",
    "parallel-streams": "parallel_streams:ParallelStreams",
    "pnc": "pnc.strategy:PNC",
    "podnet": "podnet:PODNet",
    "replay": "replay:Replay",
    "routed": "routed.routes:Routed",
    "routed-ensemble": "routed.ensemble:RoutedEnsemble",
    "routed-head": "routed.tree_head:RoutedHead",
    "wa": "wa:WA",
}
# For each option, valid values: all of them if they are names, and otherwise one.
STRATEGY_OPTIONS = {
    "lwf": {"strength": [1.0], "temperature": [3.0]},
    "ewc": {"strength": [1.0], "fisher_images": [8]},
    "icarl": {"temperature": [3.0]},
    "wa": {"temperature": [3.0]},
    "bic": {"temperature": [3.0], "held_out": [0.2]},
    "dark-replay": {"alpha": [0.2], "beta": [0.2]},
    "podnet": {"proxies": [2], "margin": [0.5], "spatial": [1.0], "flat": [0.5]},
    "foster": {"boosting_beta": [0.5], "compression_beta": [0.5], "temperature": [3.0]},
    "der": {"auxiliary_weight": [0.5]},
    "der-pruned": {"auxiliary_weight": [0.5], "keep": [0.5], "sparsity": [1.0]},
    "memo": {"auxiliary_weight": [0.5], "split": [2], "freeze_shallow": [True], "freeze_deep": [False]},
    "parallel-streams": {"auxiliary_weight": [0.5], "width": [2]},
    "pnc": {
        **{name: [0.5] for name in ("share", "dropout", "sparsity", "settling")},
        **{name: [False] for name in ("recalibrate", "tune_module", "clones")},
        "positions": [2],
        "masks": ["learned", "random", "magnitude"],
        "zoo": ["extracted", "device", "remote"],
    },
    "auto": {"smoothing": [0.1], "strength": [1.0], "grows": [False]},
    "routed": {"top_k": [2], "split": [2], "router": ["deep", "pooled"], "rejects": [False]},
    "routed-head": {"top_k": [2], "rejects": [False]},
    "routed-ensemble": {"price": [0.5]},
    "replay": {"classifier": ["linear", "nearest-mean"], "exits": ["none", "plain", "imitation"]},
}
EXIT_OPTIONS = {
    **{name: [0.5] for name in ("exit_imitation", "exit_tolerance", "exit_share")},
    "exit_blocks": [[2]],
    "exit_width": [4],
    "exit_kernel": [3],
    "exit_freezing": [True],
    "exit_weights": ["depth", "equal"],
    "exit_fusion": ["average", "concatenation", "attention", "sequential"],
}
SUITE_KEYS = {
    **{name: [0.5] for name in ("test_crop", "test_share", "validation", "learning_rate")},
    **{name: [1] for name in ("format", "split_seed", "epochs", "steps", "batch_size", "frozen_views")},
    **{name: ["text"] for name in ("description", "image_column", "label_column")},
    **{name: [False] for name in ("cuda_graphs", "share_first_task")},
    **{name: [{}] for name in ("pins", "pretrained", "options", "grid")},
    "data": ["digits", "cifar10", "cifar100", "mnist", "fashion-mnist"],
    "image_size": [16],
    "tasks": [[2, 2], {"first": 4, "increment": 3}],
    "class_order": [7, "seed"],
    "strategies": [["finetune"]],
    "budgets": ["cifar100", "imagenet100", ["1B", "1kB", "1MB", "1GB", "1TB", "1KiB", "1GiB", "1TiB"]],
    "seeds": [[1]],
    "accounting": ["strict", "paper"],
    "backbone": ["small3"],
    "variants": [{"variant": {"strategy": "replay"}}],
    "trials": [1],
    "recipe": ["fast", "paper"],
    "milestones": [[2]],
    "augmentation": [["crop", "mirrored-crop", "resized-crop", "flip", "brightness", "colour", "cutout"]],
    "precision": ["auto", "bf16", "fp32"],
    "device": ["auto", "cpu", "cuda", "mps"],
    "exemplars": ["raw", "png", "jpeg", "webp", "avif"],
    "quality": [None],
    "weights": ["fp32", "fp16", "int8"],
}
CLONE_SETTINGS = {
    **dict.fromkeys(("share", "size", "test_share"), 0.5),
    **dict.fromkeys(("exemplars", "steps", "batch_size", "seed", "split_seed"), 1),
    **dict.fromkeys(("image_column", "label_column"), "text"),
    "device": "cpu",
    "validation": True,
}
BACKBONES = """convnet2 convnet4 resnet10 resnet14 resnet18 resnet20 resnet26 resnet26-bottleneck resnet32
    resnet34 resnet50 small5 parnet6 parnet6-s1 parnet6-s2 parnet6-half small8-g2 small8-g1.2.2.4.4"""
SELECTORS = "--strategy --budget --seed --data --set"
COMMAND_FLAGS = {
    "run": f"{SELECTORS} --out --jobs --shard --ray --save-model --log",
    "plan": f"{SELECTORS} --estimate --format",
    "report": "--format --baseline --plots",
    "probe": f"{SELECTORS} --out --format",
    "search": f"{SELECTORS} --out --format --trials",
    "clone": "--data --classes --compare --set --out --package --refit --revoke",
    "check": "--set",
    "list": "",
    "new": "",
}
RECORD_FIELDS = """format suite id protocol strategy strategy_digest options variant trials backbone_digest
    classifier backbone budget_bytes seed class_order recipe pretrained test_overlap environment status
    message tasks"""
TASK_FIELDS = """classes accuracy top5_accuracy task_accuracies task_choice_accuracy within_task_accuracy
    operating_points bytes exemplars holds_all_data decisions ledger train_steps train_seconds
    trained_by_another_run overhead_seconds train_macs inference_macs peak_memory_bytes"""
RUN_COLUMNS = """protocol_id ranked average_accuracy last_accuracy last_top5_accuracy forgetting
    accuracy_per_mib"""


class PublicNamesOnly(Replay):
    """Uses every documented member of a task, a batch and a strategy. Its run fails if one is missing."""

    name = "public-names-only"
    rate: float = 1.0

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch.images), batch.labels)

    def train(self, task):
        attrgetter("index", "old_classes", "classes", "device", "budget", "total_tasks")(task)
        attrgetter("network.head", "memory.images", "task")(self)
        attrgetter("blocks", "split", "feature_size")(task.make_backbone())
        task.scratch.teacher = task.frozen_copy(module=self.network)
        task.decisions["rows"] = len(task.infer(function=task.scratch.teacher, images=task.images[:3]))
        task.fit(
            network=self.network,
            loss=self.loss,
            images=task.images,
            labels=task.labels,
            extras=[],
            rows=torch.arange(len(task.labels)),
            phase=task.phase.scaled(length=0.5, rate=self.rate),
        )


def plan_finetune(**settings):
    return cilbench.plan(SUITE, **{"strategies": ["finetune"], "tasks": [2]} | settings)


def assert_has_keys(mapping, names):
    assert not set(names.split()) - set(mapping)


@pytest.fixture
def call_cli(monkeypatch, capsys):
    """Run `python -m cilbench` in this process, and return its exit code and stdout."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["cilbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_module("cilbench", run_name="__main__")
        return exit_info.value.code, capsys.readouterr().out

    return call


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("public-api")
    selectors = {"strategy": ["auto", "replay"], "budget": ["12KiB", "16KiB"], "seed": 1}
    settings = {"tasks": [2, 2], "backbone": "small2", "exemplars": "raw", "weights": "fp32"}
    cilbench.run(SUITE, out=directory, save_model=True, progress=False, **selectors, **settings)
    return directory


@pytest.mark.parametrize(("name", "parameters"), SIGNATURES.items())
def test_positional_parameters(name, parameters):
    expected = parameters.split()
    actual = list(inspect.signature(resolve_name(name)).parameters.values())[: len(expected)]
    assert [parameter.name for parameter in actual] == expected
    assert {parameter.kind for parameter in actual} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}


@pytest.mark.parametrize(("function", "keywords"), KEYWORDS.items())
def test_keyword_parameters(function, keywords):
    assert_has_keys(inspect.signature(getattr(cilbench, function)).parameters, keywords)


@pytest.mark.parametrize(("name", "path"), STRATEGY_CLASSES.items())
def test_strategy_classes(name, path):
    assert resolve_name(f"cilbench.strategies.{path}").name == name


def test_task_batch_and_strategy_members(tmp_path):
    options = {PublicNamesOnly.name: {"rate": 0.5}}
    runs = cilbench.run(SUITE, strategy=PublicNamesOnly, options=options, out=tmp_path, progress=False)
    assert runs.status[0] == "done", runs.message[0]
    assert runs.tasks[0][0]["decisions"] == {"rows": 3}


@pytest.mark.parametrize(
    "settings",
    [
        {"unknown_key": 1},
        {"device": "unknown"},
        {"options": {"pnc": {"unknown_option": 1}}},
        {"options": {"pnc": {"zoo": "unknown"}}},
        {"pins": {"replay": "unknown"}},
    ],
)
def test_planning_rejects_unknown_names(settings):
    """The next four tests rely on this, also for strategies that are not selected."""
    with pytest.raises(cilbench.InputError):
        plan_finetune(**settings)


@pytest.mark.parametrize(("key", "values"), SUITE_KEYS.items())
def test_suite_keys(key, values):
    for value in values:
        assert len(plan_finetune(**{key: value}))


@pytest.mark.parametrize(("strategy", "options"), STRATEGY_OPTIONS.items())
def test_strategy_options(strategy, options):
    for name, values in options.items():
        for value in values:
            assert len(plan_finetune(options={strategy: {name: value}}))


@pytest.mark.parametrize(("name", "values"), EXIT_OPTIONS.items())
def test_exit_options(name, values):
    for value in values:
        assert len(plan_finetune(options={"replay": {"exits": "imitation", name: value}}))


def test_backbone_names():
    pins = {f"{size}MiB": backbone for size, backbone in enumerate(BACKBONES.split(), 1)}
    assert len(plan_finetune(pins={"replay": pins}))


@pytest.mark.parametrize(("command", "flags"), COMMAND_FLAGS.items())
def test_command_flags(call_cli, command, flags):
    assert call_cli(command, "--help")[0] == 0
    # The parser rejects an unknown flag before it handles --help.
    assert call_cli(command, "--unknown-flag", "value", "--help")[0] == 2
    for flag in flags.split():
        assert call_cli(command, flag, "value", "--help")[0] == 0, flag


def test_built_in_suites_and_report_formats(call_cli):
    def find_words(*arguments):
        return re.findall(r"[\w-]+", call_cli(*arguments)[1])

    assert_has_keys(find_words("list"), "quickstart cifar100-cpu cifar100-paper imagenet100-paper")
    assert_has_keys(find_words("report", "--help"), "table json csv markdown latex html")


def test_plan_fields(call_cli):
    (row,) = json.loads(call_cli("plan", SUITE, "--format", "json")[1])
    assert_has_keys(row, "strategy budget_bytes backbone model_bytes exemplars fits")


def test_record_fields(output_directory):
    record = json.loads(min(output_directory.glob("auto-*.record.json")).read_text())
    last_task = record["tasks"][-1]
    assert_has_keys(record, RECORD_FIELDS)
    assert_has_keys(last_task, TASK_FIELDS)
    assert_has_keys(last_task["operating_points"][0], "macs latency_seconds")
    assert_has_keys(last_task["decisions"], "grew")
    assert_has_keys(cilbench.load(output_directory).columns, f"{RECORD_FIELDS} {RUN_COLUMNS}")


def test_report_fields(call_cli, output_directory):
    report = json.loads(call_cli("report", output_directory, "--format", "json")[1])
    assert_has_keys(report, "runs auc summary differences crossovers")
    assert_has_keys(report["runs"][0], RUN_COLUMNS)
    assert_has_keys(report["auc"][0], "auc_a auc_l auc_a_normalised auc_l_normalised")
    assert_has_keys(report["differences"][0], "margin")


def test_saved_model_members(output_directory):
    model = cilbench.load_model(min(output_directory.glob("replay-*.safetensors")))
    assert_has_keys(dir(model), "predict scores classes strategy")
    assert len(model.strategy.memory.images)
    assert callable(model.strategy.network)


def test_cloned_model_members():
    (package,) = ZOO.glob("*.clone.safetensors")
    model = cilbench.load_clone(package, ZOO, **CLONE_SETTINGS)
    assert_has_keys(dir(model), "accuracy locality predict save refit revoke")
    assert_has_keys(inspect.signature(model.refit).parameters, "data images")


def test_avalanche_members():
    from avalanche.training.templates import SupervisedTemplate

    strategy = cilbench.as_avalanche("replay", "12KiB", device="cpu")
    assert isinstance(strategy, SupervisedTemplate)
    assert_has_keys(dir(strategy), "train eval ledger")
    assert len(Scenario(sources.load("digits"), [[0, 1], [2, 3]]).benchmark.train_stream) == 2
