"""The commands `report` and `runs`."""

import io
import json

import pytest

from cilbench.records import store
from tests.support.records import make_record, make_seed_records, write_records

SOURCE = "class Mine(Replay):\n\tname = 'mine'\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "mine.py", line 9, in loss\nKeyError: 1\n'


@pytest.fixture
def runs(tmp_path):
    failure = {"status": "failed", "message": "KeyError: 1", "traceback": TRACEBACK, "tasks": []}
    runs = {
        "old": make_record("mine", code="aaaaaa", day=1, strategy_source={"mine.py": SOURCE}),
        "failed": make_record("mine", code="bbbbbb", day=2, **failure),
        "builtin": make_record("der", day=3),
    }
    write_records(tmp_path / "out", runs.values())
    return runs


def test_report_takes_several_directories_and_filters(cli, tmp_path):
    for mib in (1, 2):
        records = [*make_seed_records("icarl", mib, [50, 52]), *make_seed_records("der", mib, [60, 62])]
        write_records(tmp_path / f"out{mib}", records)
    summary = json.loads(cli("report out1 out2 --strategy der --format json")[1])["summary"]
    assert [row["strategy"] for row in summary] == ["der", "der"]
    output = cli("report out1 out2 --budget 2MiB --spread ci --format markdown")[1]
    assert "**61.00** ±12.71" in output and "1.00 MiB" not in output


@pytest.mark.parametrize(
    "arguments", ["absent", "out --strategy x", "out --budget 9MB", "out --plots gif", "out --out figures"]
)
def test_bad_report_input_exits_2_with_one_message(cli, runs, arguments):
    code, output, error = cli(f"report {arguments}")
    assert (code, output, error.count("\n")) == (2, "", 1)


def test_warnings_about_machine_readable_output_go_to_stderr(cli, runs):
    _, output, error = cli("report out --format json")
    assert len(json.loads(output)["runs"]) == 2 and "older version" in error
    assert len(json.loads(cli("report out --format json --all-versions")[1])["runs"]) == 3


def test_list_shows_start_version_and_whether_the_code_is_current(cli, runs):
    _, _, *rows = map(str.split, cli("runs list out")[1].strip().splitlines())
    assert [(row[0], row[1][:7], *row[5:8]) for row in rows] == [
        (runs["old"].id, "2026-01", "aaaaaa", "no", "done"),
        (runs["failed"].id, "2026-01", "bbbbbb", "unknown", "failed"),
        (runs["builtin"].id, "2026-01", runs["builtin"].strategy_version, "yes", "done"),
    ]


def test_show_prints_the_ledger_the_traceback_or_the_source(cli, runs):
    output = cli(f"runs show out {runs['builtin'].id[:6]}")[1]
    assert "BatchNorm statistics" in output and f"{runs['builtin'].tasks[-1].bytes:,}" in output
    assert cli(f"runs show out {runs['failed'].id}")[1].endswith(TRACEBACK)
    assert cli(f"runs show out {runs['old'].id} --source")[1] == SOURCE
    assert cli(f"runs show out {runs['builtin'].id} --source")[0] == 2


@pytest.mark.parametrize(
    ("answer", "is_deleted"), [("y\n", True), ("n\n", False), ("\n", False), ("", False)]
)
def test_delete_lists_the_files_and_asks(cli, runs, tmp_path, monkeypatch, answer, is_deleted):
    name = store.format_run_name(runs["old"])
    (tmp_path / f"out/{name}.safetensors").write_bytes(b"model")
    write_records(tmp_path / "out/copy", [runs["old"]])
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    code, output, _ = cli(f"runs delete out {runs['old'].id}")
    assert output.count(name) == 3 and "Delete these 3 file(s)?" in output
    assert (code, len(list(tmp_path.rglob(f"{name}*")))) == ((0, 0) if is_deleted else (1, 3))
    assert len(store.find(tmp_path)) == 3 - is_deleted


@pytest.mark.parametrize("run_id", ["''", "zzzzzz"])
def test_one_wrong_id_deletes_nothing(cli, runs, tmp_path, run_id):
    assert cli(f"runs delete out {runs['old'].id} {run_id} --yes")[0] == 2
    assert len(store.find(tmp_path)) == 3
