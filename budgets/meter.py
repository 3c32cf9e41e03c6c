"""The meter serializes an object graph and bills it in one pass, so that everything stored is billed."""

import io
import pickle
import types
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from . import quantization
from .ledger import Category, Entry
from .pretrained_weights import PretrainedWeights
from .snapshot import Snapshot, copy_block, rebuild_array, rebuild_pretrained, rebuild_tensor, rebuild_weights

NUMBER_BYTES = 8
# Configuration is free up to these limits. Anything larger could be data.
MAX_SETTINGS = 64
MAX_NAME_LENGTH = 64
MAX_SHAPE_LENGTH = 8
MAX_FREE_KEYS = 128
"""The number of distinct string keys in one attribute that count as names and not as data."""

_CONTAINERS = (list, tuple, set, frozenset)
_ATOMS = (bool, int, float, str, bytes, bytearray, pickle.PickleBuffer)


class UnstorableError(Exception):
    """Part of a strategy's state cannot be billed, or cannot be restored unchanged."""


def measure(
    attributes: Mapping[str, Any],
    categories: Iterable[tuple[Tensor, Category]] = (),
    owner: object = None,
    weight_type: str = "fp32",
    *,
    pretrained: PretrainedWeights | None = None,
    encodes_pretrained: bool = True,
) -> Snapshot:
    """Store and bill `attributes`. Memory that several of them reach is billed to the first.

    Args:
        attributes: The values to store, by the names that the ledger gives them.
        categories: The ledger category of known tensors. Everything else is `Category.OTHER`.
        owner: The object that has these attributes. References to it are kept as references.
        weight_type: The encoding of weights: fp32, fp16 or int8.
        pretrained: The checkpoint whose unchanged tensors are stored as references, as `Category.PRETRAINED`.
        encodes_pretrained: Whether `weight_type` applies to those tensors too, which makes them copies.

    Raises:
        UnstorableError: If an attribute cannot be serialized without loss.
    """
    stream = io.BytesIO()
    meter = _Meter(
        stream,
        snapshot=Snapshot(names=list(attributes)),
        categories=categories,
        owner=owner,
        weight_type=weight_type,
        pretrained=pretrained,
        encodes_pretrained=encodes_pretrained,
    )
    settings = _find_settings(attributes)
    for name, value in attributes.items():
        meter.attribute = name
        try:
            if len(attributes) > MAX_FREE_KEYS and "." not in name and ":" not in name:
                meter.bill_atoms([name])
            if name not in settings:
                meter.bill_atoms([value])
            meter.dump(value)
        except Exception as error:
            raise UnstorableError(
                f"attribute {name!r} cannot be stored between tasks: {error}. "
                "Keep it in task.scratch, or rebuild it in before_task."
            ) from error
    meter.snapshot.pickles = stream.getvalue()
    meter.snapshot.ledger = [
        Entry(attribute=name, kind=category, bytes=size)
        for (name, category), size in meter.bills.items()
        if size
    ]
    return meter.snapshot


def _is_name(value: object) -> bool:
    return isinstance(value, str) and len(value) <= MAX_NAME_LENGTH


def is_setting(value: object) -> bool:
    """Return whether `value` is a single number or a short string, which is free as configuration."""
    return _is_name(value) or (isinstance(value, int | float) and _count_atom_bytes(value) <= NUMBER_BYTES)


def _find_settings(attributes: Mapping[str, Any]) -> set[str]:
    names = {name for name, value in attributes.items() if is_setting(value)}
    return names if len(names) <= MAX_SETTINGS else set()


def _count_atom_bytes(value: Any) -> int:
    if isinstance(value, bool):
        return 1
    if isinstance(value, int):
        return max(NUMBER_BYTES, -(-value.bit_length() // 8))
    if isinstance(value, float):
        return NUMBER_BYTES
    return len(value.encode(errors="surrogatepass")) if isinstance(value, str) else memoryview(value).nbytes


def _view_storage(tensor: Tensor) -> Tensor:
    """Return the whole storage that `tensor` keeps alive, as a one-dimensional uint8 tensor."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _get_address(block: Tensor) -> tuple[torch.device, int, int]:
    return block.device, block.data_ptr(), block.nbytes


def _is_from_timm(value: object) -> bool:
    return type(value).__module__.startswith("timm.")


@dataclass
class _Reference:
    text: str


@dataclass
class _Allocation:
    """One storage. Each is restored as its own copy of a block, although two may share that block."""

    block: _Reference

    def __reduce__(self) -> tuple:
        return copy_block, (self.block,)


class _Meter(cloudpickle.Pickler):
    def __init__(
        self,
        stream: io.BytesIO,
        *,
        snapshot: Snapshot,
        categories: Iterable[tuple[Tensor, Category]],
        owner: object,
        weight_type: str,
        pretrained: PretrainedWeights | None,
        encodes_pretrained: bool,
    ) -> None:
        super().__init__(stream, protocol=5)
        self.snapshot, self.owner, self.weight_type = snapshot, owner, weight_type
        self.pretrained, self.encodes_pretrained = pretrained, encodes_pretrained
        # Only a backbone's own tensors are compared, since a new layer's zeros may equal a pretrained bias.
        self.backbone_tensors: set[int] = set()
        self.reference_holders: dict[str, str] = {}  # The first attribute that refers to each tensor.
        # A category covers a tensor's own bytes only, not the rest of a view's storage.
        self.categories = {_get_address(tensor): category for tensor, category in categories}
        self.attribute = ""
        self.bills: Counter[tuple[str, Category]] = Counter()
        self.visited: dict[int, object] = {}  # Holding the objects keeps their ids unique.
        self.allocations: dict[tuple, tuple[_Allocation, Tensor]] = {}
        self.string_keys: defaultdict[str, set[str]] = defaultdict(set)
        self.member_names: set[str] = set()  # Of the parameters, buffers and children of modules.
        self.module_tensors: set[int] = set()
        self.module_blocks: defaultdict[tuple, list[tuple[str, int]]] = defaultdict(list)

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is _Reference:
            return value.text
        if value is self.owner and value is not None:
            return "owner"
        if isinstance(value, np.dtype | torch.device | torch.Size) or (
            isinstance(value, Enum) and _is_from_timm(value)
        ):
            return self.add_constant(value).text
        if type(value) is dict and value and self.mark_visited(value):
            self.bill_items(value.items())
        elif type(value) in _CONTAINERS and self.mark_visited(value):
            self.bill_atoms(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.reduce_tensor(value)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self.reduce_array(value)
        if isinstance(value, type | types.FunctionType):
            in_script = value.__module__ == "__main__" and "<" not in value.__qualname__
            return NotImplemented if in_script else super().reducer_override(value)
        if isinstance(value, nn.Module):
            return self.reduce_module(value)
        if type(value) in self.dispatch_table:
            return NotImplemented
        reduced = value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return reduced
        # Deques, ordered dicts and similar containers reduce their contents to iterators.
        parts: list[Any] = [*reduced, None, None, None, None][:6]
        for position, bill in ((3, self.bill_atoms), (4, self.bill_items)):
            if parts[position] is not None:
                contents = list(parts[position])
                bill(contents)
                parts[position] = iter(contents)
        return tuple(parts)

    def mark_visited(self, value: object) -> bool:
        """Record that `value` is billed, and return whether this is its first visit."""
        is_new = id(value) not in self.visited
        self.visited[id(value)] = value
        return is_new

    def bill_atoms(self, values: Iterable[Any]) -> None:
        for value in values:
            # Pickle writes a number at every reference, and a string or buffer once.
            if type(value) in _ATOMS and (isinstance(value, int | float) or self.mark_visited(value)):
                self.bills[self.attribute, Category.OTHER] += _count_atom_bytes(value)

    def bill_items(self, items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in items:
            self.bill_key(key)
            self.bill_atoms([value])

    def bill_key(self, key: Any) -> None:
        if not (_is_name(key) and key.isascii()):
            return self.bill_atoms([key])
        keys = self.string_keys[self.attribute]
        if key in keys or self.member_names.issuperset(key.split(".")):  # Or a key of a state_dict.
            return
        keys.add(key)
        if len(keys) > MAX_FREE_KEYS:
            # Once the keys prove to be data, the first ones are billed too.
            unbilled = keys if len(keys) == MAX_FREE_KEYS + 1 else [key]
            self.bills[self.attribute, Category.OTHER] += sum(map(len, unbilled))

    def add_constant(self, value: object) -> _Reference:
        self.snapshot.constants.append(value)
        return _Reference(f"constant {len(self.snapshot.constants) - 1}")

    def reduce_module(self, module: nn.Module) -> Any:
        self.module_tensors.update(map(id, chain(module._parameters.values(), module._buffers.values())))
        self.member_names.update(module._parameters, module._buffers, module._modules)
        if self.pretrained and (_is_from_timm(module) or hasattr(module, "holds_pretrained_tensors")):
            self.backbone_tensors.update(map(id, chain(module.parameters(), module.buffers())))
        reduced = module.__reduce_ex__(5)
        if isinstance(state := reduced[2], dict):
            self.mark_visited(state)
            self.mark_visited(module._non_persistent_buffers_set)
            settings = _find_settings(state)
            for name, value in state.items():
                if len(state) > MAX_FREE_KEYS:
                    self.bill_key(name)
                is_shape = type(value) in (tuple, list) and len(value) <= MAX_SHAPE_LENGTH
                if is_shape and all(type(size) is int for size in value):
                    self.mark_visited(value)
                elif name not in settings:
                    self.bill_atoms([value])
        return reduced

    def reduce_tensor(self, tensor: Tensor) -> tuple:
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise TypeError("it holds a tensor with a hook, which would be lost")
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            raise TypeError("it holds a tensor that is not a plain dense one")
        is_encoded = self.weight_type != "fp32" and quantization.is_encodable(tensor)
        if not (is_encoded and self.encodes_pretrained) and (name := self.find_pretrained_name(tensor)):
            return self.reduce_pretrained(tensor, name)
        if is_encoded:
            return self.reduce_weights(tensor)
        weights = (tensor.dtype, tensor.shape) if id(tensor) in self.module_tensors else None
        geometry = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        layout = self.add_constant((*geometry, isinstance(tensor, nn.Parameter), tensor.requires_grad))
        return rebuild_tensor, (self.allocate(_view_storage(tensor), weights), layout, vars(tensor))

    def find_pretrained_name(self, tensor: Tensor) -> str | None:
        is_whole_storage = tensor.nbytes == tensor.untyped_storage().nbytes()
        is_candidate = id(tensor) in self.backbone_tensors and is_whole_storage
        return self.pretrained.find_name(tensor) if self.pretrained and is_candidate else None

    def reduce_pretrained(self, tensor: Tensor, name: str) -> tuple:
        self.snapshot.pretrained = self.pretrained
        # As for other weights, a copy in another attribute is free.
        if self.reference_holders.setdefault(name, self.attribute) == self.attribute:
            self.bills[self.attribute, Category.PRETRAINED] += tensor.nbytes
        # An empty block stands for the device, since a checkpoint's reader may move the blocks.
        device_block = self.allocate(tensor.new_empty(0, dtype=torch.uint8), None)
        layout = self.add_constant((tensor.stride(), isinstance(tensor, nn.Parameter), tensor.requires_grad))
        return rebuild_pretrained, (_Reference(f"pretrained {name}"), device_block, layout, vars(tensor))

    def reduce_weights(self, tensor: Tensor) -> tuple:
        block, identity = quantization.encode(tensor, self.weight_type), (self.weight_type, tensor.shape)
        self.categories[_get_address(block)] = self.categories.get(_get_address(tensor), Category.OTHER)
        strides = torch.empty_like(tensor, device="meta").stride()
        layout = self.add_constant((*identity, strides, tensor.requires_grad))
        return rebuild_weights, (self.allocate(block, identity), layout, vars(tensor))

    def reduce_array(self, array: np.ndarray) -> tuple:
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if isinstance(root.base, Tensor):
            memory, start = _view_storage(root.base), root.base.untyped_storage().data_ptr()
        else:
            if not root.flags.forc:
                root = array = root.copy() if array is root else array.copy()
            flat = np.require(root.ravel("K").view(np.uint8), requirements="W")
            memory, start = torch.from_numpy(flat), root.ctypes.data
        offset = array.ctypes.data - start if array.size else 0
        layout = self.add_constant((array.dtype, offset, array.shape, array.strides))
        return rebuild_array, (self.allocate(memory, None), layout)

    def allocate(self, memory: Tensor, weights: tuple | None) -> _Allocation:
        address = _get_address(memory)
        if address not in self.allocations:
            index = self.find_identical_weights(memory, weights) if weights else None
            if index is None:
                index = len(self.snapshot.blocks)
                self.snapshot.blocks.append(memory.clone())
                self.bills[self.attribute, self.categories.get(address, Category.OTHER)] += memory.nbytes
                if weights:
                    self.module_blocks[weights].append((self.attribute, index))
            self.allocations[address] = _Allocation(_Reference(f"block {index}")), memory
        return self.allocations[address][0]

    def find_identical_weights(self, memory: Tensor, weights: tuple) -> int | None:
        """Return the index of an equal block in another attribute's module, so that a copy is free."""
        for attribute, index in self.module_blocks[weights]:
            block = self.snapshot.blocks[index]
            if attribute != self.attribute and block.device == memory.device and block.equal(memory):
                return index
        return None
