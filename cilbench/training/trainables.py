"""Finding the modules and parameters that an object holds."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def flatten_containers(values: Iterable[Any]) -> Iterator[Any]:
    """Yield each of `values` once, with lists, tuples and dicts replaced by their contents at any depth."""
    stack, visited = list(values)[::-1], set()
    while stack:
        value = stack.pop()
        if id(value) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, dict | list | tuple):
            stack += reversed(value.values() if isinstance(value, dict) else value)
        else:
            yield value


def find_instances[Item](item_type: type[Item], *holders: object) -> list[Item]:
    """Return each `item_type` among the attributes of `holders`, or inside their lists, tuples and dicts."""
    values = flatten_containers(value for holder in holders for value in vars(holder).values())
    return [value for value in values if isinstance(value, item_type)]


def find_trainable_modules(*holders: object) -> list[nn.Module]:
    """Return the modules of `holders` that may train. A teacher is frozen or in evaluation mode."""
    return [
        module
        for module in find_instances(nn.Module, *holders)
        if module.training and any(parameter.requires_grad for parameter in module.parameters())
    ]


def find_bare_parameters(*holders: object) -> list[nn.Parameter]:
    """Return the trainable parameters of `holders` that belong to none of their modules."""
    if not (parameters := find_instances(nn.Parameter, *holders)):
        return []
    owned = {
        id(parameter) for module in find_instances(nn.Module, *holders) for parameter in module.parameters()
    }
    return [parameter for parameter in parameters if parameter.requires_grad and id(parameter) not in owned]
