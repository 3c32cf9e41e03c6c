"""p(class) = p(route) p(class | route), computed for each image's most probable routes only."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilbench.networks.heads import IncrementalClassifier


class RouteHeads(nn.ModuleList):
    """One head for each route's classes.

    With `rejects`, each head has one more logit, fixed at 0, that stands for the other routes' classes.
    """

    def __init__(self, rejects: bool) -> None:
        super().__init__()
        self.rejects = rejects

    @property
    def class_counts(self) -> list[int]:
        """The number of classes of each route."""
        return [len(head.bias) for head in self]  # type: ignore[arg-type]

    def add_head(self, feature_size: int, class_count: int) -> None:
        """Add a head on `feature_size` features, so that all heads together have `class_count` classes."""
        self.append(IncrementalClassifier(feature_size, class_count - sum(self.class_counts)))

    def _compute_log_probabilities(self, route: int, features: Tensor) -> Tensor:
        logits = self[route](features)
        return F.pad(logits, (0, 1)).log_softmax(1)[:, :-1] if self.rejects else logits.log_softmax(1)

    def forward(
        self, route_logits: Tensor, top_k: int | None, compute_features: Callable[[int, Any], Tensor]
    ) -> Tensor:
        """Return log-probabilities, (N, classes). The classes of a skipped route get minus infinity.

        Args:
            route_logits: The router's output, (N, routes).
            top_k: The number of routes that each image takes. None means all.
            compute_features: Maps a route and an index into the batch to those images' features.
        """
        if top_k is None or top_k >= len(self):
            parts = [
                log_weight + self._compute_log_probabilities(route, compute_features(route, slice(None)))
                for route, log_weight in enumerate(route_logits.log_softmax(1).T[..., None])
            ]
            return torch.cat(parts, dim=1)
        top_logits, routes = route_logits.topk(top_k)
        log_weights, starts = top_logits.log_softmax(1), [0, *accumulate(self.class_counts)]
        scores = route_logits.new_full((len(routes), starts[-1]), -torch.inf)
        for route in routes.unique().tolist():
            indices, ranks = (routes == route).nonzero().T
            within_route = self._compute_log_probabilities(route, compute_features(route, indices))
            scores[indices, starts[route] : starts[route + 1]] = (
                log_weights[indices, ranks, None] + within_route
            )
        return scores


def make_top_k_operating_points(route_count: int) -> Sequence[dict[str, Any]]:
    """Return the values of `top_k` to evaluate for a network with `route_count` routes."""
    return [{"top_k": count} for count in sorted({1, 2, 3, 5, route_count}) if count <= route_count]
