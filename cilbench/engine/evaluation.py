"""Scoring a stored strategy on the test data of the tasks seen."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from cilbench.data.scenario import Scenario
from cilbench.errors import format_source_location
from cilbench.networks.folding import fuse_in_place
from cilbench.runtime.device import Hardware
from cilbench.runtime.macs import MacCounter
from cilbench.training.inference import infer
from cilbench.training.strategy import Strategy
from cilbench.training.trainables import find_instances

TOP_K = 5


def prepare_for_inference(evaluation_copy: Strategy, hardware: Hardware) -> Strategy:
    """Fuse the modules of `evaluation_copy` in place for `hardware`, and return it. It cannot train again."""
    for module in find_instances(nn.Module, evaluation_copy):
        fuse_in_place(module.eval(), hardware.dtype)
    with torch.no_grad():
        evaluation_copy.prepare_prediction()
    return evaluation_copy


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Accuracies in percent, and the cost of predicting one image."""

    accuracy: float
    task_accuracies: list[float]
    top5_accuracy: float | None
    inference_macs: int
    task_choice_accuracy: float | None
    """How often the predicted class belongs to the image's task. None if every task has all classes."""
    within_task_accuracy: float | None
    """The accuracy if the task were given. This is a diagnostic, not a result."""
    head_accuracy: float | None = None
    """The accuracy on a long tail's largest third of classes, once one of them has been seen."""
    tail_accuracy: float | None = None
    """The same for its smallest third."""


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Scores strategies on the tasks of `scenario` up to `last_task_index`, inclusive."""

    scenario: Scenario
    last_task_index: int
    hardware: Hardware

    def compute_scores(self, evaluation_copy: Strategy) -> Scores:
        """Score `evaluation_copy`, which is altered and sees test data, and so must be discarded."""
        prepare_for_inference(evaluation_copy, self.hardware)
        experiences = self.scenario.experiences[: self.last_task_index + 1]
        class_count, has_domains = experiences[-1].class_count, bool(self.scenario.options.domains)
        task_sizes = torch.tensor([len(task.new_classes) for task in experiences])
        class_tasks = torch.repeat_interleave(task_sizes)[:class_count]
        mac_counter = MacCounter(counts_every_batch=bool(evaluation_copy.operating_points()))
        predict = partial(_predict_checked, evaluation_copy, class_count)

        columns = []
        for chunk in self.scenario.iterate_test_data(self.last_task_index):
            scores = infer(predict, chunk.images, self.hardware, mac_counter).float().cpu()
            top_classes = scores.topk(min(TOP_K, class_count)).indices
            is_other_task = class_tasks != chunk.task_indices[:, None]
            best_in_task = scores.masked_fill_(is_other_task, -torch.inf).argmax(1)
            columns.append((top_classes, best_in_task, chunk.labels, chunk.task_indices))
        top_classes, best_in_task, labels, task_indices = map(torch.cat, zip(*columns, strict=True))

        is_correct = (top_classes == labels[:, None]).double()
        is_right_task = class_tasks[top_classes[:, 0]] == task_indices
        head_accuracy, tail_accuracy = self._compute_head_and_tail_accuracy(is_correct[:, 0], labels)
        return Scores(
            accuracy=_compute_percentage(is_correct[:, 0]),
            task_accuracies=(
                100 * task_indices.bincount(is_correct[:, 0]) / task_indices.bincount()
            ).tolist(),
            top5_accuracy=_compute_percentage(is_correct.sum(1)) if class_count >= TOP_K else None,
            inference_macs=round(mac_counter.macs / len(labels)),
            task_choice_accuracy=None if has_domains else _compute_percentage(is_right_task),
            within_task_accuracy=None if has_domains else _compute_percentage(best_in_task == labels),
            head_accuracy=head_accuracy,
            tail_accuracy=tail_accuracy,
        )

    def _compute_head_and_tail_accuracy(self, is_correct: Tensor, labels: Tensor) -> list[float | None]:
        if not (long_tail := self.scenario.options.long_tail):
            return [None, None]
        class_masks = long_tail.make_head_and_tail_masks(self.scenario.experiences[-1].class_count)
        parts = [is_correct[torch.from_numpy(mask)[labels]] for mask in class_masks]
        return [_compute_percentage(part) if len(part) else None for part in parts]


def _predict_checked(strategy: Strategy, class_count: int, images: Tensor) -> Tensor:
    scores = strategy.predict(images)
    if not isinstance(scores, Tensor) or scores.shape != (len(images), class_count):
        found = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise TypeError(
            f"predict must return scores of shape {(len(images), class_count)}, not {found}"
            f"{format_source_location(strategy.predict)}"
        )
    if scores.isnan().any():
        raise FloatingPointError("predict returned NaN; training has diverged")
    return scores


def _compute_percentage(is_correct: Tensor) -> float:
    return 100 * is_correct.double().mean().item()
