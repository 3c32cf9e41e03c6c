"""Strategies on the tiny vision transformer, taken through tasks of two classes of noise."""

from dataclasses import replace

import torch

from cilbench.budgets.encodings import Encodings
from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.budgets.rules import RULES
from cilbench.engine.learner import Learner
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.training.context import ScenarioInfo
from cilbench.training.pretrained_recipes import adapt_recipe
from tests.support.helpers import make_context, make_noise_task_data
from tests.support.tiny_vit import INPUT_SIZE, TINY_VIT, get_tiny_vit_digest

WIDTH, DEPTH, TASK_COUNT = 64, 6, 3


def make_learner(name, options=None, *, budget=None, weights="fp32", **recipe_changes):
    """Return a learner of the strategy `name`, whose phases have two steps of the `fast` recipe."""
    torch.manual_seed(0)
    context = make_context(TINY_VIT, recipe="fast", steps=2, **{"batch_size": 64} | recipe_changes)
    context = replace(
        context,
        scenario=ScenarioInfo(
            image_shape=(3, 16, 16), task_count=TASK_COUNT, class_count=2 * TASK_COUNT, image_count=1000
        ),
        recipe=adapt_recipe(context.recipe, name),
        memory_budget=MemoryBudget(limit_bytes=budget, rule=RULES["exclude-pretrained"]),
        encodings=Encodings(weights=weights),
        pretrained_digest=get_tiny_vit_digest(),
        input_size=INPUT_SIZE,
    )
    options = ({"alignment_samples": 8} if name == "slca" else {}) | (options or {})
    return Learner(strategy_class=get_builtin_strategies()[name], options=options, context=context)


def make_task_data(learner, index):
    """Return task `index`, in which the labels of 8 images alternate between two new classes."""
    data = make_noise_task_data(index, learner.context, count=8)
    return replace(data, labels=data.old_classes + data.labels % 2)


def run_task(learner, index):
    """Take `learner` through task `index`, continue from its stored state, and return the task's result."""
    result = learner.run_task(make_task_data(learner, index), learner.context.memory_budget)
    learner.restore(result.snapshot)
    return result


def train_tasks(name, task_count, options=None, **settings):
    """Return a learner of the strategy `name` after its first `task_count` tasks."""
    learner = make_learner(name, options, **settings)
    for index in range(task_count):
        run_task(learner, index)
    return learner
