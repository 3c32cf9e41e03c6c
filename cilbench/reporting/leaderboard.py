"""The leaderboard's records, which ship with the package, and how a user's runs match them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cilbench.budgets.forms import get_sort_key
from cilbench.errors import make_unknown_name_error
from cilbench.records import store
from cilbench.records.identity import compute_run_key
from cilbench.records.schema import Protocol, Record
from cilbench.reporting.grouping import group_by_protocol
from cilbench.reporting.protocols import find_differing_keys, get_settings, make_table_protocol
from cilbench.reporting.published import PUBLISHED_SUITES, find_published_results
from cilbench.reporting.selection import format_exact_budget
from cilbench.reporting.summary import format_budget
from cilbench.reporting.tables import sanitize_text

RECORD_DIRECTORY = Path(__file__).parent / "reference"
LEADERBOARD_SUITES = (
    "cifar100-cpu",
    "cifar100-paper",
    "cifar100-pretrained-cpu",
    "cifar100-pretrained",
    "cifar100-online",
    "imagenet100-paper",
)
"""A suite's records, if any, are in the subdirectory of its name, which is package data in pyproject.toml."""

MAX_LISTED_DIFFERENCES = 3


def read_leaderboard(suites: Iterable[str] = LEADERBOARD_SUITES) -> list[Record]:
    """Return the leaderboard's records of `suites`, names of built-in suites."""
    records = []
    for suite in suites:
        if suite not in LEADERBOARD_SUITES:
            raise make_unknown_name_error("leaderboard", suite, LEADERBOARD_SUITES)
        records += store.find(RECORD_DIRECTORY / suite)
    return records


def select_matching_records(leaderboard: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    """Return the runs of `leaderboard` that have a protocol of `records`, and are not among them."""
    local, matching = group_by_protocol(records), []
    for protocol_id, candidates in group_by_protocol(leaderboard).items():
        if protocol_id in local:
            run_keys = set(map(compute_run_key, local[protocol_id]))
            matching += [record for record in candidates if compute_run_key(record) not in run_keys]
    return matching


def describe_mismatches(leaderboard: Sequence[Record], records: Sequence[Record]) -> dict[str, str]:
    """Return, for each protocol id of `records` with runs that `leaderboard` does not match, what differs."""
    tracks = group_by_protocol(leaderboard)
    return {
        protocol_id: sanitize_text(description)
        for protocol_id, local_records in group_by_protocol(records).items()
        if (description := _describe_mismatch(tracks, local_records))
    }


def _describe_mismatch(tracks: Mapping[str, Sequence[Record]], local_records: Sequence[Record]) -> str:
    protocol = make_table_protocol(local_records[0])
    budgets = {record.budget for record in local_records if record.budget}
    published = find_published_results(protocol)
    known_budgets = {record.budget for record in tracks.get(protocol.id, ()) if record.budget}
    known_budgets.update(published.budgets if published else ())
    if not known_budgets:
        candidates: list[Protocol] = [make_table_protocol(records[0]) for records in tracks.values()]
        return _describe_nearest(protocol, candidates + [p.protocol for p in PUBLISHED_SUITES.values()])
    if missing := sorted(budgets - known_budgets, key=get_sort_key):
        found = ", ".join(format_exact_budget(budget, format_budget(budget)) for budget in missing)
        expected = ", ".join(map(str, sorted(known_budgets, key=get_sort_key)))
        return f"The leaderboard has no runs at budget {found}; its budgets in bytes are {expected}."
    return ""


def _describe_nearest(protocol: Protocol, candidates: Sequence[Protocol]) -> str:
    def get_distance(candidate: Protocol) -> tuple[bool, int]:
        keys = find_differing_keys(protocol, candidate)
        return "data" in keys, len(keys)

    def format_value(owner: Protocol, key: str) -> str:
        if key == "data":
            return f"{owner.data} (digest {owner.data_digest[:6]})" if owner.data_digest else owner.data
        return str(get_settings(owner).get(key, "unset"))

    nearest = min(candidates, key=get_distance)
    keys = find_differing_keys(protocol, nearest)
    differences = [
        f"{key} is {format_value(protocol, key)} here and {format_value(nearest, key)} there"
        for key in keys[:MAX_LISTED_DIFFERENCES]
    ]
    if len(keys) > MAX_LISTED_DIFFERENCES:
        differences.append(f"{', '.join(keys[MAX_LISTED_DIFFERENCES:])} differ too")
    return f"No leaderboard run has this protocol. In the nearest, {'; '.join(differences)}."
