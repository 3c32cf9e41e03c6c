"""The replay buffer of a domain-incremental run."""

import pytest
import torch

from cilbench.budgets.encodings import Encodings
from cilbench.memory.buffer import ReplayBuffer
from cilbench.memory.domain_buffer import DomainReplayBuffer
from cilbench.memory.encoded_buffer import EncodedReplayBuffer

SHAPE, CPU = (1, 8, 8), torch.device("cpu")


def fill_two_domains(storage):
    """Return a buffer with 3 exemplars of 2 classes in 2 domains. Pixels and a field hold their index."""
    memory = DomainReplayBuffer(storage)
    for domain, values in enumerate(torch.arange(12, dtype=torch.uint8).split(6)):
        memory.begin_task(domain, 2)
        images = values.view(-1, 1, 1, 1).expand(-1, *SHAPE).clone()
        memory.add(images, torch.tensor([0, 0, 0, 1, 1, 1]), {"index": values})
    return memory


@pytest.mark.parametrize(
    "make_storage",
    [lambda: ReplayBuffer(SHAPE, CPU), lambda: EncodedReplayBuffer(SHAPE, CPU, Encodings("png"))],
    ids=["raw", "png"],
)
def test_strategies_see_class_labels_beside_their_images_and_fields(make_storage):
    memory = fill_two_domains(make_storage())
    assert memory.count_per_class(2) == [6, 6] and memory.count_per_group(4) == [3, 3, 3, 3]
    exemplars = memory.sample(12)
    assert exemplars.images[:, 0, 0, 0].equal(exemplars.fields["index"])
    assert exemplars.labels.equal(exemplars.fields["index"].long() // 3 % 2)


def test_each_class_of_each_domain_shrinks_to_its_own_quota():
    memory = fill_two_domains(ReplayBuffer(SHAPE, CPU))
    memory.shrink([1, 2, 2, 1])
    assert memory.images[:, 0, 0, 0].tolist() == memory.fields["index"].tolist() == [0, 3, 4, 6, 7, 9]
    assert memory.labels.tolist() == [0, 1, 1, 0, 0, 1]
