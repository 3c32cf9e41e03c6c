"""The backbones named timm/NAME: their architecture, preprocessing and weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.budgets.pretrained_weights import PretrainedWeights, write_weights
from cilbench.errors import InputError, format_names
from cilbench.networks.timm_layers import TimmPreprocessing, TimmStage
from cilbench.networks.timm_stages import split_into_stages

PREFIX = "timm/"
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def is_timm_name(name: str) -> bool:
    """Return whether the backbone `name` is a timm model."""
    return name.startswith(PREFIX)


def get_model_config(name: str) -> Any:
    """Return timm's description of the weights of the backbone `name`, which takes no download."""
    try:
        import timm
    except ImportError as error:
        raise InputError(f"the backbone {name!r} needs timm: pip install timm") from error
    model_name = name.removeprefix(PREFIX)
    architecture, _, tag = model_name.partition(".")
    if not timm.is_model(architecture):
        matches = get_close_matches(architecture, timm.list_models(), n=1)
        suggestion = "".join(f" Did you mean {PREFIX + match!r}?" for match in matches)
        raise InputError(
            f"unknown backbone {name!r}: timm {timm.__version__} has no model {architecture!r}.{suggestion}"
        )
    try:
        return timm.get_pretrained_cfg(model_name, allow_unregistered=False)
    except RuntimeError as error:
        tags = [known.partition(".")[2] for known in timm.list_pretrained(f"{architecture}.*")]
        raise InputError(
            f"unknown backbone {name!r}: {architecture} has no weights {tag!r}. "
            f"Choose from: {format_names(tags) or 'none'}"
        ) from error


def resolve_input_size(name: str, input_size: int | None) -> int:
    """Return `input_size`, or if it is None the side on which the backbone `name` was trained."""
    return input_size or get_model_config(name).input_size[-1]


def list_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Return the parameters, buffers and other tensor attributes of `root` and its submodules, by name."""
    modules, tensors, seen = list(root.named_modules()), {}, set()
    # One traversal, since the feature cache calls this for every batch.
    for get_members in (attrgetter("_parameters"), attrgetter("_buffers"), get_own_attributes):
        for path, module in modules:
            for name, value in get_members(module).items():
                if isinstance(value, Tensor) and id(value) not in seen:
                    seen.add(id(value))
                    tensors[f"{path}.{name}".lstrip(".")] = value
    return tensors


def get_own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the plain attributes of `module` that `nn.Module` itself does not define, sorted by name."""
    attributes = vars(module)
    return {name: attributes[name] for name in sorted(attributes.keys() - _MODULE_INTERNALS)}


def copy_with_tensors[AnyModule: nn.Module](
    module: AnyModule, tensors: Mapping[str, Tensor], get_values: Callable[[str], Tensor]
) -> AnyModule:
    """Return a copy of `module` in which each of its named `tensors` is replaced by `get_values(name)`."""
    # deepcopy takes what its memo already holds in place of the original.
    memo = {
        id(tensor): nn.Parameter(get_values(name), tensor.requires_grad)
        if isinstance(tensor, nn.Parameter)
        else get_values(name)
        for name, tensor in tensors.items()
    }
    return copy.deepcopy(module, memo)


@dataclass(frozen=True, kw_only=True)
class TimmTemplate:
    """The backbone `name` at `input_size` on the meta device: its structure and shapes, without values."""

    name: str
    input_size: int
    stages: nn.ModuleList
    tensors: Mapping[str, Tensor]
    """The tensors of `stages`, by their names in the timm model."""

    @property
    def has_feature_maps(self) -> bool:
        """Whether there are several stages, which pass on (N, channels, side, side) and not tokens."""
        shapes: list[Any] = [stage.output_shape for stage in self.stages[:-1]]
        return bool(shapes) and all(len(shape) == 3 and shape[1] == shape[2] for shape in shapes)

    def make_stages(self, weights: PretrainedWeights | None) -> list[Any]:
        """Return new stages on the CPU, with `weights`, or with timm's random initialization if None."""
        if weights:
            get_values = weights.make_loader()
        else:
            get_values = list_tensors(_create_model(self.name, self.input_size)).__getitem__
        return list(copy_with_tensors(self.stages, self.tensors, get_values).train())


def get_template(name: str, input_size: int | None) -> TimmTemplate:
    """Return the template of the backbone `name`. Raises InputError if it cannot take `input_size`."""
    return _make_template(name, resolve_input_size(name, input_size))


@cache
def _make_template(name: str, input_size: int) -> TimmTemplate:
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            with torch.device("meta"):
                model = _create_model(name, input_size).eval()
            _check_patch_size(model, input_size)
            stages = split_into_stages(model, torch.empty(1, 3, input_size, input_size, device="meta"))
    except (AssertionError, RuntimeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"{name} cannot take input_size = {input_size}: {' '.join(str(error).split())}. "
            f"It was trained at {resolve_input_size(name, None)}"
        ) from error
    preprocessing = TimmPreprocessing(name.removeprefix(PREFIX), input_size)
    stages[0] = TimmStage([preprocessing, *stages[0].layers], stages[0].output_shape)
    return TimmTemplate(
        name=name, input_size=input_size, stages=nn.ModuleList(stages), tensors=list_tensors(model)
    )


def _check_patch_size(model: nn.Module, input_size: int) -> None:
    """Refuse a size of which the patch embedding would silently drop the last rows and columns."""
    projection = getattr(getattr(model, "patch_embed", None), "proj", None)
    if not isinstance(projection, nn.Conv2d) or projection.kernel_size != projection.stride:
        return
    if input_size % (patch_size := projection.stride[-1]):
        raise ValueError(f"expected a multiple of its patch size, {patch_size}")


def _create_model(name: str, input_size: int, **settings: Any) -> nn.Module:
    import timm

    size_settings = {"img_size": input_size} if get_model_config(name).fixed_input_size else {}
    return timm.create_model(name.removeprefix(PREFIX), num_classes=0, **size_settings, **settings)


@lru_cache(maxsize=1)
def get_placeholder_weights(name: str, input_size: int | None) -> PretrainedWeights:
    """Return constants, different for each tensor, that stand in for the checkpoint in a dry run."""
    return PretrainedWeights(
        {
            key: torch.full(tensor.shape, (1 + index / 4096) / max(tensor.numel(), 1)).to(tensor.dtype)
            for index, (key, tensor) in enumerate(get_template(name, input_size).tensors.items())
        }
    )


def cache_published_weights(name: str, input_size: int | None) -> str:
    """Download the weights of the backbone `name` if needed, cache them, and return their digest."""
    template = get_template(name, input_size)
    advice = "or set pretrained to a local file of its weights"
    if not (config := get_model_config(name)).has_weights:
        raise InputError(f"{name} has no published weights; choose another backbone, {advice}")
    try:
        return _cache_model(template, pretrained_cfg_overlay=_find_downloaded_file(config))
    except Exception as error:  # Hub clients raise errors of their own.
        raise InputError(
            f"the weights of {name} could not be downloaded ({' '.join(str(error).split())}). "
            f"Check the network connection, {advice}"
        ) from error


def _find_downloaded_file(config: Any) -> dict[str, Any]:
    """Return the settings that load an earlier download. timm itself would ask the hub for updates first."""
    from huggingface_hub import try_to_load_from_cache

    file_name = config.hf_hub_filename or "model.safetensors"
    path = config.hf_hub_id and try_to_load_from_cache(config.hf_hub_id, file_name)
    is_state_dict = isinstance(path, str) and path.endswith(".safetensors")
    return {"file": path, "custom_load": False} if is_state_dict else {}


def cache_local_weights(name: str, input_size: int | None, state: Mapping[str, Tensor], source: str) -> str:
    """Cache `state`, a timm state dict from the file `source`, for the backbone `name`. Return its digest."""
    template, classifier = get_template(name, input_size), get_model_config(name).classifier or ()
    state = {key: tensor for key, tensor in state.items() if not key.startswith(classifier)}
    # timm leaves a missing tensor at its random initialization, and ignores an unexpected one.
    with torch.device("meta"):
        expected = _create_model(name, template.input_size).state_dict()
    state = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")} | state
    for problem, keys in (("lack", expected.keys() - state), ("have the extra", state.keys() - expected)):
        if keys:
            raise InputError(
                f"the weights {source} do not fit {name}: they {problem} {format_names(keys, 3)}"
            )
    try:
        return _cache_model(template, pretrained_cfg_overlay={"state_dict": state})
    except RuntimeError as error:
        cause = " ".join(str(error).splitlines()[:2]).replace("\t", "")
        raise InputError(f"the weights {source} do not fit {name}: {cause}") from error


def _cache_model(template: TimmTemplate, **settings: Any) -> str:
    with torch.random.fork_rng([]):
        model = _create_model(template.name, template.input_size, pretrained=True, **settings)
    return write_weights({name: tensor.detach() for name, tensor in list_tensors(model).items()})
