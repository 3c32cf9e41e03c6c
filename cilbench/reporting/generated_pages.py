"""Finding the generated blocks of a Markdown page, and replacing their content.

A block lies between `<!-- generated: KIND DIRECTORY... KEY=VALUE... -->` and `<!-- end generated -->`.
`generated_blocks` has the kinds.
"""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from PIL import Image

from cilbench.errors import InputError
from cilbench.records import store
from cilbench.records.schema import Record
from cilbench.reporting.generated_blocks import (
    DIGEST_KEY,
    INLINE_KINDS,
    MEASUREMENTS_KIND,
    Block,
    BlockContent,
    BlockPlot,
    render_block,
)
from cilbench.reporting.measurements import format_measurements, get_measurements_path

END_MARKER = "<!-- end generated -->"

# A marker in a code block or code span is an example, so those alternatives match first.
_BLOCK = re.compile(
    r"^```.*?^```|`[^`\n]*`|"
    r"(?P<marker><!-- generated:(?P<arguments>[^\n]*?)-->)"
    rf"(?:(?:(?!<!-- generated:).)*?(?P<end>{END_MARKER}))?",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True, kw_only=True)
class GeneratedPage:
    """The `text` that the records give for the page at `path`, and the `plots` that it shows."""

    path: Path
    text: str
    plots: list[BlockPlot]

    def find_outdated_paths(self) -> list[Path]:
        """Return the page and its plots, if their files differ from what the records give."""
        paths = [self.path] if self.path.read_text(encoding="utf-8") != self.text else []
        for plot in self.plots:
            path = self.path.parent / plot.file_name
            if _read_plot_digest(path) != plot.digest:
                paths.append(path)
        return paths

    def write(self) -> None:
        """Write the page and its plots."""
        for plot in self.plots:
            path = self.path.parent / plot.file_name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(plot.render())
        self.path.write_text(self.text, encoding="utf-8")


class PageGenerator:
    """Generates pages whose blocks name subdirectories of `record_directory`. Each is read once."""

    def __init__(self, record_directory: Path) -> None:
        self._record_directory = record_directory
        self._find_records: Callable[[str], list[Record]] = cache(
            lambda name: store.find(record_directory / name)
        )

    def generate_page(self, path: Path) -> GeneratedPage:
        """Return the page at `path` with the content of each block generated anew. No file is written."""
        text, plots = path.read_text(encoding="utf-8"), []

        def replace_block(match: re.Match[str]) -> str:
            if not match["marker"]:
                return match[0]
            preceding = text[: match.start()]
            try:
                block = _parse_block(match["arguments"])
                _check_markers(block, has_end=bool(match["end"]), line_prefix=preceding.rpartition("\n")[2])
                content = self._render_block(block)
            except ValueError as error:
                raise InputError(f"{path}, line {preceding.count('\n') + 1}: {error}") from error
            plots.extend(content.plots)
            padding = "" if block.kind in INLINE_KINDS else "\n\n"
            return f"{match['marker']}{padding}{content.text}{padding}{END_MARKER}"

        return GeneratedPage(path=path, text=_BLOCK.sub(replace_block, text), plots=plots)

    def _render_block(self, block: Block) -> BlockContent:
        if block.kind == MEASUREMENTS_KIND:
            path = get_measurements_path(self._record_directory, block.get_required("name"))
            return BlockContent(text=format_measurements(path))
        records = [record for name in block.directories for record in self._find_records(name)]
        return render_block(block, store.deduplicate(records))


def _parse_block(text: str) -> Block:
    kind, *words = shlex.split(text) or [""]
    return Block(
        kind=kind,
        directories=[word for word in words if "=" not in word],
        arguments=dict(word.split("=", 1) for word in words if "=" in word),
    )


def _check_markers(block: Block, *, has_end: bool, line_prefix: str) -> None:
    if not has_end:
        raise InputError(f"the {block.kind} block has no end; expected {END_MARKER}")
    # In CommonMark, a line that starts with a comment is raw HTML, and ends the paragraph.
    if block.kind in INLINE_KINDS and re.fullmatch(r"\s*([-*]\s+|\d+\.\s+)?", line_prefix):
        raise InputError(f"the {block.kind} block starts its line; expected a word before it")


def _read_plot_digest(path: Path) -> str | None:
    if not path.exists():
        return None
    with Image.open(path) as image:
        return image.info.get(DIGEST_KEY)
