"""The studies' plots."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cilbench.files import open_atomic
from cilbench.reporting.plots import STYLE

_DIAGNOSTICS = {
    "gradient": "Mean absolute gradient",
    "shift": "Mean squared weight shift",
    "relative_shift": "Shift over the weights' norm",
    "cka": "CKA with earlier tasks",
}


@contextmanager
def _open_figure(path: Path, size: tuple[float, float]) -> Iterator[Figure]:
    with rc_context(STYLE):
        yield (figure := Figure(figsize=size, layout="constrained"))
        with open_atomic(path) as stream:
            figure.savefig(stream, format="png", dpi=130)


def save_probe(rows: pd.DataFrame, split: int, path: Path) -> None:
    """Plot the `rows` of a probe by block, with a line after block `split`, as a PNG at `path`."""
    with _open_figure(path, (12, 3.6)) as figure:
        for axes, (name, title) in zip(figure.subplots(1, 4), _DIAGNOSTICS.items(), strict=True):
            by_task = rows.pivot_table(name, "block", "task")
            axes.plot(by_task, color="C0", alpha=0.3)
            axes.plot(by_task.mean(axis=1), "o-", color="C0")
            axes.axvline(split + 0.5, color="0.4", linestyle="--")
            axes.set(xlabel="Block", title=title)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.suptitle(
            f"{rows.strategy[0]} on {rows.backbone[0]}: each later task, their mean, and the suggested split"
        )


def save_locality(matrix: pd.DataFrame, path: Path) -> None:
    """Plot `matrix`, a result of `ClonedModel.locality`, as a PNG at `path`."""
    with _open_figure(path, (3.5 + 0.6 * matrix.shape[1], 2 + 0.35 * len(matrix))) as figure:
        axes = figure.subplots()
        image = axes.imshow(matrix, vmin=-1, vmax=1, cmap="RdBu_r", aspect="auto")
        axes.set_xticks(range(matrix.shape[1]), map(str, matrix.columns), rotation=45, ha="right")
        axes.set_yticks(range(len(matrix)), map(str, matrix.index))
        axes.set(xlabel="Cloned class", ylabel="Class of the images", title="Locality")
        axes.grid(False)
        figure.colorbar(image, label="Cosine with the source")
