"""Converting the state of stock plugins to a form that can be stored and billed, and back.

A stock buffer holds indices into a whole data set, and some plugins hold iterators and the last step's
gradients. Between tasks a buffer holds copies of its own samples instead, and the rest is dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from cilbench.quiet import suppress_avalanche_warnings
from cilbench.training.augmentation import denormalize, normalize

with suppress_avalanche_warnings():
    from avalanche.benchmarks.utils import (
        AvalancheDataset,
        _make_taskaware_classification_dataset,
        concat_datasets,
    )
    from avalanche.benchmarks.utils.data_loader import GroupBalancedInfiniteDataLoader
    from avalanche.models import FeatureExtractorBackbone
    from avalanche.training.plugins import AGEMPlugin, GEMPlugin, MIRPlugin, RARPlugin
    from avalanche.training.plugins.mir import cycle


class Samples(torch.utils.data.Dataset):
    """uint8 `images`, (N, channels, height, width), read as the normalized floats that plugins expect."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels.short()

    @classmethod
    def copy_from(cls, dataset: Any) -> Self:
        """Return a copy of the items of the Avalanche `dataset`."""
        if not len(dataset):
            return cls(torch.empty(0), torch.empty(0))
        inputs, labels, *_ = zip(*(dataset[index] for index in range(len(dataset))), strict=True)
        return cls(denormalize(torch.stack(inputs)), torch.tensor(labels))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return normalize(self.images[index][None])[0], int(self.labels[index])

    def to_avalanche(self) -> Any:
        """Return an Avalanche data set of these samples, with the task label 0."""
        if not len(self):
            return concat_datasets([])
        return _make_taskaware_classification_dataset(self, task_labels=0, targets=self.labels.tolist())


def pack_plugins(plugins: Sequence[Any]) -> None:
    """Convert the state of `plugins` to its stored form, in place."""
    for plugin in plugins:
        _drop_transient_state(plugin)
    _replace_values(list(plugins), _pack_value, set())


def unpack_plugins(plugins: Sequence[Any]) -> None:
    """Undo `pack_plugins`, in place."""
    _replace_values(list(plugins), _unpack_value, set())
    for plugin in plugins:
        _rebuild_iterators(plugin)


def _drop_transient_state(plugin: Any) -> None:
    if isinstance(plugin, GEMPlugin):
        plugin.G = torch.empty(0)
    elif isinstance(plugin, AGEMPlugin):
        plugin.reference_gradients, plugin.buffer_dataloader, plugin.buffer_dliter = (
            torch.empty(0),
            None,
            None,
        )
    elif isinstance(plugin, RARPlugin):
        plugin.replay_loader = None
        vars(plugin).pop("iter_replay", None)
    elif isinstance(plugin, MIRPlugin) and plugin.replay_loader is not None:
        # The generator cycles through some of the buffer's classes, and only its frame knows which.
        dataset = plugin.replay_loader.gi_frame.f_locals["loader"].dataset
        plugin.replay_loader = sorted(set(map(int, dataset.targets)))


def _rebuild_iterators(plugin: Any) -> None:
    """Make the iterators that the plugin's own `after_training_exp` makes."""
    if isinstance(plugin, AGEMPlugin) and plugin.buffers:
        batch_size = plugin.sample_size // len(plugin.buffers)
        plugin.buffer_dataloader = GroupBalancedInfiniteDataLoader(plugin.buffers, batch_size=batch_size)
        plugin.buffer_dliter = iter(plugin.buffer_dataloader)
    elif isinstance(plugin, MIRPlugin) and plugin.replay_loader is not None:
        groups = plugin.storage_policy.buffer_groups
        dataset = concat_datasets([groups[label].buffer for label in plugin.replay_loader])
        plugin.replay_loader = cycle(DataLoader(dataset, batch_size=plugin.subsample, shuffle=True))


def _remove_feature_hooks(extractor: Any) -> None:
    extractor.output = None
    for module in extractor.model.modules():
        for key, hook in list(module._forward_hooks.items()):
            if any(cell.cell_contents is extractor for cell in getattr(hook, "__closure__", None) or ()):
                del module._forward_hooks[key]


def _pack_value(value: Any) -> Any:
    if isinstance(value, FeatureExtractorBackbone):
        _remove_feature_hooks(value)
    if type(value) is Tensor and value.untyped_storage().nbytes() > value.nbytes:
        return value.clone()  # A view would be billed for its whole storage.
    return Samples.copy_from(value) if isinstance(value, AvalancheDataset) else value


def _unpack_value(value: Any) -> Any:
    if isinstance(value, FeatureExtractorBackbone):  # The layer that it hooks may have been replaced.
        _remove_feature_hooks(value)
        value.add_hooks(value.model)
    return value.to_avalanche() if isinstance(value, Samples) else value


def _replace_values(container: Any, convert: Callable[[Any], Any], visited_ids: set[int]) -> None:
    """Apply `convert` to everything reachable from `container` through attributes, lists and dicts."""
    if id(container) in visited_ids or isinstance(container, nn.Module | Tensor) or callable(container):
        return
    visited_ids.add(id(container))
    members = container if isinstance(container, dict | list) else getattr(container, "__dict__", {})
    for key, value in list(enumerate(members) if isinstance(members, list) else members.items()):
        if (converted := convert(value)) is value:
            _replace_values(value, convert, visited_ids)
        else:
            members[key] = converted
