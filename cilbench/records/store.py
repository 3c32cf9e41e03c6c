"""Record files: one JSON document for each run."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path

from pydantic import ValidationError

from cilbench.errors import InputError
from cilbench.files import open_atomic
from cilbench.records.identity import compute_record_id
from cilbench.records.migrations import migrate_record
from cilbench.records.schema import Record

SUFFIX = ".record.json"


def format_run_name(record: Record) -> str:
    """Return the stem that the files of `record`'s run share."""
    budget = str(record.budget or "unbudgeted").replace(" ", "").replace("/", "per")
    return f"{record.strategy}-{budget}-seed{record.seed}-{record.id}"


def get_record_path(directory: Path, record: Record) -> Path:
    """Return the path of `record`'s file in `directory`."""
    return directory / f"{format_run_name(record)}{SUFFIX}"


def write(directory: Path, record: Record) -> None:
    """Write `record` into `directory` atomically."""
    with open_atomic(get_record_path(directory, record)) as stream:
        stream.write(record.model_dump_json().encode() + b"\n")


def read(path: Path) -> Record:
    """Read the record file at `path`, of any format up to the current one. The file is never changed."""
    try:
        return migrate_record(Record.model_validate_json(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",) and first["type"] == "less_than_equal":
            raise InputError(
                f"{path} has record format {first['input']}; upgrade cilbench to read it"
            ) from error
        cause = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
        raise InputError(f"{path} is a damaged record ({cause}); restore it or move it away") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); restore it or move it away") from error


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector, which would scan the records' many small objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def deduplicate(records: Iterable[Record]) -> list[Record]:
    """Keep one record for each run, precision and codec build.

    A finished record takes precedence, then the one that started first, since its figures may be published.
    A record without a start time is the oldest. Among equals, the first in `records` is kept.
    """
    records = list(records)
    # An id is slow to compute, and only records with the same strategy, budget and seed can share one.
    keys = [(record.strategy, record.budget, record.seed) for record in records]
    counts = Counter(keys)
    kept: dict[object, Record] = {}
    for key, record in zip(keys, records, strict=True):
        run = key if counts[key] == 1 else compute_record_id(record)
        kept[run] = min(kept.get(run, record), record, key=_get_precedence)
    return list(kept.values())


def _get_precedence(record: Record) -> tuple[int, float]:
    status_rank = ("done", "does-not-fit", "failed").index(record.status)
    started = record.started_at.timestamp() if record.started_at else -inf
    # Of several failures, the latest describes the current problem.
    return status_rank, -started if record.status == "failed" else started


@pause_garbage_collection()
def find(directory: Path) -> list[Record]:
    """Return the records in and below `directory`, in path order and without duplicates."""
    paths = sorted(path for path in directory.rglob(f"*{SUFFIX}") if not path.name.startswith("."))
    return deduplicate(map(read, paths))


def read_directory(directory: Path) -> list[Record]:
    """Return `find(directory)`, or raise `InputError` if it is empty."""
    if not (records := find(directory.expanduser())):
        raise InputError(f"no records in {directory}; give the directory that `cilbench run` wrote to")
    return records
