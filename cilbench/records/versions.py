"""The current version of each built-in strategy and recipe, readable without importing torch."""

from importlib.util import decode_source
from pathlib import Path

from cilbench.records.schema import Record
from cilbench.records.syntax import normalize_syntax, parse_source

SOURCE_PREFIX = "source:"
"""Starts the version of code that is identified by a digest of its source."""

STRATEGY_VERSIONS = {
    "aper": 1,
    "auto": 4,
    "balanced-replay": 1,
    "bic": 3,
    "coda-prompt": 1,
    "dark-replay": 2,
    "der": 1,
    "der-pruned": 1,
    "dualprompt": 1,
    "ease": 1,
    "er-ace": 1,
    "ewc": 2,
    "exits": 1,
    "feature-replay": 1,
    "fecam": 1,
    "fetril": 1,
    "finetune": 2,
    "foster": 1,
    "gdumb": 1,
    "icarl": 1,
    "joint": 1,
    "l2p": 1,
    "latent-replay": 1,
    "lwf": 2,
    "memo": 1,
    "parallel-streams": 1,
    "pnc": 3,
    "podnet": 2,
    "ranpac": 1,
    "replay": 1,
    "routed": 2,
    "routed-ensemble": 1,
    "routed-head": 1,
    "simplecil": 1,
    "slca": 1,
    "slda": 1,
    "wa": 2,
}
"""A copy of the `version` that each built-in strategy and mixin declares. A test compares the two."""

RECIPE_VERSIONS = {"fast": 2, "online": 1, "paper": 1}
"""Raise a recipe's version when a change to it, the trainer or the backbones changes its results.

Records of other versions are neither reused nor ranked in the same table.
"""


def has_local_code(record: Record) -> bool:
    """Return whether the strategy of `record` is a user's, or a built-in one that a script has patched."""
    return record.strategy_version.startswith(SOURCE_PREFIX)


def is_current(record: Record) -> bool | None:
    """Return whether this release would run the same code as `record`'s run.

    A user's files are compared with those on disk, without running them, so a change to a data file that they
    read is not noticed. The result is None if the files are not on this machine, or if one is a script.
    """
    parts = record.strategy_version.split("+")
    declared = [part.rpartition("@") for part in parts if not part.startswith(SOURCE_PREFIX)]
    if record.protocol.trainer_version != RECIPE_VERSIONS.get(record.protocol.recipe):
        return False
    if any(str(STRATEGY_VERSIONS.get(name)) != number for name, _, number in declared):
        return False
    if len(declared) == len(parts):
        return True
    return False if record.strategy in STRATEGY_VERSIONS else _is_source_on_disk(record)


def _is_source_on_disk(record: Record) -> bool | None:
    directory = Path(record.strategy_directory).expanduser()
    texts = {directory / name: text for name, text in record.strategy_source.items()}
    present = {path: text for path, text in texts.items() if path.is_file()}
    if not record.strategy_directory or not present:
        return None
    try:
        return len(present) == len(texts) and all(
            normalize_syntax(parse_source(decode_source(path.read_bytes())))
            == normalize_syntax(parse_source(text))
            for path, text in texts.items()
        )
    except (SyntaxError, ValueError):  # The file is no longer valid Python.
        return False
    except OSError:
        return None
