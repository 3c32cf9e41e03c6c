"""Exemplar budgets, matched budgets and `model_fraction` in a plan."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cilbench
from cilbench.networks.backbones import count_parameters
from cilbench.planning.model_fraction import find_widest_backbone, get_family

SHAPE = (1, 8, 8)
DIGIT_BYTES = 64 + 2


def plan(strategy, budget, **overrides):
    return cilbench.plan("quickstart", strategy=strategy, budget=budget, **overrides)


@pytest.mark.parametrize(
    ("tasks", "mib", "single", "memo"), [("B0-Inc5", 41.22, 13466, 4771), ("B50-Inc10", 16.47, 5017, 2729)]
)
def test_match_der_derives_the_published_counts(tasks, mib, single, memo):
    """The counts are those of tables 19 to 24 of Zhou et al. (2023)."""
    rows = cilbench.plan(
        "cifar100-paper", tasks=tasks, budget="match:der", strategy=["replay", "der", "memo"]
    )
    assert rows.exemplars.tolist() == [single, 2000, memo]
    assert {(row.budget, round(row.budget_bytes / 2**20, 2), row.backbone) for row in rows.itertuples()} == {
        ("match:der", mib, "resnet32")
    }


def test_a_match_is_the_size_of_the_strategy_under_the_exemplar_budget():
    rows = plan(["replay", "der"], ["match:der:100", "100 exemplars"])
    usual, aligned = (rows[rows.budget == label].set_index("strategy") for label in rows.budget.unique())
    assert usual.exemplars.tolist() == [100, 100] and usual.budget_bytes.isna().all()
    assert (
        set(aligned.budget_bytes)
        == {usual.total_bytes["der"]}
        == {usual.model_bytes["der"] + 100 * DIGIT_BYTES}
    )
    # The pin for that many bytes is another backbone.
    assert (aligned.backbone["der"], aligned.exemplars["der"]) == (usual.backbone["der"], 100)
    assert plan("der", int(usual.total_bytes["der"])).backbone[0] != usual.backbone["der"]
    assert (
        aligned.exemplars["replay"] == (usual.total_bytes["der"] - usual.model_bytes["replay"]) // DIGIT_BYTES
    )


def test_a_match_may_name_a_variant_that_is_not_run():
    variants = {"wide": {"strategy": "replay", "backbone": "small6"}}
    [wide] = plan("wide", "5/class", variants=variants).itertuples()
    assert plan("replay", "match:wide:5/class", variants=variants).budget_bytes[0] == wide.total_bytes


@pytest.mark.parametrize(
    ("budget", "overrides", "message"),
    [
        ("match:dre", {}, "strategy of the budget 'match:dre'"),
        ("match:joint", {}, "names joint, which has no budget"),
        ("20/class", {"exemplars": "png"}, "a codec cannot add exemplars"),
        ("1MiB", {"model_fraction": {"dre": 0.5}}, "model_fraction.*'dre'"),
        ("1MiB", {"model_fraction": 0.5, "backbone": "small4-g2"}, "which has none"),
        ("1MiB", {"grid.replay.model_fraction": [0.5, 2]}, "model_fraction of replay is 2"),
        ("1MiB", {"tasks": "B0-Inc2", "class_orders": [1, [0, 1, 2, 3]]}, "expected orders of equal length"),
    ],
)
def test_a_protocol_that_cannot_be_planned_is_refused(budget, overrides, message):
    with pytest.raises(cilbench.InputError, match=message):
        plan("replay", budget, **overrides)


def test_fewer_exemplars_than_classes_do_not_fit():
    assert plan(["replay", "finetune"], "9 exemplars").fits.tolist() == [False, True]


def test_model_fraction_picks_the_widest_backbone_whose_final_model_fits():
    rows = plan(["replay", "der"], "128KiB..256KiB", model_fraction=0.5)
    assert rows.backbone.nunique() == 4
    for row in rows.itertuples():
        wider = f"small{int(row.backbone.removeprefix('small')) + 1}"
        assert (
            row.model_bytes
            <= row.budget_bytes / 2
            < plan(row.strategy, "1MiB", backbone=wider).model_bytes[0]
        )


def test_a_pin_wins_over_a_model_fraction_unless_that_is_more_specific():
    def get_backbones(**overrides):
        return plan(["der", "memo"], "256KiB", pins={"der": "small2"}, **overrides).backbone.tolist()

    assert get_backbones(model_fraction={"*": 0.5, "der": 0.5}) == ["small2", "small2"]
    der, memo = get_backbones(model_fraction={"memo": 0.5})
    assert der == "small2" != memo
    # The first two fractions give one run.
    assert get_backbones(grid={"memo": {"model_fraction": [0.5, 0.501, 0.001]}}) == [der, memo, "small2"]


@settings(max_examples=20)
@given(
    st.integers(1, 10**6), st.integers(0, 10**5), st.integers(1, 40), st.sampled_from(["small8", "resnet20"])
)
def test_the_search_agrees_with_a_scan_of_the_family(max_bytes, offset, factor, backbone):
    def measure_bytes(name):
        return offset + factor * count_parameters(name, SHAPE)

    family = get_family(backbone)
    too_large = next(
        (index for index, name in enumerate(family) if measure_bytes(name) > max_bytes), len(family)
    )
    found = find_widest_backbone(backbone, SHAPE, max_bytes=max_bytes, measure_bytes=measure_bytes)
    assert found == family[max(too_large - 1, 0)]
