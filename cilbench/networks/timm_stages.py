"""Dividing a timm model into consecutive stages."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cilbench.networks.timm_layers import TimmStage, TokenEmbedding, TokenPooling

# Descriptions for timm's own tools. A forward pass reads none of them, and the meter would bill them.
_METADATA_ATTRIBUTES = (
    "pretrained_cfg",
    "default_cfg",
    "feature_info",
    "pretrained_model_args",
    "_model_args",
    "_traits",
)
_EMBEDDING_MEMBERS = ("patch_embed", "cls_token", "reg_token", "pos_embed", "norm_pre")
_POOLING_MEMBERS = ("attn_pool", "fc_norm")


@dataclass(frozen=True, kw_only=True)
class _Call:
    module: nn.Module
    inputs: tuple
    output: Tensor


def split_into_stages(model: nn.Module, inputs: Tensor) -> list[TimmStage]:
    """Return stages that compute `model` in sequence, and share its tensors. `inputs` is one image.

    A model whose forward pass is more than a chain of its children is a single stage.
    """
    from timm.models import VisionTransformer

    for name in _METADATA_ATTRIBUTES:
        vars(model).pop(name, None)
    groups = _group_transformer(model) if type(model) is VisionTransformer else _group_children(model, inputs)
    stages = []
    for layers in groups:
        inputs = nn.Sequential(*layers)(inputs)
        stages.append(TimmStage(layers, inputs.shape[1:]))
    return stages


def _group_transformer(model: nn.Module) -> list[list[nn.Module]]:
    blocks, norm = model.get_submodule("blocks"), model.get_submodule("norm")
    embedding = TokenEmbedding(_copy_without(model, ("blocks", "norm", *_POOLING_MEMBERS)))
    pooling = TokenPooling(_copy_without(model, ("blocks", "norm", *_EMBEDDING_MEMBERS)))
    return [[embedding], *([block] for block in blocks.children()), [norm, pooling]]


def _copy_without(model: nn.Module, names: Sequence[str]) -> nn.Module:
    """Return a shallow copy of `model` whose members `names` are identities, or None for parameters."""
    part = copy.copy(model)
    vars(part).update({name: value.copy() for name, value in vars(model).items() if isinstance(value, dict)})
    for name in names:
        setattr(part, name, nn.Identity() if isinstance(getattr(model, name), nn.Module) else None)
    return part


def _group_children(model: nn.Module, inputs: Tensor) -> list[list[nn.Module]]:
    """Start a group at each layer that has filters or matrices, and at the pooling."""
    calls = _trace_chain(model, inputs)
    if not calls:
        return [[model]]
    groups: list[list[nn.Module]] = []
    has_pooled = False
    for call in calls:
        has_weights = any(parameter.ndim > 1 for parameter in call.module.parameters())
        if not groups or (not has_pooled and (has_weights or call.output.ndim == 2)):
            groups.append([])
        groups[-1].append(call.module)
        has_pooled |= call.output.ndim == 2
    return groups


def _trace_chain(model: nn.Module, inputs: Tensor) -> list[_Call]:
    """Return the calls of the layers of `model`, or none unless each takes just the previous one's output."""
    layers = [
        layer for child in model.children() for layer in (child if type(child) is nn.Sequential else [child])
    ]
    calls: list[_Call] = []

    def record_call(module: nn.Module, arguments: tuple, keywords: dict, output: Tensor) -> None:
        calls.append(_Call(module=module, inputs=(*arguments, *keywords.values()), output=output))

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(record_call, with_kwargs=True))
        output = model(inputs)
    produced = [inputs, *(call.output for call in calls)]
    consumed = [*(call.inputs for call in calls), (output,)]
    is_chain = all(
        isinstance(tensor, torch.Tensor) and len(arguments) == 1 and arguments[0] is tensor
        for tensor, arguments in zip(produced, consumed, strict=True)
    )
    # A parameter of the model itself could be added in place between two layers.
    return calls if is_chain and not list(model.parameters(recurse=False)) else []
