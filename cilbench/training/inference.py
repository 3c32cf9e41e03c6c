"""Running a network over many stored images."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cilbench.networks.feature_cache import use_feature_cache
from cilbench.runtime.device import Hardware
from cilbench.runtime.macs import MacCounter
from cilbench.training.augmentation import normalize
from cilbench.training.modes import force_evaluation_mode

# A CPU is fastest while the activations stay in its cache.
_CPU_PIXELS_PER_BATCH = 256 * 32 * 32
_ACCELERATOR_PIXELS_PER_BATCH = 2048 * 32 * 32


@torch.no_grad()
def infer(
    function: Callable[[Tensor], Tensor],
    images: Tensor,
    hardware: Hardware,
    mac_counter: MacCounter | None = None,
) -> Tensor:
    """Apply `function` to the normalized uint8 `images` in batches, in evaluation mode, without gradients.

    Returns the outputs concatenated along the first dimension. `mac_counter` is charged for all of them.
    """
    is_cpu = hardware.device.type == "cpu"
    pixel_limit = _CPU_PIXELS_PER_BATCH if is_cpu else _ACCELERATOR_PIXELS_PER_BATCH
    batches = list(images.split(max(pixel_limit // math.prod(images.shape[2:]), 2)))

    def apply_function(batch: Tensor) -> Tensor:
        inputs = normalize(batch.to(hardware.device))
        with hardware.autocast():
            return function(inputs)

    outputs = []
    with force_evaluation_mode(), use_feature_cache():
        if mac_counter and len(images):
            counted = batches if mac_counter.counts_every_batch else batches[:1]
            with mac_counter.count(len(images) / sum(map(len, counted))):
                outputs = [apply_function(batch) for batch in counted]
        return torch.cat([*outputs, *map(apply_function, batches[len(outputs) :])])
