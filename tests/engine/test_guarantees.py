"""The guarantees of docs/concepts.md, through whole runs."""

import logging
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import cilbench
from cilbench.data import sources
from cilbench.engine import checkpoint
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.training.augmentation import normalize
from tests.support.builtins import CONVOLUTIONAL_STRATEGIES
from tests.support.helpers import get_results, make_noise, write_parquet

EXEMPLAR_BYTES = 64 + 2
REPORT_FUNCTION = "def report(**values): logging.getLogger('spy').warning('', extra={'values': values})"


@pytest.fixture
def get_reported(caplog):
    """The values that a strategy logged under a name, its dry run's first."""
    caplog.set_level(logging.WARNING, "spy")
    return lambda name: [
        record.values[name] for record in caplog.records if name in getattr(record, "values", {})
    ]


def get_exemplar_counts(run):
    return np.array([task["exemplars"] for task in run.tasks])


@pytest.mark.parametrize(
    ("statement", "attribute"),
    [
        ("self.extra_state = torch.zeros(1650)", "extra_state"),
        ("self.extra_state = np.zeros(825)", "extra_state"),
        ("self.extra_state = bytes(6600)", "extra_state"),
        ("self.extra_state = [0.5] * 825", "extra_state"),
        ("self.network.head.extra_state = torch.zeros(1650)", "network"),
        ("self.memory.extra_state = torch.zeros(1650)", "memory"),
        ("Mine.extra_state = torch.zeros(1650)", "Mine.extra_state"),
        ("EXTRA_STATE['key'] = torch.zeros(1650)", "mine:EXTRA_STATE"),
    ],
)
def test_1_hidden_state_displaces_exemplars(run, strategy_file, statement, attribute):
    path = strategy_file(f"def after_task(self, task):\n    {statement}", top="EXTRA_STATE = {}")
    plain, with_state = run(["replay", path]).itertuples()
    assert (get_exemplar_counts(plain) - get_exemplar_counts(with_state)).tolist() == [
        6600 // EXEMPLAR_BYTES
    ] * 3
    assert {"attribute": attribute, "kind": "other", "bytes": 6600} in with_state.tasks[-1]["ledger"]


def test_1_a_view_is_billed_for_its_whole_storage(run, strategy_file):
    path = strategy_file("def after_task(self, task):\n    self.first = task.images[0]")
    small, large = run(path, budget=["24KiB", "64KiB"]).itertuples()
    counts = sources.load("digits").dataset_info.counts
    retained_bytes = 64 * sum(counts[label] for label in large.tasks[0]["classes"])
    assert {"attribute": "first", "kind": "other", "bytes": retained_bytes} in large.tasks[0]["ledger"]
    assert small.status == "does-not-fit"
    assert f"first (other, {retained_bytes:,} bytes)" in small.message


@pytest.mark.parametrize("value", ["task", "iter(x for x in task.images)"])
def test_1_what_cannot_be_metered_is_refused_before_training(run, strategy_file, value):
    with pytest.raises(cilbench.InputError, match="attribute 'kept'"):
        run(strategy_file(f"def after_task(self, task):\n    self.kept = {value}"))


def test_1_scratch_and_an_identical_teacher_are_free(run, strategy_file):
    body = """
    def after_task(self, task):
        assert not vars(task.scratch)
        task.scratch.cache = torch.zeros(10**6)
        self.teacher = copy.deepcopy(self.network).eval()
    """
    plain, with_teacher = run(["replay", strategy_file(body, top="import copy")]).itertuples()
    assert get_results(with_teacher) == get_results(plain)


@pytest.mark.parametrize("accounting", ["strict", "paper"])
def test_2_the_budget_holds_at_every_boundary(run, accounting):
    names = [name for name in CONVOLUTIONAL_STRATEGIES if get_builtin_strategies()[name].budgeted]
    settings = {"strategy": names, "accounting": accounting, "budget": 40_001}
    settings |= {"exemplars": "raw", "weights": "fp32"}
    # Clones have equal bytes at every position, and so a size to plan, only if their byte limit binds.
    settings |= {"options": {"pnc": {"share": 0.1}}}
    plan = cilbench.plan("quickstart", tasks=[3, 2, 2], backbone="small2", **settings)
    for result, planned in zip(run(**settings).itertuples(), plan.itertuples(), strict=True):
        assert result.status == "done"
        assert all(task["bytes"] <= 40_001 for task in result.tasks)
        if not get_builtin_strategies()[result.strategy].rehearses:
            assert not get_exemplar_counts(result).any()
        elif accounting == "paper":
            assert planned.estimated or get_exemplar_counts(result)[-1] == planned.exemplars // 7 * 7
            assert get_exemplar_counts(result).max() <= planned.exemplars
        else:
            assert all(task["bytes"] > 40_001 - 80 or task["holds_all_data"] for task in result.tasks)
            assert all(task["bytes"] == sum(e["bytes"] for e in task["ledger"]) for task in result.tasks)
            assert get_exemplar_counts(result)[-1] == pytest.approx(
                planned.exemplars, rel=0.1 * planned.estimated
            )


def test_2_state_that_follows_the_memory_shrinks_it_again(run, strategy_file):
    path = strategy_file(
        "def refresh(self, task):\n    self.logits = torch.zeros(len(self.memory), task.classes)"
    )
    result = run(path).iloc[0]
    assert result.status == "done"
    assert all(task["bytes"] <= 24 * 1024 for task in result.tasks)


def test_3_scoring_and_the_next_task_start_from_the_stored_state(run, strategy_file):
    body = """
    def __init__(self):
        self.box = Box()
    def before_task(self, task):
        assert not hasattr(self, "seen_test_data") and not SEEN
        assert self.box.was_restored == bool(task.index)
        self.box.was_restored = False
        super().before_task(task)
    def predict(self, images):
        assert self.box.was_restored and not hasattr(self, "task")
        self.seen_test_data = images
        SEEN.append(images)
        return super().predict(images)
    """
    top = """
    SEEN = []
    class Box:
        was_restored = False
        def __setstate__(self, state):
            self.was_restored = True
    """
    result = run(strategy_file(body, top)).iloc[0]
    assert result.status == "done", result.message


def test_4_a_strategy_sees_its_task_and_its_memory_only(run, strategy_file, get_reported):
    body = """
    def loss(self, batch):
        report(batch=(self.task.index, batch.images))
        return super().loss(batch)
    def before_task(self, task):
        report(start=(task.images, self.memory.images))
        super().before_task(task)
    def predict(self, images):
        report(scored=images)
        return super().predict(images)
    """
    result = run(strategy_file(body, REPORT_FUNCTION), augmentation=[]).iloc[0]
    digits = sources.load("digits")

    def to_byte_set(images):
        return {image.numpy().tobytes() for image in images}

    def get_class_images(split, classes):
        return torch.from_numpy(split.images[np.isin(split.labels, classes)]).permute(0, 3, 1, 2)

    for index, (images, memory) in enumerate(get_reported("start")[-3:]):
        own = get_class_images(digits.train, result.tasks[index]["classes"])
        assert images.equal(own) and images.untyped_storage().nbytes() == own.numel()
        trained_on = torch.cat([images for task, images in get_reported("batch")[-18:] if task == index])
        assert to_byte_set(trained_on) <= to_byte_set(normalize(own)) | to_byte_set(
            normalize(memory) if index else []
        )
    label_of = {
        image.numpy().tobytes(): label
        for label in result.class_order
        for image in normalize(get_class_images(digits.test, [label]))
    }
    scored = [label_of[image.numpy().tobytes()] for image in max(get_reported("scored"), key=len)]
    assert len(scored) == np.isin(digits.test.labels, result.class_order).sum()
    assert scored != [label for label in digits.test.labels if label in result.class_order]


def test_4_test_data_chooses_nothing(run, strategy_file, get_reported, tmp_path):
    path = strategy_file(
        "def refresh(self, task):\n    report(head=self.network.head.weight.detach().clone())",
        REPORT_FUNCTION,
    )
    heads, validated = [], []
    for seed in (1, 2):
        directory = tmp_path / str(seed)
        write_parquet(directory / "train.parquet", make_noise(70), np.arange(70) % 7)
        write_parquet(directory / "test.parquet", make_noise(7 * seed, seed=seed), np.arange(7 * seed) % 7)
        run(path, data=directory)
        heads.append(get_reported("head")[-1])
        validated.append(get_results(run(data=directory, validation=0.3).iloc[0]))
    assert heads[0].equal(heads[1])
    assert validated[0] == validated[1]


def test_5_a_seed_repeats_and_another_differs(run):
    first, other = run("memo", seed=[0, 1]).itertuples()
    torch.rand(3)
    assert get_results(run("memo", seed=0).iloc[0]) == get_results(first) != get_results(other)
    assert first.class_order == other.class_order


@pytest.mark.parametrize("name", ["icarl", "der", "stateful"])
def test_5_a_resumed_run_equals_an_uninterrupted_one(run, strategy_file, tmp_path, monkeypatch, name):
    if name == "stateful":
        body = "def loss(self, batch):\n    STEPS.append(1.0)\n    return super().loss(batch) / len(STEPS)"
        name = strategy_file(body, top="STEPS = []")
    uninterrupted = get_results(run(name).iloc[0])
    save, saved = checkpoint.save, []

    def save_and_stop(path, strategy_class, stored, tasks):
        save(path, strategy_class, stored, tasks)
        saved.append((path, len(tasks)))
        if len(tasks) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run(name, out=tmp_path / "out")
    assert get_results(run(name, out=tmp_path / "out").iloc[0]) == uninterrupted
    assert [tasks for _, tasks in saved] == [1, 2, 3]
    assert saved[0][0].is_relative_to(Path(os.environ["CILBENCH_CACHE"])) and not saved[0][0].exists()


def test_5_a_shared_first_task_changes_no_result(run):
    names = [
        name
        for name, strategy_class in get_builtin_strategies().items()
        if vars(strategy_class).get("first_task")
    ]
    settings = {"strategy": names, "budget": ["40KiB", "44KiB"], "tasks": [3, 2]}
    shared, alone = run(**settings), run(**settings, share_first_task=False)
    assert [get_results(row) for row in shared.itertuples()] == [
        get_results(row) for row in alone.itertuples()
    ]
    # One run trains it with logit adjustment, and one without.
    assert sum(not tasks[0]["trained_by_another_run"] for tasks in shared.tasks) == 2
    # At the second budget, a strategy without exemplars is still a copy of its whole run at the first.
    first_budget_runs = alone[~alone.budget_bytes.isin([44 * 2**10])]
    assert [tasks[0]["trained_by_another_run"] for tasks in first_budget_runs.tasks] == [False] * len(names)


def test_5_sharing_is_not_inherited_and_stays_within_a_seed(run, strategy_file):
    runs = run(["replay", strategy_file("")], seed=[0, 1])
    assert not any(tasks[0]["trained_by_another_run"] for tasks in runs.tasks)


def test_5_worker_processes_give_the_same_numbers(run, strategy_file):
    names = ["icarl", "der", strategy_file("")]
    assert list(map(get_results, run(names, jobs=2).itertuples())) == list(
        map(get_results, run(names).itertuples())
    )


def test_6_one_table_has_one_recipe_and_shows_overrides(run, tmp_path, capsys):
    rows = run(["replay", "icarl", "memo"], out=tmp_path)
    assert all(
        row.recipe == rows.recipe[0] and row.class_order == rows.class_order[0] for row in rows.itertuples()
    )
    assert {task["train_steps"] for tasks in rows.tasks for task in tasks} == {6}
    run("memo", out=tmp_path, options={"memo": {"freeze_shallow": True}})
    run("der", out=tmp_path, augmentation=["cutout"])
    tables = {
        tuple(group.label for group in section.comparison.groups): section.heading
        for section in cilbench.report(tmp_path).sections
    }
    assert set(tables) == {("der",), ("icarl", "memo", "memo (freeze_shallow=true)", "replay")}
    assert 'augmentation=["cutout"]' in tables["der",]


def test_6_the_paper_recipe_shows_each_methods_epochs(tmp_path, capsys):
    write_parquet(tmp_path / "data/train.parquet", make_noise(4), [0, 1, 0, 1])
    write_parquet(tmp_path / "data/test.parquet", make_noise(2), [0, 1])
    suite = tmp_path / "suite.toml"
    suite.write_text('data = "data"\ntasks = [1, 1]\nbudgets = "1MB"\nrecipe = "paper"\nbackbone = "small2"')
    runs = cilbench.run(suite, strategy=["replay", "icarl"], out=tmp_path, progress=False)
    assert [[task["train_steps"] for task in tasks] for tasks in runs.tasks] == [[200, 70], [200, 170]]
    table = cilbench.report(tmp_path).render()
    assert "200/70 epochs" in table and "200/170 epochs" in table
