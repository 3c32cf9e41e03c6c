"""Counting the multiply-accumulates (MACs) of convolutions, matrix products and attention."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils.flop_counter import flop_registry

_aten = torch.ops.aten


def _count_fused_convolution(arguments: tuple, output: Tensor) -> int:
    # A shortcut, if there is one, precedes the weight in oneDNN's operator.
    *_, weight = (value for value in arguments if isinstance(value, Tensor) and value.ndim == 4)
    return output.numel() * math.prod(weight.shape[1:])


def _count_cudnn_convolution(arguments: tuple, output: Tensor) -> int:
    return _count_fused_convolution(arguments[:2], output)


def _count_convolution_backward(arguments: tuple, output: Any) -> int:
    output_gradient, inputs, weight, *_, is_transposed, _, _, output_mask = arguments
    forward_macs = (inputs if is_transposed else output_gradient).numel() * math.prod(weight.shape[1:])
    return forward_macs * sum(output_mask[:2])


def _count_attention(arguments: tuple, output: Any) -> int:
    query, key, value = arguments[:3]
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _count_attention_backward(arguments: tuple, output: Any) -> int:
    return 2 * _count_attention(arguments[1:], output)


def _count_multi_head_attention(arguments: tuple, output: Any) -> int:
    query, key = arguments[:2]
    projection_macs = 2 * (query.numel() + key.numel()) * query.shape[-1]
    return projection_macs + _count_attention(arguments, output)


def _count_encoder_layer(arguments: tuple, output: Any) -> int:
    tokens, feed_forward_weight = arguments[0], arguments[14]
    return _count_multi_head_attention((tokens,) * 3, output) + 2 * tokens.numel() * len(feed_forward_weight)


# torch's registry lacks these operators, or ignores the groups of a convolution's weight gradient.
_FORMULAS: dict[Any, Callable[[tuple, Any], int]] = {
    _aten.convolution_backward: _count_convolution_backward,
    _aten.cudnn_convolution_relu: _count_cudnn_convolution,
    _aten.cudnn_convolution_add_relu: _count_cudnn_convolution,
    _aten._scaled_dot_product_flash_attention_for_cpu: _count_attention,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: _count_attention_backward,
    _aten._scaled_dot_product_flash_attention_backward: _count_attention_backward,
    _aten._scaled_dot_product_efficient_attention_backward: _count_attention_backward,
    _aten._scaled_dot_product_cudnn_attention_backward: _count_attention_backward,
    _aten._native_multi_head_attention: _count_multi_head_attention,
    _aten._transformer_encoder_layer_fwd: _count_encoder_layer,
}
if torch.backends.mkldnn.is_available():
    _FORMULAS[torch.ops.mkldnn._convolution_pointwise] = _count_fused_convolution


class MacCountingMode(TorchDispatchMode):
    """Adds the MACs of every operator in its context to `macs`."""

    def __init__(self) -> None:
        super().__init__()
        self.macs = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, operator.overloadpacket
        if torch.is_inference_mode_enabled() and packet not in _FORMULAS and packet not in flop_registry:
            # In inference mode, composite operators such as linear arrive whole.
            with self:
                if (output := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        output = operator(*args, **kwargs)
        if packet in _FORMULAS:
            self.macs += _FORMULAS[packet](args, output)
        elif packet in flop_registry:
            self.macs += flop_registry[packet](*args, **kwargs, out_val=output) // 2
        return output


def suspend_counting() -> AbstractContextManager[Any]:
    """Return a context whose operators no enclosing `MacCountingMode` sees."""
    return _disable_current_modes()


def add_macs(macs: int) -> None:
    """Charge `macs` to each enclosing `MacCountingMode`, for work whose result came from a cache."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, MacCountingMode):
            mode.macs += macs


@dataclass(kw_only=True)
class MacCounter:
    """A running total of MACs."""

    macs: float = 0.0
    counts_every_batch: bool = False
    """For inference whose work depends on the images."""

    @contextmanager
    def count(self, repeats: float) -> Iterator[None]:
        """Add the body's MACs times `repeats`. Counting is slow, so one batch stands for many."""
        with MacCountingMode() as mode:
            yield
        self.macs += mode.macs * repeats
