"""Refusing the built-in strategies that cannot work on a timm backbone."""

from cilbench.engine.spec import RunSpec
from cilbench.errors import InputError
from cilbench.networks.timm_models import get_template, is_timm_name
from cilbench.training.strategy import Strategy

_PRUNING_STRATEGIES = {"der-pruned", "pnc"}
_FEATURE_MAP_STRATEGIES = {"parallel-streams", "podnet"}
_FEATURE_MAP_OPTIONS = {"exits": ("plain", "imitation"), "router": ("pooled",)}


def check_backbone_support(spec: RunSpec, strategy_class: type[Strategy]) -> None:
    """Raise InputError if `strategy_class`, with the options of `spec`, needs what its backbone lacks."""
    if not is_timm_name(spec.backbone):
        return
    names = {vars(base).get("name") for base in strategy_class.__mro__}
    if names & _PRUNING_STRATEGIES:
        raise InputError("it prunes the convolutional maps of built-in backbones only, such as resnet18")
    if get_template(spec.backbone, spec.input_size).has_feature_maps:
        return
    advice = "needs convolutional maps between the blocks; choose a backbone such as timm/resnet18.a1_in1k"
    if names & _FEATURE_MAP_STRATEGIES:
        raise InputError(f"it {advice}")
    for option, values in _FEATURE_MAP_OPTIONS.items():
        if (value := spec.options.get(option, getattr(strategy_class, option, None))) in values:
            raise InputError(f"its option {option} = {value!r} {advice}")
