"""A user's strategy gets the same number however it is written, and its row says what ran."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cilbench
from cilbench.engine.learner import Learner
from cilbench.planning.recipe import resolve_recipe
from cilbench.strategies.icarl import ICaRL
from cilbench.strategies.replay import Replay
from cilbench.suites.loader import load_suite
from cilbench.training.strategy import Strategy
from tests.support.helpers import get_results, make_context, make_noise_task_data, sum_billed_bytes
from tests.support.paths import ROOT


def make_strategy_class(base=Replay, **members):
    return type("Mine", (base,), {"name": "mine", "__module__": __name__} | members)


def run_tasks(strategy_class, task_count=1, options=None):
    """Return the strategy after some tasks on noise, and the last task's result."""
    context = make_context("small2", recipe="fast", steps=3, side=8)
    learner = Learner(strategy_class=strategy_class, options=options or {}, context=context)
    for index in range(task_count):
        data = make_noise_task_data(index, context)
        data.labels.clamp_(min=data.old_classes)
        result = learner.run_task(data, context.memory_budget)
    return learner.strategy, result


def get_outcome(row):
    return get_results(row), [task["logs"]["loss"] for task in row.tasks]


SPELLINGS = """
class OnNetwork(Replay):
    name = "on-network"
    def loss(self, batch):
        return F.cross_entropy(self.network(batch.images), batch.labels)

class OnFeatures(Replay):
    name = "on-features"
    def loss(self, batch):
        return F.cross_entropy(self.network.head(self.network.features(batch.images)), batch.labels)

class Functional(Replay):
    name = "functional"
    def loss(self, batch):
        head, features = self.network.head, self.network.features(batch.images)
        return F.cross_entropy(F.linear(features, head.weight, head.bias), batch.labels)

class OwnModule(Replay):
    name = "own-module"
    def train(self, task):
        module = torch.nn.Sequential(self.network.branches[0], self.network.head)
        images, labels = self.memory.concatenate(task.images, task.labels)
        task.fit(module, lambda batch: F.cross_entropy(module(batch.images), batch.labels), images, labels)
"""


def test_four_spellings_of_replays_loss_give_replays_result(run, strategy_file):
    rows = run(["replay", strategy_file("", top=SPELLINGS)], budget="12KiB", precision="fp32")
    expected, *outcomes = map(get_outcome, rows[rows.strategy != "mine"].itertuples())
    assert outcomes == [expected] * 4


def test_a_balanced_softmax_is_corrected_once(run, strategy_file):
    body = """
    def loss(self, batch):
        return F.cross_entropy(self.network(batch.images) + batch.log_prior, batch.labels)
    """
    variants = {"adjusted": {"strategy": "replay", "logit_adjustment": True}}
    rows = run(["replay", strategy_file(body), "adjusted"], variants=variants, budget="12KiB")
    plain, own, adjusted = map(get_outcome, rows.itertuples())
    assert own == adjusted != plain


def test_logit_adjustment_that_no_loss_applies_is_refused(run, strategy_file):
    body = "def loss(self, batch):\n    return F.cross_entropy(self.network(batch.images), batch.labels)"
    with pytest.raises(cilbench.InputError, match=r"dry run.*self.adjust_logits"):
        run(strategy_file(body), options={"mine": {"logit_adjustment": True}})


@pytest.mark.parametrize("hook", ["after_task", "refresh", "select_exemplars", "encode_exemplars", "train"])
@pytest.mark.parametrize(
    "compute_features",
    [
        lambda self, task: task.infer(self.network.features, task.images),
        lambda self, task: task.infer(
            lambda images: copy.deepcopy(self.network).features(images), task.images
        ),
        torch.no_grad()(lambda self, task: self.network.features(task.normalize(task.images))),
    ],
    ids=["infer", "copy", "direct"],
)
def test_code_outside_fit_runs_in_evaluation_mode_and_changes_no_buffer(hook, compute_features):
    def check_mode(self, task, *arguments):
        before = copy.deepcopy(self.network)
        features = compute_features(self, task)
        assert self.network.training
        torch.testing.assert_close(self.network.state_dict(), before.state_dict(), atol=0, rtol=0)
        torch.testing.assert_close(features, before.eval().features(task.normalize(task.images)))
        task.decisions["checked"] = True
        return getattr(Replay, hook)(self, task, *arguments)

    _, result = run_tasks(make_strategy_class(**{hook: check_mode}))
    assert result.decisions == {"checked": True}


def test_infer_turns_off_dropout_in_a_method_that_is_not_forward():
    class Noisy(nn.Module):
        def embed(self, images):
            return F.dropout(images, training=self.training)

    def after_task(self, task):
        self.noisy = Noisy()
        assert task.infer(lambda images: self.noisy.embed(images), task.images).equal(
            task.normalize(task.images)
        )

    strategy, _ = run_tasks(make_strategy_class(after_task=after_task))
    assert strategy.noisy.training


def test_a_detached_loss_is_refused_with_its_line(run, strategy_file):
    path = strategy_file("def loss(self, batch):\n    return super().loss(batch).detach()")
    with pytest.raises(cilbench.InputError, match=r"dry run.*no gradient.*mine.py, line 9"):
        run(path)


def test_bare_parameters_and_modules_in_containers_train():
    def before_task(self, task):
        Replay.before_task(self, task)
        self.prompt, task.scratch.scale = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.pool, self.experts = {"keys": [nn.Parameter(torch.zeros(()))]}, [nn.PReLU(init=0)]
        self.frozen, self.teacher = (
            nn.Parameter(torch.zeros(()), requires_grad=False),
            nn.PReLU(init=0).eval(),
        )

    def get_parameters(self):
        return [self.prompt, self.pool["keys"][0], self.experts[0].weight, self.frozen, self.teacher.weight]

    def loss(self, batch):
        return Replay.loss(self, batch) + sum(get_parameters(self)) + self.task.scratch.scale

    def after_task(self, task):
        assert task.scratch.scale < 0

    strategy, _ = run_tasks(make_strategy_class(before_task=before_task, loss=loss, after_task=after_task))
    assert [parameter.item() < 0 for parameter in get_parameters(strategy)] == [
        True,
        True,
        True,
        False,
        False,
    ]


OWN_LOOP = """
def train(self, task):
    optimizer = torch.optim.Adam(self.network.parameters())
    for indices in torch.randperm(len(task.labels)).repeat(9)[: 6 * 16].split(16):
        optimizer.zero_grad()
        F.cross_entropy(self.network(task.normalize(task.images[indices])), task.labels[indices]).backward()
        optimizer.step()
    assert self.network.branches[0][0].norm.num_batches_tracked == 6 * (task.index + 1)
"""


def test_an_own_optimizer_loop_trains_and_is_counted(run, strategy_file):
    expected, own = run(["replay", strategy_file(OWN_LOOP)]).itertuples()
    assert own.status == "done", own.message
    for name in ("train_steps", "train_macs"):
        assert [task[name] for task in own.tasks] == [task[name] for task in expected.tasks]
    assert (expected.own_components, own.own_components) == ([], ["optimizer"])


OWN_NETWORK = """
def before_task(self, task):
    super().before_task(task) if task.index == 0 else None
    self.network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, task.classes))
def select_exemplars(self, task, quotas):
    return task.labels.argsort()
"""
OWN_PREDICT = "def predict(self, images):\n    return self.network(images) + self.network(images.flip(3))"


@pytest.mark.parametrize(
    ("body", "expected"),
    [("", ("small2", "linear")), (OWN_NETWORK, ("own", "own")), (OWN_PREDICT, ("small2", "own"))],
    ids=["subclass", "network", "predict"],
)
def test_a_row_names_an_own_backbone_or_classifier(run, strategy_file, body, expected):
    row = run(strategy_file(body)).iloc[0]
    assert row.status == "done", row.message
    assert (row.backbone, row.classifier) == expected


@pytest.mark.parametrize(("base", "epochs"), [(Replay, 70), (ICaRL, 170), (Strategy, 170)])
def test_a_subclass_inherits_its_parents_published_schedule(base, epochs):
    recipe = resolve_recipe(load_suite("cifar100-paper"), make_strategy_class(base), allows_flips=True)
    assert recipe.incremental_phase.length == epochs


@pytest.mark.parametrize(
    ("class_means", "is_free"),
    [
        ("torch.zeros(task.classes, 16)", True),
        ("{label: torch.zeros(16) for label in range(task.classes)}", True),
        ("np.zeros((task.classes, 16), np.float32)", True),
        ("torch.zeros(task.classes, 17)", False),
        ("torch.zeros(task.classes, 16, dtype=torch.int32)", False),
    ],
)
def test_one_rule_decides_whether_class_means_are_billed(run, strategy_file, class_means, is_free):
    # The head is never widened, as in a method that classifies by its means alone.
    body = f"""
    def before_task(self, task):
        super().before_task(task) if task.index == 0 else None
        self.class_means = {class_means}
    def train(self, task):
        pass
    def predict(self, images):
        return self.network.features(images)[:, : len(self.class_means)]
    """
    task = run(strategy_file(body), accounting="paper", tasks=[3, 2]).iloc[0].tasks[-1]
    assert sum_billed_bytes(task, "class means") == (5 * 16 * 4 if is_free else 0)


def test_free_bytes_are_what_the_replay_buffer_would_get(run, strategy_file):
    body = """
    def after_task(self, task):
        task.decisions["before"] = task.free_bytes
        self.stash = torch.zeros(task.free_bytes // 2, dtype=torch.uint8)
        task.decisions["after"] = task.free_bytes
    """
    [task] = run(strategy_file(body), tasks=[3]).iloc[0].tasks
    before, after = task["decisions"]["before"], task["decisions"]["after"]
    assert after == before - before // 2 and task["exemplars"] == after // 66


def test_a_plan_counts_what_is_kept_for_each_image(run, strategy_file):
    body = """
    def after_task(self, task):
        kept = getattr(self, "features", [])
        self.features = [*kept, task.infer(self.network.features, task.images).float()]
    """
    settings = {"strategy": strategy_file(body), "tasks": [3, 2, 2], "backbone": "small2"}
    needs_bytes = int(cilbench.plan("quickstart", budget="1MB", **settings).needs_bytes[0])
    too_small, enough = run(budget=[needs_bytes - 1, needs_bytes], **settings).itertuples()
    assert too_small.status == "does-not-fit" and not too_small.tasks
    assert enough.status == "done" and enough.tasks[-1]["bytes"] == needs_bytes


def test_the_examples_learn_and_log(run):
    paths = sorted(map(str, ROOT.glob("examples/*.py")))
    rows = run(paths, steps=40, tasks=[3, 2], backbone="small3", budget="40KiB").set_index("strategy")
    assert (rows.last_accuracy > 70).all(), rows.message.tolist()
    assert rows.own_components.to_dict() == {"slow-backbone": ["optimizer"], "two-views": []}
    assert list(rows.tasks["two-views"][1]["logs"]) == ["loss", "disagreement"]
