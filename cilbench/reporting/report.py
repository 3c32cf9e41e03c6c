"""A report, and its output formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cilbench.errors import InputError, make_unknown_name_error
from cilbench.files import ensure_writable_directory, open_atomic
from cilbench.records.store import pause_garbage_collection
from cilbench.reporting import documents, exports, terminal
from cilbench.reporting.contents import Contents, Detail, make_contents
from cilbench.reporting.section import Section
from cilbench.reporting.selection import resolve_budgets

OUTPUT_FORMATS = ("table", "json", "csv", "markdown", "latex", "html")
IMAGE_FORMATS = ("png", "pdf", "svg")
PLOT_WIDTHS = ("column", "page")


@dataclass(frozen=True, kw_only=True)
class SavedPlots:
    """The `paths` of the saved figures, and the `omitted_labels`: configurations that did not fit in them."""

    paths: list[Path]
    omitted_labels: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The comparison of a set of runs, with one of `sections` for each table.

    With `is_brief`, the text formats have only the main tables unless they are verbose.
    """

    sections: list[Section]
    is_brief: bool = False

    def __repr__(self) -> str:
        return self.render()

    @pause_garbage_collection()
    def render(self, output_format: str = "table", *, verbose: bool = False, styled: bool = False) -> str:
        """Return the report as text.

        Args:
            output_format: "table", "json", "csv", "markdown", "latex" or "html".
            verbose: Whether to include every table.
            styled: Whether the "table" format uses ANSI styles.
        """
        is_brief = self.is_brief or output_format == "latex"
        detail = Detail.VERBOSE if verbose else Detail.MAIN if is_brief else Detail.STANDARD
        match output_format:
            case "json":
                return "".join(exports.generate_json(self.sections))
            case "csv":
                return exports.render_csv(self.sections)
            case "table":
                contents = self._make_contents(detail, uses_display_names=False)
                return terminal.render_terminal(contents, styled=styled)
            case "markdown":
                return documents.render_markdown(self._make_contents(detail))
            case "latex":
                return documents.render_latex(self._make_contents(detail))
            case "html":
                from cilbench.reporting.page import render_html

                return render_html(self._make_contents(Detail.VERBOSE))
        raise make_unknown_name_error("output format", output_format, OUTPUT_FORMATS)

    def save_plots(
        self,
        directory: str | Path,
        formats: str | Sequence[str] = "pdf",
        *,
        width: str = "column",
        budget: int | str | None = None,
        only_main: bool = False,
    ) -> SavedPlots:
        """Save the figures of each section.

        Args:
            directory: The output directory.
            formats: "png", "pdf" or "svg", or several of them.
            width: "column" (3.25 inches) or "page" (6.75 inches).
            budget: The budget of the figures that show one budget. By default, that with the most results.
            only_main: Whether to save only accuracy against bytes, or by task if there is one budget.
        """
        from cilbench.reporting.plots import Plots

        formats = [formats] if isinstance(formats, str) else formats
        for image_format in formats:
            if image_format not in IMAGE_FORMATS:
                raise make_unknown_name_error("plot format", image_format, IMAGE_FORMATS)
        if width not in PLOT_WIDTHS:
            raise make_unknown_name_error("plot width", width, PLOT_WIDTHS)
        sections = [section for section in self.sections if section.comparison.curves]
        records = [record for section in sections for record in section.comparison.records]
        budgets = resolve_budgets([] if budget is None else [budget], records)
        directory = ensure_writable_directory(Path(directory))
        saved = SavedPlots(paths=[], omitted_labels=[])
        for section in sections:
            selected = [size for size in section.comparison.ranked if size in budgets]
            if len(selected) > 1:
                raise InputError(f"budget is {budget}, which names {len(selected)} budgets; expected one")
            plots = Plots(section, width=width, budget=next(iter(selected), None))
            saved.omitted_labels.extend(plots.omitted_labels)
            for name in [plots.main_name] if only_main else plots.names:
                for image_format in formats:
                    path = directory / f"{name}{section.slug}.{image_format}"
                    _write_file(path, plots.render(name, image_format))
                    saved.paths.append(path)
        return saved

    def _make_contents(self, detail: Detail, *, uses_display_names: bool = True) -> list[Contents]:
        return [
            make_contents(section, detail, uses_display_names=uses_display_names) for section in self.sections
        ]


def _write_file(path: Path, content: bytes) -> None:
    try:
        with open_atomic(path) as stream:
            stream.write(content)
    except OSError as error:
        raise InputError(
            f"cannot write {path} ({error.strerror}); choose another output directory"
        ) from error
