"""An object graph as JSON and named tensors. Unlike a pickle, reading one calls nothing that it names."""

from collections import OrderedDict
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilbench.budgets import quantization
from cilbench.budgets.pretrained_weights import PretrainedWeights
from cilbench.serialization.migrations import migrate_attributes, migrate_type_name

_SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
# These are left out of tensor names, which then equal the keys of a state_dict.
_MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules")


class UnknownTypeError(ValueError):
    """A graph names a class that is not loaded, or that a saved model may not hold."""


class Writer:
    """Turns objects into JSON nodes, and collects their arrays in `tensors` by attribute path.

    Args:
        type_names: The stored name of each class whose instances may be written.
        owner: The object whose attributes are written. References to it are kept as references.
        weight_type: The encoding of weights: fp32, fp16 or int8.
        pretrained: A checkpoint whose tensors are written as their names, without their values.
    """

    def __init__(
        self,
        *,
        type_names: Mapping[type, str],
        owner: object,
        weight_type: str = "fp32",
        pretrained: PretrainedWeights | None = None,
    ) -> None:
        self.type_names, self.owner, self.weight_type = type_names, owner, weight_type
        self.pretrained = pretrained
        self.tensors: dict[str, Tensor] = {}
        self._paths: dict[int, str] = {}
        self._used_paths: set[str] = set()
        self._base_attributes = vars(nn.Module())

    def write(self, value: Any, path: str) -> Any:
        """Return the node for `value`, which is at the attribute path `path`.

        Raises:
            TypeError: If `value` contains something that the format cannot hold.
        """
        cls = type(value)
        if value is None or cls in (bool, int, float, str):
            return value
        if value is self.owner:
            return {"owner": True}
        if isinstance(value, torch.dtype | torch.device):
            return {cls.__name__: str(value).removeprefix("torch.")}
        if isinstance(value, Enum) and cls.__module__ == "timm.layers.format":
            return {"timm_format": value.name}
        if isinstance(value, np.generic):
            return self.write(value.item(), path)
        if cls in _SEQUENCES.values():
            items = [self.write(item, f"{path}.{index}") for index, item in enumerate(value)]
            return {"sequence": cls.__name__, "items": items}
        if cls in _MAPPINGS.values():
            items = [
                [self.write(key, f"{path}.key"), self.write(item, f"{path}.{key}")]
                for key, item in value.items()
            ]
            return {"mapping": cls.__name__, "items": items}
        if id(value) in self._paths:
            return {"same": self._paths[id(value)]}
        while path in self._used_paths:
            path += "_"
        self._paths[id(value)] = path
        self._used_paths.add(path)
        if isinstance(value, Tensor | np.ndarray | bytes):
            node = {"path": path} | self._write_array(value, path)
            has_attributes = isinstance(value, Tensor) and vars(value)
            return node | {"state": self._write_attributes(value, path)} if has_attributes else node
        # The items of a subclass of a built-in container are not among its attributes.
        if (
            cls not in self.type_names
            or not hasattr(value, "__dict__")
            or isinstance(value, dict | list | set | tuple)
        ):
            raise TypeError(f"{path} is a {cls.__name__}, which safetensors and JSON cannot hold")
        return {"path": path, "class": self.type_names[cls], "state": self._write_attributes(value, path)}

    def _write_attributes(self, holder: object, path: str) -> dict[str, Any]:
        return {
            name: self.write(value, path if name in _MODULE_CONTAINERS else f"{path}.{name}")
            for name, value in vars(holder).items()
            if not self._is_module_default(holder, name, value)
        }

    def _is_module_default(self, holder: object, name: str, value: Any) -> bool:
        is_empty = value is None or (isinstance(value, dict | set) and not value)
        return isinstance(holder, nn.Module) and name in self._base_attributes and is_empty

    def _write_array(self, value: Any, path: str) -> dict[str, Any]:
        node: dict[str, Any] = {"array": type(value).__name__}
        if isinstance(value, Tensor):
            tensor, node["trains"] = value.detach().cpu(), value.requires_grad
            if self.pretrained and (pretrained_name := self.pretrained.find_name(tensor)):
                return node | {"pretrained": pretrained_name}
            if self.weight_type != "fp32" and quantization.is_encodable(value):
                node |= {"weight_type": self.weight_type, "shape": list(tensor.shape)}
                tensor = quantization.encode(tensor, self.weight_type)
        else:
            tensor = torch.from_numpy(
                (np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value).copy()
            )
        # As in the meter, a copy in another attribute is stored once.
        attribute = path.partition(".")[0]
        for name, other in self.tensors.items():
            if name.partition(".")[0] != attribute and other.dtype == tensor.dtype and other.equal(tensor):
                return node | {"tensor": name}
        self.tensors[path] = tensor.clone(memory_format=torch.contiguous_format)
        return node | {"tensor": path}


class Reader:
    """Rebuilds the objects of a `Writer` of this or an earlier release on `device`, without `__init__`."""

    def __init__(
        self,
        *,
        type_names: Mapping[type, str],
        tensors: Mapping[str, Tensor],
        owner: object,
        device: torch.device,
        pretrained: PretrainedWeights | None = None,
    ) -> None:
        self.classes = {name: cls for cls, name in type_names.items()}
        self.tensors, self.owner, self.device = tensors, owner, device
        self._load_pretrained = pretrained and pretrained.make_loader()
        self._objects: dict[str, Any] = {}

    def read(self, node: Any) -> Any:
        """Return the object that `node` describes. Raises `ValueError` if it describes none."""
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"owner": True}:
                return self.owner
            case {"device": str()}:
                return self.device
            case {"dtype": name} if isinstance(getattr(torch, name), torch.dtype):
                return getattr(torch, name)
            case {"timm_format": name}:
                from timm.layers import Format

                return Format[name]
            case {"sequence": name, "items": items}:
                return _SEQUENCES[name](map(self.read, items))
            case {"mapping": name, "items": items}:
                return _MAPPINGS[name]((self.read(key), self.read(item)) for key, item in items)
            case {"same": path}:
                return self._objects[path]
            case {"path": path, "array": _}:
                value = self._objects[path] = self._read_array(node)
            case {"path": path, "class": name}:
                value = self._objects[path] = self._make_instance(name)
            case _:
                raise ValueError(f"unknown entry {str(node)[:80]}")
        if "state" in node:
            vars(value).update(self.read_attributes(type(value), node["state"]))
        return value

    def read_attributes(self, cls: type, state: dict[str, Any]) -> dict[str, Any]:
        """Return the attributes of an instance of `cls` from their nodes in `state`."""
        return {name: self.read(node) for name, node in migrate_attributes(cls, state).items()}

    def _make_instance(self, stored_name: str) -> Any:
        if (name := migrate_type_name(stored_name, self.classes)) not in self.classes:
            raise UnknownTypeError(f"unknown type {stored_name}")
        instance: Any = object.__new__(self.classes[name])
        if isinstance(instance, nn.Module):
            nn.Module.__init__(instance)
        return instance

    def _read_array(self, node: dict[str, Any]) -> Any:
        if "pretrained" in node and self._load_pretrained:
            tensor = self._load_pretrained(node["pretrained"]).to(self.device)
        else:
            tensor = self.tensors[node["tensor"]].clone()
            if "trains" not in node:
                return tensor.numpy().tobytes() if node["array"] == "bytes" else tensor.numpy()
            if "weight_type" in node:
                tensor = quantization.decode(tensor, node["weight_type"], node["shape"])
            memory_format = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
            tensor = tensor.to(self.device, memory_format=memory_format)
        return nn.Parameter(tensor, node["trains"]) if node["array"] == "Parameter" else tensor
