"""Budget arithmetic: how many exemplars fit beside the rest of a strategy's state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .forms import Budget, ExemplarBudget
from .ledger import LABEL_BYTES, Category, Ledger, format_largest_entries, get_fixed_entries, sum_bytes
from .rules import RULES, Rule


class DoesNotFitError(Exception):
    """The budget cannot hold the strategy. This is recorded as a result, not as a failure."""


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """A limit on the bytes that `rule` bills at each task boundary."""

    limit_bytes: int | None
    """None for no limit."""
    rule: Rule = RULES["strict"]
    image_and_label_bytes: int = 1
    """The billed size of one exemplar's image and label. For an encoded image it is an estimate."""
    field_bytes: int = 0
    """The size of one exemplar's other fields."""
    max_exemplars: int | None = None
    """A limit on the number of exemplars, however many bytes are free."""
    exemplar_budget: ExemplarBudget | None = None
    """The budget of a run that is limited in exemplars in place of bytes."""

    @property
    def limit(self) -> Budget | None:
        """The limit in bytes or in exemplars, or None if there is neither."""
        return self.exemplar_budget or self.limit_bytes

    @property
    def bytes_per_exemplar(self) -> int:
        return self.image_and_label_bytes + self.field_bytes

    def with_exemplars_of(self, ledger: Ledger) -> "MemoryBudget":
        """Return this budget for exemplars with the same parts as those in `ledger`, if it has any."""
        exemplar_count = sum_bytes(ledger, Category.LABELS) // LABEL_BYTES
        if not exemplar_count:
            return self
        budget = replace(self, field_bytes=sum_bytes(ledger, Category.EXEMPLAR_FIELDS) // exemplar_count)
        if sum_bytes(ledger, Category.EXEMPLARS):
            return budget
        return replace(budget, image_and_label_bytes=self.rule.get_bytes_per_exemplar(0))

    def get_required_bytes(self, ledger: Ledger, exemplar_count: int) -> int:
        """Return the billed size of the fixed entries of `ledger` and `exemplar_count` exemplars."""
        return (
            self.rule.count_billed_bytes(get_fixed_entries(ledger)) + exemplar_count * self.bytes_per_exemplar
        )

    def get_free_bytes(self, ledger: Ledger) -> int | None:
        """Return the bytes that the fixed entries of `ledger` leave, or None without a limit."""
        return None if self.limit_bytes is None else self.limit_bytes - self.get_required_bytes(ledger, 0)

    def get_capacity(self, ledger: Ledger) -> int | None:
        """Return how many exemplars fit in the free bytes, or None without a limit."""
        free_bytes = self.get_free_bytes(ledger)
        return None if free_bytes is None else free_bytes // self.bytes_per_exemplar

    def get_exemplar_limit(
        self, ledger: Ledger, *, minimum: int, available: int, class_count: int = 0
    ) -> int:
        """Return how many of the `available` exemplars may be kept beside the fixed entries of `ledger`.

        `class_count` is the number of classes seen, and defaults to `minimum`. Raises DoesNotFitError if
        fewer than `minimum` fit.
        """
        if self.exemplar_budget:
            limit = self.exemplar_budget.get_limit(class_count or minimum)
            if limit < minimum:
                raise DoesNotFitError(f"needs {minimum} exemplars to keep every class, and may keep {limit}")
            return min(available, limit)
        capacity = self.get_capacity(ledger)
        if capacity is not None and capacity < minimum:
            reason = f", with the {minimum} exemplars that it takes to keep every class" if minimum else ""
            largest = format_largest_entries(self.rule.get_billed_entries(get_fixed_entries(ledger)))
            raise DoesNotFitError(
                f"needs {self.get_required_bytes(ledger, minimum):,} bytes{reason}; it holds {largest}"
            )
        return min(limit for limit in (available, capacity, self.max_exemplars) if limit is not None)

    def compute_quotas(self, ledger: Ledger, available: Sequence[int]) -> list[int]:
        """Return how many of the `available[c]` exemplars of each class c may be kept beside `ledger`.

        Raises DoesNotFitError if there is no room for one exemplar of each class.
        """
        if self.exemplar_budget and self.exemplar_budget.per_class:
            return [min(count, self.exemplar_budget.count) for count in available]
        limit = self.get_exemplar_limit(ledger, minimum=len(available), available=sum(available))
        return self.rule.compute_quotas(limit, available)

    def check_exemplar_count(self, exemplar_count: int, class_count: int) -> None:
        """Raise DoesNotFitError if `exemplar_count` exceeds `exemplar_budget` after `class_count` classes."""
        if self.exemplar_budget and exemplar_count > (limit := self.exemplar_budget.get_limit(class_count)):
            raise DoesNotFitError(f"holds {exemplar_count:,} exemplars, and may keep {limit:,}")

    def is_satisfied(self, ledger: Ledger) -> bool:
        """Return whether all of `ledger` is within the limit."""
        return self.limit_bytes is None or self.rule.count_billed_bytes(ledger) <= self.limit_bytes

    def enforce(self, ledger: Ledger) -> None:
        """Raise DoesNotFitError unless all of `ledger` is within the limit."""
        if not self.is_satisfied(ledger):
            billed = self.rule.get_billed_entries(ledger)
            raise DoesNotFitError(
                f"needs {sum_bytes(billed):,} bytes; it holds {format_largest_entries(billed)}"
            )


UNLIMITED_BUDGET = MemoryBudget(limit_bytes=None)
