"""Reading, reporting and deleting run records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from cilbench.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from cilbench.records.schema import Record
    from cilbench.reporting.report import Report

MIN_ID_PREFIX_LENGTH = 4


def load(directory: str | Path) -> pd.DataFrame:
    """Return one row per run recorded in or below `directory`: its metrics, then its record's fields."""
    return make_run_frame(read_records(directory))


def report(
    *directories: str | Path,
    strategy: str | Sequence[str] = (),
    budget: int | str | Sequence[int | str] = (),
    baseline: str | None = None,
    spread: str = "std",
    reference: bool = False,
    all_versions: bool = False,
) -> Report:
    """Compare recorded runs. The result has `render(output_format)` and `save_plots(directory)`.

    Args:
        *directories: Where the records are, at any depth.
        strategy: The strategies or variants to show. By default, all.
        budget: The budgets to show, such as `"7.6MiB"`, `"20/class"` or `"match:der"`. By default, all.
        baseline: The label of the row that every other row is paired with.
        spread: What follows "±": `"std"`, the standard deviation over seeds, or `"ci"`, half the width of the
            95% confidence interval.
        reference: Whether to add the leaderboard's runs and the published results of the same protocol.
        all_versions: Whether to show runs that later code of their strategy has superseded.
    """
    from cilbench.reporting.assembly import ReportOptions, make_sections
    from cilbench.reporting.report import Report

    options = ReportOptions(
        strategies=_as_list(strategy),
        budgets=_as_list(budget),
        baseline=baseline,
        spread=spread,
        reference=reference,
        all_versions=all_versions,
    )
    with pause_garbage_collection():
        return Report(sections=make_sections(read_records(*directories), options))


def leaderboard(
    suite: str | None = None,
    *,
    strategy: str | Sequence[str] = (),
    budget: int | str | Sequence[int | str] = (),
    spread: str = "std",
) -> Report:
    """Return the report on the runs that ship with cilbench, and on the published results.

    Args:
        suite: The name of a built-in suite, such as `"cifar100-cpu"`. By default, all that have results.
        strategy: As for `report`.
        budget: As for `report`.
        spread: As for `report`.
    """
    from cilbench.reporting.assembly import ReportOptions, make_sections
    from cilbench.reporting.leaderboard import LEADERBOARD_SUITES, read_leaderboard
    from cilbench.reporting.published import PUBLISHED_SUITES
    from cilbench.reporting.report import Report

    suites = [suite] if suite else list(LEADERBOARD_SUITES)
    options = ReportOptions(strategies=_as_list(strategy), budgets=_as_list(budget), spread=spread)
    published = [PUBLISHED_SUITES[name] for name in suites if name in PUBLISHED_SUITES]
    test_records = [record for record in read_leaderboard(suites) if not record.protocol.validation]
    return Report(sections=make_sections(test_records, options, published=published), is_brief=True)


def read_records(*directories: str | Path) -> list[Record]:
    """Return the records in and below `directories`. A run that is in several counts once."""
    from cilbench.records import store

    if not directories:
        raise InputError("no directory was given; expected one that `cilbench run` wrote to")
    first, *others = (store.read_directory(Path(directory)) for directory in directories)
    return (
        store.deduplicate(record for records in (first, *others) for record in records) if others else first
    )


def find_runs(records: Sequence[Record], run_ids: Iterable[str]) -> list[Record]:
    """Return the one of `records` that each of `run_ids` identifies, by its id or a prefix of it."""
    found = {}
    for run_id in run_ids:
        if len(run_id) < MIN_ID_PREFIX_LENGTH:
            raise InputError(
                f"run id {run_id!r} is too short; expected {MIN_ID_PREFIX_LENGTH} or more characters"
            )
        matches = [record for record in records if record.id.startswith(run_id)]
        if len(matches) != 1:
            raise InputError(
                f"run id {run_id!r} matches {len(matches)} runs; expected one id from `cilbench runs list`"
            )
        found[matches[0].id] = matches[0]
    return list(found.values())


def find_run_files(directory: str | Path, records: Iterable[Record]) -> list[Path]:
    """Return the record files and saved models of `records` in and below `directory`, copies included."""
    from cilbench.records.store import SUFFIX, format_run_name

    names = {format_run_name(record) + suffix for record in records for suffix in (SUFFIX, ".safetensors")}
    return sorted(path for path in Path(directory).expanduser().rglob("*") if path.name in names)


def make_run_frame(
    records: Sequence[Record], *, reference: Sequence[Record] = (), is_current: bool = False
) -> pd.DataFrame:
    """Return the data frame of `load` for `records`, followed by the leaderboard's runs in `reference`.

    `is_current` says that `records` have just run, so that their code is the latest.
    """
    import pandas as pd

    from cilbench.reporting.code_versions import CodeVersions
    from cilbench.reporting.protocols import make_table_protocol
    from cilbench.reporting.summary import compute_metrics, make_run_row

    versions = CodeVersions([*records, *reference], records if is_current else ())
    with pause_garbage_collection():
        frame = pd.DataFrame(
            make_run_row(
                record,
                record.model_dump(mode="json"),
                compute_metrics(record),
                protocol_id=make_table_protocol(record).id,
                is_outdated=versions.is_outdated(record),
                is_reference=index >= len(records),
            )
            for index, record in enumerate([*records, *reference])
        )
    return frame.astype({"budget_bytes": "Int64"}) if records else frame


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector, which would scan many records again and again while they are in use."""
    from cilbench.records import store

    with store.pause_garbage_collection():
        yield


def _as_list(value: object) -> list:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
