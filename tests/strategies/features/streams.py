"""Taking a strategy on frozen features through a short stream of digits."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from sklearn.datasets import load_digits

from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.engine.evaluation import prepare_for_inference
from cilbench.engine.learner import Learner, TaskData
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.training.augmentation import normalize
from cilbench.training.context import ScenarioInfo
from cilbench.training.strategy import Strategy
from tests.support.helpers import make_context

CLASSES_PER_TASK, TASK_COUNT = 2, 3
CLASS_COUNT = CLASSES_PER_TASK * TASK_COUNT
TRAIN_COUNT, QUERY_COUNT = 240, 30


@dataclass(frozen=True, kw_only=True)
class StreamResult:
    """The final `strategy`, its backbone's float64 features, and its `scores` for the query images."""

    strategy: Strategy
    train_features: np.ndarray
    train_labels: np.ndarray
    query_features: np.ndarray
    scores: np.ndarray


def run_stream(name, **options):
    """Train the strategy `name` without a budget, on a backbone that is frozen after the first task."""
    digits = load_digits(n_class=CLASS_COUNT)
    images = torch.from_numpy(digits.images * 15).byte()[:, None]
    train_images, query_images = images[:TRAIN_COUNT], images[-QUERY_COUNT:]
    labels = torch.from_numpy(digits.target[:TRAIN_COUNT])
    scenario = ScenarioInfo(image_shape=(1, 8, 8), task_count=TASK_COUNT, class_count=CLASS_COUNT)
    context = replace(make_context("small2", recipe="fast", steps=10, batch_size=16), scenario=scenario)
    learner = Learner(strategy_class=get_builtin_strategies()[name], options=options, context=context)
    for index in range(TASK_COUNT):
        is_in_task = labels // CLASSES_PER_TASK == index
        data = TaskData(
            index=index,
            old_classes=CLASSES_PER_TASK * index,
            classes=CLASSES_PER_TASK * (index + 1),
            images=train_images[is_in_task],
            labels=labels[is_in_task],
        )
        learner.restore(learner.run_task(data, MemoryBudget(limit_bytes=None)).snapshot)
    strategy = prepare_for_inference(learner.strategy, context.hardware)
    with torch.no_grad():
        return StreamResult(
            strategy=strategy,
            train_features=strategy.network(normalize(train_images)).double().numpy(),
            train_labels=labels.numpy(),
            query_features=strategy.network(normalize(query_images)).double().numpy(),
            scores=strategy.predict(normalize(query_images)).numpy(),
        )


def center_rows(scores):
    """Return `scores` minus each row's mean, which changes no prediction."""
    return scores - scores.mean(1, keepdims=True)
