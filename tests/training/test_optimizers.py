"""Optimizers and learning-rate schedules."""

import pytest
import torch

from cilbench.runtime.device import Hardware
from cilbench.training.optimizers import MuonSGD, make_optimizer, orthogonalize
from cilbench.training.recipes import make_fast_recipe, make_paper_recipe


def test_published_schedules():
    def get_lr_factors(phase, *epochs):
        factors = phase.compute_lr_factors(10 * phase.length, 10)
        return [factors[10 * epoch] for epoch in epochs]

    assert get_lr_factors(make_paper_recipe("der").initial_phase, 59, 60, 120, 170) == pytest.approx(
        [1, 0.1, 0.01, 0.001]
    )
    assert get_lr_factors(make_paper_recipe("icarl").incremental_phase, 79, 80, 169) == pytest.approx(
        [1, 0.1, 0.01]
    )
    assert get_lr_factors(
        make_paper_recipe("icarl").incremental_phase.with_length(17, "epochs"), 7, 8, 12
    ) == pytest.approx([1, 0.1, 0.01])
    assert get_lr_factors(make_paper_recipe("finetune").initial_phase, 0, 100) == pytest.approx([1, 0.5])


def test_the_paper_optimizer_is_sgd_with_momentum():
    weight = torch.nn.Parameter(torch.ones(1, 1, 1, 1))
    optimizer = MuonSGD([weight], make_paper_recipe("icarl").incremental_phase, torch.float32)
    for _ in range(2):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    first = 1 - 0.1 * 1.0002
    assert weight.item() == pytest.approx(first - 0.1 * (0.9 * 1.0002 + 1 + 2e-4 * first))


@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_muon_equalizes_singular_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = left.T @ orthogonalize(left @ torch.diag(torch.tensor([10.0, 3, 0.5])) @ right) @ right.T
    torch.testing.assert_close(result, result.diag().diag(), atol=1e-4, rtol=0)
    assert ((result.diag() - 1).abs() < 0.35).all()


def test_muon_decays_convolutions_in_proportion_to_the_weight_decay():
    weight = torch.nn.Parameter(torch.ones(1, 1, 1, 1))
    weight.grad = torch.zeros_like(weight)
    MuonSGD([weight], make_fast_recipe().initial_phase, torch.float32).step()
    assert 1 - weight.item() == pytest.approx(0.02 * 0.02, rel=1e-3)


@pytest.mark.parametrize(("name", "expected"), [("adam", 1 - 1e-3), ("adamw", 1 - 1e-3 - 1e-3 * 5e-4)])
def test_adam_takes_a_first_step_of_its_learning_rate(name, expected):
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))
    weight.grad = torch.full_like(weight, 7)
    make_optimizer(
        [weight], make_fast_recipe().initial_phase.with_optimizer(name), Hardware.choose("cpu")
    ).step()
    assert weight.item() == pytest.approx(expected, abs=1e-9)


def test_the_optimizer_keys_change_the_run_and_its_table(run):
    settings = [{}, {"optimizer": "sgd"}, {"optimizer": "adam"}, {"optimizer": "adamw", "weight_decay": 0.5}]
    rows = [run(tasks=[3], **changes).iloc[0] for changes in [*settings, {"weight_decay": 0.1}]]
    assert (
        len({row.tasks[0]["logs"]["loss"][-1][1] for row in rows})
        == len({row.protocol_id for row in rows})
        == 5
    )
