"""A target with classes cloned into it from other models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch.nn.functional as F
from torch import Tensor

from cilbench.data.images import Label
from cilbench.data.labels import clean_label
from cilbench.errors import InputError
from cilbench.networks.folding import fuse_for_inference
from cilbench.strategies.pnc.cloning import TEMPERATURE, Cloner, CloningOptions
from cilbench.strategies.pnc.local_models import LocalModels, draw_patch_masks
from cilbench.strategies.pnc.network import ClonedNetwork, count_stored_bytes
from cilbench.studies.cloning import package
from cilbench.studies.cloning.data import CloningData
from cilbench.studies.cloning.settings import Settings
from cilbench.studies.cloning.zoo import Sources, ZooModel, open_zoo, select_source_models
from cilbench.training.batch import Batch
from cilbench.training.inference import infer
from cilbench.training.losses import compute_distillation_loss

REFIT_LENGTH_FACTOR = 0.5
LOCALITY_IMAGES_PER_CLASS = 16


@dataclass(kw_only=True)
class ClonedModel:
    """The result of `cilbench.clone`. In its methods, `data` is any data set that a suite accepts."""

    target: ZooModel
    sources: Sources
    network: ClonedNetwork
    settings: Settings

    @classmethod
    def make(cls, zoo: Any, classes: Sequence[Label], data: Any, settings: Settings) -> "ClonedModel":
        """Clone `classes` into the model of `zoo` that has the most of them, training on `data`."""
        requested_classes = [clean_label(label) for label in classes]
        target, sources = select_source_models(open_zoo(zoo, settings.device), requested_classes)
        cloning_data = CloningData(data, [target, *(source for source, _ in sources)], settings)
        cloning_data.check_classes([label for _, labels in sources for label in labels])
        model = cls(target=target, sources=[], network=ClonedNetwork(target.network), settings=settings)
        for source, labels in sources:
            model._add_clone(source, labels, cloning_data)
        return model

    def _add_clone(self, source: ZooModel, cloned_classes: list[Label], data: CloningData) -> None:
        self.sources.append((source, cloned_classes))
        images, labels = self.select_training_set(data)
        with data.open_task(
            images, labels, old_classes=self.network.class_count, classes=len(self.classes)
        ) as task:
            cloner = Cloner(
                task=task,
                options=CloningOptions(),
                network=self.network,
                source=source.network,
                source_classes=source.get_columns(cloned_classes),
                images=images,
                labels=labels,
            )
            max_bytes = int(self.settings.size * count_stored_bytes(source.network))
            self.network.branches.append(cloner.make_clone(max_bytes))

    @classmethod
    def load(cls, path: Path, zoo: Any, settings: Settings) -> "ClonedModel":
        """Rebuild the model from the package at `path` and the models of `zoo`."""
        target, sources, network = package.read_package(path, open_zoo(zoo, settings.device))
        return cls(target=target, sources=sources, network=network, settings=settings)

    @property
    def cloned_classes(self) -> list[Label]:
        """The labels of all clones' classes, in the order of `sources`."""
        return [label for _, labels in self.sources for label in labels]

    @property
    def clone_bytes(self) -> list[int]:
        """The stored size of each clone, in the order of `sources`."""
        return [count_stored_bytes(branch) for branch in self.network.branches]

    @property
    def classes(self) -> list[Label]:
        """The label of each column of `scores`."""
        return [*self.target.classes, *self.cloned_classes]

    def load_data(self, data: Any) -> CloningData:
        """Read `data` at the target's image size."""
        return CloningData(data, [self.target, *(source for source, _ in self.sources)], self.settings)

    def select_training_set(self, data: CloningData) -> tuple[Tensor, Tensor]:
        """Return the uint8 images and the class indices that the settings `exemplars` and `share` select."""
        amounts: dict[Label, int | float] = dict.fromkeys(self.target.classes, self.settings.exemplars)
        return data.select_training_set(
            amounts | dict.fromkeys(self.cloned_classes, float(self.settings.share))
        )

    def scores(self, images: Any) -> Any:
        """Return the logits, (N, classes), of N `images`: paths, Pillow images, or unnormalized arrays."""
        return self.target.saved.apply(self._fuse_network(), images)

    def predict(self, images: Any) -> list[Label]:
        """Return the label of each of `images`, which are as for `scores`."""
        return [self.classes[column] for column in self.scores(images).argmax(1)]

    def accuracy(self, data: Any) -> dict[str, float | None]:
        """Return the `original`, `cloned` and `overall` test accuracy on `data`, in percent.

        A value is None if `data` has no test images of those classes.
        """
        return self.evaluate(self._fuse_network(), self.load_data(data))

    def _fuse_network(self) -> ClonedNetwork:
        return fuse_for_inference(self.network, self.target.saved.hardware.dtype)

    def evaluate(
        self, compute_logits: Callable[[Tensor], Tensor], data: CloningData
    ) -> dict[str, float | None]:
        """Return what `accuracy` does for `compute_logits`, whose columns are those of `scores`."""
        images, labels = data.select_evaluation_set(self.classes)
        if not len(labels):
            raise InputError(f"the data has no test images of the classes {self.classes}")
        is_correct = (infer(compute_logits, images, data.hardware).argmax(1) == labels).cpu().double()
        is_cloned = labels.cpu() >= len(self.target.classes)
        parts = {"original": is_correct[~is_cloned], "cloned": is_correct[is_cloned], "overall": is_correct}
        return {name: 100 * part.mean().item() if len(part) else None for name, part in parts.items()}

    def locality(self, data: Any) -> pd.DataFrame:
        """Return the cosine of the source's and this model's local models, on images from `data`.

        There is a column for each cloned class, and a row for each class of the images.
        """
        cloning_data = self.load_data(data)
        columns: dict[Label, dict[Label, float]] = {}
        for source, cloned_classes in self.sources:
            known_classes = dict.fromkeys([*source.classes, *self.target.classes])
            image_classes = [label for label in known_classes if cloning_data.has_class(label)]
            images, labels = cloning_data.select_training_set(
                dict.fromkeys(image_classes, LOCALITY_IMAGES_PER_CLASS)
            )
            with cloning_data.open_task(images, labels, old_classes=0, classes=len(image_classes)) as task:
                patch_masks = draw_patch_masks(task.device)
                source_slopes, clone_slopes = (
                    LocalModels(
                        task=task,
                        compute_logits=task.frozen_copy(network),
                        images=images,
                        classes=[classes.index(label) for label in cloned_classes],
                        patch_masks=patch_masks,
                    ).coefficients[:, 1:]
                    for network, classes in ((source.network, source.classes), (self.network, self.classes))
                )
            for index, image_class in enumerate(image_classes):
                first, second = (
                    slopes[labels == index].flatten(0, 1) for slopes in (source_slopes, clone_slopes)
                )
                cosines = F.cosine_similarity(first, second, dim=0).tolist()
                for cloned_class, cosine in zip(cloned_classes, cosines, strict=True):
                    columns.setdefault(cloned_class, {})[image_class] = cosine
        return pd.DataFrame(columns)

    def revoke(self, classes: Sequence[Label]) -> None:
        """Remove the clones of `classes`, which must include every class of each such clone."""
        named = {clean_label(label) for label in classes}
        indices = [index for index, (_, labels) in enumerate(self.sources) if named >= set(labels)]
        if named != {label for index in indices for label in self.sources[index][1]}:
            raise InputError(
                f"cannot revoke the classes {list(classes)}; expected the classes of whole clones, "
                f"which are {[labels for _, labels in self.sources]}"
            )
        for index in reversed(indices):
            self.network.remove_clone(index)
            del self.sources[index]

    def refit(self, data: Any, images: int = 20) -> None:
        """Train the adapters and heads again, on `images` images of each class that `data` has."""
        if not self.sources:
            raise InputError("the model has no clones to refit")
        if images < 1:
            raise InputError(f"refit has {images} images per class; expected 1 or more")
        cloning_data, network = self.load_data(data), self.network
        cloning_data.check_classes(self.cloned_classes)
        train_images, labels = cloning_data.select_training_set(dict.fromkeys(self.classes, int(images)))

        def compute_loss(batch: Batch) -> Tensor:
            for clone in network.branches:
                clone.module.eval()
            outputs = network.compute_outputs(batch.images)
            target_logits = network.head(outputs.features[:, : network.head.weight.shape[1]])
            distillation_loss = compute_distillation_loss(outputs.logits, target_logits, TEMPERATURE)
            return F.cross_entropy(outputs.logits + batch.log_prior, batch.labels) + distillation_loss

        for clone in network.branches:
            clone.requires_grad_().module.requires_grad_(False)
        old_classes = len(self.target.classes)
        with cloning_data.open_task(
            train_images, labels, old_classes=old_classes, classes=len(self.classes)
        ) as task:
            task.fit(
                network, compute_loss, train_images, labels, phase=task.phase.scaled(REFIT_LENGTH_FACTOR)
            )
        network.requires_grad_(False).eval()

    def save(self, directory: str | Path) -> Path:
        """Write the package into `directory`, under a name derived from its content, and return its path."""
        return package.write_package(Path(directory).expanduser(), self.target, self.sources, self.network)
