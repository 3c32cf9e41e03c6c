"""Local models (LIME): a network's outputs near some images, as linear functions of the visible patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cilbench.runtime.macs import MacCountingMode, add_macs, suspend_counting
from cilbench.training.augmentation import normalize
from cilbench.training.losses import MASKED_LOGIT
from cilbench.training.task import Task

GRID_SIZE, MASK_COUNT = 4, 64
MIN_VISIBLE_FRACTION, KERNEL_WIDTH, RIDGE_PENALTY = 0.4, 0.5, 1e-3


@dataclass(frozen=True, kw_only=True)
class AnchorBatch:
    """N masked images, with the local models' predictions for them."""

    images: Tensor
    """Normalized floats, (N, channels, height, width)."""
    targets: Tensor
    """Probabilities, (N, classes + 1). The last column stands for all other classes."""


def draw_patch_masks(device: torch.device) -> Tensor:
    """Return random masks, (masks, patches), on `device`. 1 is a visible patch, and mask 0 hides nothing."""
    visible_fractions = torch.linspace(1, MIN_VISIBLE_FRACTION, MASK_COUNT, device=device)[:, None]
    return (torch.rand(MASK_COUNT, GRID_SIZE**2, device=device) < visible_fractions).float()


def _mask_patches(images: Tensor, patch_masks: Tensor) -> Tensor:
    """Hidden patches of the normalized `images` become 0, which is the mean color."""
    return images * F.interpolate(patch_masks.view(-1, 1, GRID_SIZE, GRID_SIZE), images.shape[2:])


def fit_ridge_regression(patch_masks: Tensor, outputs: Tensor) -> Tensor:
    """Return coefficients, (images, 1 + patches, classes), for `outputs`, (images, masks, classes).

    `patch_masks` has shape (masks, patches). A mask that hides fewer patches has a larger weight.
    """
    design = F.pad(patch_masks, (1, 0), value=1).double()
    weighted = design.T * torch.exp(-(((1 - patch_masks.mean(1)) / KERNEL_WIDTH) ** 2))
    gram = weighted @ design + RIDGE_PENALTY * torch.eye(len(weighted), device=design.device)
    return (torch.linalg.solve(gram.cpu(), weighted.cpu()).float().to(outputs.device)) @ outputs


class LocalModels:
    """One linear model for each of the uint8 `images`, fitted to `compute_logits` under `patch_masks`.

    A model predicts the probabilities of `classes`. They are not normalized again, since the remainder is
    the probability of any other class.
    """

    def __init__(
        self,
        *,
        task: Task,
        compute_logits: Callable[[Tensor], Tensor],
        images: Tensor,
        classes: Sequence[int],
        patch_masks: Tensor,
    ) -> None:
        self.images, self.patch_masks = images, patch_masks

        def compute_probabilities(inputs: Tensor, mask: Tensor) -> Tensor:
            return compute_logits(_mask_patches(inputs, mask)).softmax(1)[:, list(classes)]

        def apply_every_mask(inputs: Tensor) -> Tensor:
            # Counting is slow, and every mask has the MACs of the first.
            with MacCountingMode() as mode:
                first = compute_probabilities(inputs, patch_masks[0])
            with suspend_counting():
                others = [compute_probabilities(inputs, mask) for mask in patch_masks[1:]]
            add_macs(mode.macs * len(others))
            return torch.stack([first, *others], dim=1)

        outputs = task.infer(apply_every_mask, images)
        self.coefficients = fit_ridge_regression(patch_masks, outputs)

    def draw_batch(self, indices: Tensor) -> AnchorBatch:
        """Return the images at `indices`, (N,), each under a random mask."""
        masks = self.patch_masks[torch.randint_like(indices, len(self.patch_masks))]
        predicted = (
            (F.pad(masks, (1, 0), value=1)[:, :, None] * self.coefficients[indices]).sum(1).clamp(min=0)
        )
        targets = torch.cat([predicted, (1 - predicted.sum(1, keepdim=True)).clamp(min=0)], dim=1)
        return AnchorBatch(
            images=_mask_patches(normalize(self.images[indices]), masks),
            targets=targets / targets.sum(1, keepdim=True),
        )


def compute_local_loss(logits: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of `logits`, (N, all classes), against the anchors' `targets` for `classes`.

    The paper has a squared error, which gives a heavily masked network no gradient.
    """
    other_logits = logits.index_fill(1, classes, MASKED_LOGIT).logsumexp(1, keepdim=True)
    return F.cross_entropy(torch.cat([logits[:, classes], other_logits], dim=1), targets)
