import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cilbench
from cilbench.networks.backbones import make_backbone
from cilbench.networks.groups import find_groupable_layers
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.runtime.device import Hardware
from cilbench.strategies.routed.ensemble import GainRouter, make_extra_views
from cilbench.studies.search import maximize_objective
from cilbench.training.augmentation import normalize
from tests.support.helpers import make_noise_task, make_strategy_at_task, sum_billed_bytes


@pytest.mark.parametrize("base", ["small8", "resnet14"])
def test_a_grouped_layer_is_a_block_diagonal_one_in_a_quarter_of_the_weights(base):
    dense, grouped = (
        find_groupable_layers(make_backbone(name, (3, 32, 32)).blocks) for name in (base, f"{base}-g4")
    )
    assert [4 * unit.conv.weight.numel() for unit in grouped] == [unit.conv.weight.numel() for unit in dense]
    conv = grouped[-1].conv
    feature_maps = torch.randn(2, conv.in_channels, 4, 4)
    weight = torch.block_diag(*conv.weight.flatten(1).chunk(4)).view_as(dense[-1].conv.weight)
    torch.testing.assert_close(conv(feature_maps), F.conv2d(feature_maps, weight, padding=1))


def test_the_bytes_that_groups_free_become_exemplars(run):
    dense, grouped = (
        run(backbone=name, budget="30KiB").tasks[0][-1] for name in ("small4", "small4-g1.2.2.4.4")
    )
    freed = 4 * 9 * (2 * 8 * 8 // 2 + (8 * 16 + 16 * 16) * 3 // 4)
    assert sum_billed_bytes(dense, "weights") - sum_billed_bytes(grouped, "weights") == freed
    assert grouped["exemplars"] - dense["exemplars"] in (freed // 66, freed // 66 + 1)


@pytest.fixture(scope="module")
def load_routed_model(tmp_path_factory):
    """Four routes for digits, and shuffled images of all their classes."""
    from sklearn.datasets import load_digits

    out = tmp_path_factory.mktemp("routed")
    settings = {
        "tasks": [3, 2, 2, 2],
        "class_order": list(range(9)),
        "steps": 150,
        "device": "cpu",
        "precision": "fp32",
    }
    cilbench.run(
        "quickstart", strategy="routed", budget="150KiB", out=out, save_model=True, progress=False, **settings
    )
    images, labels = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(labels < 9))[:300]
    inputs = normalize(torch.tensor(images[rows] * 255 / 16).view(-1, 1, 8, 8))
    return lambda: (
        cilbench.load_model(next(out.glob("*.safetensors")), device="cpu"),
        inputs,
        torch.tensor(labels[rows]),
    )


@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_each_image_enters_exactly_top_k_routes(load_routed_model, top_k):
    model, inputs, _ = load_routed_model()
    network, entered = model.strategy.network.eval(), []
    for route in network.branches:
        route.register_forward_pre_hook(lambda route, feature_maps: entered.append(len(feature_maps[0])))
    scores = network(inputs, top_k)
    visits = torch.stack([part.isfinite().all(1) for part in scores.split([3, 2, 2, 2], dim=1)])
    assert visits.sum(0).tolist() == [top_k] * 300 and entered == visits.sum(1).tolist()
    skipping = inputs[~visits[0]]
    before = network(skipping, top_k)
    for parameter in network.branches[0].parameters():
        parameter.data.fill_(torch.nan)
    assert len(skipping) and network(skipping, top_k).equal(before)


def test_all_routes_give_the_soft_output(load_routed_model):
    model, inputs, _ = load_routed_model()
    network = model.strategy.network.eval()
    soft, _ = network.compute_training_logits(inputs)
    torch.testing.assert_close(network(inputs, 4), soft)
    # Fewer routes only renormalize the router's part.
    gaps = (network(inputs, 3) - soft).nan_to_num(neginf=torch.nan)
    assert (gaps - gaps.nanmean(1, keepdim=True)).nan_to_num().abs().max() < 1e-4


def test_routing_is_far_above_chance_and_a_permuted_router_collapses(load_routed_model):
    model, inputs, labels = load_routed_model()
    network, points = model.strategy.network.eval(), model.record.tasks[-1].operating_points
    by_top_k = {point.settings.get("top_k"): point for point in points}
    assert by_top_k[1].task_choice_accuracy > 70
    assert by_top_k[4].macs - by_top_k[1].macs == pytest.approx(
        3 * (by_top_k[2].macs - by_top_k[1].macs), rel=0.01
    )
    pool_by_route = network.pool_by_route
    network.pool_by_route = lambda logits: pool_by_route(logits).roll(1, dims=1)
    assert (network(inputs, 1).argmax(1) == labels).float().mean() < 0.15


def test_the_tree_head_by_hand():
    strategy, task = make_strategy_at_task(
        get_builtin_strategies()["routed-head"], 2, "small2", options={"top_k": 1}
    )
    head = strategy.network.eval().head
    for layer, odds in zip((head, *head.leaves), ((1.0, 3), (1.0, 1), (1.0, 4)), strict=True):
        layer.weight.data.zero_()
        layer.bias.data = torch.tensor(odds).log()
    inputs = normalize(task.images[:1])
    torch.testing.assert_close(
        strategy.network(inputs).exp()[0], torch.tensor([1 / 8, 1 / 8, 3 / 20, 12 / 20])
    )
    head.leaves[0].weight.data.fill_(torch.nan)
    torch.testing.assert_close(strategy.predict(inputs).exp()[0], torch.tensor([0, 0, 1 / 5, 4 / 5]))


def test_bayesian_search_beats_random_search_on_a_known_optimum():
    def objective(width, groups):
        return -abs(width - 24) / 8 - sum(abs(np.log2(groups) - [0, 1, 2, 2, 3]))

    found = {
        method: np.mean(
            [maximize_objective(objective, [8, 16, 24, 32, 40], 5, 40, method, seed) for seed in range(6)]
        )
        for method in ("bayesian", "random")
    }
    assert found["random"] + 0.5 < found["bayesian"] <= 0


def test_the_search_stays_in_the_first_task_and_the_budget(cli, tmp_path):
    selectors = "quickstart --budget 40KiB --set steps=5 --set class_order=[5,3,8,1,0,2,4,6,7,9]"
    code, output, _ = cli(f"search {selectors} --trials 4")
    runs = cilbench.load(tmp_path / "results/quickstart-search")
    assert code == 0 and all(f"Best of {method}" in output for method in ("bayesian", "random", "narrowing"))
    assert {(*run.class_order, run.protocol["validation"]) for run in runs.itertuples()} == {
        (5, 3, 8, 1, 0.1)
    }
    for backbone in runs.backbone:
        assert cilbench.plan("quickstart", strategy="replay", budget="40KiB", backbone=backbone).fits.all()
    assert cli("search quickstart")[0] == cli(f"search {selectors} --trials 0")[0] == 2


def test_the_ensembles_curve_lies_below_random_choice():
    torch.manual_seed(0)

    def make_predictions(count):
        """The cheap predictor is confident and right on easy inputs, and guesses on hard ones."""
        labels, is_hard = torch.randint(4, (count,)), torch.rand(count, 1) < 0.3
        confident = (5 * F.one_hot(labels, 4) + torch.randn(count, 4)).softmax(1)
        return labels, torch.where(is_hard, torch.randn(count, 4).softmax(1), confident), confident

    task, router = make_noise_task(0, "small2", Hardware.choose("cpu"), count=200), GainRouter()
    labels, cheap, expensive = make_predictions(200)
    router.fit(task, task.images, labels, cheap=cheap, expensive=expensive)
    labels, cheap, expensive = make_predictions(2000)

    def compute_error_rate(scores):
        return (scores.argmax(1) != labels).float().mean().item()

    for price in (0.1, 0.2, 0.3):
        routed_counts = []
        scores = router.route(cheap, lambda rows: routed_counts.append(len(rows)) or expensive[rows], price)  # noqa: B023
        # The router's own work is counted as a twentieth of the expensive predictor's.
        cost = routed_counts[0] / 2000 + 0.05
        assert (
            cost < 0.6
            and compute_error_rate(scores)
            < (1 - cost) * compute_error_rate(cheap) + cost * compute_error_rate(expensive) - 0.05
        )


def test_the_ensemble_computes_ten_views_only_when_the_router_selects_them(run):
    points = {
        point["settings"].get("price"): point["macs"]
        for point in run("routed-ensemble").tasks[0][-1]["operating_points"]
    }
    assert (
        points[0] == pytest.approx(10 * points[100], rel=0.001) and points[100] <= points[None] <= points[0]
    )
    for allow_flips in (False, True):
        assert (
            len({view.numpy().tobytes() for view in make_extra_views(torch.randn(1, 1, 8, 8), allow_flips)})
            == 9
        )
