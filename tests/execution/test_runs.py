import pytest

import cilbench
from cilbench.execution.scheduler import ExecutionOptions, execute
from cilbench.suites.loader import load_suite
from tests.support.helpers import get_results
from tests.support.settings import TINY
from tests.support.strategies import Scaled


def test_a_class_runs_from_python_with_its_options(run):
    plain, default = run(["replay", Scaled]).itertuples()
    changed = run(Scaled, options={"scaled": {"scale": 0}}).iloc[0]
    assert get_results(plain) == get_results(default) != get_results(changed)
    assert changed.options == {"scale": 0}


def test_a_second_command_runs_only_what_is_missing(run, tmp_path):
    run("replay", out=tmp_path)
    (tmp_path / "notes.json").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    run(["replay", "icarl"], out=tmp_path)
    run("replay", out=tmp_path, steps=7)
    assert all(path.read_bytes() == content for path, content in before.items())
    loaded = cilbench.load(tmp_path)
    assert sorted(zip(loaded.strategy, loaded.classifier, strict=True)) == [
        ("icarl", "nearest-mean"),
        ("replay", "linear"),
        ("replay", "linear"),
    ]


def test_an_edited_strategy_runs_again_but_a_comment_changes_nothing(run, strategy_file, tmp_path):
    def get_run_id(scale=1, operator="*", comment=""):
        body = f"def loss(self, batch):\n    return scaled(super().loss(batch))  # {comment}"
        top = f"SCALE = {scale}\ndef scaled(loss):\n    return loss {operator} SCALE"
        return run(strategy_file(body, top), out=tmp_path / "out").id[0]

    assert get_run_id() == get_run_id(comment="why")
    assert len({get_run_id(), get_run_id(scale=2), get_run_id(operator="/")}) == 3


def test_a_diverged_run_fails_alone(run, strategy_file):
    body = (
        "def loss(self, batch):\n    return super().loss(batch) * (torch.nan if len(self.memory) > 50 else 1)"
    )
    failed, other = run([strategy_file(body), "replay"]).itertuples()
    assert (failed.status, len(failed.tasks), other.status) == ("failed", 1, "done")
    assert "not finite (nan) at step 1 of 6 in task 2" in failed.message


def test_scores_are_what_a_known_classifier_earns(run, strategy_file):
    body = """
    def predict(self, images):
        return -torch.arange(len(self.network.head.bias)).float().expand(len(images), -1)
    """
    last = run(strategy_file(body), tasks=[5, 1, 3], class_order=list(range(9))).iloc[0].tasks[-1]
    counts = [45, 46, 45, 46, 46, 46, 46, 45, 44]  # Test images of the digits 0 to 8.
    assert last["accuracy"] == pytest.approx(100 * counts[0] / sum(counts))
    assert last["top5_accuracy"] == pytest.approx(100 * sum(counts[:5]) / sum(counts))
    assert last["task_accuracies"] == pytest.approx([100 * counts[0] / sum(counts[:5]), 0, 0])


def test_each_seed_can_have_its_own_class_order(run):
    first, second = run(seed=[0, 1], class_order="seed").itertuples()
    assert first.class_order != second.class_order and first.protocol_id == second.protocol_id


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def loss(self, batch):\n    return 1 / 0", r"ZeroDivisionError.*mine.py, line 10"),
        ("def loss(self, batch):\n    return self.network(batch.images)", "must return one number"),
        ("name = 'icarl'", "built-in name"),
        ("name = '../up'", "cannot name a strategy"),
        ("def broken(", "does not import"),
    ],
)
def test_a_faulty_strategy_file_is_refused_before_training(run, strategy_file, body, message):
    with pytest.raises(cilbench.InputError, match=message):
        run(strategy_file(body))


def test_a_predict_that_needs_several_images_loses_only_its_latency(run, strategy_file):
    [result] = run(
        strategy_file("def predict(self, images):\n    return self.network(images).squeeze().softmax(1)")
    ).itertuples()
    assert result.status == "done" and result.tasks[-1]["operating_points"][0]["latency_seconds"] is None


@pytest.mark.parametrize("jobs", [None, 2])
def test_debug_prints_the_traceback_and_stops_at_the_first_failure(strategy_file, tmp_path, capsys, jobs):
    path = strategy_file("def predict(self, images):\n    raise KeyError('missing')")
    suite = load_suite("quickstart", TINY | {"strategy": path, "seed": list(range(6))})
    options = ExecutionOptions(out=tmp_path / "out", jobs=jobs, progress=False, debug=True)
    records = execute(suite, options)
    assert 1 <= len(records) <= (jobs or 1) and {record.status for record in records} == {"failed"}
    errors = capsys.readouterr().err
    assert "Traceback" in errors and "runner.py" in errors and "raise KeyError('missing')" in errors


@pytest.mark.parametrize("tuning", [{}, {"trials": 1}])
def test_on_planned_gets_the_final_runs_once_before_training(tmp_path, tuning):
    suite = load_suite("quickstart", TINY | {"strategy": "replay", "tasks": [2], "seed": [0, 1]} | tuning)
    calls = []

    def on_planned(records):
        assert not list(tmp_path.rglob("*.json"))
        calls.append([(record.seed, record.protocol.validation) for record in records])

    execute(suite, ExecutionOptions(out=tmp_path, progress=False, on_planned=on_planned))
    assert calls == [[(0, 0), (1, 0)]]
