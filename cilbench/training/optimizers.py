"""The recipes' optimizers, and the learning-rate schedule of a phase."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from cilbench.runtime.device import Hardware
from cilbench.training.recipes import Phase

MOMENTUM = 0.9
# Muon's decay is decoupled and its updates have unit norm, so it needs a larger coefficient than SGD.
MUON_WEIGHT_DECAY_FACTOR = 40
NEWTON_SCHULZ_ITERATIONS = 3
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_SGD_SETTINGS = "lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize", "fused"


def make_optimizer(
    parameters: Sequence[nn.Parameter], phase: Phase, hardware: Hardware
) -> torch.optim.Optimizer:
    """Return the optimizer that `phase` names, for `parameters` on `hardware`."""
    if phase.optimizer in ("sgd", "muon"):
        return MuonSGD(parameters, phase, hardware.dtype)
    optimizer_class = torch.optim.Adam if phase.optimizer == "adam" else torch.optim.AdamW
    return optimizer_class(
        parameters,
        phase.learning_rate,
        weight_decay=phase.weight_decay,
        fused=True,
        capturable=hardware.cuda_graphs,
    )


class MuonSGD(torch.optim.SGD):
    """Fused SGD, with Muon (Jordan et al., 2024) for convolution weights if `phase` asks for it.

    torch's own Muon takes matrices only, and computes in bf16 even where that is emulated. Here `dtype`
    is the type of the orthogonalization.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], phase: Phase, dtype: torch.dtype) -> None:
        uses_muon = phase.optimizer == "muon"
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in parameters if not uses_muon or parameter.ndim != 4]},
            {
                "params": [parameter for parameter in parameters if uses_muon and parameter.ndim == 4],
                "lr": phase.muon_lr,
                "weight_decay": MUON_WEIGHT_DECAY_FACTOR * phase.weight_decay,
            },
        ]
        super().__init__(
            groups,
            lr=phase.learning_rate,
            momentum=MOMENTUM,
            weight_decay=phase.weight_decay,
            nesterov=uses_muon,
            fused=True,
        )
        self.dtype = dtype
        # The fused step fails if only some parameters have a buffer, as when one had no gradient so far.
        for parameter in parameters:
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        sgd_group, muon_group = self.param_groups
        if parameters := [parameter for parameter in sgd_group["params"] if parameter.grad is not None]:
            sgd(
                parameters,
                [parameter.grad for parameter in parameters],
                [self.state[parameter]["momentum_buffer"] for parameter in parameters],
                **{name: sgd_group[name] for name in _SGD_SETTINGS},
            )
        for weight in muon_group["params"]:
            if weight.grad is not None:
                self._apply_muon(weight, weight.grad, muon_group["lr"], muon_group["weight_decay"])

    def _apply_muon(self, weight: Tensor, gradient: Tensor, lr: Tensor | float, weight_decay: float) -> None:
        velocity = self.state[weight]["momentum_buffer"].lerp_(gradient, 1 - MOMENTUM)
        # In this order of dimensions, a channels-last weight flattens without a copy.
        update = gradient.lerp(velocity, MOMENTUM).permute(0, 2, 3, 1)
        direction = orthogonalize(update.flatten(1).to(self.dtype)).reshape(update.shape)
        weight.sub_(direction.permute(0, 3, 1, 2).add(weight, alpha=weight_decay).mul_(lr))


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values pushed towards 1 by Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


class LearningRateTable:
    """The learning rate of each of the optimizer's groups at each step, as a tensor on `device`.

    `factors` has one multiplier of the groups' initial rates for each step.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, factors: Sequence[float], device: torch.device
    ) -> None:
        self._groups = list(optimizer.param_groups)
        initial_rates = torch.tensor([float(group["lr"]) for group in self._groups], dtype=torch.float64)
        rates = torch.tensor(factors, dtype=torch.float64).outer(initial_rates)
        self.is_on_device = all(group.get("fused") for group in self._groups)
        """False for an optimizer that needs its rates as Python numbers."""
        self._host_rates = iter(() if self.is_on_device else rates.tolist())
        # The fused GPU kernels take a float32 rate, and the CPU kernels a double.
        self._rates = rates if device.type == "cpu" else rates.float().to(device)

    def set_rates(self, step_index: Tensor) -> None:
        """Give each group its rate at `step_index`, a device tensor of shape (1,). Call it once a step."""
        rates = self._rates.index_select(0, step_index)[0] if self.is_on_device else next(self._host_rates)
        for group, rate in zip(self._groups, rates, strict=True):
            group["lr"] = rate
