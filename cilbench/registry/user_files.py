"""Loading a user's Python file, with the files that it imports from its own directory.

Each file is read once for a command and is sent with its jobs. An edit during a suite therefore cannot reach
later runs under the old identity, and another machine needs no copy.
"""

import importlib
import importlib.util
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from cilbench.errors import InputError
from cilbench.files import get_cache_directory, open_atomic
from cilbench.records.schema import compute_digest
from cilbench.registry.data_files import find_data_files, read_signature
from cilbench.registry.local_modules import (
    LocalModules,
    SnapshotLoader,
    is_script,
    is_user_file,
    read_module_bytes,
    snapshot_imports,
)


@dataclass(frozen=True, kw_only=True)
class SourceBundle:
    """The strategy file at `path` with its imports and small data files, as they were when it was loaded."""

    path: Path
    files: tuple[tuple[str, bytes], ...]
    """The content of each file, by its path relative to the directory of `path`."""

    def __str__(self) -> str:
        return str(self.path)

    def is_on_disk(self) -> bool:
        """Return whether every file still has its bundled content."""
        return all(_has_content(self.path.parent / name, content) for name, content in self.files)

    def copy_to_cache(self) -> "SourceBundle":
        """Write the files into the cache, and return the bundle of that copy."""
        directory = get_cache_directory("strategies") / compute_digest(self.files)
        for name, content in self.files:
            if not _has_content(path := directory / name, content):
                path.parent.mkdir(parents=True, exist_ok=True)
                with open_atomic(path) as stream:
                    stream.write(content)
        return SourceBundle(path=directory / self.path.name, files=self.files)

    def load_module(self) -> ModuleType:
        """Return the file's module as bundled, and put its imports in place of others of the same names."""
        if self not in _loaded:
            _loaded[self] = _loaded[load_file((self if self.is_on_disk() else self.copy_to_cache()).path)]
        loaded = _loaded[self]
        _set_import_directory(Path(str(loaded.module.__file__)).parent)
        sys.modules.update(loaded.imports | {loaded.module.__name__: loaded.module})
        return loaded.module


@dataclass(frozen=True, kw_only=True)
class _LoadedFile:
    module: ModuleType
    imports: dict[str, ModuleType]
    """By name, including those from other directories."""
    data_signatures: dict[Path, object]

    def is_on_disk(self) -> bool:
        if any(read_signature(path) != signature for path, signature in self.data_signatures.items()):
            return False
        modules = [module for module in (self.module, *self.imports.values()) if vars(module).get("__file__")]
        return all(_has_content(Path(str(item.__file__)), read_module_bytes(vars(item))) for item in modules)


_loaded: dict[SourceBundle, _LoadedFile] = {}
_added_directories: set[str] = set()


def load_file(path: Path) -> SourceBundle:
    """Import the file at the absolute `path` once, and again after an edit to it or to a file that it loads.

    Raises:
        InputError: If the file is missing or its import raises an exception.
    """
    if not path.is_file():
        raise InputError(f"there is no strategy file {path}")
    for bundle, loaded in _loaded.items():
        if bundle.path == path and bundle.is_on_disk() and loaded.is_on_disk():
            return bundle
    _unload_conflicting_modules(path.parent)
    _set_import_directory(path.parent)
    importlib.invalidate_caches()
    known_names = set(sys.modules)
    try:
        with find_data_files(path.parent) as data_paths:
            module = _execute_file(path)
            closure = LocalModules().find_import_closure([vars(module)])
    except Exception as error:
        # The failure may come from an import that is about to be edited.
        for name in _find_local_modules(sys.modules.keys() - known_names):
            del sys.modules[name]
        raise InputError(f"{path} does not import: {describe_error(error)}") from error
    # The new modules include any that the file imports by a computed name.
    names = {namespace["__name__"] for namespace in closure} | (sys.modules.keys() - known_names)
    imports = _find_local_modules(names - {module.__name__})
    contents = {
        Path(file).relative_to(path.parent).as_posix(): read_module_bytes(vars(item))
        for item in (module, *imports.values())
        if (file := vars(item).get("__file__")) and path.parent in Path(file).parents
    }
    signatures: dict[Path, object] = {data_path: read_signature(data_path) for data_path in data_paths}
    contents |= {
        data_path.relative_to(path.parent).as_posix(): content
        for data_path, content in signatures.items()
        if isinstance(content, bytes) and data_path.is_relative_to(path.parent)
    }
    bundle = SourceBundle(path=path, files=tuple(sorted(contents.items())))
    _loaded[bundle] = _LoadedFile(module=module, imports=imports, data_signatures=signatures)
    return bundle


def _execute_file(path: Path) -> ModuleType:
    # The file's classes are pickled under this name.
    name = f"cilbench_user_{compute_digest([str(path), path.read_bytes()])}"
    loader = SnapshotLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(name, loader))  # type: ignore[arg-type]
    sys.modules[name] = module
    with snapshot_imports():
        loader.exec_module(module)
    return module


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _find_local_modules(names: set[str]) -> dict[str, ModuleType]:
    modules = {name: module for name in names if isinstance(module := sys.modules.get(name), ModuleType)}
    return {
        name: module
        for name, module in modules.items()
        if LocalModules().contains(vars(module)) and not is_script(vars(module))
    }


def _set_import_directory(directory: Path) -> None:
    sys.path[:] = [entry for entry in sys.path if entry not in _added_directories]
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
        _added_directories.add(str(directory))


def _has_module(directory: Path, name: str) -> bool:
    top_level = directory / name.partition(".")[0]
    return top_level.with_suffix(".py").is_file() or any(top_level.rglob("*.py"))


def _unload_conflicting_modules(directory: Path) -> None:
    """Unload the imports of edited strategies, and other strategies' imports with names in `directory`."""
    for bundle, loaded in _loaded.items():
        in_use = [name for name, module in loaded.imports.items() if sys.modules.get(name) is module]
        is_edited = bool(in_use) and not loaded.is_on_disk()
        for name in in_use:
            is_reloadable = isinstance(loaded.imports[name].__loader__, SnapshotLoader)
            has_local_name = (is_edited or bundle.path.parent != directory) and _has_module(directory, name)
            if has_local_name or (is_edited and is_reloadable):
                del sys.modules[name]


def describe_error(error: BaseException) -> str:
    """Return the type and message of `error`, with the last line of a user's code in its traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"
