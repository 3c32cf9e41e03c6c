"""The options that say how a suite is run."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cilbench.errors import InputError
from cilbench.records.schema import Record


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """How a suite is run. None of this is part of a run's identity."""

    out: Path
    """The output directory."""
    jobs: int | None = None
    """The number of concurrent runs. None chooses it from the networks and the core count."""
    shard: str | None = None
    """`"I/N"` selects every N-th run, starting with the I-th."""
    ray: str | None = None
    """The address of a Ray cluster to train on."""
    save_model: bool = False
    log: Sequence[str] = ()
    """The names of the experiment loggers."""
    progress: bool = True
    debug: bool = False
    """Whether to print the traceback of the first failure, and stop there."""
    on_planned: Callable[[list[Record]], None] | None = None
    """Called once with the records of the planned runs, after all input is checked and before training."""


def parse_shard(shard: str | None) -> slice:
    """Return the slice of a suite's runs that `shard` selects. None selects all."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard or "0/1")
    if not match or not 0 <= int(match[1]) <= int(match[2]) > 0:
        raise InputError(f"shard is {shard!r}; expected I/N, with I from 0 to N-1 or from 1 to N")
    index, count = int(match[1]), int(match[2])
    # Shard N is shard 0, so a job array covers the suite whether it counts from 0 or from 1.
    return slice(index % count, None, count)
