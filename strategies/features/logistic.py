"""Multinomial logistic regression on features."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_ITERATIONS = 40


def fit_logistic_head(
    features: Tensor, labels: Tensor, class_count: int, penalty: float
) -> Callable[[Tensor], Tensor]:
    """Fit a linear classifier by L-BFGS from zero, and return the function from features to its logits.

    Args:
        features: (N, D). They are centered and divided by their overall standard deviation.
        labels: (N,), below `class_count`.
        penalty: The objective is the sum of the cross-entropies plus `penalty / 2` times the squared weights.
    """
    mean = features.mean(0)
    deviation = (features - mean).square().mean().sqrt().clamp(min=torch.finfo(features.dtype).eps)
    inputs = (features - mean) / deviation
    weight = features.new_zeros(class_count, features.shape[1], requires_grad=True)
    bias = features.new_zeros(class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        loss = F.cross_entropy(F.linear(inputs, weight, bias), labels)
        loss = loss + penalty / (2 * len(labels)) * weight.square().sum()
        weight.grad, bias.grad = torch.autograd.grad(loss, [weight, bias])
        return loss.detach()

    optimizer.step(compute_loss)
    return lambda queries: F.linear((queries - mean) / deviation, weight.detach(), bias.detach())
