"""Online replay in cilbench and in stock Avalanche, on one stream, network, buffer size and augmentation."""

import tempfile
import warnings
from pathlib import Path

import torch
from torchvision.transforms import v2

from cilbench.engine.rng import derive_seed
from cilbench.execution.job_runner import run_job
from cilbench.networks.backbones import make_backbone
from cilbench.networks.network import ExpandableNetwork
from cilbench.planning.jobs import make_jobs
from cilbench.planning.planner import make_plan
from cilbench.quiet import suppress_avalanche_warnings
from cilbench.runtime.device import Hardware
from cilbench.suites.loader import load_suite
from cilbench.training.augmentation import SHIFT_FRACTION

with suppress_avalanche_warnings():
    from avalanche.benchmarks.scenarios.online import split_online_stream
    from avalanche.benchmarks.utils import TransformGroups, make_avalanche_dataset
    from avalanche.training import Naive
    from avalanche.training.plugins import ReplayPlugin
    from avalanche.training.storage_policy import ReservoirSamplingBuffer

EVALUATION_BATCH_SIZE = 256


def make_replay_jobs(**settings):
    """Return a job for each seed of `cifar100-online` with `settings`. Only the tasks' ends are scored."""
    fixed = {"strategy": "replay", "evaluation_interval": 10**9}
    suite = load_suite("cifar100-online", fixed | settings)
    return make_jobs(suite, make_plan(suite), Hardware.choose("cpu", "fp32"))


def run_with_cilbench(job):
    """Return the accuracy after each task of the whole run, with its metering and its checkpoints."""
    with tempfile.TemporaryDirectory() as directory:
        record = run_job(job, Path(directory, "checkpoint"))
    assert record.status == "done", record.message
    return [task.accuracy for task in record.tasks]


def run_with_avalanche(job):
    """Return the accuracy after each task, from Avalanche's `ReplayPlugin` with a reservoir."""
    spec, scenario, seed = job.plan.spec, job.load_scenario(), job.record.seed
    recipe, capacity = spec.recipe, job.plan.exemplars
    torch.manual_seed(seed)
    network = ExpandableNetwork(make_backbone(spec.backbone, spec.image_shape), len(job.tasks[0]))
    plugin = ReplayPlugin(
        capacity, batch_size_mem=recipe.replay_batch_size, storage_policy=ReservoirSamplingBuffer(capacity)
    )
    strategy = Naive(
        model=network,
        optimizer=torch.optim.SGD(network.parameters(), recipe.initial_phase.learning_rate),
        train_mb_size=recipe.batch_size,
        plugins=[plugin],
        evaluator=None,
    )
    transform = make_transform(recipe.augmentation, spec.image_shape[1])
    accuracies, transform_groups = [], TransformGroups({"train": (transform, None), "eval": (None, None)})
    for index, experience in enumerate(scenario.benchmark.train_stream):
        network.grow(scenario.experiences[index].class_count)
        experience.dataset = make_avalanche_dataset(experience.dataset, transform_groups=transform_groups)
        stream_seed = derive_seed(seed, index, "stream")
        # The plugin warns of a deprecation at every batch, and overrides any filter.
        with warnings.catch_warnings(record=True):
            for batch in split_online_stream([experience], recipe.batch_size, seed=stream_seed):
                strategy.train(batch)
        test_sets = [scenario.benchmark.test_stream[seen].dataset for seen in range(index + 1)]
        accuracies.append(compute_accuracy(network, torch.utils.data.ConcatDataset(test_sets)))
    return accuracies


def make_transform(augmentation, side):
    crop = v2.RandomCrop(side, padding=round(side * SHIFT_FRACTION), padding_mode="reflect")
    transforms = {"mirrored-crop": crop, "flip": v2.RandomHorizontalFlip()}
    return v2.Compose([transforms[name] for name in augmentation])


@torch.no_grad()
def compute_accuracy(network, dataset):
    network.eval()
    loader = torch.utils.data.DataLoader(dataset, EVALUATION_BATCH_SIZE)
    return 100 * sum(int((network(x).argmax(1) == y).sum()) for x, y, _ in loader) / len(dataset)


IMPLEMENTATIONS = {"Avalanche": run_with_avalanche, "cilbench": run_with_cilbench}
