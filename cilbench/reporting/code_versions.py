"""Which version of each strategy's code is the latest among a set of records."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from cilbench.records.schema import Record
from cilbench.records.versions import SOURCE_PREFIX, STRATEGY_VERSIONS, is_current
from cilbench.reporting.summary import group_by


class CodeVersions:
    """The latest code of each strategy in `records`.

    A version such as `source:DIGEST+der@1+exits@1` is compared component by component, since options decide
    which mixins it lists. The code of `current_records`, which a command has just run, takes precedence, then
    the code that is installed or on disk, then the code that started last. Records without a start time
    cannot be ordered, so none of them outdates another.
    """

    def __init__(self, records: Iterable[Record], current_records: Sequence[Record] = ()) -> None:
        just_run = {(record.strategy, record.strategy_version) for record in current_records}
        recency: defaultdict[tuple[str, str], dict[str, tuple]] = defaultdict(dict)
        by_version = group_by(records, lambda record: (record.strategy, record.strategy_version))
        for (strategy, version), version_records in by_version.items():
            newest = max(version_records, key=get_start_timestamp)
            for name, component in _split_version(version).items():
                key = (
                    (strategy, version) in just_run,
                    _is_installed(component, newest),
                    get_start_timestamp(newest),
                )
                known = recency[strategy, name]
                known[component] = max(known.get(component, key), key)
        self._outdated = {
            (strategy, version)
            for strategy, version in by_version
            for name, component in _split_version(version).items()
            if recency[strategy, name][component] < max(recency[strategy, name].values())
        }

    def is_outdated(self, record: Record) -> bool:
        """Return whether later code of the strategy of `record` has run."""
        return (record.strategy, record.strategy_version) in self._outdated


def get_start_timestamp(record: Record) -> float:
    """Return when the run of `record` started, in seconds. A record without a start time is the oldest."""
    return record.started_at.timestamp() if record.started_at else -math.inf


def format_version(record: Record) -> str:
    """Return the strategy version of `record`, with a source digest cut to six digits."""
    return "+".join(
        component.removeprefix(SOURCE_PREFIX)[:6] if component.startswith(SOURCE_PREFIX) else component
        for component in record.strategy_version.split("+")
    )


def _split_version(version: str) -> dict[str, str]:
    own_code, *bases = version.split("+")
    return {"": own_code} | {component.rpartition("@")[0]: component for component in bases}


def _is_installed(component: str, record: Record) -> bool:
    if component.startswith(SOURCE_PREFIX):
        return is_current(record) is True
    name, _, number = component.rpartition("@")
    return str(STRATEGY_VERSIONS.get(name)) == number
