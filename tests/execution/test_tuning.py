"""Hyperparameter tuning."""

import cilbench


def test_tuning_gives_equal_trials_and_scores_only_the_best_on_the_test_set(run, strategy_file, tmp_path):
    mine = strategy_file(
        "sign: int = 1\ndef predict(self, images):\n    return self.sign * self.network(images)"
    )
    grid = {"mine": {"sign": [-1, 1]}, "icarl": {"temperature": [1, 2, 3, 4, 5]}}
    settings = {"grid": grid, "trials": 2, "steps": 20, "seed": [0, 1], "out": tmp_path / "out"}
    only_trials = run([mine, "icarl"], **settings | {"validation": True, "out": tmp_path / "validation"})
    assert {protocol["validation"] for protocol in only_trials.protocol} == {0.1}
    final, trials = run([mine, "icarl"], **settings), cilbench.load(tmp_path / "out/trials")
    assert trials.strategy.value_counts().tolist() == [2, 2] and set(trials.id) == set(only_trials.id)
    best = (
        trials.sort_values("average_accuracy").drop_duplicates("strategy", keep="last").set_index("strategy")
    )
    assert len(final) == 4 and best.options["mine"] == {}
    for row in final.itertuples():
        assert (row.options, row.trials, row.protocol["validation"]) == (best.options[row.strategy], 2, 0)


def test_no_configuration_is_chosen_while_a_trial_has_crashed(run, strategy_file):
    mine = strategy_file(
        "k: int = 1\ndef predict(self, images):\n    return self.network(images) * (1 // self.k)"
    )
    runs = run(mine, grid={"mine": {"k": [0, 1]}}, trials=2)
    assert sorted(runs.status) == ["done", "failed"] and set(runs.trials) == {0}
