import json

import pandas as pd
import pytest
import torch

import cilbench
from cilbench.studies.probe import compute_gram_matrix, compute_linear_cka, suggest_split
from tests.support.settings import TINY


def test_cka_by_hand():
    first, second = torch.tensor([[1.0], [0], [-1]]), torch.tensor([[1.0], [1], [-2]])
    # With one feature each it is the squared correlation: 3^2 / (2 * 6).
    assert compute_linear_cka(
        compute_gram_matrix(first), compute_gram_matrix(7 + 2 * second)
    ) == pytest.approx(3 / 4)
    features, rotation = torch.randn(20, 5), torch.linalg.qr(torch.randn(5, 5)).Q
    assert compute_linear_cka(
        compute_gram_matrix(features), compute_gram_matrix(features @ rotation)
    ) == pytest.approx(1)


def test_the_suggested_split_precedes_the_largest_drop_in_cka():
    assert suggest_split(pd.DataFrame({"block": [1, 2, 3, 4], "cka": [1, 0.95, 0.6, 0.5]})) == 2


def test_the_probe_detects_frozen_blocks():
    options = {"memo": {"freeze_shallow": True, "split": 3}}
    rows = cilbench.probe(
        "quickstart", strategy="memo", options=options, progress=False, **TINY | {"budget": "1MB"}
    )
    frozen, trained = rows[rows.block <= 3], rows[rows.block > 3]
    assert len(rows) == 2 * 6 and not frozen[["gradient", "shift"]].any(axis=None)
    assert frozen.cka.min() == pytest.approx(1) and trained.cka.max() < 0.9999
    assert (trained[["gradient", "shift"]] > 0).all(axis=None)


def test_the_command_plots_and_suggests(cli, tmp_path):
    code, output, notes = cli("probe quickstart --set steps=3 --set backbone=parnet2 --format json")
    assert code == 0 and len(json.loads(output)) == 6 and "options.memo.split=" in notes
    assert len(list(tmp_path.glob("results/quickstart-probe/*.png"))) == 1
    assert cli("probe quickstart --set tasks=[4]")[0] == cli("probe quickstart --strategy der,memo")[0] == 2


def test_a_strategy_that_never_trains_its_backbone_again_is_refused():
    with pytest.raises(cilbench.InputError, match="fetril does not train its whole network"):
        cilbench.probe("quickstart", strategy="fetril", progress=False, **TINY | {"steps": 1})
