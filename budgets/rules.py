"""Accounting rules: which ledger entries are billed, and how the rest of a budget becomes exemplars."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .ledger import LABEL_BYTES, REMOTE_CATEGORIES, Category, Ledger, sum_bytes

PARAMETER_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One value of the suite key `accounting`."""

    free: frozenset[Category]
    """The categories that are not billed."""
    constant_cap: bool
    """Whether all tasks have one exemplar limit, derived from the model after the last task."""
    equal_quotas: bool
    """Whether every class gets floor(limit / classes) exemplars, and the remainder goes unused."""

    def get_billed_entries(self, ledger: Ledger) -> Ledger:
        """Return the entries of `ledger` that count against the budget."""
        return [entry for entry in ledger if entry.kind not in self.free]

    def count_billed_bytes(self, ledger: Ledger) -> int:
        """Return the bytes of `ledger` that count against the budget."""
        return sum_bytes(self.get_billed_entries(ledger))

    def get_bytes_per_exemplar(self, image_bytes: int) -> int:
        """Return the billed size of a label and an image of `image_bytes`."""
        return image_bytes + (0 if Category.LABELS in self.free else LABEL_BYTES)

    def compute_quotas(self, limit: int, available: Sequence[int]) -> list[int]:
        """Divide `limit` exemplars between classes, of which class c has `available[c]` images."""
        counts = np.asarray(available)
        if self.equal_quotas:
            return np.minimum(counts, limit // len(counts)).tolist()
        quotas = np.zeros_like(counts)
        while (remaining := limit - quotas.sum()) > 0 and len(unfilled := np.flatnonzero(quotas < counts)):
            recipients = unfilled[:remaining]
            quotas[recipients] = np.minimum(
                counts[recipients], quotas[recipients] + remaining // len(recipients)
            )
        return quotas.tolist()


RULES = {
    "strict": Rule(free=REMOTE_CATEGORIES, constant_cap=False, equal_quotas=False),
    "exclude-pretrained": Rule(
        free=REMOTE_CATEGORIES | {Category.PRETRAINED}, constant_cap=False, equal_quotas=False
    ),
    "paper": Rule(
        free=REMOTE_CATEGORIES
        | {Category.BATCH_NORM_STATS, Category.HEAD, Category.CLASS_MEANS, Category.LABELS},
        constant_cap=True,
        equal_quotas=True,
    ),
}


def convert_parameters_to_exemplars(parameter_count: int, image_bytes: int) -> int:
    """Return how many images of `image_bytes` fit in the size of `parameter_count` float32 parameters."""
    return parameter_count * PARAMETER_BYTES // image_bytes
