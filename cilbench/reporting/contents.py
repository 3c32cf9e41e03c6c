"""Which tables and notes each kind of report has."""

from dataclasses import dataclass, replace
from enum import IntEnum

from cilbench.reporting import detail_tables, main_tables, notes
from cilbench.reporting.section import Section
from cilbench.reporting.tables import Table


class Detail(IntEnum):
    """How much a report shows."""

    MAIN = 1
    """The main table, the ablations, the domains, and the differences from a baseline if one is named."""
    STANDARD = 2
    """Also all metrics, differences, bytes, areas and crossings."""
    VERBOSE = 3
    """Also compute."""


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The `tables` and `notes` of a `section`, which an output format lays out."""

    section: Section
    tables: list[Table]
    notes: list[str]


def make_contents(section: Section, detail: Detail, *, uses_display_names: bool) -> Contents:
    """Return the contents of `section` at a level of `detail`, with papers' names if `uses_display_names`."""
    section = replace(section, uses_display_names=uses_display_names)
    tables = [main_tables.make_main_table(section), *main_tables.make_ablation_tables(section)]
    tables.append(detail_tables.make_domain_table(section))
    if detail >= Detail.STANDARD:
        tables += [
            detail_tables.make_accuracy_table(section),
            detail_tables.make_difference_table(section),
            detail_tables.make_bytes_table(section),
            detail_tables.make_auc_table(section),
            detail_tables.make_crossover_table(section),
        ]
    elif section.baseline:
        tables.append(detail_tables.make_difference_table(section))
    if detail >= Detail.VERBOSE:
        tables.append(detail_tables.make_compute_table(section))
    return Contents(
        section=section,
        tables=[table for table in tables if table.rows or table.footer_rows],
        notes=notes.get_notes(section) if detail >= Detail.STANDARD else notes.get_warnings(section),
    )
