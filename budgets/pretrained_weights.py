"""A pretrained checkpoint, to whose tensors stored state refers in place of holding copies."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cilbench.errors import InputError
from cilbench.files import get_cache_directory, open_atomic

DIGEST_LENGTH = 12
# That of torch's allocator. The rounding of a CPU kernel can depend on the alignment of its operands.
_ALIGNMENT_BYTES = 64
_HEADER_SIZE_BYTES = 8
_PREFIX_ELEMENTS = 16
_INTEGER_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

TensorLoader = Callable[[str], Tensor]


def get_weights_path(digest: str) -> Path:
    """Return the cache file of the weights whose digest is `digest`."""
    return get_cache_directory("pretrained") / f"{digest}.safetensors"


def compute_weights_digest(content: bytes | memoryview) -> str:
    """Return the digest of a weights file with `content`."""
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def write_weights(tensors: Mapping[str, Tensor]) -> str:
    """Put `tensors` in the cache as a safetensors file with aligned data, and return its digest."""
    content = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
    header_end = _HEADER_SIZE_BYTES + int.from_bytes(content[:_HEADER_SIZE_BYTES], "little")
    header = content[_HEADER_SIZE_BYTES:header_end] + b" " * (-header_end % _ALIGNMENT_BYTES)
    content = len(header).to_bytes(_HEADER_SIZE_BYTES, "little") + header + memoryview(content)[header_end:]
    path = get_weights_path(digest := compute_weights_digest(content))
    if not path.exists() or path.read_bytes() != content:
        with open_atomic(path) as stream:
            stream.write(content)
    return digest


def is_byte_identical(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have the same device, type, shape and bits. `equal` takes -0.0 for 0.0."""
    if (first.device, first.dtype, first.shape) != (second.device, second.dtype, second.shape):
        return False
    integer_type = _INTEGER_TYPES[first.element_size()]
    first, second = first.view(integer_type), second.view(integer_type)
    # torch's comparison is not vectorized on a CPU.
    return np.array_equal(first.numpy(), second.numpy()) if first.is_cpu else first.equal(second)


def _describe_prefix(tensor: Tensor) -> tuple:
    return tensor.dtype, tensor.shape, *tensor.detach().flatten()[:_PREFIX_ELEMENTS].tolist()


class PretrainedWeights:
    """The named CPU `tensors` of a checkpoint, which no strategy is given except as private copies."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._device_copies: dict[tuple[str, torch.device], Tensor] = {}
        self._names_by_prefix: defaultdict[tuple, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            self._names_by_prefix[_describe_prefix(tensor)].append(name)

    def find_name(self, tensor: Tensor) -> str | None:
        """Return the name of a tensor that is byte-identical to `tensor`, or None if there is none."""
        for name in self._names_by_prefix.get(_describe_prefix(tensor), ()):
            if (key := (name, tensor.device)) not in self._device_copies:
                self._device_copies[key] = self._tensors[name].to(tensor.device)
            if is_byte_identical(tensor, self._device_copies[key]):
                return name
        return None

    def make_loader(self) -> TensorLoader:
        """Return a function from a name to a new CPU tensor, which may be modified freely."""
        return lambda name: self._tensors[name].clone()


class MappedWeights(PretrainedWeights):
    """The weights in the cache file at `path`. Copies share its pages until they are modified."""

    def __init__(self, path: Path) -> None:
        self._path = path
        content = np.memmap(path, mode="r").data
        if (digest := compute_weights_digest(content)) != path.stem:
            raise InputError(f"{path} has the digest {digest}, expected {path.stem}; delete the damaged file")
        self._data_start = _HEADER_SIZE_BYTES + int.from_bytes(content[:_HEADER_SIZE_BYTES], "little")
        self._header = json.loads(bytes(content[_HEADER_SIZE_BYTES : self._data_start]))
        super().__init__(safetensors.torch.load_file(path))

    def make_loader(self) -> TensorLoader:
        """Return a function from a name to a new CPU tensor in a copy-on-write mapping of the file."""
        data, loaded_names = np.memmap(self._path, mode="c", offset=self._data_start), set()

        def load_tensor(name: str) -> Tensor:
            start, end = self._header[name]["data_offsets"]
            template = self._tensors[name]
            tensor = torch.from_numpy(data[start:end]).view(template.dtype).view(template.shape)
            if name in loaded_names or start % _ALIGNMENT_BYTES:
                return tensor.clone()
            loaded_names.add(name)
            return tensor

        return load_tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return open_weights, (self._path.stem,)


def open_weights(digest: str) -> PretrainedWeights:
    """Return the cached weights with `digest`. A process verifies the file once."""
    return _open_file(get_weights_path(digest))


_open_file = lru_cache(maxsize=2)(MappedWeights)
