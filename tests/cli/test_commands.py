import json
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cilbench
from cilbench.cli.overrides import parse_value
from cilbench.reporting import leaderboard
from cilbench.suites import BUILTIN_SUITES
from cilbench.suites.loader import load_suite
from tests.support.paths import FORMAT_1


def test_run_then_report(cli, tmp_path):
    command = "run quickstart --strategy icarl,joint --budget 32KiB,40960 --set steps=3"
    code, output, progress = cli(command)
    assert code == 0 and "task 1 of 3" in progress and "digits" in progress.splitlines()[0]
    assert len(output.splitlines()) <= 25 and all(text in output for text in ("B4-Inc3", "40.00 KiB", "AUC"))
    assert output.splitlines()[-1] == "Next: cilbench report results/quickstart"
    [plot] = (tmp_path / "results/quickstart").glob("*.png")
    assert plot.name in output and plot.read_bytes().startswith(b"\x89PNG")
    report = json.loads(cli("report results/quickstart --format json")[1])
    assert [(run["strategy"], run["budget_bytes"]) for run in report["runs"]] == [
        ("icarl", 32768),
        ("icarl", 40960),
        ("joint", None),
    ]
    low, high = (run["average_accuracy"] for run in report["runs"][:2])
    assert report["auc"][0]["auc_a"] == pytest.approx((low + high) / 200 * 8 / 1024)
    verbose_output = cli(f"{command} --verbose")[1]
    assert all(text in verbose_output for text in ("nearest-mean", "buffer size", "AUC-A", "upper bound"))
    assert verbose_output.startswith(cli("report results --verbose")[1])


def test_a_new_strategy_beside_the_leaderboard(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(leaderboard, "RECORD_DIRECTORY", tmp_path / "leaderboard")
    command = "run quickstart --budget 32KiB --set steps=2"
    cli(f"{command} --strategy icarl --out leaderboard/cifar100-cpu")
    cli("new mine")
    code, output, _ = cli(f"{command} --strategy mine.py --reference")
    assert code == 0 and "icarl†" in output and output.endswith("report results/quickstart --reference\n")
    assert list(cilbench.load("results").strategy) == ["mine"]
    settings = {"strategy": "mine.py", "budget": "32KiB", "steps": 2, "display_names": {"mine": "Ours"}}
    runs = cilbench.run("quickstart", reference=True, progress=False, **settings)
    assert list(zip(runs.strategy, runs.reference, strict=True)) == [("mine", False), ("icarl", True)]
    table = cli("report results --reference --format latex")[1]
    assert "\nOurs & " in table and r"iCaRL$^\dagger$ & " in table
    progress = cli(f"{command} --strategy mine.py --reference --set steps=1")[2]
    assert progress.index("steps is 1 here and 2 there") < progress.index("task 1 of 3")


def test_reports_follow_the_strategy_file_through_an_edit_and_back(cli, strategy_file):
    def run_version(factor):
        path = strategy_file(f"def loss(self, batch):\n    return {factor} * super().loss(batch)")
        cli(f"run quickstart --strategy {path} --budget 32KiB --set steps=1")
        [shown] = json.loads(cli("report results --format json")[1])["runs"]
        return shown["id"]

    first, second = run_version(1), run_version(2)
    assert first != second and run_version(1) == first
    rows = map(str.split, cli("runs list results")[1].strip().splitlines()[2:])
    assert [(row[0], row[6]) for row in rows] == [(first, "yes"), (second, "no")]
    assert "return 2 *" in cli(f"runs show results {second} --source")[1]


def test_plan_json_is_alone_on_stdout(cli, strategy_file):
    path = strategy_file("def after_task(self, task):\n    print('chatter')")
    _, output, error = cli(f"plan quickstart --strategy {path} --budget 1MB --format json")
    [row] = json.loads(output)
    assert error.endswith("\n".join(load_suite("quickstart").format_data_summary()) + "\n")
    assert row.keys() >= {"strategy", "budget_bytes", "backbone", "model_bytes", "exemplars", "fits"}


def test_a_failed_run_exits_1(cli, strategy_file):
    path = strategy_file("def predict(self, images):\n    return images")
    code, output, _ = cli(f"run quickstart --strategy {path} --budget 1MB --set steps=1")
    assert code == 1 and "predict must return scores of shape" in output


@pytest.mark.parametrize("command", ["run quickstart --strategy", "plan quickstart --strategy", "check"])
def test_debug_prints_the_traceback_of_a_dry_run(cli, strategy_file, command):
    path = strategy_file("def after_task(self, task):\n    {}['absent']")
    code, _, error = cli(f"{command} {path} --debug")
    assert code == 2 and "in after_task" in error and "KeyError: 'absent'" in error
    assert "Traceback" not in cli(f"{command} {path}")[2]


@pytest.mark.parametrize("function", [cilbench.run, cilbench.plan])
def test_debug_raises_the_strategys_own_exception(strategy_file, function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyError, match="absent"):
        function(
            "quickstart", strategy=strategy_file("def after_task(self, task):\n    {}['absent']"), debug=True
        )


def test_debug_stops_at_the_first_failure(cli, strategy_file):
    path = strategy_file("def after_task(self, task):\n    assert len(task.labels) < 100")
    code, output, error = cli(
        f"run quickstart --strategy {path} --budget 1MB --seed 0,1 --set steps=1 --debug"
    )
    [run_id] = cilbench.load("results").id
    assert (
        code == 1 and "in after_task" in error and output.endswith(f"runs show results/quickstart {run_id}\n")
    )
    assert "in after_task" in cli(f"runs show results {run_id}")[1]
    code, _, error = cli(f"check {path} --set steps=1 --debug")
    assert code == 1 and "in after_task" in error


def test_version(cli):
    assert cli("--version")[:2] == (0, f"cilbench {version('cilbench')}\n")


def test_the_shell_completes_suite_names(cli, monkeypatch):
    environment = {"_CILBENCH_COMPLETE": "complete_bash", "COMP_WORDS": "cilbench run qu", "COMP_CWORD": "2"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cli("")[1] == "quickstart\n"


def test_list(cli):
    output = cli("list")[1]
    assert all(
        name in output for name in (*BUILTIN_SUITES, "Dynamically Expandable", "463,504", "fashion-mnist")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quikstart", "Did you mean 'quickstart'"),
        ("quickstart --set epoch=3", "unknown suite key 'epoch'. Did you mean 'epochs'"),
        ("quickstart --set steps", "KEY=VALUE"),
        ("quickstart --set steps=0", "greater than 0"),
        ("quickstart --set steps=1 --set epochs=1", "not both"),
        ("quickstart --set milestones=[500]", "milestones"),
        ("quickstart --set recipe=slow", "'fast', 'paper' or 'online'"),
        ("quickstart --set backbone=resnet33", "unknown backbone"),
        ("quickstart --set pins.mmo=small2", "Did you mean 'memo'"),
        ("quickstart --set display_names.mmo=Ours", "Did you mean 'memo'"),
        ("quickstart --set options.memo.freeze=true", "freeze_shallow"),
        ("quickstart --set options.icarl.temperature=0", "options.icarl.temperature"),
        ("quickstart --strategy icarl2", "unknown strategy 'icarl2'. Did you mean 'icarl'"),
        ("quickstart --strategy absent.py", "no strategy file"),
        ("quickstart --strategy ,", "strategies"),
        ("quickstart --budget 8Mo", "unknown unit 'Mo'"),
        ("quickstart --budget 7.6", "add a unit"),
        ("quickstart --budget 7,998,016", "ambiguous"),
        ("quickstart --budget 7,6MiB", "ambiguous"),
        ("quickstart --budget 2KiB", "too small"),
        ("quickstart --seed one", "seeds"),
        ("quickstart --set tasks=[6,6]", "add up to 12 classes, but the data has 10"),
        ("quickstart --set class_order=[1,1,2]", "repeats"),
        ("quickstart --set class_order=[1,20]", "labels are 0 to 9"),
        ("quickstart --data nowhere", "no data at 'nowhere'"),
        ("quickstart --shard 3/2", "expected I/N"),
        ("quickstart --log neptune", "unknown logger"),
        ("quickstart --set image_size=4096", "1024"),
        ("quickstart --data results", "no class directories"),
        ("quickstart --out results/quickstart/kept", "cannot write"),
        ("quickstart --jobs 0", "1 or more"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_touches_nothing(cli, tmp_path, arguments, message):
    kept = tmp_path / "results/quickstart/kept"
    kept.parent.mkdir(parents=True)
    kept.write_text("mine")
    code, output, error = cli(f"run {arguments}")
    assert (code, output, error.count("\n")) == (2, "", 1)
    assert message in error
    assert list(kept.parent.iterdir()) == [kept] and kept.read_text() == "mine"


def test_a_suite_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "suite.toml"
    path.write_text(BUILTIN_SUITES["quickstart"].read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_suite(path).model_dump() == load_suite("quickstart").model_dump()


words = st.from_regex(r"[a-z][a-z0-9-]{0,8}", fullmatch=True).filter(
    lambda w: w not in ("true", "false", "inf", "nan")
)


@given(
    st.one_of(
        st.integers(), st.booleans(), st.floats(allow_nan=False), words, st.lists(st.integers() | words)
    )
)
def test_values_read_as_typed_with_or_without_quotes(value):
    text = repr(value).lower()
    assert parse_value(text) == parse_value(text.replace("'", "")) == value


IMPORT_SCRIPT = """
import contextlib, shlex, sys
from cilbench.cli.commands import main

for command in sys.argv[1:]:
    sys.argv[1:] = shlex.split(command)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            main()
    except SystemExit as stop:
        print(stop.code, *sorted({"torch", "avalanche"} & sys.modules.keys()))
"""


def test_commands_that_train_nothing_do_not_import_avalanche(tmp_path):
    records = shlex.quote(str(FORMAT_1))
    without_torch = ["--help", f"report {records} --reference", "leaderboard", f"runs list {records}"]
    others = ["data digits", "list", "new mine", "plan quickstart --strategy mine.py --budget 32KiB"]
    command = [sys.executable, "-c", IMPORT_SCRIPT, *without_torch, *others]
    lines = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[: len(without_torch)] == ["0"] * len(without_torch)
    assert len(lines) == len(without_torch + others) and set(lines) == {"0", "0 torch"}
