"""Reports as Markdown and LaTeX. Users' text is escaped, so it stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

from cilbench.reporting.contents import Contents
from cilbench.reporting.notes import describe_overlap
from cilbench.reporting.tables import REFERENCE_MARK, Cell, Table, as_cell, sanitize_text

RANK_SENTENCE = "The best is in bold, and the second best is underlined."
MAX_LATEX_ROWS = 32
"""A float cannot break across pages, so a longer table is split."""
MAX_COLUMN_CHARACTERS = 62
"""A LaTeX table with longer rows spans both columns of a two-column page."""

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        # After \\, LaTeX would read these as its arguments.
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        REFERENCE_MARK: r"$^\dagger$",
    }
)


def render_markdown(sections: Iterable[Contents]) -> str:
    """Return the contents of `sections` as GitHub-flavored Markdown."""
    blocks = []
    for contents in sections:
        blocks.append(f"## {escape_markdown(contents.section.heading)}")
        for table in contents.tables:
            blocks += [f"### {escape_markdown(table.title)}", render_markdown_table(table)]
            blocks.append(escape_markdown(get_caption(table)))
        blocks += map(escape_markdown, contents.notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_latex(sections: Iterable[Contents]) -> str:
    """Return the tables of `sections` as LaTeX floats, and their notes as comments.

    Each caption names the protocol, so that a table keeps it when it is copied alone.
    """
    blocks = ["% Needs \\usepackage{booktabs,graphicx}"]
    for contents in sections:
        section = contents.section
        blocks.append("\n".join(f"% {sanitize_text(note)}" for note in contents.notes))
        for table in contents.tables:
            sentences = [f"{table.title}: {section.heading}.", get_caption(table), describe_overlap(section)]
            label = re.sub(r"[^A-Za-z0-9-]", "-", table.name + section.slug)
            blocks += _render_latex_floats(table, " ".join(filter(None, sentences)), f"tab:{label}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def get_caption(table: Table) -> str:
    """Return the caption of `table` in a format that has bold and underlined text."""
    return f"{RANK_SENTENCE if table.has_ranks else ''} {table.caption}".strip()


def escape_markdown(text: str) -> str:
    """Return `text` with a backslash before each character that Markdown would interpret."""
    return re.sub(r"[\\`*_\[\]<>|&#~$!]", r"\\\g<0>", sanitize_text(text))


def _render_markdown_cell(cell: str | Cell) -> str:
    cell = as_cell(cell)
    text = ("{}", "**{}**", "<ins>{}</ins>")[cell.rank].format(escape_markdown(cell.text))
    return f"{text} ±{cell.spread}" if cell.spread else text


def render_markdown_table(table: Table) -> str:
    """Return `table` as Markdown, without its title and caption."""
    headers = [
        f"{group} {header}".strip()
        for group, header in zip(table.column_group_by_index, table.headers, strict=True)
    ]
    alignments = ["---" if index < table.text_columns else "--:" for index in range(len(headers))]
    header, *rows = (
        list(map(_render_markdown_cell, row)) for row in (headers, *table.rows, *table.footer_rows)
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows))


def _escape_latex(text: str) -> str:
    return sanitize_text(text).translate(_LATEX_ESCAPES)


def _render_latex_cell(cell: str | Cell) -> str:
    cell = as_cell(cell)
    text = "--" if cell.text == "-" else re.sub(r"^-(?=\d)", "$-$", _escape_latex(cell.text))
    text = ("{}", r"\textbf{{{}}}", r"\underline{{{}}}")[cell.rank].format(text)
    text = r"\phantom{0}" * cell.has_one_integer_digit + text
    return rf"{text}{{\scriptsize$\,\pm${cell.spread}}}" if cell.spread else text


def _render_latex_row(row: Sequence[str | Cell]) -> str:
    return " & ".join(map(_render_latex_cell, row)) + r" \\"


def _render_latex_header(table: Table) -> Iterator[str]:
    if table.column_groups:
        groups = dict(zip(table.group_starts, table.column_groups, strict=True))
        titles = [rf"\multicolumn{{{g.span}}}{{c}}{{{_escape_latex(g.title)}}}" for g in groups.values()]
        yield " & ".join([""] * table.text_columns + titles) + r" \\"
        yield " ".join(rf"\cmidrule(lr){{{start + 1}-{start + g.span}}}" for start, g in groups.items())
    yield _render_latex_row(table.headers)


def _render_latex_floats(table: Table, caption: str, label: str) -> Iterator[str]:
    rows = [*table.rows, *table.footer_rows]
    lines = list(map(_render_latex_row, rows))
    if table.rows and table.footer_rows:
        lines[len(table.rows)] = "\\midrule\n" + lines[len(table.rows)]
    widths = [max(len(str(cell)) + 2 for cell in column) for column in zip(table.headers, *rows, strict=True)]
    environment = "table*" if sum(widths) > MAX_COLUMN_CHARACTERS else "table"
    # Means line up on the left whether or not a spread follows them.
    alignments = "l" * table.text_columns + ("l" if table.column_groups else "r") * (
        len(table.headers) - table.text_columns
    )
    for index, part in enumerate(batched(lines, MAX_LATEX_ROWS)):
        yield "\n".join(
            [
                rf"\begin{{{environment}}}[tp]",
                r"\centering",
                rf"\caption{{{_escape_latex(caption)}{' (Continued.)' if index else ''}}}",
                rf"\label{{{label}{f'-part{index + 1}' if index else ''}}}",
                r"\smallskip\small\setlength{\tabcolsep}{4pt}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{alignments}}}",
                r"\toprule",
                *_render_latex_header(table),
                r"\midrule",
                *part,
                r"\bottomrule",
                r"\end{tabular}}",
                rf"\end{{{environment}}}",
            ]
        )
