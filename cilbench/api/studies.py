"""The studies outside a suite's table: probing a backbone, searching for one, and cloning classes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cilbench.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from cilbench.studies.cloning.model import ClonedModel
    from cilbench.suites.schema import Suite

Zoo = str | Path | Sequence[str | Path]


@dataclass(frozen=True, kw_only=True)
class StudyResult:
    """A study's `table`, and its `notes`: the conclusions and the paths of the files that it wrote."""

    table: pd.DataFrame
    notes: list[str]


def probe(suite: str | Path, *, progress: bool = True, **settings: Any) -> pd.DataFrame:
    """Return the gradient magnitude, weight shift and CKA of a backbone, by seed, task and block.

    Args:
        suite: The name of a built-in suite, or the path of a TOML file.
        progress: Whether to report progress on stderr.
        **settings: Overrides of suite keys. The default `strategy` is `replay`.
    """
    from cilbench.studies import probe as study

    return study.probe(_load_single_strategy_suite(suite, settings), progress)


def run_probe_study(suite: str | Path, settings: Mapping[str, Any], *, out: Path | None) -> StudyResult:
    """Probe `suite` under `settings`, save the plot in `out`, and return each block's means and a split."""
    from cilbench.files import ensure_writable_directory
    from cilbench.records.schema import compute_digest
    from cilbench.studies import plots
    from cilbench.studies import probe as study

    loaded_suite = _load_single_strategy_suite(suite, settings)
    directory = ensure_writable_directory(out or Path("results", f"{loaded_suite.name}-probe"))
    rows = study.probe(loaded_suite)
    split = study.suggest_split(rows)
    plot_path = directory / f"probe-{compute_digest(rows.to_csv())}.png"
    plots.save_probe(rows, split, plot_path)
    return StudyResult(
        table=rows.drop(columns=["seed", "task"]).groupby("block").mean(numeric_only=True).reset_index(),
        notes=[f"Suggested: --set options.memo.split={split}", f"Plot: {plot_path}"],
    )


def search(
    suite: str | Path,
    *,
    trials: int = 20,
    out: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> pd.DataFrame:
    """Search over backbone widths and filter groups, and return one row per trial.

    Args:
        suite: The name of a built-in suite, or the path of a TOML file.
        trials: The number of trials of each search method.
        out: The output directory. The default is `results/SUITE-search`.
        progress: Whether to report progress on stderr.
        **settings: Overrides of suite keys. The default `strategy` is `replay`.
    """
    from cilbench.execution.scheduler import ExecutionOptions
    from cilbench.studies import search as study

    loaded_suite = _load_single_strategy_suite(suite, settings)
    for budget in loaded_suite.budgets:
        if not isinstance(budget, int):
            raise InputError(f"budget is {loaded_suite.get_budget_label(budget)!r}; search expects a size")
    directory = Path(out).expanduser() if out else Path("results", f"{loaded_suite.name}-search")
    return study.search(loaded_suite, trials, ExecutionOptions(out=directory, progress=progress))


def run_search_study(
    suite: str | Path, settings: Mapping[str, Any], *, trials: int, out: Path | None
) -> StudyResult:
    """Call `search`, and name each method's best backbone. `settings` override `trials` and `out`."""
    keywords: dict[str, Any] = {"trials": trials, "out": out, **settings}
    rows = search(suite, **keywords)
    ranked = rows.dropna().sort_values("average_accuracy", ascending=False, kind="stable")
    best_trials = ranked.drop_duplicates("method").itertuples()
    return StudyResult(
        table=rows, notes=[f"Best of {row.method}: --set backbone={row.backbone}" for row in best_trials]
    )


def clone(zoo: Zoo, classes: Sequence[int | str], data: Any, **settings: Any) -> ClonedModel:
    """Take the model of `zoo` that has the most of `classes`, and clone the others into it.

    Args:
        zoo: Saved models, or directories of them.
        classes: The labels of all the classes that the result must have.
        data: The data set to train the clones on.
        **settings: Cloning settings, such as `size` and `steps`.
    """
    from cilbench.studies.cloning.model import ClonedModel
    from cilbench.studies.cloning.settings import Settings

    return ClonedModel.make(zoo, classes, data, Settings.validate_settings(settings))


def load_clone(package: str | Path, zoo: Zoo, **settings: Any) -> ClonedModel:
    """Rebuild a cloned model.

    Args:
        package: The `.clone.safetensors` file.
        zoo: The saved models that it was made from, or directories of them.
        **settings: Cloning settings, such as `device`.
    """
    from cilbench.studies.cloning.model import ClonedModel
    from cilbench.studies.cloning.settings import Settings

    return ClonedModel.load(Path(package).expanduser(), zoo, Settings.validate_settings(settings))


def run_clone_study(
    zoo: Zoo,
    data: str,
    settings: Mapping[str, Any],
    *,
    classes: Sequence[str],
    package: Path | None,
    revoke: Sequence[str],
    refit: int | None,
    compare: bool,
    out: Path | None,
) -> StudyResult:
    """Make or load a cloned model, modify it, save its package and score it.

    Args:
        zoo: Saved models, or directories of them.
        data: The data set to train and score on.
        settings: Cloning settings.
        classes: The labels to pass to `clone`. Exclusive with `package`.
        package: The file to pass to `load_clone`.
        revoke: The labels whose clones are removed from `package`.
        refit: The number of images per class on which the adapters and heads of `package` are retrained.
        compare: Whether to score ensembling and fine-tuning too.
        out: The output directory. The default is `results/clones`.
    """
    if bool(classes) == bool(package) or (classes and (revoke or refit is not None)):
        raise InputError("expected either --classes, or --package with an optional --revoke or --refit")

    from cilbench.files import ensure_writable_directory
    from cilbench.studies.cloning.baselines import compare_with_baselines
    from cilbench.studies.plots import save_locality

    directory = ensure_writable_directory(out or Path("results", "clones"))
    model = load_clone(package, zoo, **settings) if package else clone(zoo, classes, data, **settings)
    if revoke:
        model.revoke(revoke)
    if refit is not None:
        model.refit(data, refit)
    package_path = model.save(directory)
    notes = [*_describe_clones(model), f"Package: {package_path} ({package_path.stat().st_size:,} bytes)"]
    table = compare_with_baselines(model, data, compare)
    if model.sources:
        plot_path = directory / f"locality-{package_path.name.partition('.')[0]}.png"
        save_locality(model.locality(data), plot_path)
        notes.append(f"Plot: {plot_path}")
    return StudyResult(table=table, notes=notes)


def _describe_clones(model: ClonedModel) -> Iterator[str]:
    yield f"Target: {model.target.path}, with {model.target.classes}"
    for branch, size, (source, labels) in zip(
        model.network.branches, model.clone_bytes, model.sources, strict=True
    ):
        losses = ", ".join(f"{position:.0f}: {loss:.3f}" for position, loss in branch.search.tolist())
        yield (
            f"Cloned {labels} from {source.path} in {size:,} bytes, "
            f"at position {branch.position} (held-out losses {losses})"
        )


def _load_single_strategy_suite(suite: str | Path, settings: Mapping[str, Any]) -> Suite:
    from cilbench.suites.loader import load_suite

    default = {} if settings.keys() & {"strategy", "strategies"} else {"strategy": "replay"}
    loaded_suite = load_suite(suite, {**settings, **default})
    if loaded_suite.class_orders:
        raise InputError(f"class_orders is {loaded_suite.class_orders}; a study expects one class_order")
    return loaded_suite
