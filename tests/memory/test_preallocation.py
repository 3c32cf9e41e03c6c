"""The reservoir and the class-balanced buffer of an online stream."""

import pytest
import torch

from cilbench.memory.buffer import ReplayBuffer
from cilbench.memory.preallocation import PreallocatedStorage, shrink_buffer

SHAPE = 1, 2, 2


def make_columns(positions):
    """Return exemplars whose pixels and field both equal their `positions` in the stream."""
    return {"images": positions.byte().view(-1, 1, 1, 1).expand(-1, *SHAPE), "position": positions}


def fill_storage(labels, capacity, policy):
    memory = ReplayBuffer(SHAPE, torch.device("cpu"))
    storage = PreallocatedStorage(memory, capacity=capacity, policy=policy, template=make_columns(labels[:0]))
    for positions in torch.arange(len(labels)).split(4):
        if chosen := storage.choose_slots(labels[positions], int(positions[0])):
            stored = positions[list(chosen.values())]
            storage.write(torch.tensor(list(chosen)), labels[stored], make_columns(stored))
    return storage


def test_a_reservoir_keeps_every_position_equally_often():
    labels, trial_count = torch.zeros(12, dtype=torch.long), 600
    kept = [fill_storage(labels, 3, "reservoir").memory.fields["position"] for _ in range(trial_count)]
    frequencies = torch.cat(kept).bincount() / trial_count
    assert frequencies.tolist() == pytest.approx([3 / 12] * 12, abs=0.06)  # 3.4 standard deviations.


def test_a_class_balanced_buffer_divides_its_rows_evenly():
    labels = torch.tensor([0] * 40 + [1] * 2 + [2] * 30)
    memory = fill_storage(labels, 12, "class-balanced").memory
    assert memory.count_per_class(3) == [5, 2, 5]
    shrink_buffer(memory, 6, "class-balanced")
    assert memory.count_per_class(3) == [2, 2, 2]


@pytest.mark.parametrize("policy", ["reservoir", "class-balanced"])
def test_the_parts_of_an_exemplar_stay_together(policy):
    labels = torch.arange(50) // 10
    memory = fill_storage(labels, 9, policy).memory
    PreallocatedStorage(memory, capacity=7, policy=policy, template=make_columns(labels[:0]))
    positions = memory.fields["position"]
    assert len(positions.unique()) == 7
    assert memory.labels.tolist() == labels[positions].tolist()
    assert memory.images[:, 0, 0, 0].tolist() == positions.tolist()


def test_all_rows_are_allocated_before_they_are_filled():
    memory = fill_storage(torch.arange(3), 10, "reservoir").memory
    assert len(memory) == 3 and memory.images.untyped_storage().nbytes() == 10 * 4


def test_exemplars_with_other_parts_are_refused():
    storage, positions = fill_storage(torch.arange(3), 10, "reservoir"), torch.arange(1)
    with pytest.raises(TypeError, match="expected the same parts"):
        storage.write(positions, positions, {"images": make_columns(positions)["images"]})
