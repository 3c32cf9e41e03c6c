"""Choosing the rank, pool size or prefix length with which a strategy fills its budget."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from cilbench.budgets import quantization
from cilbench.strategies.sizing import choose_largest_size
from cilbench.training.task import Task


def count_stored_bytes(tensors: Iterable[Tensor], task: Task) -> int:
    """Return the bytes of `tensors` under the weight encoding of the run of `task`."""
    weight_type = task.context.encodings.weights
    return sum(
        quantization.encode(tensor, weight_type).nbytes
        if weight_type != "fp32" and quantization.is_encodable(tensor)
        else tensor.nbytes
        for tensor in tensors
    )


def choose_size(
    task: Task, make_tensors: Callable[[int], Iterable[Tensor]], *, sizes: range, published: int
) -> int:
    """Return the largest of `sizes` that fits in `task.free_bytes`, or `published` without a byte budget.

    Args:
        make_tensors: Returns, for a size, all tensors that the strategy adds until the last task ends. Their
            bytes must be linear in the size, since only the two smallest sizes are built.
        sizes: Ascending and consecutive. `published` is limited to the last of them.
    """
    free_bytes = task.free_bytes
    if free_bytes is None:
        return min(max(published, sizes[0]), sizes[-1])
    with torch.random.fork_rng([]):  # A size that is chosen trains as the same size does when it is set.
        first, second = (count_stored_bytes(make_tensors(sizes[0] + step), task) for step in (0, 1))
    return choose_largest_size(lambda size: first + (second - first) * (size - sizes[0]), free_bytes, sizes)
