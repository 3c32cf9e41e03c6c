"""Small classes, uneven tasks and other edge cases of a whole run."""

import pytest
import torch

import cilbench
from cilbench.strategies.replay import Replay
from tests.support.helpers import get_results, write_npz


def train_and_load_model(run, directory, strategy, **settings):
    run(strategy, out=directory, save_model=True, **settings)
    return cilbench.load_model(*directory.glob("*.safetensors"))


def test_a_small_class_is_kept_once_and_leaves_its_bytes_to_the_others(run, tmp_path):
    settings = {"data": write_npz(tmp_path, [3, 50, 50]), "tasks": [3], "class_order": [0, 1, 2]}
    model_bytes = cilbench.plan("quickstart", strategy="replay", backbone="small2", **settings).model_bytes[0]
    memory = train_and_load_model(
        run, tmp_path, "replay", budget=model_bytes + 60 * 66, **settings
    ).strategy.memory
    assert memory.count_per_class(3) == [3, 29, 28] and len(memory.images.unique(dim=0)) == 60


def test_uneven_tasks_give_every_class_exemplars_and_a_mean(run, tmp_path):
    model = train_and_load_model(run, tmp_path, "icarl", tasks=[5, 1, 3], class_order=7)
    assert min(model.strategy.memory.count_per_class(9)) > 0
    assert model.strategy.class_means.norm(dim=1).tolist() == pytest.approx([1] * 9)
    assert [len(task.task_accuracies) for task in model.record.tasks] == [1, 2, 3]


def test_the_record_names_the_classifier_that_scored(run):
    nearest, linear = (
        run("icarl", options={"icarl": {"classifier": name}}).iloc[0] for name in ("nearest-mean", "linear")
    )
    assert (nearest.classifier, linear.classifier) == ("nearest-mean", "linear")
    assert nearest.average_accuracy != linear.average_accuracy


def test_different_augmentation_shows(run, tmp_path):
    run("replay", out=tmp_path, augmentation=["cutout"])
    run("icarl", out=tmp_path, augmentation=[])
    first, second = sorted(section.heading for section in cilbench.report(tmp_path).sections)
    assert 'augmentation=["cutout"]' in first and "augmentation=[]" in second


class Overwrites(Replay):
    name = "overwrites"

    def refresh(self, task):
        task.images.zero_()


def test_overwriting_a_past_tasks_images_changes_nothing_later(run):
    overwritten, plain = run([Overwrites, "replay"]).itertuples()
    assert get_results(overwritten) == get_results(plain)


def test_another_seed_gives_other_weights(run, tmp_path):
    first, again, other = (
        train_and_load_model(run, tmp_path / str(number), "finetune", seed=seed).strategy.network.head.weight
        for number, seed in enumerate((0, 0, 1))
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("backbone", ["small2", "resnet10"])
def test_a_last_batch_of_one_image_trains(run, tmp_path, backbone):
    settings = {"tasks": [2], "recipe": "paper", "epochs": 1, "steps": None, "budget": "30MiB"}
    row = run("finetune", data=write_npz(tmp_path, [9, 8]), backbone=backbone, **settings).iloc[0]
    assert row.status == "done" and row.tasks[0]["train_steps"] == 2
