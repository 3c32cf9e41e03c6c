"""Which images the batches of a phase hold."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cilbench.training.fit_spec import FitSpec
from cilbench.training.losses import MASKED_LOGIT
from cilbench.training.recipes import make_fast_recipe, make_paper_recipe
from cilbench.training.sampler import BatchSampler

FAST, PAPER = make_fast_recipe(), make_paper_recipe()


def draw_phase(class_counts, old_classes, recipe, length=1, unit="epochs", task_image_count=0):
    """Return the sampler and the batches of a phase with `class_counts[c]` rows of class c."""
    labels = torch.repeat_interleave(torch.tensor(class_counts))
    spec = FitSpec(
        network=None,
        loss=None,
        images=torch.arange(len(labels)),
        labels=labels,
        phase=recipe.incremental_phase.with_length(length, unit),
        old_classes=old_classes,
        classes=len(class_counts),
        task_image_count=task_image_count,
        has_images=False,
    )
    sampler = BatchSampler(spec, recipe)
    return sampler, [sampler.draw_batch(sampler.prepare_step(step)) for step in range(sampler.step_count)]


def test_a_paper_epoch_has_every_image_once_and_a_single_image_twice():
    _, batches = draw_phase([7, 250], 1, PAPER)
    assert [len(batch.labels) for batch in batches] == [128, 128, 2]
    indices = torch.cat([batch.indices for batch in batches]).tolist()
    assert sorted(indices) == sorted([*range(257), indices[-1]])


def test_fast_takes_exactly_its_steps_in_full_batches():
    sampler, batches = draw_phase([257], 0, FAST, 5, "steps")
    assert [len(batch.labels) for batch in batches] == [128] * 5 and sampler.count_sampled_images() == 640


def test_fast_draws_half_of_each_batch_from_the_exemplars():
    _, batches = draw_phase([10, 10, 10, 0, 400, 200], 4, FAST, 9, "steps")
    assert [int(batch.is_replay.sum()) for batch in batches] == [64] * 9
    assert all(batch.is_replay.equal(batch.labels < 4) for batch in batches)
    expected = torch.tensor([1 / 6, 1 / 6, 1 / 6, 0, 1 / 3, 1 / 6]).log().clamp(min=MASKED_LOGIT)
    torch.testing.assert_close(batches[0].log_prior, expected)


@pytest.mark.parametrize(("class_counts", "old_classes"), [([64] * 4, 3), ([64] * 4, 1), ([96, 96, 64], 2)])
def test_fast_shuffles_data_whose_exemplars_are_not_scarce(class_counts, old_classes):
    _, batches = draw_phase(class_counts, old_classes, FAST)
    assert sorted(torch.cat([batch.indices for batch in batches]).tolist()) == list(range(256))


def test_a_replay_batch_is_added_to_each_batch_of_new_images():
    recipe = replace(PAPER, batch_size=10, replay_batch_size=4)
    _, batches = draw_phase([3, 25], 1, recipe)
    assert [(int(batch.is_replay.sum()), len(batch.labels)) for batch in batches] == [
        (4, 14),
        (4, 14),
        (4, 9),
    ]
    new_indices = torch.cat([batch.indices[~batch.is_replay] for batch in batches])
    assert sorted(new_indices.tolist()) == list(range(3, 28))


def test_a_replay_batch_leaves_a_balanced_selection_balanced():
    recipe = replace(PAPER, batch_size=10, replay_batch_size=4)
    _, batches = draw_phase([5, 5, 5], 2, recipe, task_image_count=100)
    assert torch.cat([batch.labels for batch in batches]).bincount().tolist() == [5, 5, 5]


@given(
    class_counts=st.lists(st.integers(1, 30), min_size=2, max_size=4),
    batch_size=st.integers(2, 16),
    replay_batch_size=st.sampled_from([0, 3]),
    data=st.data(),
)
def test_the_log_prior_is_the_distribution_that_is_drawn(class_counts, batch_size, replay_batch_size, data):
    torch.manual_seed(0)
    old_classes = data.draw(st.integers(0, len(class_counts) - 1))
    recipe = replace(FAST, batch_size=batch_size, replay_batch_size=replay_batch_size)
    _, batches = draw_phase(class_counts, old_classes, recipe, 1500 // batch_size, "steps")
    labels = torch.cat([batch.labels for batch in batches])
    frequencies = labels.bincount(minlength=len(class_counts)) / len(labels)
    torch.testing.assert_close(frequencies, batches[0].log_prior.exp(), atol=0.04, rtol=0)
