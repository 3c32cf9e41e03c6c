"""Labeled variants and grids."""

import json

import pytest

import cilbench
from cilbench import InputError
from tests.support.helpers import get_results
from tests.support.settings import TINY

SUITE = """
data = "digits"
tasks = [3, 2]
strategies = ["icarl"]
budgets = ["24KiB", "30KiB"]
steps = 4
backbone = "small2"

[options.memo]
auxiliary_weight = 0.5

[variants.cold]
strategy = "memo"
freeze_shallow = true

[grid.icarl]
temperature = [1, 2]
classifier = ["linear", "nearest-mean"]
"""


def test_a_suite_runs_its_variants_and_grids_and_reports_them_apart(cli, tmp_path):
    (tmp_path / "mine.toml").write_text(SUITE)
    rows = json.loads(cli("plan mine.toml --budget 24KiB --format json")[1])
    assert [(row["variant"], row["options"]) for row in rows] == [
        ("", {"temperature": 1, "classifier": "linear"}),
        ("", {"temperature": 1}),
        ("", {"classifier": "linear"}),
        ("", {}),
        ("cold", {"auxiliary_weight": 0.5, "freeze_shallow": True}),
    ]
    assert cli("run mine.toml --strategy cold,memo")[0] == 0
    report = json.loads(cli("report results/mine --format json")[1])
    assert [area["strategy"] for area in report["auc"]] == ["cold", "memo (auxiliary_weight=0.5)"]
    # A label whose meaning has changed is never averaged with its earlier self.
    cli("run mine.toml --strategy cold --seed 1 --set variants.cold.split=2")
    summary = json.loads(cli("report results/mine --format json")[1])["summary"]
    assert len({row["strategy"] for row in summary}) == 3


def test_a_first_task_is_not_shared_between_options(run, strategy_file):
    mine = strategy_file(
        "first_task = 'mine'\nscale: float = 1\n"
        "def loss(self, batch):\n    return self.scale * super().loss(batch)"
    )
    shared, alone = (
        run(mine, grid={"mine": {"scale": [1, 0]}}, share_first_task=flag) for flag in (True, False)
    )
    assert list(map(get_results, shared.itertuples())) == list(map(get_results, alone.itertuples()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"trials": 2, "strategy": ["icarl", "replay"], "grid.icarl.temperature": [1, 2]},
            "replay has 1 candidate",
        ),
        ({"variants.memo.strategy": "icarl"}, "has a strategy's name"),
        ({"variants.mine.split": 2}, "needs a strategy"),
        ({"variants.mine.strategy": "mmeo"}, "Did you mean 'memo'"),
        ({"variants": {"a b": {"strategy": "memo"}}}, "cannot name"),
        ({"grid.icarl.temprature": [1]}, "Did you mean 'temperature'"),
        ({"grid.icarl.temperature": [1, 0]}, "greater than 0"),
        ({"grid.icarl.temperature": []}, "at least 1"),
        ({"grid.icral.temperature": [1]}, "Did you mean 'icarl'"),
        ({"grid.icarl.backbone": ["smal4"]}, "unknown backbone"),
        (
            {"grid.der": {"auxiliary_weight": range(400), "backbone": ["small2"] * 400}},
            "the limit is 100,000",
        ),
        ({"options.memo.split": 6}, "can share 1 to 5 blocks"),
    ],
)
def test_bad_variants_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        cilbench.plan("quickstart", **TINY | settings)
