"""Comparing and hashing arbitrary values of a strategy's variables."""

import copyreg
import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from cilbench.records.schema import compute_digest
from cilbench.registry.code_graph import CachedFunction, CodeGraph, get_wrapped_values


def hash_bytes(content: Any) -> str:
    """Return the SHA-256 of the buffer `content`, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


class ValueDescriber:
    """Turns values into text that is independent of the process, the hash seed and local paths."""

    def __init__(self, graph: CodeGraph) -> None:
        self.graph = graph
        files = [Path(item["__file__"]) for item in graph.namespaces if item.get("__file__")]
        self.directories = sorted({str(file.parent) for file in files}, key=len, reverse=True)
        self.described: dict[int, tuple[Any, str]] = {}  # Holding the objects keeps their ids unique.

    def describe(self, value: Any) -> str:
        """Return short text that is equal for equal values. Code is described by its name in the graph."""
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if id(value) not in self.described:
            self.described[id(value)] = value, "cycle"
            self.described[id(value)] = (
                value,
                compute_digest([self._get_name(type(value)), self._get_content(value)]),
            )
        return self.described[id(value)][1]

    def _get_name(self, definition: Any) -> str:
        # Libraries move definitions between private modules, so only the top-level package counts.
        package = str(definition.__module__).partition(".")[0]
        return self.graph.labels.get(id(definition)) or f"{package}.{definition.__qualname__}"

    def _get_content(self, value: Any) -> Any:
        match value:
            case type():
                return self._get_name(value)
            case FunctionType():
                wrapped = [] if id(value) in self.graph.labels else get_wrapped_values(value)
                return [self._get_name(value), *map(self.describe, wrapped)]
            case ModuleType():
                return self.graph.labels.get(id(vars(value)), value.__name__)
            case Enum():
                return [value.name, self.describe(value.value)]
            case str() | PurePath():
                directory = next((prefix for prefix in self.directories if str(value).startswith(prefix)), "")
                return str(value).removeprefix(directory)
            case bytes() | bytearray():
                return hash_bytes(value)
            case torch.Tensor():
                content = value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
                return [str(value.dtype), value.shape, value.requires_grad, hash_bytes(content)]
            case np.ndarray() if not value.dtype.hasobject:
                return [str(value.dtype), value.shape, hash_bytes(value.tobytes())]
            case torch.device() | logging.Logger():
                return None  # They belong to the environment.
            case property():
                return list(map(self.describe, (value.fget, value.fset, value.fdel)))
            case staticmethod() | classmethod() | CachedFunction():
                return self.describe(value.__wrapped__)
            case set() | frozenset():
                return sorted(map(self.describe, value))
            case _ if type(value) in (list, tuple):
                return list(map(self.describe, value))
            case Mapping() if type(value) is dict:
                return [list(map(self.describe, item)) for item in value.items()]
        return self._reduce_object(value)

    def _reduce_object(self, value: Any) -> Any:
        reducer = copyreg.dispatch_table.get(type(value))
        # An object that cannot be pickled is code, or the meter refuses it.
        with suppress(Exception):
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return reduced
            return [self.describe(list(part) if isinstance(part, Iterator) else part) for part in reduced]
        return None
