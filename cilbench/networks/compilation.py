"""Compiling the convolutional layers for training, which fuses BatchNorm with the shortcut and the ReLU."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import MethodType

import torch
from torch import Tensor, nn

from cilbench.networks.units import ConvNormAct, is_plain_layer

MAX_COMPILED_SHAPES = 32
"""Each shape of a layer takes seconds to compile. Layers of further shapes run uncompiled."""


@contextmanager
def compile_layers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Run the training `ConvNormAct` layers of `modules` through `torch.compile` during the body.

    Layers of one shape share their kernels, across blocks, tasks and runs.
    """
    with ExitStack() as stack:
        # With suppress_errors, a machine without a C compiler or Triton trains uncompiled.
        stack.enter_context(
            torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_SHAPES, suppress_errors=True)
        )
        for layer in nn.ModuleList(modules).modules():
            if is_plain_layer(layer) and layer.training:
                layer.forward = MethodType(_get_compiled_forward(), layer)
                stack.callback(delattr, layer, "forward")
        yield


@cache
def _get_compiled_forward() -> Callable[..., Tensor]:
    return torch.compile(ConvNormAct.forward, dynamic=False)
