"""Reports as terminal tables, CSV, Markdown and LaTeX."""

import csv
import io
import re
import shutil
import subprocess

import pytest

import cilbench
from cilbench.reporting.report import OUTPUT_FORMATS
from tests.support.records import (
    make_json_report,
    make_protocol,
    make_record,
    make_report,
    make_seed_records,
    render_report,
    write_records,
)

MARKUP = '=1+1 </script><script>x</script> & "a_b" | 50% $x^$ \\input{y} #~ [é]\n\x1b[2J'


@pytest.fixture
def markup_records():
    protocol = make_protocol(data=MARKUP)
    return [
        make_record(protocol=protocol, options={"note": "<b>$x^$|"}),
        make_record("icarl", protocol=protocol),
        make_record("der", protocol=protocol, status="failed", message=MARKUP),
    ]


@pytest.fixture
def ladder():
    """Three strategies at two budgets with two seeds, and an unbudgeted upper bound."""
    accuracies = {"icarl": (50, 70), "memo": (60, 68), "mine": (55, 75)}
    records = make_seed_records("joint", None, [98, 100])
    for strategy, means in accuracies.items():
        name = "Ours" if strategy == "mine" else ""
        for mib, mean in enumerate(means, 1):
            records += make_seed_records(strategy, mib, [mean - 1, mean + 1], display_name=name)
    return records


def parse_markdown_tables(text):
    blocks = (block.splitlines() for block in text.split("\n\n") if block.startswith("|"))
    return [
        [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in (header, *rows)]
        for header, _, *rows in blocks
    ]


def test_the_main_table_ranks_methods_by_budgets(ladder):
    header, *rows = parse_markdown_tables(render_report(ladder, "markdown"))[0]
    assert header[1::2] == ["1.00 MiB Avg", "2.00 MiB Avg", "AUC Avg"]
    assert [[row[0], *row[1::2]] for row in rows] == [
        ["Ours", "<ins>55.00</ins> ±1.41", "**75.00** ±1.41", "**65.00**"],
        ["MEMO", "**60.00** ±1.41", "68.00 ±1.41", "<ins>64.00</ins>"],
        ["iCaRL", "50.00 ±1.41", "<ins>70.00</ins> ±1.41", "60.00"],
        ["Joint, unbudgeted", "99.00 ±1.41", "99.00 ±1.41", "-"],
    ]


def test_rows_are_ranked_at_the_budgets_that_all_have():
    records = [make_record("small", 1, [30] * 3), make_record("small", 2, [60] * 3)]
    records += [make_record("large", 2, [55] * 3), make_record("large", 4, [90] * 3)]
    [section] = make_report(records).sections
    assert section.ranking.ranked == ["small", "large"]
    assert "small leads large in average accuracy at 2.00 MiB: +5.00" in section.ranking.describe_leader()


def test_equal_values_share_the_bold():
    records = [make_record(name, 1, [value] * 3) for name, value in (("a", 70.001), ("b", 70.002), ("c", 60))]
    _, *rows = parse_markdown_tables(render_report(records, "markdown"))[0]
    assert [row[1] for row in rows] == ["**70.00**", "**70.00**", "60.00"]


@pytest.mark.parametrize(
    ("spread", "name", "value"), [("std", "standard deviation", "1.41"), ("ci", r"95\% confidence", "12.71")]
)
def test_latex_marks_the_best_and_names_the_spread(ladder, spread, name, value):
    text = render_report(ladder, "latex", spread=spread)
    [caption] = re.findall(r"\\caption\{(.*)\}", text)
    assert name in caption and "over 2 seeds" in caption and "B3-Inc2" in caption
    assert r"\label{tab:main}" in text and r"Ours & \underline{55.00}" in text
    assert rf"\textbf{{75.00}}{{\scriptsize$\,\pm${value}}}" in text


def test_latex_has_the_other_tables_on_request(ladder):
    def get_table_labels(**options):
        return re.findall(r"\\label\{tab:(.*)\}", render_report(ladder, "latex", **options))

    assert get_table_labels(baseline="memo") == ["main", "differences"]
    assert set(get_table_labels(verbose=True)) > {"main", "accuracy", "bytes", "auc", "compute"}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_within_a_two_column_article(ladder, markup_records, tmp_path):
    grid = [make_record("mine", options={"a_b": index}, protocol=ladder[0].protocol) for index in range(45)]
    (tmp_path / "tables.tex").write_text(
        render_report([*ladder, *markup_records, *grid], "latex", verbose=True), encoding="utf-8"
    )
    document = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    document += r"\begin{document}Text.\input{tables}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout
    assert not re.search(r"Float too large|multiply defined|Overfull \\hbox \(\d{2,}", result.stdout)


def test_an_ablation_has_a_column_for_each_option():
    defaults = {"distill": True, "temperature": 2, "unchanged": 1}
    records = [
        make_record("mine", 1, [accuracy] * 3, options=options, option_defaults=defaults)
        for accuracy, options in ((70, {}), (60, {"distill": False}), (65, {"temperature": 4}))
    ]
    ablation = parse_markdown_tables(render_report(records, "markdown"))[1]
    assert [row[:3] for row in ablation] == [
        ["temperature", "distill", "1.00 MiB Avg"],
        ["2", "yes", "**70.00**"],
        ["4", "yes", "<ins>65.00</ins>"],
        ["2", "no", "60.00"],
    ]


def test_csv_has_the_deviation(ladder):
    row = next(csv.DictReader(io.StringIO(render_report(ladder, "csv"))))
    assert (row["strategy"], float(row["average_accuracy"]), row["seeds"]) == ("icarl", 50, "2")
    assert float(row["average_accuracy_std"]) == pytest.approx(2**0.5)


def test_csv_has_no_formulas(markup_records):
    row = next(csv.DictReader(io.StringIO(render_report(markup_records, "csv"))))
    assert row["protocol"].startswith("'=1+1 </script>") and "\x1b" not in row["protocol"]


def test_markdown_rows_keep_their_cells(markup_records):
    text = render_report(markup_records, "markdown")
    assert all(len(set(map(len, table))) == 1 for table in parse_markdown_tables(text))
    assert not re.search(r"(?<!\\)[<$\x1b]", text)


def test_latex_escapes_users_text(markup_records):
    lines = render_report(markup_records, "latex").splitlines()
    text = "\n".join(line for line in lines if not line.startswith("%"))
    assert r"\textbackslash{}input\{y\} \#\textasciitilde{}" in text and r"50\% \$x\textasciicircum{}" in text
    assert r"\input" not in text and "\x1b" not in "".join(lines)


def test_a_terminal_gets_no_escape_codes_and_no_markup(markup_records):
    text = render_report([*markup_records, make_record("x", options={"a": "[bold]:smile:"})])
    assert "\x1b" not in text and 'x (a="[bold]:smile:")' in text


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_a_directory_with_no_finished_run_still_reports(output_format, tmp_path):
    report = make_report([make_record(status="failed", message="diverged")])
    text = report.render(output_format, verbose=True)
    assert "replay" in text.lower() and "failed" in text and not report.save_plots(tmp_path).paths


def test_a_baseline_replaces_all_pairs():
    records = [
        record
        for offset, name in enumerate("abc")
        for record in make_seed_records(name, 1, [offset, 9 + offset])
    ]
    assert set(re.findall(r"\b\w minus \w\b", render_report(records, baseline="b"))) == {
        "a minus b",
        "c minus b",
    }
    with pytest.raises(cilbench.InputError, match="unknown baseline 'd'"):
        render_report(records, baseline="d")


def test_components_that_a_strategy_replaced_are_shown_as_own(tmp_path):
    records = [make_record("mine", own_components=["backbone", "classifier", "optimizer"])]
    content = make_json_report(records)
    rows = [
        *content["runs"],
        *content["summary"],
        *csv.DictReader(io.StringIO(render_report(records, "csv"))),
        cilbench.load(write_records(tmp_path, records)).iloc[0],
    ]
    assert [(row["backbone"], row["classifier"]) for row in rows] == [("own", "own")] * 4
    text = render_report(records)
    assert re.search(r"mine +own +own ", text) and "mine trains with its own optimizer" in text
    assert not re.search(r"\bown\b", render_report([make_record("mine")]))


@pytest.mark.parametrize(("concurrent_runs", "is_shared"), [(1, False), (4, True)])
def test_times_of_concurrent_runs_are_marked_as_shared(concurrent_runs, is_shared):
    records = [make_record(environment={"concurrent_runs": concurrent_runs})]
    assert ("(shared)" in render_report(records, verbose=True)) is is_shared
    assert make_json_report(records)["summary"][0]["shared_time"] is is_shared
