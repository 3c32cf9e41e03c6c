"""Describing a protocol, and how one differs from others."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from cilbench.records.identity import PRETRAINED_PREFIX_LENGTH
from cilbench.records.schema import Protocol, Record, compute_digest
from cilbench.reporting.summary import format_settings

MAX_SLUG_LENGTH = 60
MAX_LISTED_NAMES = 6
DESCRIBED_SETTINGS = frozenset(
    {"scenario", "domains", "imbalance_ratio", "imbalance_order", "checkpoint", "input_size", "preprocessing"}
)
"""The optional settings that `format_protocol` puts in words. It lists any other as `key=value`."""


class TableProtocol(Protocol, frozen=True):
    """What the runs of one table share: their track's protocol, and their pretrained backbone's settings."""

    checkpoint: str = ""
    """The first digits of the digest of the backbone's initial weights."""
    checkpoint_name: str = ""
    """It may be a file's name, so it does not change `id`."""
    input_size: int | None = None
    preprocessing: dict[str, Any] = {}  # noqa: RUF012

    @property
    def id(self) -> str:
        """A digest that is equal for the runs of one table."""
        excluded = {"data", "precision", "checkpoint_name"}
        return compute_digest(self.model_dump(exclude=excluded, exclude_defaults=True))


def make_table_protocol(record: Record) -> TableProtocol:
    """Return the protocol of the table that has the run of `record`."""
    return TableProtocol.model_construct(
        **dict(record.protocol.track),
        checkpoint=record.pretrained_digest[:PRETRAINED_PREFIX_LENGTH],
        checkpoint_name=record.pretrained,
        input_size=record.input_size,
        preprocessing=record.preprocessing,
    )


def format_tasks(task_sizes: list[int]) -> str:
    """Return `task_sizes`, the new classes per task, in the literature's notation where it applies."""
    first, *increments = task_sizes
    if len(set(increments)) == 1:
        base = 0 if first == increments[0] else first
        return f"B{base}-Inc{increments[0]} ({len(task_sizes)} tasks)"
    repeats = ((size, len(list(equal))) for size, equal in groupby(task_sizes))
    return " + ".join(f"{count} x {size}" if count > 1 else str(size) for size, count in repeats) + " classes"


def format_protocol(protocol: Protocol, records: Sequence[Record] = ()) -> str:
    """Return `protocol` in one line. Its `records` say where the test split and the class orders are from."""
    optional = {k: v for k, v in get_optional_settings(protocol).items() if k not in DESCRIBED_SETTINGS}
    if protocol.validation:
        split = f"{protocol.validation:.0%} validation split"
    else:
        split = "generated split" if any(record.generated_split for record in records) else "test set"
    overrides = f" with {format_settings(protocol.overrides)}" if protocol.overrides else ""
    parts = [
        f"{protocol.data} ({'x'.join(map(str, protocol.image_shape))})",
        _format_stream(protocol),
        format_settings(optional),
        _format_class_order(protocol, records),
        split,
        _format_backbone(protocol) if isinstance(protocol, TableProtocol) else "",
        f"{protocol.accounting} accounting",
        "open track (encoded exemplars or weights)" if protocol.is_open else "raw exemplars, fp32 weights",
        f"{protocol.recipe} recipe v{protocol.trainer_version}{overrides}",
    ]
    return ", ".join(filter(None, parts))


def _format_names(names: Sequence[str]) -> str:
    return ", ".join([*names[:MAX_LISTED_NAMES], *["..."] * (len(names) > MAX_LISTED_NAMES)])


def _format_stream(protocol: Protocol) -> str:
    parts = [protocol.scenario] if protocol.scenario != "class-incremental" else []
    if domains := protocol.domains:
        parts.append(f"{protocol.tasks[0]} classes in {len(domains)} domains ({_format_names(domains)})")
    else:
        parts.append(format_tasks(protocol.tasks))
    if protocol.imbalance_ratio != 1:
        parts.append(f"long tail (ratio {protocol.imbalance_ratio:g}, {protocol.imbalance_order})")
    return ", ".join(parts)


def _format_class_order(protocol: Protocol, records: Sequence[Record]) -> str:
    order = protocol.class_order
    if order == "pooled":
        names = sorted({record.replicate.order for record in records}, key=lambda name: (len(name), name))
        return f"pooled class orders ({_format_names(names)})"
    return (
        f"class order {'by seed' if order == 'seed' else 'as listed' if isinstance(order, list) else order}"
    )


def _format_backbone(protocol: TableProtocol) -> str:
    parts = [f"checkpoint {protocol.checkpoint_name}"] if protocol.checkpoint_name else []
    if protocol.input_size:
        steps = [f"{name} {_format_channels(value)}" for name, value in protocol.preprocessing.items()]
        parts.append(f"input size {protocol.input_size}" + f" ({', '.join(steps)})" * bool(steps))
    return ", ".join(parts)


def _format_channels(value: Any) -> str:
    """Return `value`, or its values for each channel, which are stated once if they are equal."""
    if not isinstance(value, list | tuple):
        return str(value)
    return "/".join(f"{number:g}" for number in (value if len(set(value)) > 1 else value[:1]))


def get_optional_settings(protocol: Protocol) -> dict[str, Any]:
    """Return the fields of `protocol` that have a default and differ from it."""
    fields = type(protocol).model_fields
    optional_names = {name for name, field in fields.items() if not field.is_required()} - {"checkpoint_name"}
    return protocol.model_dump(include=optional_names, exclude_defaults=True)


def get_settings(protocol: Protocol) -> dict[str, Any]:
    """Return what identifies the table of `protocol`, by suite key where there is one."""
    return {
        "data": protocol.data_digest,
        "image_shape": protocol.image_shape,
        "tasks": format_tasks(protocol.tasks),
        "class_order": protocol.class_order,
        "validation": protocol.validation,
        "accounting": protocol.accounting,
        "track": "open" if protocol.is_open else "raw",
        "recipe": protocol.recipe,
        "recipe_version": protocol.trainer_version,
        **get_optional_settings(protocol),
        **protocol.overrides,
    }


def find_differing_keys(*protocols: Protocol) -> list[str]:
    """Return the keys of `get_settings` on which `protocols` disagree."""
    first, *others = settings = list(map(get_settings, protocols))
    keys = dict.fromkeys(key for values in settings for key in values)
    return [key for key in keys if any(values.get(key) != first.get(key) for values in others)]


def make_slugs(protocols: Mapping[str, Protocol]) -> dict[str, str]:
    """Return a distinct suffix for the file names and labels of each of `protocols`, by id.

    It spells the settings that tell them apart, such as `-track-open`. A single protocol needs none.
    """
    keys = _select_distinguishing_keys(list(protocols.values()))
    slugs = {}
    for protocol_id, protocol in protocols.items():
        settings = get_settings(protocol) | {"data": protocol.data}
        spellings = {key: f"{key} {value}" for key, value in settings.items()}
        spellings |= {} if protocol.validation else {"validation": "test"}
        words = " ".join(spellings[key] for key in keys if key in spellings)
        slugs[protocol_id] = "".join(f"-{word}" for word in re.findall("[a-z0-9]+", words.lower()))
    all_slugs = list(slugs.values())
    return {
        protocol_id: slug
        if all_slugs.count(slug) == 1 and len(slug) <= MAX_SLUG_LENGTH
        else f"-{protocol_id}"
        for protocol_id, slug in slugs.items()
    }


def _select_distinguishing_keys(protocols: list[Protocol]) -> list[str]:
    """Return the differing keys, without those that separate no more `protocols` than the earlier ones."""
    settings = list(map(get_settings, protocols))

    def count_distinct(keys: list[str]) -> int:
        return len({repr([values.get(key) for key in keys]) for values in settings})

    selected: list[str] = []
    for key in find_differing_keys(*protocols):
        if count_distinct([*selected, key]) > count_distinct(selected):
            selected.append(key)
    return selected
