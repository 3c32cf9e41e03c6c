"""Planning and running suites, and using the strategies that they train."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cilbench.api.results import make_run_frame
from cilbench.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from cilbench.integrations.avalanche import MeteredStrategy
    from cilbench.records.schema import Record
    from cilbench.reporting.report import Report
    from cilbench.serialization.saved_model import SavedModel


@dataclass(frozen=True, kw_only=True)
class SuiteResult:
    """The `records` of a suite's runs, and the `output_directory` that holds them."""

    records: list[Record]
    output_directory: Path

    def make_report(self, *, reference: bool) -> Report:
        """Compare the runs with all others of their protocols in `output_directory`.

        With `reference`, the leaderboard's matching runs are added.
        """
        from cilbench.records import store
        from cilbench.reporting.assembly import ReportOptions, make_sections
        from cilbench.reporting.report import Report

        # A record that could not be written is not in the directory.
        records = store.deduplicate([*self.records, *store.find(self.output_directory)])
        options = ReportOptions(reference=reference)
        return Report(sections=make_sections(records, options, current_records=self.records))


@dataclass(frozen=True, kw_only=True)
class SuitePlan:
    """The `rows` of a plan as JSON objects, and the lines of its `data_summary`."""

    rows: list[dict[str, Any]]
    data_summary: list[str]


def run(
    suite: str | Path,
    *,
    out: str | Path | None = None,
    jobs: int | None = None,
    shard: str | None = None,
    ray: str | None = None,
    save_model: bool = False,
    log: str | Sequence[str] = (),
    reference: bool = False,
    debug: bool = False,
    progress: bool = True,
    **settings: Any,
) -> pd.DataFrame:
    """Train the runs of a suite that have no record in `out`, and return one row per run of the suite.

    Args:
        suite: The name of a built-in suite, or the path of a TOML file.
        out: The output directory. The default is `results/SUITE`.
        jobs: The number of concurrent runs.
        shard: `"I/N"`, to run only shard I of N.
        ray: The address of a Ray cluster to train on.
        save_model: Whether to write each run's final model beside its record.
        log: The experiment loggers, `"tensorboard"` or `"wandb"`.
        reference: Whether to append the leaderboard's runs of the same protocol, without training them.
        debug: Whether to stop at the first failed run, with its full traceback.
        progress: Whether to report progress on stderr.
        **settings: Overrides of suite keys. `strategy`, `budget` and `seed` take one value or a list, and a
            strategy may be a class. `data` may be a torch data set, a (training, test) pair of them, or an
            Avalanche benchmark.

    Returns:
        The columns of `load`. A run that fails has the status "failed".
    """
    from cilbench.reporting.leaderboard import read_leaderboard, select_matching_records

    with _unwrap_errors(debug):
        result = execute_suite(
            suite,
            settings,
            out=out,
            reference=reference,
            debug=debug,
            progress=progress,
            jobs=jobs,
            shard=shard,
            ray=ray,
            save_model=save_model,
            log=[log] if isinstance(log, str) else log,
        )
    baselines = select_matching_records(read_leaderboard(), result.records) if reference else []
    return make_run_frame(result.records, reference=baselines, is_current=True)


def execute_suite(
    suite: str | Path,
    settings: Mapping[str, Any],
    *,
    out: str | Path | None,
    reference: bool,
    debug: bool,
    progress: bool = True,
    **execution_options: Any,
) -> SuiteResult:
    """Implement `run`. `settings` override suite keys; `execution_options` are `ExecutionOptions` fields."""
    from cilbench.suites.loader import load_suite

    loaded_suite = load_suite(suite, settings)

    from cilbench.execution.scheduler import ExecutionOptions, execute, get_output_directory

    def describe_plan(records: list[Record]) -> None:
        from cilbench.reporting.leaderboard import describe_mismatches, read_leaderboard

        lines = loaded_suite.format_data_summary() if progress else []
        if reference:
            lines = [*lines, *describe_mismatches(read_leaderboard(), records).values()]
        for line in lines:
            print(line, file=sys.stderr)

    directory = get_output_directory(loaded_suite, out)
    options = ExecutionOptions(
        out=directory, debug=debug, progress=progress, on_planned=describe_plan, **execution_options
    )
    records = execute(loaded_suite, options)
    records = [_store_display_name(record, loaded_suite.display_names, directory) for record in records]
    return SuiteResult(records=records, output_directory=directory)


def plan(suite: str | Path, *, estimate: bool = False, debug: bool = False, **settings: Any) -> pd.DataFrame:
    """Return the bytes and exemplars of each strategy and budget after the last task, without training.

    Args:
        suite: The name of a built-in suite, or the path of a TOML file.
        estimate: Whether to add each run's `seconds` and `memory_bytes`, from a few timed steps on noise.
        debug: Whether to raise a strategy's own exception, in place of an `InputError` that summarizes it.
        **settings: Overrides of suite keys, as for `run`.
    """
    import pandas as pd

    with _unwrap_errors(debug):
        rows = plan_suite(suite, settings, estimate=estimate).rows
    return pd.DataFrame(rows).astype({"budget_bytes": "Int64"})


def plan_suite(suite: str | Path, settings: Mapping[str, Any], *, estimate: bool) -> SuitePlan:
    """Implement `plan`. `settings` override suite keys."""
    from cilbench.suites.loader import load_suite

    loaded_suite = load_suite(suite, settings)

    from cilbench.planning.cost_estimate import make_plan_rows

    rows = make_plan_rows(loaded_suite, estimate)
    return SuitePlan(rows=rows, data_summary=loaded_suite.format_data_summary())


def load_model(
    path: str | Path, strategy: str | Path | type | None = None, device: str = "auto"
) -> SavedModel:
    """Load a model that `save_model` wrote.

    Args:
        path: The `.safetensors` file.
        strategy: The strategy's file or class, unless it is built in or installed.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
    """
    from cilbench.serialization.saved_model import SavedModel

    return SavedModel(Path(path).expanduser(), strategy, device)


def as_avalanche(
    strategy: str | Path | type,
    budget: int | str,
    *,
    options: dict[str, Any] | None = None,
    evaluator: Any = None,
    **settings: Any,
) -> MeteredStrategy:
    """Return an Avalanche strategy, with `train` and `eval`, that runs under strict accounting.

    Args:
        strategy: A strategy's name, file or class.
        budget: Bytes, or a size such as `"7.6MiB"`.
        options: The strategy's options.
        evaluator: An Avalanche `EvaluationPlugin`.
        **settings: Suite keys, such as `backbone` and `steps`.
    """
    from cilbench.integrations.avalanche import MeteredStrategy

    return MeteredStrategy(
        strategy=strategy, budget=budget, options=options or {}, evaluator=evaluator, settings=settings
    )


@contextmanager
def _unwrap_errors(debug: bool) -> Iterator[None]:
    """With `debug`, raise the exception behind an `InputError`, so that a debugger opens at its line."""
    try:
        yield
    except InputError as error:
        if debug and error.__cause__:
            raise error.__cause__ from error.__cause__.__cause__
        raise


def _store_display_name(record: Record, display_names: Mapping[str, str], directory: Path) -> Record:
    """Give `record` its name from `display_names`, in `directory` too, so that renaming trains nothing."""
    from cilbench.records import store

    name = display_names.get(record.strategy if record.trials else record.variant or record.strategy)
    if name is None or name == record.display_name:
        return record
    record = record.model_copy(update={"display_name": name})
    if (path := store.get_record_path(directory, record)).exists():
        store.write(directory, store.read(path).model_copy(update={"display_name": name}))
    return record
