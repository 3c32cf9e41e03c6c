"""Which records describe the same run, and when a stored record can replace a planned run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from cilbench.records.schema import Record, compute_digest

KEY_FIELDS = (
    "strategy",
    "strategy_version",
    "options",
    "variant",
    "trials",
    "backbone",
    "backbone_digest",
    "input_size",
    "budget_bytes",
    "exemplar_budget",
    "seed",
    "pooled_order",
)
"""With the protocol, the recipe and the pretrained weights, these fields of a record identify its run."""

RECIPE_DEFAULTS: dict[str, Any] = {"prior_offset": False}
"""Fields of a recipe or its phases that some releases do not write, with the value that absence means.

A new field needs an entry, or older records no longer match their runs.
"""

PRETRAINED_PREFIX_LENGTH = 6
"""Format 1 keeps this many digits of the pretrained weights' digest."""

_FIELD_DEFAULTS = {name: Record.model_fields[name].default for name in KEY_FIELDS}


def normalize_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return `Record.recipe` without the fields at their `RECIPE_DEFAULTS`, so that releases agree."""
    return {
        name: normalize_recipe(value) if isinstance(value, dict) else value
        for name, value in recipe.items()
        if name not in RECIPE_DEFAULTS or value != RECIPE_DEFAULTS[name]
    }


def compute_run_key(record: Record) -> str:
    """Return a digest of the settings and code of `record`'s run, excluding its environment.

    Precision, device, thread count and library versions do not change it.
    """
    fields = {name: value for name in KEY_FIELDS if (value := getattr(record, name)) != _FIELD_DEFAULTS[name]}
    if record.exemplar_budget:
        fields["exemplar_budget"] = str(record.exemplar_budget)
    weights = record.pretrained_digest[:PRETRAINED_PREFIX_LENGTH]
    return compute_digest([record.protocol.id, fields, normalize_recipe(record.recipe), weights])


def compute_record_id(record: Record) -> str:
    """Return the `id` of a new record. Unlike the run key, it differs by precision and by codec build."""
    builds = record.protocol.precision, record.codec_digest, record.pretrained_digest
    return compute_digest([compute_run_key(record), *builds])


class RecordIndex:
    """Stored records that did not fail, searchable by the run that they describe."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._by_key: defaultdict[str, list[Record]] = defaultdict(list)
        for record in records:
            if record.status != "failed":
                self._by_key[compute_run_key(record)].append(record)

    def find_reusable(self, planned: Record, *, any_precision: bool) -> Record | None:
        """Return the stored record that makes the run of `planned` unnecessary, if there is one.

        Args:
            planned: The record of a run that has not started.
            any_precision: Whether the suite leaves the precision to the machine. A record of the planned
                precision is preferred either way.
        """
        matches = [
            record
            for record in self._by_key.get(compute_run_key(planned), ())
            if planned.pretrained_digest.startswith(record.pretrained_digest)
            and _has_same_codec(record, planned)
        ]
        exact = [record for record in matches if record.protocol.precision == planned.protocol.precision]
        return next(iter(exact or (matches if any_precision else [])), None)


def _has_same_codec(stored: Record, planned: Record) -> bool:
    if stored.codec_digest == planned.codec_digest:
        return True
    # Format 1 has no codec digest, but it has the version of Pillow.
    pillow_version = stored.environment.get("versions", {}).get("pillow")
    return not stored.codec_digest and pillow_version == _get_pillow_version()


@cache
def _get_pillow_version() -> str:
    return version("pillow")
