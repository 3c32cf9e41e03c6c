"""The images on which a clone is trained and evaluated."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilbench.data import sources
from cilbench.data.examples import DatasetOptions
from cilbench.data.images import Label
from cilbench.errors import InputError
from cilbench.studies.cloning.settings import DATASET_SETTINGS, Settings
from cilbench.studies.cloning.zoo import ZooModel
from cilbench.suites.schema import VALIDATION_FRACTION
from cilbench.training.context import RunContext, ScenarioInfo
from cilbench.training.recipes import make_fast_recipe
from cilbench.training.task import Task
from cilbench.training.trainer import Trainer


class CloningData:
    """The data set `data`, read at the image size and on the device of the target, which is `models[0]`."""

    def __init__(self, data: Any, models: Sequence[ZooModel], settings: Settings) -> None:
        target = models[0].saved
        self.settings, self.hardware = settings, target.hardware
        channels, height, width = target.record.protocol.image_shape
        options = DatasetOptions(
            image_size=(height, width),
            test_crop=target.test_crop,
            **settings.model_dump(include=DATASET_SETTINGS),
        )
        self.dataset = sources.load(data, options)
        for model in models if settings.validation else ():
            protocol = model.saved.record.protocol
            if protocol.data_digest == self.dataset.digest and protocol.validation < VALIDATION_FRACTION:
                raise InputError(
                    f"{model.path} was trained on the validation images; train it with validation=true"
                )
        if (found := self.dataset.dataset_info.shape[0]) != channels:
            raise InputError(f"the data has {found} color channel(s); the zoo's models expect {channels}")
        self.is_validation = self.dataset.dataset_info.make_validation_mask(
            VALIDATION_FRACTION * settings.validation
        )

    def has_class(self, label: Label) -> bool:
        """Return whether the data set has the class `label`."""
        return label in self.dataset.classes

    def check_classes(self, labels: Sequence[Label]) -> None:
        """Raise InputError unless the data set has all of `labels`."""
        if missing := [label for label in labels if not self.has_class(label)]:
            raise InputError(f"the data has no images of the classes {missing}")

    def select_training_set(self, amounts: dict[Label, int | float]) -> tuple[Tensor, Tensor]:
        """Return random uint8 training images, (N, channels, height, width), and their indices in `amounts`.

        For each class, `amounts` has a number of images (an int) or a fraction of them (a float).
        """
        groups = []
        for label, amount in amounts.items():
            indices = self._find_class(self.dataset.train, label, ~self.is_validation)
            count = amount if isinstance(amount, int) else max(round(amount * len(indices)), 1)
            groups.append(np.random.RandomState(self.settings.seed).permutation(indices)[:count])
        return self._read_images(self.dataset.train, groups)

    def select_evaluation_set(self, labels: Sequence[Label]) -> tuple[Tensor, Tensor]:
        """Return the uint8 test or validation images of the classes `labels`, and their indices in it."""
        split, mask = (
            (self.dataset.train, self.is_validation)
            if self.settings.validation
            else (self.dataset.test, True)
        )
        return self._read_images(split, [self._find_class(split, label, mask) for label in labels])

    def _find_class(self, split: Any, label: Label, mask: Any) -> np.ndarray:
        class_index = self.dataset.classes.index(label) if self.has_class(label) else -1
        return np.flatnonzero(mask & (split.labels == class_index))

    def _read_images(self, split: Any, groups: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        images = torch.from_numpy(split.images[np.concatenate(groups)]).permute(0, 3, 1, 2)
        labels = torch.repeat_interleave(torch.tensor([len(indices) for indices in groups]))
        return images.to(self.hardware.device), labels.to(self.hardware.device)

    @contextmanager
    def seed_generators(self) -> Iterator[None]:
        """Seed torch with the setting `seed`, and restore the CPU generator's state after the body."""
        with torch.random.fork_rng([]):
            torch.manual_seed(self.settings.seed)
            yield

    @contextmanager
    def open_task(self, images: Tensor, labels: Tensor, *, old_classes: int, classes: int) -> Iterator[Task]:
        """Yield a `Task` with these fields and the `fast` recipe, with torch seeded during the body."""
        recipe = make_fast_recipe("pnc")
        recipe = replace(
            recipe if self.dataset.mirrorable else recipe.without_flips(),
            incremental_phase=recipe.incremental_phase.with_length(self.settings.steps, "steps"),
            batch_size=self.settings.batch_size,
            replay_fraction=0,
        )
        scenario = ScenarioInfo(image_shape=self.dataset.dataset_info.shape)
        context = RunContext(scenario=scenario, backbone="", recipe=recipe, hardware=self.hardware)
        self.hardware.prepare()
        with self.seed_generators():
            trainer = Trainer(context=context, task_index=1)
            yield Task(
                index=1,
                old_classes=old_classes,
                classes=classes,
                images=images,
                labels=labels,
                trainer=trainer,
            )
