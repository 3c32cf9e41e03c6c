"""Synthetic records for report tests."""

import json
import random
from datetime import UTC, datetime
from functools import cache

from cilbench.budgets.units import MIB
from cilbench.records import store
from cilbench.records.identity import compute_record_id
from cilbench.records.versions import RECIPE_VERSIONS, STRATEGY_VERSIONS
from cilbench.reporting.assembly import ReportOptions, make_sections
from cilbench.reporting.report import Report
from tests.support.paths import FORMAT_1


@cache
def read_template():
    [record] = store.find(FORMAT_1)
    return record


def make_record(strategy="replay", mib=1, accuracies=(90, 70, 50), *, code="1", day=None, **changes):
    """Return a finished run of three tasks with current versions, which started on `day` of a month.

    `code` is the source digest of a `strategy` that is not built in. `changes` are fields of the record.
    """
    template = read_template()
    is_builtin = strategy in STRATEGY_VERSIONS
    fields = {
        "strategy": strategy,
        "strategy_version": f"{strategy}@{STRATEGY_VERSIONS[strategy]}" if is_builtin else f"source:{code}",
        "protocol": make_protocol(),
        "options": {},
        "budget_bytes": mib and mib * MIB,
        "started_at": day and datetime(2026, 1, day, 12, tzinfo=UTC),
        "tasks": [
            task.model_copy(update={"accuracy": float(accuracy)})
            for task, accuracy in zip(template.tasks, accuracies, strict=True)
        ],
    }
    record = template.model_copy(update=fields | {"format": 2} | changes)
    return record.model_copy(update={"id": compute_record_id(record)})


def make_protocol(**changes):
    protocol = read_template().protocol
    version = RECIPE_VERSIONS[changes.get("recipe", protocol.recipe)]
    return protocol.model_copy(update={"trainer_version": version} | changes)


def make_seed_records(strategy, mib, accuracies, **changes):
    """Return one run for each of `accuracies`, with that accuracy after every task."""
    return [
        make_record(strategy, mib, [accuracy] * 3, seed=seed, **changes)
        for seed, accuracy in enumerate(accuracies)
    ]


def generate_records(*, strategy_count, budget_count, seed_count):
    """Yield runs of ten tasks with random accuracies, and loss curves of the size that runs record."""
    draw, protocol = random.Random(0).uniform, make_protocol(tasks=[10] * 10)
    last_task = read_template().tasks[-1]
    for seed in range(seed_count):
        for index in range(strategy_count * budget_count):
            mib, number = divmod(index, strategy_count)
            level = 40 + number + 2 * mib
            tasks = [
                last_task.model_copy(
                    update={
                        "accuracy": level + 20 / seen + draw(-2, 2),
                        "task_accuracies": [round(draw(20, 99), 1) for _ in range(seen)],
                        "train_steps": 600,
                        "logs": {"loss": [(50 * at, round(draw(2, 3) / at, 4)) for at in range(1, 13)]},
                    }
                )
                for seen in range(1, 11)
            ]
            yield make_record(f"s{number}", mib + 1, seed=seed, protocol=protocol, tasks=tasks)


def write_records(directory, records):
    directory.mkdir(parents=True, exist_ok=True)
    for record in records:
        store.get_record_path(directory, record).write_text(record.model_dump_json(), encoding="utf-8")
    return directory


def make_report(records, **options):
    return Report(sections=make_sections(records, ReportOptions(**options)))


def render_report(records, output_format="table", *, verbose=False, **options):
    return make_report(records, **options).render(output_format, verbose=verbose)


def make_json_report(records, **options):
    return json.loads(render_report(records, "json", **options))


def get_labels(records, **options):
    """Return the distinct row labels of the report on `records`, sorted."""
    return sorted({row["strategy"] for row in make_json_report(records, **options)["summary"]})
