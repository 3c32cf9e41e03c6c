"""Reading a suite from its file, with overrides of its keys."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from cilbench.data import sources
from cilbench.data.readers.torch_dataset import get_benchmark_tasks, is_benchmark
from cilbench.errors import InputError, make_unknown_name_error
from cilbench.files import read_text
from cilbench.networks.pretrained import WEIGHT_SUFFIXES
from cilbench.suites import BUILTIN_SUITES
from cilbench.suites.schema import SUITE_FORMAT, Suite, expand_wildcard
from cilbench.suites.values import as_list
from cilbench.validation import format_validation_error

MAX_FILE_BYTES = 1_000_000
_PLURALS = {"strategy": "strategies", "budget": "budgets", "seed": "seeds"}
# Overriding a key removes these other keys from the file's content.
_CLEARED_BY_OVERRIDE = {
    "epochs": ("steps", "milestones"),
    "steps": ("epochs", "milestones"),
    "backbone": ("pins", "model_fraction"),
    "class_order": ("class_orders",),
    "class_orders": ("class_order",),
    "domains": ("rotations", "permutations"),
    "rotations": ("domains", "permutations"),
    "permutations": ("domains", "rotations"),
    "exemplars": ("quality",),
}


def load_suite(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Suite:
    """Return the built-in suite or TOML file `source` with `overrides`, whose keys may be dotted."""
    path = BUILTIN_SUITES.get(str(source)) or Path(source).expanduser()
    content = _read_suite_file(path)
    listed = [name for name in as_list(content.get("strategies", [])) if isinstance(name, str)]
    changes = {
        _PLURALS.get(key, key): value if key == "data" else _to_toml_value(value)
        for key, value in (overrides or {}).items()
        if value is not None
    }
    if is_benchmark(changes.get("data")):
        tasks = get_benchmark_tasks(changes["data"])
        order = [label for task in tasks for label in task]
        changes = {"tasks": [len(task) for task in tasks], "class_order": order} | changes
    if "budgets" in changes and content.get("budgets") == "cifar100":
        changes["budgets"] = [_spell_published_label(size) for size in as_list(changes["budgets"])]
    _clear_pins(content, changes)
    if "backbone" in changes and str(source) in BUILTIN_SUITES:
        for options in content.get("options", {}).values():
            options.pop("split", None)  # It counts the blocks of the suite's own backbone.
    if changes.get("scenario") == "domain-incremental":
        content.pop("tasks", None)
    for key in changes:
        for cleared_key in _CLEARED_BY_OVERRIDE.get(key, ()):
            content.pop(cleared_key, None)
    for key, value in changes.items():
        _set_dotted_key(content, key, value)
    if "strategies" not in changes and isinstance(content.get("variants"), dict):
        content["strategies"] = [*as_list(content.get("strategies", [])), *content["variants"]]
    for key in content.keys() - Suite.model_fields.keys():
        raise make_unknown_name_error("suite key", key, Suite.model_fields)
    try:
        suite = Suite.model_validate(content)
    except ValidationError as error:
        raise InputError(f"suite {source}: {format_validation_error(error)}") from error
    suite._name, suite._listed, suite._overridden = path.stem, listed, set(changes)
    return suite


def _spell_published_label(size: Any) -> Any:
    """Read "16MiB" as the CIFAR-100 ladder's "16.0MiB". In other suites it is 2^24 bytes."""
    return "16.0MiB" if "".join(str(size).lower().split()) == "16mib" else size


def _clear_pins(content: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Remove from `content` the pins of the strategies whose `model_fraction` is among `changes`."""
    names = {key.split(".")[1] for key in changes if key.startswith("model_fraction.")}
    names |= expand_wildcard(changes.get("model_fraction", {})).keys()
    if isinstance(pins := content.get("pins"), dict):
        content["pins"] = {name: pin for name, pin in pins.items() if not names & {name, "*"}}


def _read_suite_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(
            f"{make_unknown_name_error('suite', str(path), BUILTIN_SUITES)}, or give the path of a TOML file"
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} has over {MAX_FILE_BYTES:,} bytes, the limit for a suite file")
    text = read_text(path)
    try:
        content = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "; write paths with / in place of \\" if "\\" in text else ""
        hint += "; use straight quotes" if set(text) & set("\u2018\u2019\u201c\u201d") else ""
        raise InputError(f"{path} cannot be read as TOML: {error}{hint}") from error
    if isinstance(version := content.get("format"), int) and version > SUITE_FORMAT:
        raise InputError(f"{path} has suite format {version}; upgrade cilbench to read it")
    if "model_fraction" in content:  # A dotted override then adds to the file's value.
        content["model_fraction"] = expand_wildcard(content["model_fraction"])
    # Paths in a file start from that file, wherever the command is run.
    if isinstance(data := content.get("data"), str) and data not in ("", *sources.get_dataset_names()):
        content["data"] = _resolve_path(path.absolute(), data)  # A relative "./digits" would become a name.
    if "pretrained" in content:
        content["pretrained"] = {
            name: _resolve_path(path, value) if str(value).endswith(WEIGHT_SUFFIXES) else value
            for name, value in expand_wildcard(content["pretrained"]).items()
        }
    if "strategies" in content:
        content["strategies"] = [
            _resolve_path(path, name) if str(name).endswith(".py") else name
            for name in as_list(content["strategies"])
        ]
    for variant in content["variants"].values() if isinstance(content.get("variants"), dict) else ():
        if isinstance(variant, dict) and str(variant.get("strategy")).endswith(".py"):
            variant["strategy"] = _resolve_path(path, variant["strategy"])
    return content


def _resolve_path(suite_file: Path, relative_path: str) -> str:
    return str(suite_file.parent / Path(relative_path.replace("\\", "/")).expanduser())


def _to_toml_value(value: Any) -> Any:
    """Return a Python caller's `value` in the types that TOML has."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_to_toml_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _to_toml_value(item) for key, item in value.items()}
    return str(value) if isinstance(value, Path) else value


def _set_dotted_key(content: dict[str, Any], key: str, value: Any) -> None:
    *tables, last = key.split(".", 2)
    for table in tables:
        if not isinstance(content.get(table), dict):
            content[table] = {}
        content = content[table]
    content[last] = value
