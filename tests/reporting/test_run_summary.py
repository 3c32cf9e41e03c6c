"""The summary at the end of `cilbench run`."""

import math

import pytest

from cilbench.reporting.run_summary import MAX_LINES, render_run_summary
from tests.support.records import make_protocol, make_record, make_report, make_seed_records

BUILTIN_NAMES = ["replay", "icarl", "der", "memo", "wa", "bic", "lwf", "ewc", "foster", "podnet"]


def render_summary(records, width=120):
    return render_run_summary(make_report(records).sections, ["Next: cilbench report out"], width=width)


def test_rows_are_ranked_and_the_best_is_marked():
    records = [
        make_record(name, 1, [value] * 3) for name, value in (("der", 60), ("memo", 70), ("icarl", 50))
    ]
    rows = [line.split() for line in render_summary(records).splitlines() if line[:1].isdigit()]
    assert rows == [
        ["1", "memo", "70.00*", "70.00*"],
        ["2", "der", "60.00", "60.00"],
        ["3", "icarl", "50.00", "50.00"],
    ]


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ([55, 65.1, 74.9], "+5.00 ±0.25 points (95%, 3 paired seeds), distinguishable."),
        ([70, 55, 70], "+5.00 ±32.86 points (95%, 3 paired seeds), not distinguishable."),
        ([99], "+49.00 points, not distinguishable with one seed; run both with --seed 0,1,2."),
    ],
)
def test_one_sentence_says_whether_the_lead_is_distinguishable(accuracies, expected):
    records = [*make_seed_records("der", 1, [50, 60, 70]), *make_seed_records("memo", 1, accuracies)]
    assert f"memo leads der in average accuracy at 1.00 MiB: {expected}" in render_summary(records)


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.parametrize("protocol_count", [1, 3])
def test_a_large_suite_fits_on_the_screen_with_the_users_strategy(width, protocol_count):
    records = []
    for order in range(protocol_count):
        protocol = make_protocol(class_order=order)
        for mib in range(1, 9):
            records += make_seed_records("mine", mib, [5, 6], protocol=protocol)
            records.append(make_record("gdumb", mib, protocol=protocol, status="failed", message="diverged"))
            for index, name in enumerate(BUILTIN_NAMES * 2):
                records += make_seed_records(
                    name, mib, [50, 52 + index], protocol=protocol, options={"a": index}
                )
    lines = render_summary(records, width).splitlines()
    assert sum(math.ceil(len(line) / width) or 1 for line in lines) <= MAX_LINES
    assert any(line.startswith("21  mine") and len(line) <= width for line in lines)
    text = "\n".join(lines)
    assert "more row(s)" in text and "diverged" in text and lines[-1].startswith("Next: cilbench report")


def test_a_lead_that_the_shared_seeds_reverse_has_no_margin():
    records = [*make_seed_records("memo", 1, [50, 70]), *make_seed_records("der", 1, [55])]
    text = " ".join(render_summary(records).split())
    assert "memo leads der" in text and "behind on the seeds that both have" in text and "-5.00" not in text
