"""Evaluation mode for every module that is called, however the caller reaches it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook


@contextmanager
def force_evaluation_mode(is_forced: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Run each module call of the body with `training` false, whenever `is_forced()` holds.

    The flag is restored after each call, so copies of a module and later phases are not affected.
    """
    was_changed: list[bool] = []

    def clear_flag(module: nn.Module, inputs: Any) -> None:
        was_changed.append(module.training and is_forced())
        if was_changed[-1]:
            module.training = False

    def restore_flag(module: nn.Module, inputs: Any, output: Any) -> None:
        if was_changed.pop():
            module.training = True

    with (
        register_module_forward_pre_hook(clear_flag),
        register_module_forward_hook(restore_flag, always_call=True),
    ):
        yield


@contextmanager
def set_evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Clear `training` on `modules` and their children during the body, for methods other than `forward`."""
    changed = [child for module in modules for child in module.modules() if child.training]
    for module in changed:
        module.training = False
    try:
        yield
    finally:
        for module in changed:
            module.training = True
