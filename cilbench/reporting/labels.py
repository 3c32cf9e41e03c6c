"""The labels that tell a strategy's configurations apart, and the names under which papers know them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from cilbench.records.identity import normalize_recipe
from cilbench.records.schema import Record, compute_digest
from cilbench.reporting.code_versions import CodeVersions, format_version, get_start_timestamp
from cilbench.reporting.summary import (
    format_encodings,
    format_settings,
    format_strategy_name,
    get_component,
    group_by,
)

DISPLAY_NAMES = {
    "aper": "APER",
    "auto": "Auto",
    "balanced-replay": "Balanced replay",
    "bic": "BiC",
    "coda-prompt": "CODA-Prompt",
    "dark-replay": "DER++",
    "der": "DER",
    "der-pruned": "DER (pruned)",
    "dualprompt": "DualPrompt",
    "ease": "EASE",
    "er-ace": "ER-ACE",
    "ewc": "EWC",
    "feature-replay": "Feature replay",
    "fecam": "FeCAM",
    "fetril": "FeTrIL",
    "finetune": "Finetune",
    "foster": "FOSTER",
    "gdumb": "GDumb",
    "icarl": "iCaRL",
    "joint": "Joint",
    "l2p": "L2P",
    "latent-replay": "Latent replay",
    "lwf": "LwF",
    "memo": "MEMO",
    "parallel-streams": "Parallel streams",
    "pnc": "PNC",
    "podnet": "PODNet",
    "ranpac": "RanPAC",
    "replay": "Replay",
    "routed": "Routed",
    "routed-ensemble": "Routed ensemble",
    "routed-head": "Routed head",
    "simplecil": "SimpleCIL",
    "slca": "SLCA",
    "slda": "SLDA",
    "wa": "WA",
}


@dataclass(frozen=True, kw_only=True)
class Label:
    """A configuration's `text` in terminals and data files, and its `display_text` in documents."""

    text: str
    display_text: str


def make_labels(records: Sequence[Record], versions: CodeVersions) -> list[Label]:
    """Return the label of each of `records`, the runs of one strategy or variant in one protocol.

    Runs get the same label only if they differ in nothing but seed, environment and budget, or in a setting
    that follows the budget: the backbone, a codec's quality, and tuned options. `versions` identifies
    outdated code.
    """
    varies = partial(_varies, records)
    get_budget = attrgetter("budget")
    get_backbone = partial(get_component, name="backbone")
    has_strategies, has_trials = varies(attrgetter("strategy")), varies(attrgetter("trials"))
    has_recipes = varies(attrgetter("recipe")) and varies(lambda record: normalize_recipe(record.recipe))
    has_options = varies(attrgetter("options"), lambda record: record.trials and record.budget)
    # Latest code needs no digest in its label, unless its versions cannot be ordered.
    has_versions = {
        is_outdated: _varies(
            peers, lambda record: record.strategy_version.partition("+")[0], attrgetter("strategy")
        )
        or _varies(peers, attrgetter("strategy_version"), _get_configuration)
        for is_outdated, peers in group_by(records, versions.is_outdated).items()
    }
    has_backbones = varies(attrgetter("backbone"), get_budget)
    # One model fraction picks another backbone at each budget, and is one curve.
    has_fractions = has_backbones and not varies(
        attrgetter("backbone"), attrgetter("budget", "model_fraction")
    )
    has_encodings = varies(format_encodings, get_budget) or varies(_get_encoding_types)
    has_backbone_versions = varies(attrgetter("backbone_digest"), attrgetter("backbone"))
    has_codec_builds = _varies(
        [r for r in records if r.codec_digest], attrgetter("codec_digest"), format_encodings
    )
    has_repeats = varies(attrgetter("protocol.precision", "codec_digest"), _get_run)
    name, custom_name = format_strategy_name(records[0]), _get_custom_name(records)
    display_name = custom_name or _get_standard_name(records[0])

    def describe_backbone(record: Record) -> str:
        if has_fractions and record.model_fraction:
            return f"model fraction {record.model_fraction:g}"
        # A strategy's own network may still take its width from the suite's backbone.
        return _join_unique(get_backbone(record), record.backbone)

    def make_label(record: Record) -> Label:
        options, is_outdated = format_settings(record.options), versions.is_outdated(record)
        qualifiers = [
            record.strategy if has_strategies else "",
            # A variant's label stands for its options.
            options if has_options or not record.variant else "",
            f"{record.trials} trials" if has_trials else "",
            f"recipe {compute_digest(normalize_recipe(record.recipe))[:6]}" if has_recipes else "",
            f"code {format_version(record)}" if has_versions[is_outdated] else "",
            describe_backbone(record) if has_backbones else "",
            format_encodings(record) if has_encodings else "",
            f"backbone code {record.backbone_digest[:6]}" if has_backbone_versions else "",
            f"codec build {record.codec_digest[:6]}"
            if record.codec_digest and (has_codec_builds or has_repeats)
            else "",
            record.protocol.precision if has_repeats else "",
            "outdated" if is_outdated else "",
        ]
        # So does a display name from the suite.
        displayed = [text for text in qualifiers if text != options or has_options or not custom_name]
        return Label(text=_qualify(name, qualifiers), display_text=_qualify(display_name, displayed))

    return list(map(make_label, records))


def _varies(
    records: Sequence[Record],
    get_value: Callable[[Record], Any],
    within: Callable[[Record], Any] = lambda record: None,
) -> bool:
    """Return whether `get_value` differs between two of `records` that agree on `within`."""
    for group in group_by(records, within).values():
        first_value = get_value(group[0])
        if any(get_value(record) != first_value for record in group):
            return True
    return False


def _get_configuration(record: Record) -> tuple:
    return record.strategy, format_settings(record.options), record.trials and record.budget


def _get_run(record: Record) -> tuple:
    settings = record.strategy_version, record.backbone, format_encodings(record)
    return *_get_configuration(record), *settings, record.budget, record.replicate


def _get_encoding_types(record: Record) -> tuple[str, str]:
    return record.protocol.exemplars.partition("-")[0], record.protocol.weights


def _get_custom_name(records: Sequence[Record]) -> str:
    named = [record for record in records if record.display_name]
    return max(named, key=get_start_timestamp).display_name if named else ""


def _get_standard_name(record: Record) -> str:
    name, separator, suffix = format_strategy_name(record).partition(", ")  # As in "icarl, tuned".
    return DISPLAY_NAMES.get(name, name) + separator + suffix


def _join_unique(*texts: str) -> str:
    return ", ".join(dict.fromkeys(texts))


def _qualify(name: str, qualifiers: Sequence[str]) -> str:
    return f"{name} ({', '.join(filter(None, qualifiers))})" if any(qualifiers) else name
