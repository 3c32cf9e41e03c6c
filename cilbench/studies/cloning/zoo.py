"""Trained models to clone between."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from cilbench.data.images import Label
from cilbench.errors import InputError
from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork
from cilbench.networks.pruning import ChannelDependencyGraph
from cilbench.networks.timm_models import is_timm_name
from cilbench.serialization.saved_model import SavedModel
from cilbench.strategies.pnc.network import get_blocks
from cilbench.training.strategy import Rehearsal, Strategy

PACKAGE_SUFFIX = ".clone.safetensors"


def compute_content_digest(tensors: Mapping[str, Tensor], text: str) -> str:
    """Return the SHA-256 of `text` and of the names, types, shapes and values of `tensors`."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


@dataclass(frozen=True, kw_only=True)
class ZooModel:
    """A saved model with one backbone and a linear head."""

    path: Path
    saved: SavedModel
    digest: str
    """The digest of its weights and classes, so that its file may be renamed."""

    @property
    def network(self) -> ExpandableNetwork:
        """The frozen network."""
        return self.saved.strategy.network

    @property
    def classes(self) -> list[Label]:
        """The label of each column of the network's logits."""
        return self.saved.classes

    def get_columns(self, labels: Sequence[Label]) -> list[int]:
        """Return the column of the network's logits for each of `labels`."""
        return [self.classes.index(label) for label in labels]

    def make_dependency_graph(self) -> ChannelDependencyGraph:
        """Return the backbone's channel groups. Raises InputError if it cannot be pruned."""
        try:
            return ChannelDependencyGraph(get_blocks(self.network))
        except InputError as error:
            raise InputError(f"{self.path} cannot be a source: {error}") from error


Sources = list[tuple[ZooModel, list[Label]]]
"""For each clone, its source and its classes."""


def open_zoo(zoo: str | Path | Iterable[str | Path], device: str) -> list[ZooModel]:
    """Load the saved models in `zoo`, which names files or directories, onto `device`."""
    paths = []
    for entry in [zoo] if isinstance(zoo, str | Path) else zoo:
        path = Path(entry).expanduser()
        paths += sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    models = [_load_zoo_model(path, device) for path in paths if not path.name.endswith(PACKAGE_SUFFIX)]
    if not models:
        raise InputError(
            "the zoo has no models; give files from `cilbench run --save-model`, or their directory"
        )
    if len(shapes := {model.saved.record.protocol.image_shape for model in models}) > 1:
        raise InputError(f"the zoo's models take images of different shapes, {sorted(shapes)}; keep one")
    return models


def _load_zoo_model(path: Path, device: str) -> ZooModel:
    saved = SavedModel(path, None, device)
    if saved.record.protocol.domains:
        raise InputError(
            f"{path} is a model of a domain-incremental run; cloning expects one whose tasks added classes"
        )
    if is_timm_name(saved.record.backbone):
        raise InputError(
            f"{path} has the backbone {saved.record.backbone}; cloning expects one of cilbench's own "
            "convolutional backbones"
        )
    strategy, network = saved.strategy, getattr(saved.strategy, "network", None)
    is_plain = (
        type(network) is ExpandableNetwork
        and len(network.branches) == 1
        and type(network.head) is IncrementalClassifier
    )
    if (
        not is_plain
        or strategy.classifier != "linear"
        or type(strategy).predict not in (Strategy.predict, Rehearsal.predict)
    ):
        raise InputError(
            f"{path} is a model of {saved.record.strategy}, but cloning needs one backbone under a linear "
            "head, as finetune, replay and joint have"
        )
    assert network is not None
    network.requires_grad_(False).eval()
    return ZooModel(
        path=path, saved=saved, digest=compute_content_digest(network.state_dict(), repr(saved.classes))
    )


def select_source_models(zoo: Sequence[ZooModel], classes: Sequence[Label]) -> tuple[ZooModel, Sources]:
    """Return the model of `zoo` with most of `classes`, and sources for the rest. The first wins a tie."""
    known_classes = [label for model in zoo for label in model.classes]
    if unknown := [label for label in classes if label not in known_classes]:
        raise InputError(
            f"no model in the zoo has the classes {unknown}; it has {list(dict.fromkeys(known_classes))}"
        )
    selected, missing = [], list(dict.fromkeys(classes))
    while missing:
        best = max(zoo, key=lambda model: len(set(model.classes) & set(missing)))
        selected.append((best, [label for label in missing if label in best.classes]))
        missing = [label for label in missing if label not in best.classes]
    if len(selected) < 2:
        raise InputError(
            f"one model has all the classes {list(classes)}, so there is nothing to clone; "
            "expected classes of two or more models"
        )
    for source, _ in selected[1:]:
        source.make_dependency_graph()
    return selected[0][0], selected[1:]
