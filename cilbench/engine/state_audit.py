"""Checking that `predict` reads only the stored state, by tracing the tensors of one call."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from cilbench.budgets.snapshot import Snapshot
from cilbench.engine.evaluation import prepare_for_inference
from cilbench.errors import format_source_location
from cilbench.runtime.device import Hardware
from cilbench.training.augmentation import normalize
from cilbench.training.strategy import Strategy

MAX_CONSTANT_BYTES = 256
"""What one call may read outside the stored state in total, such as a library's normalization vectors."""

_IMAGE_COUNT = 2
# These wrap data from Python or NumPy, which the trace cannot follow.
_LITERAL_OPERATIONS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)


class UnbilledStateError(Exception):
    """`predict` read tensors that are neither stored nor computed from what is stored."""


class _StorageTracer(TorchDispatchMode):
    """Collects the size of each storage that an operation reads, except sources and earlier results."""

    def __init__(self, sources: list[Tensor]) -> None:
        super().__init__()
        self.known = set(map(_get_address, _iterate_storages(sources)))
        self.unknown: dict[tuple[torch.device, int], int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is torch.ops.aten.set_:  # It only points a tensor at a storage.
            return func(*args, **(kwargs or {}))
        # The target of a copy is only written, and may be a storage that no operation allocated.
        inputs = (
            () if func in _LITERAL_OPERATIONS else args[1:] if func is torch.ops.aten.copy_.default else args
        )
        for storage in _iterate_storages([inputs, list((kwargs or {}).values())]):
            if _get_address(storage) not in self.known:
                self.unknown[_get_address(storage)] = storage.nbytes()
        result = func(*args, **(kwargs or {}))
        self.known.update(map(_get_address, _iterate_storages(result)))
        return result


def _iterate_storages(value: Any) -> Iterator[UntypedStorage]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_storages(item)
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        yield value.untyped_storage()


def _get_address(storage: UntypedStorage) -> tuple[torch.device, int]:
    return storage.device, storage.data_ptr()


def audit_prediction(
    *,
    snapshot: Snapshot,
    restore: Callable[[], Strategy],
    image_shape: tuple[int, int, int],
    hardware: Hardware,
) -> None:
    """Restore a strategy, fuse it and predict once, and check where every tensor on the way comes from.

    Args:
        snapshot: The stored state.
        restore: Returns a new copy of the strategy in `snapshot`.
        image_shape: The channels, height and width of the random images that are predicted.

    Raises:
        UnbilledStateError: If over `MAX_CONSTANT_BYTES` derive from neither `snapshot` nor the images.
    """
    images = torch.randint(256, (_IMAGE_COUNT, *image_shape), dtype=torch.uint8, generator=torch.Generator())
    inputs = normalize(images.to(hardware.device, memory_format=torch.channels_last))
    # Encoded exemplars are decoded in other threads, which the tracer does not see. Decoding takes time, so
    # they are added to the sources only if the first pass finds unknown tensors.
    for decodes_exemplars in (False, True):
        tracer = _StorageTracer([inputs, *snapshot.blocks])
        with tracer:
            strategy = prepare_for_inference(restore(), hardware)
        if decodes_exemplars:
            tracer.known.update(map(_get_address, _iterate_storages(strategy.memory.images)))
        with tracer, torch.no_grad(), hardware.autocast():
            strategy.predict(inputs)
        if (unbilled_bytes := sum(tracer.unknown.values())) <= MAX_CONSTANT_BYTES:
            return
    raise UnbilledStateError(
        f"predict{format_source_location(strategy.predict)} depends on {unbilled_bytes:,} bytes of tensors "
        f"that are not in the stored state; expected at most {MAX_CONSTANT_BYTES} bytes of constants. Keep "
        "weights and data on self, where they are billed, and not in a file or an installed library"
    )
