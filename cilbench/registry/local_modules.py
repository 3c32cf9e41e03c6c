"""Which modules are a user's own, and the source that they were loaded from."""

import ast
import importlib
import importlib.util
import linecache
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cilbench.budgets
import cilbench.strategies
from cilbench.records.syntax import find_definitions, find_imported_names, parse_source

Namespace = dict[str, Any]
"""The globals of a module."""

_LIBRARY_DIRECTORIES = [
    *(
        Path(str(module.__file__)).resolve().parent
        for module in (cilbench, cilbench.budgets, cilbench.strategies, ast)
    ),
    *(Path(directory).resolve() for directory in (*site.getsitepackages(), site.getusersitepackages())),
]


@cache
def is_user_file(filename: str | None) -> bool:
    """Return whether `filename` is outside cilbench, the standard library and installed packages."""
    if not filename or filename.startswith("<frozen"):
        return False
    path = Path(filename).resolve()
    if any(path.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES):
        return False
    # Packages can also be installed elsewhere, and be found through PYTHONPATH or a .pth file.
    return not any(
        part.parent.name in ("site-packages", "dist-packages")
        or part.name in _list_installed_names(part.parent)
        for part in (path, *path.parents)
    )


@cache
def _list_installed_names(directory: Path) -> set[str]:
    """Return the top-level files and directories that an installer has put into `directory`."""
    manifests = [path.read_text(encoding="utf-8") for path in directory.glob("*.dist-info/RECORD")]
    return {line.partition(",")[0].partition("/")[0] for text in manifests for line in text.splitlines()}


def is_script(namespace: Namespace) -> bool:
    """Return whether `namespace` belongs to the running script, a notebook, or code passed to `exec`."""
    name = namespace.get("__name__")
    if name in ("__main__", "__mp_main__"):
        return True
    return "__file__" not in namespace and name not in sys.modules


class SnapshotLoader(SourceFileLoader):
    """Loads a file from one read of its source, which it keeps as `source`.

    It bypasses cached bytecode, which misses an edit that keeps the file's size within one second.
    """

    def __init__(self, fullname: str, path: str) -> None:
        super().__init__(fullname, path)
        self.source = Path(path).read_bytes()

    def get_code(self, fullname: str | None) -> CodeType:
        return self.source_to_code(self.source, self.path)


class _SnapshotFinder(MetaPathFinder):
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader or not is_user_file(spec.origin):
            return None
        spec.loader = SnapshotLoader(fullname, str(spec.origin))
        return spec


@contextmanager
def snapshot_imports() -> Iterator[None]:
    """Load the users' files that are imported inside the block with `SnapshotLoader`."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder := _SnapshotFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def read_module_bytes(namespace: Namespace) -> bytes:
    """Return the content of a module's file: as loaded by `SnapshotLoader`, or else as it is now."""
    if isinstance(loader := namespace.get("__loader__"), SnapshotLoader):
        return loader.source
    with suppress(OSError):
        return Path(namespace.get("__file__") or "").read_bytes()
    return b""


def read_module_source(namespace: Namespace) -> str:
    """Return `read_module_bytes` as text. It is empty for a compiled extension or a namespace package."""
    is_source = str(namespace.get("__file__")).endswith(".py")
    return importlib.util.decode_source(read_module_bytes(namespace)) if is_source else ""


@dataclass(frozen=True, kw_only=True)
class LocalModules:
    """The modules that count as a strategy's own code: users' files, and the installed `packages`."""

    packages: frozenset[str] = frozenset()

    def contains(self, namespace: Namespace) -> bool:
        """Return whether the module with the globals `namespace` is local."""
        locations = (
            [namespace.get("__file__")] if namespace.get("__file__") else namespace.get("__path__", ())
        )
        return is_script(namespace) or self._contains(str(namespace.get("__name__")), list(locations))

    def _contains(self, name: str, locations: Sequence[Any]) -> bool:
        # A relative file name marks a synthetic module, such as torch.ops.
        is_local = any(is_user_file(path) and Path(path).is_absolute() for path in locations)
        return is_local or name.partition(".")[0] in self.packages

    def import_dependencies(self, tree: ast.AST, package: str | None) -> Iterator[ModuleType]:
        """Yield the local modules that `tree` imports, and import now those that it defers."""
        for name in dict.fromkeys(find_imported_names(tree, package)):
            if name not in sys.modules and self._is_importable(name):
                # The import may be optional. If it is not, it fails again where the strategy needs it.
                with suppress(Exception), snapshot_imports():
                    importlib.import_module(name)
            if isinstance(module := sys.modules.get(name), ModuleType) and self.contains(vars(module)):
                yield module

    def _is_importable(self, name: str) -> bool:
        if parent_name := name.rpartition(".")[0]:
            parent = getattr(sys.modules.get(parent_name), "__dict__", {})
            # Importing a submodule would replace the package's attribute of that name.
            return "__path__" in parent and name.rpartition(".")[2] not in parent and self.contains(parent)
        spec = importlib.util.find_spec(name)
        return spec is not None and self._contains(
            name, [spec.origin, *(spec.submodule_search_locations or ())]
        )

    def find_import_closure(self, roots: Sequence[Namespace]) -> list[Namespace]:
        """Return `roots` and every local module that they import, directly or not. Scripts are omitted."""
        found: dict[int, Namespace] = {}
        pending = list(roots)
        while pending:
            if id(namespace := pending.pop(0)) not in found and not is_script(namespace):
                found[id(namespace)] = namespace
                tree = parse_source(read_module_source(namespace))
                pending += map(vars, self.import_dependencies(tree, namespace.get("__package__")))
        return list(found.values())


def find_function_syntax(function: FunctionType) -> list[ast.AST]:
    """Return the definition that `function` was compiled from, with any other lambdas on its line.

    The list is empty if the source is unavailable, or if its file was edited after it was imported.
    """
    code, namespace = function.__code__, function.__globals__
    is_file = code.co_filename == namespace.get("__file__")
    source = read_module_source(namespace) if is_file else "".join(linecache.getlines(code.co_filename))
    may_be_edited = is_file and not isinstance(namespace.get("__loader__"), SnapshotLoader)
    with suppress(SyntaxError):
        if not may_be_edited or describe_bytecode(code) in _compile_functions(source):
            return find_definitions(_parse_whole_source(source), code.co_name, code.co_firstlineno)
    return []


_parse_whole_source = lru_cache(maxsize=256)(ast.parse)


@lru_cache(maxsize=256)
def _compile_functions(source: str) -> set[str]:
    return set(map(describe_bytecode, iterate_code_objects(compile(source, "", "exec", dont_inherit=True))))


def describe_bytecode(code: CodeType) -> str:
    """Return text that determines what `code` does in this version of Python."""

    def describe_constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return describe_bytecode(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    constants = list(map(describe_constant, code.co_consts))
    return repr((code.co_qualname, code.co_code, code.co_names, code.co_varnames, constants))


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function, lambda and class nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)
