"""Importing Avalanche without its warnings, and without the slow libraries that few of its classes use."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

# Each is used by one plugin, metric or download. qpsolvers imports jax.
# The values are the callables that Avalanche imports from the module by name.
_DEFERRED_MODULES = {
    "GPUtil": (),
    "gdown": (),
    "qpsolvers": (),
    "torchmetrics": (),
    "torchmetrics.functional": ("accuracy",),
    "wandb": (),
}


class _DeferredModule(ModuleType):
    """Stands for a module while Avalanche is imported, and imports that module when it is used later."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is not self:
            return getattr(importlib.import_module(self.__name__), name)
        if name in _DEFERRED_MODULES[self.__name__]:
            return lambda *args, **kwargs: getattr(self, name)(*args, **kwargs)
        raise AttributeError(name)


def import_avalanche() -> None:
    """Import Avalanche, deferring `_DEFERRED_MODULES` until one of its classes uses them."""
    if "avalanche" in sys.modules:
        return
    substitutes = {name: _DeferredModule(name) for name in _DEFERRED_MODULES if name not in sys.modules}
    sys.modules.update(substitutes)
    try:
        importlib.import_module("avalanche")
    finally:
        for name in substitutes:
            del sys.modules[name]


@contextmanager
def suppress_avalanche_warnings() -> Iterator[None]:
    """Call `import_avalanche`, and hide the warnings about missing QP solvers in the body."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="qpsolvers")
        import_avalanche()
        yield


@contextmanager
def hide_avalanche_deprecations() -> Iterator[None]:
    """Hide the body's warnings that Avalanche's own code uses something deprecated.

    A filter cannot do that, since Avalanche inserts its own before each warning.
    """
    avalanche_directory, show_warning = sys.modules["avalanche"].__path__[0], warnings.showwarning

    def show_other_warning(message: Any, category: Any, filename: str, *details: Any) -> None:
        if not (filename.startswith(avalanche_directory) and "deprecated" in str(message)):
            show_warning(message, category, filename, *details)

    with warnings.catch_warnings():
        warnings.showwarning = show_other_warning  # type: ignore[assignment]
        yield
