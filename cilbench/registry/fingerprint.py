"""The identity of a strategy's code: declared versions for built-ins, and a digest for everything else."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FunctionType

import cilbench.budgets
import cilbench.strategies
from cilbench.records.schema import compute_digest
from cilbench.records.syntax import normalize_syntax, parse_source
from cilbench.records.versions import SOURCE_PREFIX
from cilbench.registry.code_graph import CodeGraph, get_default_factories
from cilbench.registry.local_modules import (
    Namespace,
    describe_bytecode,
    find_function_syntax,
    is_script,
    read_module_bytes,
    read_module_source,
)
from cilbench.registry.options import MIXINS, get_host_class
from cilbench.registry.values import ValueDescriber, hash_bytes
from cilbench.training.strategy import DECLARED_ATTRIBUTES, Strategy


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """What a record stores about a strategy's code."""

    version: str
    """Identifies runs, as in `der@1`, `der@1+exits@1` or `source:DIGEST+der@1+replay@1`."""
    digest: str
    """Of the source, including that of built-in bases. It compares a worker's code with the caller's."""
    sources: dict[str, str]
    """The text of the local files by relative path. It is empty for a built-in strategy."""
    directory: str
    """The directory of `sources`. It is empty if they include a script, of which only a part counts."""


def compute_fingerprint(strategy_class: type[Strategy]) -> Fingerprint:
    """Return the fingerprint of `strategy_class`, which may include mixins.

    Local code is identified by the normalized source of every local file that it imports, and by the current
    values of the variables that it reaches. A script or notebook also holds the calls that start runs, so
    only its reached functions and values count. A built-in class that was patched counts as local code.
    """
    graph = CodeGraph(strategy_class)
    files = graph.local_modules.find_import_closure(graph.namespaces)
    describer = ValueDescriber(graph)
    variables = {
        scope.prefix + name: describer.describe(value)
        for scope in graph.scopes
        for name, value in scope.read().items()
    }
    local_digest = compute_digest(
        {
            "files": sorted(
                _compute_file_digest(namespace) for namespace in files if namespace.get("__file__")
            ),
            "functions": {graph.labels[id(item)]: _describe_function(item) for item in graph.functions},
            "classes": {
                graph.labels[id(cls)]: describer.describe([cls.__bases__, get_default_factories(cls)])
                for cls in graph.classes
            },
            "variables": variables,
        }
    )
    versions = _get_declared_versions(strategy_class, is_local=bool(variables))
    builtin_modules = {base.__module__ for base in strategy_class.__mro__ if base in DECLARED_ATTRIBUTES}
    scripts = list(filter(is_script, graph.namespaces))
    texts = {
        Path(item["__file__"]).resolve(): read_module_source(item)
        for item in (*files, *scripts)
        if item.get("__file__")
    }
    root = Path(os.path.commonpath([path.parent for path in texts]) if texts else "")
    return Fingerprint(
        version="+".join([SOURCE_PREFIX + local_digest, *versions] if variables else versions),
        digest=compute_digest([local_digest, *map(_compute_module_digest, sorted(builtin_modules))]),
        sources={
            path.relative_to(root).as_posix(): text
            for path, text in sorted(texts.items())
            if path.suffix == ".py"
        },
        directory=_format_directory(root) if texts and not scripts else "",
    )


@cache
def compute_package_digest() -> str:
    """Return a digest of cilbench's own source files, as they are at the first call."""
    directories = [
        Path(str(package.__file__)).parent for package in (cilbench, cilbench.budgets, cilbench.strategies)
    ]
    contents = {path.read_bytes() for directory in directories for path in directory.rglob("*.py")}
    return hash_bytes(b"".join(sorted(contents)))[:12]


def _get_declared_versions(strategy_class: type[Strategy], *, is_local: bool) -> list[str]:
    host_class = get_host_class(strategy_class)
    mixins = [
        f"{name}@{mixin.version}" for name, mixin in MIXINS.items() if issubclass(strategy_class, mixin)
    ]
    # An unnamed base, such as Distilled, changes together with the strategies of its module.
    modules = [sys.modules[base.__module__] for base in host_class.__mro__ if base in DECLARED_ATTRIBUTES]
    related = [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__ and "name" in vars(value)
    ]
    named = dict.fromkeys(related) if is_local else [host_class]
    return [f"{vars(cls)['name']}@{vars(cls)['version']}" for cls in named] + mixins


@cache
def _compute_module_digest(module_name: str) -> str:
    return _compute_file_digest(vars(sys.modules[module_name]))


def _compute_file_digest(namespace: Namespace) -> str:
    if str(namespace["__file__"]).endswith(".py"):
        return compute_digest(normalize_syntax(parse_source(read_module_source(namespace))))
    return hash_bytes(read_module_bytes(namespace))


def _describe_function(function: FunctionType) -> str:
    """A file may define several functions under one name, or differ from the code that is loaded."""
    return compute_digest(
        normalize_syntax(find_function_syntax(function)) or describe_bytecode(function.__code__)
    )


def _format_directory(directory: Path) -> str:
    is_in_home = directory.is_relative_to(Path.home())
    return (Path("~", directory.relative_to(Path.home())) if is_in_home else directory).as_posix()
