"""Single runs in a terminal: a list of them, and the details of one."""

from collections.abc import Iterator, Sequence

from cilbench.budgets.rules import RULES
from cilbench.records.schema import Record
from cilbench.records.versions import is_current
from cilbench.reporting.budget_labels import find_typed_labels, make_budget_labels
from cilbench.reporting.code_versions import CodeVersions, format_version, get_start_timestamp
from cilbench.reporting.detail_tables import CATEGORY_TITLES, SHARED_TIME_NOTE
from cilbench.reporting.protocols import format_protocol, make_table_protocol
from cilbench.reporting.summary import (
    METRIC_TITLES,
    PRIMARY_METRICS,
    compute_metrics,
    format_encodings,
    format_record_budget,
    format_schedule,
    format_settings,
    format_strategy_name,
    get_component,
    group_by,
    has_shared_time,
)
from cilbench.reporting.tables import MISSING, Table, sanitize_text
from cilbench.reporting.terminal import format_table


def get_code_states(records: Sequence[Record]) -> dict[str, bool | None]:
    """Return, by run id, whether the code of each of `records` is current. None means unknown."""
    versions = CodeVersions(records)
    states: dict[str, bool | None] = {}

    def get_code(record: Record) -> tuple:
        return (
            record.strategy,
            record.strategy_version,
            record.protocol.recipe,
            record.protocol.trainer_version,
        )

    for same_code in group_by(records, get_code).values():
        newest = max(same_code, key=get_start_timestamp)
        state = False if versions.is_outdated(newest) else is_current(newest)
        states |= {record.id: state for record in same_code}
    return states


def make_run_table(records: Sequence[Record], code_states: dict[str, bool | None]) -> Table:
    """Return a row for each of `records` by start time. `code_states` is from `get_code_states`."""
    rows = []
    budget_labels = make_budget_labels({record.budget for record in records}, find_typed_labels(records))
    is_pooled = any(record.replicate.order for record in records)
    for record in sorted(records, key=get_start_timestamp):
        metrics = compute_metrics(record)
        rows.append(
            [
                record.id,
                _format_start(record),
                record.suite,
                format_strategy_name(record)
                + (f" ({format_settings(record.options)})" if record.options else ""),
                format_version(record),
                _format_code_state(code_states[record.id]),
                record.status,
                budget_labels[record.budget],
                *[record.replicate.order or MISSING] * is_pooled,
                str(record.seed),
                *(_format_number(metrics[name]) for name in PRIMARY_METRICS),
            ]
        )
    text_headers = ["id", "started", "suite", "strategy", "version", "current", "status"]
    headers = [*text_headers, "budget", *["order"] * is_pooled, "seed", "average", "last"]
    return Table(headers=headers, rows=rows, text_columns=len(text_headers))


def format_run(record: Record, code_state: bool | None, *, styled: bool = False) -> str:
    """Return the settings, tasks, ledger and traceback of `record`, with ANSI styles if `styled`.

    `code_state` says whether its code is current, and is None if that is unknown.
    """
    fields = [(name, value) for name, value in _get_fields(record, code_state) if value]
    blocks = ["".join(f"{name + ':':<19}{sanitize_text(value)}\n" for name, value in fields)]
    if record.tasks:
        blocks += [
            format_table(table, styled=styled)
            for table in (_make_task_table(record), _make_ledger_table(record))
        ]
    if record.traceback:
        blocks.append(_sanitize_lines(record.traceback))
    return "\n".join(blocks)


def format_source(record: Record) -> str:
    """Return the strategy's files that `record` keeps, each under its name if there are several."""
    has_several = len(record.strategy_source) > 1
    return "\n".join(
        f"# ---- {sanitize_text(name)} ----\n" * has_several + text
        for name, text in record.strategy_source.items()
    )


def _get_fields(record: Record, code_state: bool | None) -> Iterator[tuple[str, str]]:
    yield "id", record.id
    yield "status", "; ".join(filter(None, [record.status, record.message]))
    yield "started", _format_start(record)
    yield "suite", record.suite
    yield "protocol", format_protocol(make_table_protocol(record), [record])
    yield "strategy", record.strategy
    yield "variant", record.variant
    yield "options", format_settings(record.options)
    yield "version", record.strategy_version
    yield "current code", _format_code_state(code_state)
    yield "source files", ", ".join(record.strategy_source)
    exact_size = f", {record.budget_bytes:,} bytes" if record.budget_bytes else ""
    yield "budget", format_record_budget(record) + exact_size
    yield "seed", str(record.seed)
    yield "class order", "" if record.pooled_order is None else str(record.pooled_order)
    yield "backbone", get_component(record, "backbone")
    yield "model fraction", f"{record.model_fraction:g}" if record.model_fraction else ""
    yield "classifier", get_component(record, "classifier")
    yield "optimizer", "own" if "optimizer" in record.own_components else ""
    yield "stored as", format_encodings(record)
    yield "schedule", format_schedule(record)
    yield "environment", format_settings({"precision": record.protocol.precision} | record.environment)
    for name, value in compute_metrics(record).items():
        yield METRIC_TITLES[name], "" if value is None else _format_number(value)


def _make_task_table(record: Record) -> Table:
    is_shared = has_shared_time(record)
    domains = record.protocol.domains
    return Table(
        title="Tasks",
        caption=SHARED_TIME_NOTE if is_shared else "",
        headers=["task", "accuracy", "billed bytes", "buffer size", "steps", "training seconds"],
        rows=[
            [
                f"{number} ({domains[number - 1]})" if domains else str(number),
                _format_number(task.accuracy),
                f"{task.bytes:,}",
                f"{task.exemplars:,}",
                f"{task.train_steps:,}",
                f"{task.train_seconds:,.1f}" + " (shared)" * is_shared,
            ]
            for number, task in enumerate(record.tasks, 1)
        ],
        text_columns=0,
    )


def _make_ledger_table(record: Record) -> Table:
    free_categories = RULES[record.protocol.accounting].free
    return Table(
        title=f"Ledger after task {len(record.tasks)}",
        headers=["attribute", "category", "bytes"],
        rows=[
            [
                entry.attribute,
                CATEGORY_TITLES[entry.kind] + " (not billed)" * (entry.kind in free_categories),
                f"{entry.bytes:,}",
            ]
            for entry in record.tasks[-1].ledger
        ],
        text_columns=2,
    )


def _format_start(record: Record) -> str:
    return f"{record.started_at.astimezone():%Y-%m-%d %H:%M:%S}" if record.started_at else MISSING


def _format_code_state(state: bool | None) -> str:
    return {True: "yes", False: "no", None: "unknown"}[state]


def _format_number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}"


def _sanitize_lines(text: str) -> str:
    return "".join(f"{sanitize_text(line)}\n" for line in text.splitlines())
