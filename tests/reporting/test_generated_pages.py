"""The blocks of Markdown pages that are generated from records."""

import runpy

import pytest

from cilbench.errors import InputError
from cilbench.records.versions import is_current
from cilbench.reporting.generated_pages import END_MARKER, PageGenerator
from cilbench.reporting.leaderboard import read_leaderboard
from cilbench.reporting.measurements import Measurements
from tests.support.paths import REFERENCE
from tests.support.records import make_protocol, make_record, make_seed_records, write_records

COMMAND = runpy.run_path(str(REFERENCE / "leaderboard.py"))


@pytest.fixture
def generate_page(tmp_path):
    raw, encoded = make_protocol(validation=0), make_protocol(validation=0, weights="int8")
    records = [
        *make_seed_records("der", 1, [60, 63], protocol=raw),
        *make_seed_records("der", 2, [70, 71], protocol=raw),
        *make_seed_records("replay", 1, [50, 52], protocol=raw),
        make_record("icarl", protocol=encoded),
    ]
    write_records(tmp_path / "study", records)

    def generate(text):
        (tmp_path / "page.md").write_text(text, encoding="utf-8")
        return PageGenerator(tmp_path).generate_page(tmp_path / "page.md")

    return generate


def make_block(arguments, content=""):
    return f"<!-- generated: {arguments} -->{content}{END_MARKER}"


def test_the_committed_pages_and_plots_are_what_the_records_give(capsys):
    assert COMMAND["main"](["--check"]) == 0, capsys.readouterr().out


def test_each_leaderboard_record_is_current_or_its_version_is_stated():
    page = (REFERENCE / "README.md").read_text(encoding="utf-8")
    for run in read_leaderboard():
        recipe_version = f"{run.protocol.recipe}@{run.protocol.trainer_version}"
        assert is_current(run) or (run.strategy_version in page and recipe_version in page), run.strategy


def test_the_check_fails_on_an_edited_number_and_the_command_restores_it(tmp_path):
    path, text = tmp_path / "page.md", "It has " + make_block("table cifar100-cpu", "99.99")
    path.write_text(text, encoding="utf-8")
    assert COMMAND["main"]([str(path), "--check"]) == 1 and path.read_text(encoding="utf-8") == text
    assert COMMAND["main"]([str(path)]) == COMMAND["main"]([str(path), "--check"]) == 0
    assert "99.99" not in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("value study strategy=der budget=1MiB", "61.50"),
        ("value study strategy=replay spread=std", "51.00 ±1.41"),
        ("value study strategy=der budget=2MiB metric=budget_bytes", "2,097,152"),
        ("value study protocol.track=open metric=last_accuracy", "50.00"),
        ("difference study strategy=der baseline=replay budget=1MiB", "10.50 ±6.35"),
    ],
)
def test_a_number_in_a_sentence(generate_page, arguments, expected):
    page = generate_page(f"It is {make_block(arguments, 'outdated')} points.\n")
    assert page.text == f"It is {make_block(arguments, expected)} points.\n"


def test_each_protocol_gets_a_table_that_names_it(generate_page):
    _, raw, encoded = generate_page(make_block("table study")).text.split("| Method")
    assert "| DER | **61.50** ±2.12" in raw and "raw exemplars" in raw and "iCaRL" not in raw
    assert "iCaRL" in encoded and "open track" in encoded


def test_a_table_of_chosen_columns(generate_page):
    text = generate_page(make_block("table study strategy=replay columns=seeds,last_accuracy")).text
    assert "| Method | Budget | Seeds | Last |" in text and "| Replay | 1.00 MiB | 2 | 51.00 ±1.41 |" in text


def test_a_marker_in_code_is_an_example(generate_page):
    text = f"`{make_block('table DIR')}`\n\n```markdown\n{make_block('table DIR')}\n```\n"
    assert generate_page(text).text == text


def test_a_plot_is_outdated_once_its_records_change(generate_page, tmp_path):
    page = generate_page(make_block("plot study protocol.track=open file=plot.png"))
    assert tmp_path / "plot.png" in page.find_outdated_paths()
    page.write()
    assert not page.find_outdated_paths()
    write_records(
        tmp_path / "study", [make_record("wa", protocol=make_protocol(validation=0, weights="int8"))]
    )
    assert generate_page(page.text).find_outdated_paths() == [tmp_path / "plot.png"]


def test_a_track_has_one_table_and_one_plot_and_no_tuning_runs(generate_page, tmp_path):
    tuning_run = make_record("memo", protocol=make_protocol(validation=0.1))
    write_records(tmp_path / "study/trials", [tuning_run])
    page = generate_page(make_block("track study protocol.track=raw file=raw.png"))
    assert page.text.count("| Method") == len(page.plots) == 1 and "MEMO" not in page.text
    assert "has no records" in generate_page(make_block("track study/trials file=raw.png")).text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_block("tabel study"), "unknown block 'tabel'"),
        (make_block("table missing"), "no record matches; expected some in missing"),
        (make_block("table study stratgy=der"), "unknown argument 'stratgy'"),
        (make_block("table study name=areas"), "unknown table 'areas'"),
        (make_block("plot study file=plot.png"), "the records make 2 tables"),
        (make_block("value study strategy=replay"), "starts its line"),
        ("It is " + make_block("value study strategy=der"), "strategy 'der' matches 2 results"),
        ("<!-- generated: table study -->\nProse.\n" + make_block("table study"), "has no end"),
    ],
)
def test_an_invalid_block_is_an_error_with_its_line(generate_page, text, message):
    with pytest.raises(InputError, match=f"page.md, line 3: .*{message}"):
        generate_page(f"# Title\n\n{text}")


def test_a_measurements_block_shows_the_recorded_figures_and_their_source(generate_page, tmp_path):
    rows = {"small": {"Time (s)": 0.12345, "Memory (MiB)": 1234.5}, "large": {"Time (s)": 99.97}}
    measurements = Measurements(command="pytest x", environment="2 cores", row_header="Input", rows=rows)
    (tmp_path / "measurements").mkdir()
    (tmp_path / "measurements/scale.json").write_text(measurements.model_dump_json())
    assert generate_page(make_block("measurements name=scale")).text.splitlines()[4:8] == [
        "| small | 0.123 | 1,234 |",
        "| large | 100 | - |",
        "",
        "`pytest x` measured this on 2 cores.",
    ]
