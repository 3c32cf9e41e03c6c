"""Losses that several strategies share."""

import torch.nn.functional as F
from torch import Tensor

MASKED_LOGIT = -1e4  # A logit whose probability is 0, and which unlike infinity can be multiplied by 0.


def compute_distillation_loss(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Cross-entropy from the teacher's softened output, over its classes. It has no T^2 factor."""
    targets = F.softmax(teacher_logits / temperature, dim=1)
    return F.cross_entropy(logits[:, : targets.shape[1]] / temperature, targets)


def compute_log_prior(labels: Tensor, classes: int) -> Tensor:
    """Added to logits, it balances cross-entropy (Menon et al., 2021). A class with no images drops out."""
    counts = labels.bincount(minlength=classes)
    return (counts / counts.max()).log().clamp(min=MASKED_LOGIT)
