"""Training batches, drawn through an index table on the device."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cilbench.training.augmentation import augment, normalize
from cilbench.training.batch import Batch
from cilbench.training.fit_spec import FitSpec
from cilbench.training.losses import MASKED_LOGIT
from cilbench.training.recipes import Phase, Recipe


@dataclass(frozen=True, kw_only=True)
class EpochLayout:
    """The size of each batch of an epoch."""

    batch_sizes: list[int]
    replay_count: int | None = None
    """The number of exemplars in each batch, or None if they are shuffled together with the new images."""

    def count_steps(self, phase: Phase) -> int:
        """Return the number of optimizer steps in `phase`."""
        return phase.length * (len(self.batch_sizes) if phase.unit == "epochs" else 1)


def plan_epoch(
    recipe: Recipe,
    *,
    new_count: int,
    replay_count: int,
    old_class_fraction: float,
    has_whole_task: bool = True,
) -> EpochLayout:
    """Return the batches of `recipe` for `new_count` new images and `replay_count` exemplars.

    Exemplars are drawn more often only up to `old_class_fraction`, the earlier tasks' part of all classes
    or domains, so balanced data stays balanced. For the same reason, `recipe.replay_batch_size` applies only
    to a phase that `has_whole_task`, and not to one on a small selection of the new images.
    """
    has_both = new_count > 0 and replay_count > 0
    if has_both and has_whole_task and recipe.replay_batch_size:
        sizes = [size + recipe.replay_batch_size for size in _split_into_batches(new_count, recipe)]
        return EpochLayout(batch_sizes=sizes, replay_count=recipe.replay_batch_size)
    sizes = _split_into_batches(new_count + replay_count, recipe)
    target_count = round(min(recipe.replay_fraction, old_class_fraction) * sizes[-1])
    is_scarce = has_both and target_count > sizes[-1] * replay_count / (new_count + replay_count)
    return EpochLayout(batch_sizes=sizes, replay_count=target_count if is_scarce else None)


def _split_into_batches(image_count: int, recipe: Recipe) -> list[int]:
    full_count, remainder = divmod(image_count, recipe.batch_size)
    keeps_remainder = remainder and not (full_count and recipe.drop_last)
    return [recipe.batch_size] * full_count + ([remainder] if keeps_remainder else [])


@dataclass(frozen=True, kw_only=True)
class _Pool:
    """Images that are drawn equally often, and the slots of an epoch that they fill."""

    indices: Tensor
    slots: Tensor

    def draw(self, generator: torch.Generator | None) -> Tensor:
        size, device = len(self.indices), self.indices.device
        if len(self.slots) <= size:
            order = torch.randperm(size, device=device, generator=generator)
        else:
            repeats = -(-len(self.slots) // size)
            order = torch.rand(repeats, size, device=device, generator=generator).argsort(1).flatten()
        return self.indices[order[: len(self.slots)]]


class BatchSampler:
    """Draws the batches of the phase `spec` with the batch sizes and augmentation of `recipe`.

    The read offsets are a device tensor, so that a CUDA graph of `draw_batch` advances by itself.
    """

    def __init__(self, spec: FitSpec, recipe: Recipe) -> None:
        self.spec, self.augmentation = spec, recipe.augmentation
        self.has_read_log_prior = False
        device = spec.labels.device
        indices = torch.arange(len(spec.labels), device=device) if spec.indices is None else spec.indices
        is_replay = spec.find_replay_rows(spec.labels[indices], indices)
        replay_indices, new_indices = indices[is_replay], indices[~is_replay]
        layout = plan_epoch(
            recipe,
            new_count=len(new_indices),
            replay_count=len(replay_indices),
            old_class_fraction=spec.old_fraction or spec.old_classes / spec.classes,
            has_whole_task=2 * len(new_indices) > spec.task_image_count,
        )
        self.batch_sizes, self.step_count = layout.batch_sizes, layout.count_steps(spec.phase)
        slots = torch.arange(sum(self.batch_sizes), device=device)
        if layout.replay_count is None:
            self._pools = [_Pool(indices=indices, slots=slots)]
        else:
            is_replay_slot = slots % self.batch_sizes[0] < layout.replay_count
            self._pools = [
                _Pool(indices=replay_indices, slots=slots[is_replay_slot]),
                _Pool(indices=new_indices, slots=slots[~is_replay_slot]),
            ]
        self._epoch_indices = torch.empty_like(slots)
        self._read_offsets = torch.arange(self.batch_sizes[0], device=device)

    @property
    def steps_per_epoch(self) -> int:
        return len(self.batch_sizes)

    def count_sampled_images(self) -> int:
        """Return the number of images that the whole phase draws."""
        epoch_count, step_count = divmod(self.step_count, self.steps_per_epoch)
        return epoch_count * sum(self.batch_sizes) + sum(self.batch_sizes[:step_count])

    def prepare_step(self, step: int, generator: torch.Generator | None = None) -> int:
        """Shuffle with `generator` if `step` starts an epoch, and return the batch size of `step`."""
        if step % self.steps_per_epoch == 0:
            for pool in self._pools:
                self._epoch_indices.index_copy_(0, pool.slots, pool.draw(generator))
            torch.arange(len(self._read_offsets), out=self._read_offsets)
        return self.batch_sizes[step % self.steps_per_epoch]

    def draw_batch(self, size: int) -> Batch:
        """Return the next `size` images of the epoch."""
        spec, indices = self.spec, self._epoch_indices[self._read_offsets[:size]]
        self._read_offsets += size
        if size == 1:
            # BatchNorm refuses one value per channel, which a single image can be pooled to.
            indices = indices.repeat(2)
        if spec.has_images:
            # This order of dimensions keeps the channels-last memory format.
            raw_images = spec.images.permute(0, 2, 3, 1).index_select(0, indices).permute(0, 3, 1, 2)
        else:
            raw_images = spec.images[indices]
        fields = {name: values[indices] for name, values in spec.fields.items()}
        return self.make_batch(raw_images, spec.labels[indices], indices, fields)

    def make_batch(
        self, raw_images: Tensor, labels: Tensor, indices: Tensor, fields: dict[str, Tensor]
    ) -> Batch:
        """Return the batch of `raw_images`, which are augmented and normalized if they are images."""
        return Batch(
            images=normalize(augment(raw_images, self.augmentation)) if self.spec.has_images else raw_images,
            labels=labels,
            indices=indices,
            raw_images=raw_images,
            is_replay=self.spec.find_replay_rows(labels, indices),
            fields=fields,
            _get_log_prior=self._get_log_prior,
        )

    def _get_log_prior(self) -> Tensor:
        self.has_read_log_prior = True
        return self._log_prior

    @cached_property
    def _log_prior(self) -> Tensor:
        """Computed on demand, since a phase's labels need not be class indices."""
        labels, slot_count = self.spec.labels, sum(self.batch_sizes)
        probabilities = torch.zeros(self.spec.classes, device=labels.device)
        for pool in self._pools:
            counts = labels[pool.indices].bincount(minlength=self.spec.classes)
            probabilities += counts / len(pool.indices) * (len(pool.slots) / slot_count)
        return probabilities.log().clamp(min=MASKED_LOGIT)
