"""Choosing the numbers of threads and of concurrent runs.

A run's results depend on its thread count. So that count follows from the run's network, the core count and
explicit settings alone: never from the load, or from which other runs remain.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import joblib
import psutil
import torch
from torch import nn

from cilbench.networks.backbones import make_backbone
from cilbench.networks.timm_models import is_timm_name
from cilbench.planning.planner import RunPlan
from cilbench.runtime.macs import MacCounter
from cilbench.training.sampler import plan_epoch

# The forward pass of one batch must give each thread this much work, or synchronization takes the gain.
MIN_MACS_PER_THREAD = 250_000_000
# Fewer optimizer steps of a small network end before a worker process has started.
MIN_STEPS_FOR_WORKERS = 1000
MEMORY_BYTES_PER_RUN = 2 * 2**30
# A forward pass below this leaves much of a GPU idle. ResNet-32 has 9e9 at batch size 128.
MAX_MACS_FOR_STREAMS = 20_000_000_000
DEFAULT_STREAM_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class CpuAllocation:
    """Divides `core_count` cores between runs."""

    core_count: int
    is_explicit: bool
    """Whether OMP_NUM_THREADS gave `core_count`, in which case even a small network gets all of its share."""
    requested_jobs: int | None

    @classmethod
    def detect(cls, requested_jobs: int | None) -> Self:
        """Count the cores within torch's thread setting, the CPU affinity and a container's CPU quota."""
        is_explicit = bool(os.environ.get("OMP_NUM_THREADS"))
        core_count = torch.get_num_threads()
        if not is_explicit:
            core_count = min(core_count, joblib.cpu_count())
        return cls(core_count=core_count, is_explicit=is_explicit, requested_jobs=requested_jobs)

    def choose_thread_count(self, plan: RunPlan) -> int:
        """Return the number of threads for the run in `plan`."""
        limit = max(self.core_count // (self.requested_jobs or 1), 1)
        if self.is_explicit or limit == 1 or _may_be_large(plan):
            return limit
        return min(max(_count_batch_macs(plan) // MIN_MACS_PER_THREAD, 1), limit)

    def choose_job_count(self, plans: Sequence[RunPlan]) -> int:
        """Return how many of the runs in `plans` to train at once, when no number was requested."""
        if self.is_explicit or sum(map(_estimate_step_count, plans)) < MIN_STEPS_FOR_WORKERS:
            return 1
        limit_by_cores = self.core_count // max(map(self.choose_thread_count, plans))
        limit_by_memory = psutil.virtual_memory().total // MEMORY_BYTES_PER_RUN
        return max(min(limit_by_cores, limit_by_memory), 1)


def choose_stream_count(plans: Sequence[RunPlan], memory_bytes: int) -> int:
    """Return how many of the runs in `plans` to train at once on a GPU of `memory_bytes`."""
    if any(_may_be_large(plan) or _count_batch_macs(plan) > MAX_MACS_FOR_STREAMS for plan in plans):
        return 1
    run_bytes = MEMORY_BYTES_PER_RUN + max(map(_estimate_image_bytes, plans), default=0)
    return max(min(DEFAULT_STREAM_COUNT, memory_bytes // run_bytes), 1)


def _estimate_image_bytes(plan: RunPlan) -> int:
    """Allow for three copies of all training images, as when a run keeps them all."""
    return 3 * sum(map(sum, plan.spec.image_counts)) * math.prod(plan.spec.image_shape)


def _may_be_large(plan: RunPlan) -> bool:
    return "backbone" in plan.own_components or is_timm_name(plan.spec.backbone)


def _count_batch_macs(plan: RunPlan) -> int:
    return _count_backbone_macs(plan.spec.backbone, plan.spec.image_shape) * plan.spec.recipe.batch_size


@cache
def _count_backbone_macs(backbone: str, image_shape: tuple[int, int, int]) -> int:
    """Return the multiply-accumulates of a forward pass on one image."""
    counter = MacCounter()
    with torch.random.fork_rng([]), torch.no_grad():
        network = nn.Sequential(*make_backbone(backbone, image_shape).blocks).eval()
        with counter.count(1):
            network(torch.zeros(1, *image_shape))
    return round(counter.macs)


def _estimate_step_count(plan: RunPlan) -> int:
    """Count the steps of each task's first phase, without any exemplars."""
    recipe = plan.spec.recipe
    return sum(
        plan_epoch(recipe, new_count=sum(counts), replay_count=0, old_class_fraction=0).count_steps(
            recipe.get_phase(index)
        )
        for index, counts in enumerate(plan.spec.image_counts)
    )
