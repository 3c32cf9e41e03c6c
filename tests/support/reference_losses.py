"""The methods as their papers state them, in plain fp32 torch. Tests and benchmarks compare with these."""

import torch
import torch.nn.functional as F


def compute_features(network, images):
    """Return the features of each branch of `network` for normalized `images`."""
    feature_maps = network.shared(images)
    return [branch(feature_maps) for branch in network.branches]


def compute_logits(network, images):
    """Return the logits of `network` for normalized `images`, (N, classes)."""
    return F.linear(torch.cat(compute_features(network, images), 1), network.head.weight, network.head.bias)


def compute_icarl_loss(network, teacher, images, labels):
    """Return cross-entropy plus distillation from `teacher` at temperature 2."""
    logits = compute_logits(network, images)
    with torch.no_grad():
        targets = (compute_logits(teacher, images) / 2).softmax(1)
    distillation = -(targets * (logits[:, : targets.shape[1]] / 2).log_softmax(1)).sum(1).mean()
    return F.cross_entropy(logits, labels) + distillation


def compute_expansion_loss(network, auxiliary, old_classes, images, labels):
    """Return the loss of DER and MEMO: cross-entropy, plus that of the `auxiliary` head."""
    features = compute_features(network, images)
    logits = F.linear(torch.cat(features, 1), network.head.weight, network.head.bias)
    auxiliary_labels = torch.where(labels < old_classes, 0, labels - old_classes + 1)
    auxiliary_logits = F.linear(features[-1], auxiliary.weight, auxiliary.bias)
    return F.cross_entropy(logits, labels) + F.cross_entropy(auxiliary_logits, auxiliary_labels)
