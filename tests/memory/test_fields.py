"""Named fields of the replay buffer are sized, selected and shrunk as images are."""

import pytest
import torch

import cilbench
from cilbench.memory.buffer import ReplayBuffer
from cilbench.strategies.replay import Replay
from tests.support.helpers import sum_billed_bytes

BUDGET = 24 * 1024


class WithSums(Replay):
    """Each exemplar keeps the sum of each of its 8 pixel rows, in 32 bytes."""

    name = "with-sums"

    def encode_exemplars(self, task, indices):
        images = task.images[indices]
        return {"images": images, "sums": images.sum(3, dtype=torch.int32)}

    def loss(self, batch):
        if self.task.index:
            expected = batch.raw_images.sum(3) * batch.is_replay[:, None, None]
            assert batch.is_replay.any() and (batch.fields["sums"] == expected).all()
        return super().loss(batch)


class FeaturesOnly(Replay):
    name = "features-only"

    def encode_exemplars(self, task, indices):
        return {"features": task.infer(self.network.features, task.images[indices]).half()}

    def train(self, task):
        task.fit(self.network, self.loss, task.images, task.labels)


@pytest.mark.parametrize(
    ("strategy", "image_bytes", "field_bytes"), [(WithSums, 64, 32), (FeaturesOnly, 0, 32)]
)
def test_fields_are_part_of_an_exemplars_size(run, strategy, image_bytes, field_bytes):
    settings = {"budget": 12 * 1024, "tasks": [3, 2, 2], "backbone": "small2"}
    result = run(strategy, **settings).iloc[0]
    assert result.status == "done", result.message
    for task in result.tasks:
        count = task["exemplars"]
        assert sum_billed_bytes(task, "exemplar fields") == count * field_bytes
        assert sum_billed_bytes(task, "exemplars") == count * image_bytes
        assert 0 <= 12 * 1024 - task["bytes"] < image_bytes + field_bytes + 2
    assert cilbench.plan("quickstart", strategy=strategy, **settings).exemplars[0] == count


def test_fields_stay_with_their_images_under_a_codec(run):
    result = run(WithSums, exemplars="png").iloc[0]
    assert result.status == "done", result.message
    assert result.tasks[-1]["bytes"] <= BUDGET and not result.tasks[-1]["holds_all_data"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("task.images[indices]", "must return a non-empty dict"),
        ("{'code': torch.zeros(1, 4)}", r"shape \(1, 4\) for 'code'; expected a tensor with 2 rows"),
        ("{'images': task.images[indices] / 255}", r"torch.float32 \(1, 8, 8\); expected uint8"),
        ("{'images': task.images[indices], 'code': torch.zeros(len(indices), task.classes)}", "buffer holds"),
        ("{'code': indices}", "the exemplars have no images"),
    ],
)
def test_a_wrong_encoding_is_refused_before_training(run, strategy_file, result, message):
    with pytest.raises(cilbench.InputError, match=message):
        run(strategy_file(f"def encode_exemplars(self, task, indices):\n    return {result}"))


def test_a_sample_repeats_no_exemplar_until_it_has_them_all():
    memory, labels = ReplayBuffer((1, 2, 2), torch.device("cpu")), torch.arange(5)
    with pytest.raises(ValueError, match="empty replay buffer"):
        memory.sample(3)
    memory.add(labels.byte().view(5, 1, 1, 1).repeat(1, 1, 2, 2), labels, {"square": labels**2})
    assert len(memory.sample(4).labels.unique()) == 4
    sample = memory.sample(10)
    assert sample.labels.bincount().tolist() == [2] * 5
    assert (sample.images[:, 0, 0, 0] == sample.labels).all() and sample.fields["square"].equal(
        sample.labels**2
    )
