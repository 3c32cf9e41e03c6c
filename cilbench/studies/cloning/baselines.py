"""Other ways to give a target the same classes from the same data."""

import copy
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.folding import fuse_for_inference
from cilbench.strategies.pnc.cloning import TEMPERATURE
from cilbench.strategies.pnc.network import count_stored_bytes
from cilbench.studies.cloning.data import CloningData
from cilbench.studies.cloning.model import ClonedModel
from cilbench.training.batch import Batch
from cilbench.training.losses import MASKED_LOGIT, compute_distillation_loss

FINE_TUNING_LR_FACTOR = 0.3


class Ensemble(nn.Module):
    """Concatenates the logits of the target of `model` and of each whole source for its cloned classes."""

    def __init__(self, model: ClonedModel) -> None:
        super().__init__()
        self.networks = nn.ModuleList(
            [model.target.network, *(source.network for source, _ in model.sources)]
        )
        self.columns: list[Any] = [
            slice(None),
            *(source.get_columns(labels) for source, labels in model.sources),
        ]

    def forward(self, images: Tensor) -> Tensor:
        pairs = zip(self.networks, self.columns, strict=True)
        return torch.cat([network(images)[:, columns] for network, columns in pairs], dim=1)


def fine_tune(network: nn.Module, model: ClonedModel, data: CloningData) -> nn.Module:
    """Train every layer of `network` on the training set of `model`, and return `network`.

    The loss is balanced cross-entropy plus distillation from the target.
    """
    images, labels = model.select_training_set(data)
    with data.open_task(
        images, labels, old_classes=len(model.target.classes), classes=len(model.classes)
    ) as task:
        teacher = task.frozen_copy(model.target.network)

        def compute_loss(batch: Batch) -> Tensor:
            logits = network(batch.images)
            distillation_loss = compute_distillation_loss(logits, teacher(batch.images), TEMPERATURE)
            # If old classes without images were masked, no new class's logit would rise above theirs.
            log_prior = (batch.log_prior - batch.log_prior.max()).masked_fill(
                batch.log_prior == MASKED_LOGIT, 0
            )
            return F.cross_entropy(logits + log_prior, batch.labels) + distillation_loss

        phase = task.phase.scaled(rate=FINE_TUNING_LR_FACTOR)
        task.fit(network.requires_grad_(), compute_loss, images, labels, phase=phase)
    return network


def compare_with_baselines(model: ClonedModel, data: Any, with_baselines: bool) -> pd.DataFrame:
    """Return a row with the accuracies, in percent, and the bytes of `model` on the data set `data`.

    With `with_baselines`, add rows for an ensemble and for two kinds of fine-tuning.
    """
    cloning_data = model.load_data(data)

    def fine_tune_target() -> nn.Module:
        network = copy.deepcopy(model.target.network)
        with cloning_data.seed_generators():
            network.grow(len(model.classes))
        return fine_tune(network, model, cloning_data)

    factories: dict[str, Callable[[], nn.Module]] = {"cloning": lambda: model.network}
    if with_baselines and model.sources:
        cloning_data.check_classes(model.cloned_classes)
        factories |= {
            "direct ensemble": lambda: Ensemble(model),
            "continued fine-tuning": fine_tune_target,
            "cloning, all fine-tuned": lambda: fine_tune(copy.deepcopy(model.network), model, cloning_data),
        }
    rows = []
    for method, make_network in factories.items():
        network = make_network()
        accuracies = model.evaluate(fuse_for_inference(network, cloning_data.hardware.dtype), cloning_data)
        rows.append({"method": method, **accuracies, "bytes": count_stored_bytes(network)})
    return pd.DataFrame(rows)
