"""Pretrained weights, from a file or from timm, renamed to fit a backbone."""

import pickle
import re
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from cilbench.budgets import quantization
from cilbench.budgets.pretrained_weights import compute_weights_digest, get_weights_path
from cilbench.data.images import get_pixel_statistics
from cilbench.errors import InputError
from cilbench.files import open_atomic
from cilbench.networks import timm_models
from cilbench.networks.backbones import Backbone, Shape, make_backbone

WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
_IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

State = dict[str, Tensor]


@torch.no_grad()
def round_weights(backbone: Backbone, weight_type: str) -> None:
    """Give the weights of `backbone` the values that they have after being stored in `weight_type`."""
    if weight_type != "fp32":
        for weights in filter(quantization.is_encodable, nn.ModuleList(backbone.blocks).parameters()):
            weights.copy_(
                quantization.decode(quantization.encode(weights, weight_type), weight_type, weights.shape)
            )


def load_pretrained_weights(backbone: Backbone, digest: str) -> None:
    """Copy the cached weights with `digest` into `backbone`."""
    nn.ModuleList(backbone.blocks).load_state_dict(safetensors.torch.load_file(get_weights_path(digest)))


def cache_pretrained_weights(source: str, backbone: str, shape: Shape, input_size: int | None = None) -> str:
    """Convert the weights `source`, a path or a timm name, for `backbone` and images of `shape`.

    Returns the digest under which they are cached. Raises InputError if they do not fit.
    """
    if timm_models.is_timm_name(backbone):
        return _cache_timm_weights(source, backbone, input_size)
    if source.endswith(WEIGHT_SUFFIXES):
        state, statistics = _read_file(Path(source).expanduser()), _IMAGENET_STATISTICS
    else:
        state, statistics = _download_from_timm(source, backbone)
    if "conv1.weight" in state and "bn1.running_mean" in state:
        state = _rename_torchvision_keys(_fold_normalization(state, statistics, shape[0]))
    elif any(name.startswith("network.branches.0.") for name in state):
        state = _extract_saved_backbone(state)
    expected = nn.ModuleList(make_backbone(backbone, shape).blocks).state_dict()
    state = {name: zero for name, zero in expected.items() if name.endswith("num_batches_tracked")} | state
    shapes = [
        {name: tuple(tensor.shape) for name, tensor in tensors.items()} for tensors in (expected, state)
    ]
    if mismatched := [name for name in (*expected, *state) if shapes[0].get(name) != shapes[1].get(name)]:
        name = mismatched[0]
        raise InputError(
            f"the weights {source} do not fit {backbone}: {name} is {shapes[1].get(name, 'missing')} in "
            f"them, and {shapes[0].get(name, 'missing')} in the backbone. Set the one they were made for"
        )
    content = safetensors.torch.save({name: state[name].to(expected[name]).contiguous() for name in expected})
    digest = compute_weights_digest(content)
    with open_atomic(get_weights_path(digest)) as stream:
        stream.write(content)
    return digest


def get_published_source(backbone: str) -> str:
    """Return timm's full name, with the tag, of the published weights of the timm backbone `backbone`."""
    config = timm_models.get_model_config(backbone)
    return ".".join(filter(None, (config.architecture, config.tag)))


def _cache_timm_weights(source: str, backbone: str, input_size: int | None) -> str:
    if source.endswith(WEIGHT_SUFFIXES):
        state = _read_file(Path(source).expanduser())
        return timm_models.cache_local_weights(backbone, input_size, state, source)
    if source != get_published_source(backbone):
        raise InputError(
            f"pretrained is {source!r} for {backbone}; expected a file that ends in "
            f"{' or '.join(WEIGHT_SUFFIXES)}. To choose published weights, set backbone to timm/NAME.TAG"
        )
    return timm_models.cache_published_weights(backbone, input_size)


def _read_file(path: Path) -> State:
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
            state = state.get("state_dict", state)
    except (
        OSError,
        RuntimeError,
        EOFError,
        AttributeError,
        pickle.UnpicklingError,
        safetensors.SafetensorError,
    ) as error:
        cause = error if isinstance(error, OSError) else "it is damaged, or holds more than a state dict"
        raise InputError(f"the weights {path} cannot be read: {cause}") from error
    return {name.removeprefix("module."): value for name, value in state.items() if isinstance(value, Tensor)}


def _download_from_timm(name: str, backbone: str) -> tuple[State, tuple]:
    # By name, since a variant with other activations or pooling can have the same tensors.
    if (architecture := name.partition(".")[0]) != backbone.removesuffix("-bottleneck"):
        raise InputError(
            f"the timm weights {name!r} are for {architecture}, not {backbone}; set a backbone of that name, "
            f"or give a file that ends in {' or '.join(WEIGHT_SUFFIXES)}"
        )
    try:
        import timm
    except ImportError as error:
        raise InputError(f"the weights {name!r} need timm: pip install timm") from error
    try:
        model = timm.create_model(name, pretrained=True)
    except Exception as error:  # Hub clients raise errors of their own.
        raise InputError(f"timm could not load {name!r}: {' '.join(str(error).split())}") from error
    config = timm.data.resolve_model_data_config(model)
    return model.state_dict(), (config["mean"], config["std"])


def _fold_normalization(state: State, statistics: Sequence[Sequence[float]], channels: int) -> State:
    """Adapt the stem from the source's input `statistics` to cilbench's. It is exact except for padding."""
    (source_mean, source_std), (mean, std) = (
        torch.tensor(values)[..., None, None] for values in (statistics, get_pixel_statistics(channels))
    )
    filters = state["conv1.weight"].float()
    if filters.shape[1] != len(source_mean):
        return state
    offset = (filters * (mean - source_mean) / source_std).sum((1, 2, 3))
    filters = filters * std / source_std
    filters = filters.sum(1, keepdim=True) if channels == 1 else filters
    return state | {"conv1.weight": filters, "bn1.running_mean": state["bn1.running_mean"] - offset}


def _rename_torchvision_keys(state: State) -> State:
    blocks = {
        tuple(map(int, found.groups())) for name in state if (found := re.match(r"layer(\d)\.(\d+)", name))
    }
    parts = {"downsample.0": "shortcut.conv", "downsample.1": "shortcut.norm"}
    for index in range(3):
        parts |= {f"conv{index + 1}": f"units.{index}.conv", f"bn{index + 1}": f"units.{index}.norm"}
    modules = {"conv1": "0.0.conv", "bn1": "0.0.norm"}
    for number, (stage, index) in enumerate(sorted(blocks), 1):
        modules |= {
            f"layer{stage}.{index}.{source}": f"{number}.{target}" for source, target in parts.items()
        }
    entries = ((name.rpartition("."), tensor) for name, tensor in state.items())
    return {
        f"{modules.get(module, module)}.{leaf}": tensor
        for (module, _, leaf), tensor in entries
        if module != "fc"
    }


def _extract_saved_backbone(state: State) -> State:
    """Return the shared layers and the first branch, keyed by block index."""
    pattern = re.compile(r"network\.(shared|branches\.0)\.(\d+)\.(.+)")
    found = [(match, tensor) for name, tensor in state.items() if (match := pattern.fullmatch(name))]
    split = max((int(match[2]) + 1 for match, _ in found if match[1] == "shared"), default=0)
    return {f"{int(match[2]) + split * (match[1] != 'shared')}.{match[3]}": tensor for match, tensor in found}
