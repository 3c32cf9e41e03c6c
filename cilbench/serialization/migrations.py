"""Bringing the object graph of an older saved model up to date, in memory. Files are never rewritten.

The tables apply to files of every format, so a retired name must never be given a new meaning. Types are
written without the `cilbench.` prefix, and the attribute tables use a type's current name.
"""

from collections.abc import Container
from typing import Any

from torch import nn

from cilbench.registry.options import get_declared_options
from cilbench.serialization.type_names import PACKAGE_PREFIX
from cilbench.training.strategy import DECLARED_ATTRIBUTES, Strategy

RENAMED_TYPES = {
    "Candidate": "CandidateBlock",
    "Correction": "BiasCorrectionLayer",
    "Down": "Downsample",
    "EncodedMemory": "EncodedReplayBuffer",
    "FoldedUnit": "FusedConvAct",
    "Gate": "SqueezeExcite",
    "Head": "IncrementalClassifier",
    "Indexed": "MaskedSourceModule",
    "Leaves": "RouteHeads",
    "Memory": "ReplayBuffer",
    "Network": "ExpandableNetwork",
    "Recency": "RecencyBiasCorrection",
    "Unit": "ConvNormAct",
}

RENAMED_ATTRIBUTES = {
    ("EncodedReplayBuffer", "files"): "encoded_bytes",
    ("EncodedReplayBuffer", "marks"): "signed_labels",
    ("ExpandableNetwork", "branch_size"): "branch_feature_dim",
    ("ReplayBuffer", "logits"): "fields.logits",
}
"""For a type or a strategy class, and its subclasses. An attribute may be a parameter, buffer or submodule.

A new name `a.b` moves the attribute into the dictionary `a`, under the key `b`.
"""

EMPTY_DICT: dict[str, Any] = {"mapping": "dict", "items": []}

ADDED_ATTRIBUTES: dict[tuple[str, str], Any] = {
    ("ProxyHead", "sharpness"): 18,
    ("ReplayBuffer", "fields"): EMPTY_DICT,
}
"""The value of each attribute that older files lack, as a node of the object graph."""


def migrate_type_name(name: str, known_names: Container[str]) -> str:
    """Return the current form of the stored type `name`. One of `known_names` is returned unchanged."""
    if name in known_names:
        return name
    # Formats 1 and 2 have a module's full path, or the bare name of a class that the strategy's code reached.
    module, _, class_name = name.rpartition(".")
    if module.startswith("torch.nn.modules") and hasattr(nn, class_name):
        return f"torch.nn.{class_name}"
    if module.partition(".")[0] not in ("", "cilbench"):
        return name
    while class_name in RENAMED_TYPES:
        class_name = RENAMED_TYPES[class_name]
    return PACKAGE_PREFIX + class_name if PACKAGE_PREFIX + class_name in known_names else name


def migrate_attributes(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state`, the nodes of the attributes of an instance of `cls`, under their current names."""
    type_names = {base.__name__ for base in cls.__mro__ if base.__module__.startswith(PACKAGE_PREFIX)}
    renames = {old: new for (owner, old), new in RENAMED_ATTRIBUTES.items() if owner in type_names}
    migrated = {name: node for (owner, name), node in ADDED_ATTRIBUTES.items() if owner in type_names}
    for name, node in state.items():
        if name in ("_parameters", "_buffers", "_modules"):
            node = node | {"items": [[renames.get(key, key), item] for key, item in node["items"]]}
        if name not in renames or "." not in renames[name]:
            migrated[renames.get(name, name)] = node
        elif node is not None:
            holder, _, key = renames[name].partition(".")
            migrated[holder] = EMPTY_DICT | {
                "items": [*migrated.get(holder, EMPTY_DICT)["items"], [key, node]]
            }
    return migrated


def migrate_class_attributes(strategy_class: type[Strategy], attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the `attributes` of format 1 or 2 without those that built-in classes declare.

    Options among them become attributes of the instance, so that the defaults of that release still apply.
    """
    migrated, options = dict(attributes), get_declared_options(strategy_class)
    for base in strategy_class.__mro__:
        declared = DECLARED_ATTRIBUTES.get(base, {})
        for name in declared:
            if (label := f"{base.__name__}.{name}") in migrated:
                value = migrated.pop(label)
                if name in options:
                    migrated.setdefault(name, value)
        # The option of a user's class hides those of its bases.
        options = {name: hint for name, hint in options.items() if name not in vars(base)}
    return migrated
