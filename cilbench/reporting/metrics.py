"""Metrics of one run, and of one strategy over budgets. Accuracies are percentages."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from cilbench.budgets.units import MIB

AccuracyMatrix = Sequence[Sequence[float]]
"""`matrix[t][j]` is the accuracy on task j after training task t, for j <= t."""


def compute_forgetting(matrix: AccuracyMatrix) -> float | None:
    """Return the mean over old tasks of their best earlier accuracy minus their final one, in points."""
    *earlier_rows, last_row = matrix
    if not earlier_rows:
        return None
    return fmean(
        [
            max([row[task] for row in earlier_rows[task:]]) - last_row[task]
            for task in range(len(earlier_rows))
        ]
    )


def compute_backward_transfer(matrix: AccuracyMatrix) -> float | None:
    """Return the mean over old tasks of their final accuracy minus their first one, in points."""
    *earlier_rows, last_row = matrix
    if not earlier_rows:
        return None
    return fmean([last_row[task] - row[task] for task, row in enumerate(earlier_rows)])


def compute_accuracy_per_mib(accuracy: float, budget_bytes: int) -> float:
    """Return `accuracy` divided by `budget_bytes` in MiB."""
    return accuracy / (budget_bytes / MIB)


def compute_auc(
    budgets: Sequence[float], accuracies: Sequence[float], span: tuple[float, float] | None = None
) -> float:
    """Return the area under the curve as published: trapezoids of MiB by accuracy as a fraction.

    Args:
        budgets: Ascending sizes in bytes.
        accuracies: The accuracy at each budget.
        span: The range of bytes to integrate over, within `budgets`. The default is all of them.
    """
    low, high = span or (budgets[0], budgets[-1])
    knots = np.array([low, *(budget for budget in budgets if low < budget < high), high])
    return float(np.trapezoid(np.interp(knots, budgets, accuracies) / 100, knots / MIB))


def normalize_auc(area: float, span: tuple[float, float]) -> float:
    """Return `area` as the mean accuracy over `span`, a range of bytes."""
    return 100 * area / ((span[1] - span[0]) / MIB)
