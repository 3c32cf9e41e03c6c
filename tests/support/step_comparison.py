"""A few steps of a strategy's second task, for comparing two ways of running the same step."""

from tests.support.builtins import FROZEN_FEATURE_STRATEGIES, get_small_backbone, get_small_options
from tests.support.helpers import make_strategy_at_task
from tests.support.second_task import fill_memory_from_task


def train_second_task(strategy_class, hardware, options=None, **settings):
    """Return the network's weights and the logged values after a second task on noise."""
    settings = {"recipe": "fast", "steps": 5, "side": 8, "count": 12, "batch_size": 4} | settings
    backbone = get_small_backbone(strategy_class.name)
    options = get_small_options(strategy_class.name) | (options or {})
    strategy, task = make_strategy_at_task(strategy_class, 2, backbone, hardware, options, **settings)
    if strategy.name not in FROZEN_FEATURE_STRATEGIES:  # Their steps are all in the first task.
        fill_memory_from_task(strategy, task)
    strategy.train(task)
    strategy.after_task(task)
    strategy.refresh(task)
    return strategy.network.state_dict(), task.trainer.metrics.logs
