"""Assigning a strategy's tensors to ledger categories, some of which an accounting rule does not bill."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from cilbench.budgets.ledger import REMOTE_CATEGORIES, Category
from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.heads import IncrementalClassifier
from cilbench.networks.network import ExpandableNetwork
from cilbench.training.context import RunContext
from cilbench.training.strategy import Strategy
from cilbench.training.trainables import find_instances


def categorize_tensors(
    strategy: Strategy, class_count: int, context: RunContext
) -> Iterator[tuple[Tensor, Category]]:
    """Yield the tensors of `strategy` that have a category, once `class_count` classes have been seen."""
    image_tensors, labels = strategy.memory.get_stored_tensors()
    yield from ((tensor, Category.EXEMPLARS) for tensor in image_tensors)
    yield labels, Category.LABELS
    yield from ((values, Category.EXEMPLAR_FIELDS) for values in strategy.memory.fields.values())
    if isinstance(network := getattr(strategy, "network", None), nn.Module):
        yield from _categorize_network(network)
    for backbone in find_instances(FrozenBackbone, strategy):
        yield from _categorize_network(backbone)
    # Any tensor of a claim that the harness does not accept is billed.
    for category, tensors in strategy.get_ledger_categories().items():
        if category in REMOTE_CATEGORIES or (
            category is Category.CLASS_MEANS and _are_class_means(tensors, strategy, class_count, context)
        ):
            yield from ((tensor, category) for tensor in tensors)


def _categorize_network(network: nn.Module) -> Iterator[tuple[Tensor, Category]]:
    yield from ((parameter, Category.WEIGHTS) for parameter in network.parameters())
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats:
            for name in ("running_mean", "running_var", "num_batches_tracked"):
                yield getattr(module, name), Category.BATCH_NORM_STATS
    if isinstance(head := getattr(network, "head", None), IncrementalClassifier | nn.Linear):
        yield from ((tensor, Category.HEAD) for tensor in (head.weight, head.bias) if tensor is not None)


def _are_class_means(
    tensors: Sequence[Tensor], strategy: Strategy, class_count: int, context: RunContext
) -> bool:
    """Return whether `tensors` hold at most one feature vector for each class."""
    if not tensors or not all(tensor.is_floating_point() for tensor in tensors):
        return False
    network = getattr(strategy, "network", None)
    if isinstance(network, ExpandableNetwork | FrozenBackbone):
        feature_size = network.feature_size
    elif isinstance(head := getattr(network, "head", None), IncrementalClassifier | nn.Linear):
        feature_size = head.weight.shape[1]
    else:
        with torch.random.fork_rng([]):
            feature_size = context.make_backbone().feature_size
    return sum(tensor.numel() for tensor in tensors) <= class_count * feature_size
