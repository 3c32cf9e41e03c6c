"""The built-in strategies in groups, and a small backbone on which each one runs."""

from cilbench.registry.discovery import get_builtin_strategies
from cilbench.strategies.features.base import FrozenFeatureStrategy
from tests.support.tiny_vit import TINY_VIT, get_tiny_vit_settings

TRANSFORMER_STRATEGIES = [
    name
    for name, strategy_class in get_builtin_strategies().items()
    if getattr(strategy_class, "needs_transformer", False)
]
CONVOLUTIONAL_STRATEGIES = [name for name in get_builtin_strategies() if name not in TRANSFORMER_STRATEGIES]
"""Those that run on a convolutional network without pretrained weights."""
FROZEN_FEATURE_STRATEGIES = [
    name
    for name, strategy_class in get_builtin_strategies().items()
    if issubclass(strategy_class, FrozenFeatureStrategy)
]

_SMALL_OPTIONS = {
    "ranpac": {"width": 60},
    "aper": {"rank": 4},
    "ease": {"rank": 4},
    "slca": {"rank": 4, "alignment_samples": 8},
    "l2p": {"pool_size": 8},
    "dualprompt": {"expert_length": 2},
    "coda-prompt": {"pool_size": 10},
}
# It holds the tiny transformer's weights, which slca changes.
TRANSFORMER_BUDGET = "2MiB"


def get_small_options(name):
    """Return options that replace the published size of the strategy `name`, if that is large."""
    return dict(_SMALL_OPTIONS.get(name, {}))


def get_small_backbone(name):
    """Return the backbone of `make_context` for the strategy `name`."""
    return TINY_VIT if name in TRANSFORMER_STRATEGIES else "small2"


def get_small_settings(*names):
    """Return the suite keys with which the strategies `names`, all of one group, run quickly."""
    settings = {"options": {name: get_small_options(name) for name in names}}
    if names[0] in TRANSFORMER_STRATEGIES:
        settings |= get_tiny_vit_settings() | {"budget": TRANSFORMER_BUDGET}
    return settings
