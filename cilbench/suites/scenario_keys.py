"""The suite keys that select a scenario: long tails and domains."""

import re
from collections import Counter
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, field_validator, model_validator

from cilbench.data.images import DatasetInfo
from cilbench.data.labels import check_distinct_spellings, clean_domain
from cilbench.data.stream import Domain, ImbalanceOrder, LongTail, ScenarioName, StreamOptions
from cilbench.errors import InputError, format_names, make_unknown_name_error

MAX_DOMAINS = 2_000
_DOMAIN_KEYS = ("domains", "rotations", "permutations")
_ROTATION_CONFLICTS = frozenset({"flip", "resized-crop", "autoaugment"})
"""A flip negates an angle, a resized crop changes it with the aspect ratio, and AutoAugment rotates."""
_PERMUTATION_CONFLICTS = _ROTATION_CONFLICTS | {"crop", "mirrored-crop"}
"""Moving the pixels of a permuted image gives another permutation."""


def _clean_domains(value: Any) -> Any:
    return [clean_domain(name) for name in value] if isinstance(value, list) else value


class ScenarioKeys(BaseModel, extra="forbid", strict=True):
    """The part of a suite that says how tasks differ from each other."""

    scenario: ScenarioName = "class-incremental"
    imbalance_ratio: FiniteFloat = 1.0
    imbalance_order: ImbalanceOrder = "ordered"
    domain_column: Annotated[str, Field(min_length=1)] | None = None
    domains: Annotated[list[str], Field(min_length=1), BeforeValidator(_clean_domains)] | None = None
    rotations: Annotated[list[FiniteFloat], Field(min_length=1, max_length=MAX_DOMAINS)] | None = None
    permutations: Annotated[int, Field(gt=0, le=MAX_DOMAINS)] | None = None

    @property
    def has_domains(self) -> bool:
        """Whether every task has all classes, in a domain of its own."""
        return self.scenario == "domain-incremental"

    @property
    def conflicting_augmentations(self) -> frozenset[str]:
        """The augmentations that would move an image out of its domain."""
        if self.permutations:
            return _PERMUTATION_CONFLICTS
        return _ROTATION_CONFLICTS if self.rotations else frozenset()

    def get_stream_options(self, dataset_info: DatasetInfo) -> StreamOptions:
        """Return the long tail or the domains of the stream over the data in `dataset_info`."""
        if self.has_domains:
            return StreamOptions(domains=tuple(self._make_domains(dataset_info)))
        if self.imbalance_ratio > 1:
            return StreamOptions(long_tail=LongTail(ratio=self.imbalance_ratio, order=self.imbalance_order))
        return StreamOptions()

    def _make_domains(self, dataset_info: DatasetInfo) -> list[Domain]:
        if self.rotations:
            return [Domain(name=f"rotation {angle + 0:.15g}", rotation=angle) for angle in self.rotations]
        if self.permutations:
            seeds = range(1, self.permutations + 1)
            return [Domain(name=f"permutation {seed}", permutation_seed=seed) for seed in seeds]
        if not (available := list(dataset_info.domain_names)):
            raise InputError(
                f'scenario is "domain-incremental", but {dataset_info.name} has no domains; set rotations, '
                "permutations or a table's domain_column, or use DOMAIN/CLASS directories"
            )
        check_distinct_spellings(available, "domains")
        # A directory's name may differ from the cleaned one by its spaces, accents or leading zeros.
        indices = {clean_domain(name): index for index, name in enumerate(available)}
        if len(indices) < len(available):
            raise InputError(f"two of the domains {format_names(available)} spell one name; rename one")
        for name in self.domains or ():
            if name not in indices:
                raise make_unknown_name_error("domain", name, available)
        names = self.domains or sorted(indices, key=_split_numbers)
        return [Domain(name=available[indices[name]], source_index=indices[name]) for name in names]

    @field_validator("imbalance_ratio")
    @classmethod
    def _check_imbalance_ratio(cls, ratio: float) -> float:
        if ratio < 1:
            example = f", so write {1 / ratio:g}" if ratio > 0 else ""
            raise ValueError(
                f"{ratio:g} is below 1; it is the size of the largest class divided by that of the "
                f"smallest{example}"
            )
        return ratio

    @model_validator(mode="after")
    def _check_scenario_keys(self) -> Self:
        keys = [key for key in _DOMAIN_KEYS if getattr(self, key)]
        if len(keys) > 1:
            raise ValueError(f"{' and '.join(keys)} are set; expected one source of domains")
        if keys and not self.has_domains:
            raise ValueError(f'{keys[0]} needs scenario = "domain-incremental", not "{self.scenario}"')
        if self.has_domains and self.imbalance_ratio > 1:
            raise ValueError(
                f"imbalance_ratio is {self.imbalance_ratio:g}; expected 1 in a domain-incremental scenario"
            )
        if self.imbalance_order != "ordered" and self.imbalance_ratio == 1:
            raise ValueError(f'imbalance_order = "{self.imbalance_order}" needs an imbalance_ratio above 1')
        domains: list[Any] = self.domains or [angle % 360 for angle in self.rotations or ()]
        if repeated := [domain for domain, count in Counter(domains).items() if count > 1]:
            raise ValueError(f"{keys[0]} repeats {format_names(repeated)}; list each domain once")
        return self

    def check_tasks_and_augmentation(self, *, has_tasks: bool, augmentation: list[Any] | None) -> None:
        """Raise ValueError unless the suite's `tasks` and `augmentation` suit the scenario."""
        if has_tasks and self.has_domains:
            raise ValueError(
                "tasks is set, but a domain-incremental scenario has one task for each domain. Remove tasks; "
                "to use only some classes, list them in class_order"
            )
        if not (has_tasks or self.has_domains):
            raise ValueError("tasks is missing; give the number of classes in each task, such as [5, 5]")
        if conflicts := self.conflicting_augmentations.intersection(augmentation or ()):
            raise ValueError(
                f"augmentation has {format_names(conflicts)}, which would move images out of their "
                f"{'permutation' if self.permutations else 'rotation'}; remove it"
            )


def _split_numbers(name: str) -> list[str | int]:
    """Return a sort key that puts `s2` before `s10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
