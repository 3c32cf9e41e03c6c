"""Stock Avalanche and cilbench on the same network, batch size and augmentation.

Each trains in its own process, since cilbench changes the allocator's settings for a whole process.
"""

import multiprocessing
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

from cilbench.data.images import get_pixel_statistics
from cilbench.networks.network import ExpandableNetwork
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.runtime.device import Hardware
from cilbench.training.fit_spec import TrainerCallback
from cilbench.training.trainer import MIN_COMPILED_STEPS
from tests.support import reference_losses
from tests.support.helpers import make_strategy_at_task

TASK_10 = {"tasks": 10, "backbone": "resnet32", "train": False, "size": 10, "side": 32, "count": 128 * 50}


def train_with_cilbench(name, after_step, compiles_layers=False):
    hardware = replace(Hardware.choose(cuda_graphs=True), compiles_layers=compiles_layers)
    hardware.prepare()
    strategy_class = get_builtin_strategies()[name]
    strategy, task = make_strategy_at_task(
        strategy_class, hardware=hardware, steps=MIN_COMPILED_STEPS, **TASK_10
    )
    task.trainer.callbacks.append(callback := TrainerCallback())
    callback.on_step_end = after_step
    strategy.train(task)


class PerImageDataset(torch.utils.data.Dataset):
    def __init__(self, task):
        self.images, self.targets = task.images.permute(0, 2, 3, 1).cpu().numpy(), task.labels.tolist()
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(brightness=63 / 255),
                transforms.ToTensor(),
                transforms.Normalize(*get_pixel_statistics(3)),
            ]
        )

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.targets[index]


def train_with_avalanche(name, after_step):
    from avalanche.benchmarks import nc_benchmark
    from avalanche.training import Naive

    hardware = Hardware.choose(precision="fp32")
    strategy, task = make_strategy_at_task(get_builtin_strategies()[name], hardware=hardware, **TASK_10)
    network = strategy.network.to(memory_format=torch.contiguous_format)
    teacher = ExpandableNetwork(task.make_backbone(), task.old_classes).to(hardware.device).eval()
    teacher.to(memory_format=torch.contiguous_format)
    auxiliary = getattr(task.scratch, "auxiliary", torch.nn.Identity())

    class StockStrategy(Naive):
        def forward(self):
            if name == "replay":
                return F.cross_entropy(reference_losses.compute_logits(network, self.mb_x), self.mb_y)
            if name == "icarl":
                return reference_losses.compute_icarl_loss(network, teacher, self.mb_x, self.mb_y)
            return reference_losses.compute_expansion_loss(
                network, auxiliary, task.old_classes, self.mb_x, self.mb_y
            )

        def criterion(self):
            return self.mb_output

        def _after_training_iteration(self, **kwargs):
            super()._after_training_iteration(**kwargs)
            after_step()

    model, data = torch.nn.ModuleList([network, auxiliary]), PerImageDataset(task)
    stock_strategy = StockStrategy(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=2e-4),
        train_mb_size=128,
        train_epochs=200,
        device=hardware.device,
        evaluator=None,
    )
    stock_strategy.train(nc_benchmark(data, data, 1, task_labels=False).train_stream[0])


def _serve_steps(train, name, pipe):
    remaining_steps, completed_steps = 0, 0

    def after_step():
        nonlocal remaining_steps, completed_steps
        completed_steps += 1
        if not remaining_steps:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            pipe.send(completed_steps)
            remaining_steps = pipe.recv()
        remaining_steps -= 1

    train(name, after_step)


@contextmanager
def start_paused(train, name):
    """Yield a function that lets `train` take some steps, and returns its number of steps so far."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cilbench.training.avalanche.plugin_trainer"])
    pipe, child_pipe = context.Pipe()
    process = context.Process(target=_serve_steps, args=(train, name, child_pipe))
    process.start()
    child_pipe.close()

    def take_steps(step_count):
        pipe.send(step_count)
        return pipe.recv()

    try:
        pipe.recv()
        yield take_steps
    finally:
        process.terminate()
        process.join()
