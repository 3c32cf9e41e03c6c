"""Training exits together with their host, for any host loss."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.strategies.exits.classifiers import ImitatingClassifier
from cilbench.strategies.exits.side_exits import SideExits, get_tapped_blocks
from cilbench.training.batch import Batch
from cilbench.training.fit_spec import TrainerCallback
from cilbench.training.losses import compute_distillation_loss

TEMPERATURE = 2.0


def compute_depth_weights(exit_count: int) -> list[float]:
    """Return DeeCap's loss weights for `exit_count` exits: proportional to the depth, with a sum of 1."""
    return [2 * depth / (exit_count * (exit_count + 1)) for depth in range(1, exit_count + 1)]


@dataclass(frozen=True, kw_only=True)
class ExitLoss:
    """Cross-entropy at each of `exits`, and distillation if the host's loss calls `teacher`."""

    exits: SideExits
    network: Any
    teacher: nn.Module | None
    adjust_logits: Callable[[Tensor, Batch], Tensor]
    """The host's method of that name."""
    exit_weights: Sequence[float]
    imitation_weight: float

    def add_to(self, host_loss: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
        """Return a loss function that adds the exits' loss to `host_loss`, reusing its forward pass."""

        def compute_loss(batch: Batch) -> Tensor:
            inputs: dict[Any, Any] = {}
            outputs: dict[Any, Tensor] = {}

            def record_call(key: Any, module: nn.Module, arguments: Any, output: Tensor) -> None:
                inputs.setdefault(key, arguments)
                outputs.setdefault(key, output)

            blocks = get_tapped_blocks(self.network)
            modules: dict[Any, Any] = {tap: blocks[tap - 1] for tap in self.exits.taps}
            with ExitStack() as hooks:
                for key, module in (modules | {"head": self.network.head, "teacher": self.teacher}).items():
                    if module is not None:
                        hooks.enter_context(module.register_forward_hook(partial(record_call, key)))
                loss = host_loss(batch)
            feature_maps = [outputs[tap] for tap in self.exits.taps]
            return loss + self._compute(batch, feature_maps, inputs["head"][0], outputs.get("teacher"))

        return compute_loss

    def _compute(
        self, batch: Batch, feature_maps: list[Tensor], features: Tensor, teacher_logits: Tensor | None
    ) -> Tensor:
        def compute_cross_entropy(logits: Tensor) -> Tensor:
            return F.cross_entropy(self.adjust_logits(logits, batch), batch.labels)

        classifier, losses = self.exits.classifier, []
        states = [branch(tapped) for branch, tapped in zip(self.exits.branches, feature_maps, strict=True)]
        for index, weight in enumerate(self.exit_weights):
            logits = classifier(states[: index + 1])
            losses.append(weight * compute_cross_entropy(logits))
            if teacher_logits is not None:
                losses.append(weight * compute_distillation_loss(logits, teacher_logits, TEMPERATURE))
        if isinstance(classifier, ImitatingClassifier):
            # The deepest state must classify too, or it could be a constant, which is easy to imitate.
            deepest = classifier.deepest(features.detach())
            losses.append(self.exit_weights[-1] * compute_cross_entropy(classifier.head(deepest)))
            losses.append(self.imitation_weight * classifier.compute_imitation_loss([*states, deepest]))
        return torch.stack(losses).sum()


class RandomFreezing(TrainerCallback):
    """At each step, freezes each of `blocks` with a probability from 1 for the first to 0 for the last.

    A frozen block has no gradient, so the optimizer applies no momentum or weight decay to it.
    """

    supports_cuda_graph = False

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.block_parameters = [parameters for block in blocks if (parameters := list(block.parameters()))]
        self.probabilities = torch.linspace(0, 1, len(self.block_parameters)).flip(0)

    def after_backward(self) -> None:
        draws = self.probabilities.bernoulli().tolist()
        for parameters, is_frozen in zip(self.block_parameters, draws, strict=True):
            for parameter in parameters if is_frozen else ():
                parameter.grad = None
