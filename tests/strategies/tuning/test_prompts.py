"""L2P, DualPrompt and CODA-Prompt."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from cilbench.errors import InputError
from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.networks.transformer import get_transformer
from cilbench.strategies.coda_prompt import PromptComponents
from cilbench.strategies.dualprompt import DualPrefixes
from cilbench.strategies.l2p import PromptPool
from cilbench.strategies.tuning.transformer import compute_prefixed_features
from cilbench.training.augmentation import normalize
from tests.support.helpers import capture_fit_specs, make_batch
from tests.support.tiny_vit import make_tiny_vit
from tests.support.transformer_runs import WIDTH, make_learner, make_task_data, run_task, train_tasks


@pytest.fixture(scope="module")
def transformer():
    return get_transformer(FrozenBackbone(make_tiny_vit()).blocks)


def begin_second_task(name, options=None):
    """Return the strategy after `before_task`, and a batch of that task."""
    learner = train_tasks(name, 1, options)
    task = learner.begin_task(make_task_data(learner, 1))
    return learner.strategy, make_batch(normalize(task.images), task.labels, old_classes=2)


def test_l2p_gives_each_image_the_prompts_of_its_nearest_keys_and_reads_their_outputs(transformer):
    pool, images = PromptPool(4, length=3, width=WIDTH, top_k=2), torch.randn(3, 3, 32, 32)
    pool.keys.data = torch.eye(4, WIDTH) * torch.tensor([[1.0], [1], [1], [100]])
    queries = F.pad(torch.tensor([[3.0, 2, 0, 1], [3, 2, 0, 1], [0, 1, 3, 2]]), (0, WIDTH - 4))
    prompts = pool.tokens[torch.tensor([[0, 1], [0, 1], [2, 3]])].flatten(1, 2)
    tokens = torch.cat([transformer.embed(images), prompts], dim=1)
    expected = torch.nn.Sequential(*transformer.blocks, transformer.norm)(tokens)[:, -6:].mean(1)
    torch.testing.assert_close(pool(transformer, images, queries), expected)


def test_l2p_minimizes_the_new_classes_cross_entropy_minus_the_chosen_keys_cosines():
    strategy, batch = begin_second_task("l2p", {"top_k": 2})
    network = strategy.network
    cosines = F.cosine_similarity(network.backbone(batch.images)[:, None], network.prompts.keys, dim=2)
    cross_entropy = F.cross_entropy(network(batch.images)[:, 2:], batch.labels - 2)
    expected = cross_entropy - 0.1 * cosines.sort(1).values[:, -2:].sum() / len(cosines)
    torch.testing.assert_close(strategy.loss(batch), expected)


def test_dualprompt_tests_each_image_with_the_expert_of_its_nearest_key(transformer):
    prefixes, images = DualPrefixes(3, general_length=2, width=WIDTH), torch.randn(3, 3, 32, 32)
    for _ in range(2):
        prefixes.add_task()
        prefixes.experts[-1].data.normal_()
    expert_indices = [1, 1, 0]
    features = prefixes(transformer, images, torch.stack([prefixes.keys[index] for index in expert_indices]))
    for image, image_features, index in zip(images, features, expert_indices, strict=True):
        blocks = [*prefixes.general.view(2, 1, 2, 2, WIDTH), *prefixes.experts[index].view(3, 1, 2, 3, WIDTH)]
        torch.testing.assert_close(
            image_features, compute_prefixed_features(transformer, image[None], blocks)[0]
        )


def test_dualprompt_trains_the_current_expert_from_a_copy_even_if_an_old_key_is_nearer():
    strategy, batch = begin_second_task("dualprompt")
    prefixes, queries = strategy.network.prompts, strategy.network.backbone(batch.images)
    assert prefixes.experts[1].equal(prefixes.experts[0])
    prefixes.keys[0].data = queries.mean(0)
    strategy.loss(batch).backward()
    trained = {
        name for name, values in prefixes.named_parameters() if values.grad is not None and values.grad.any()
    }
    assert trained == {"general", "experts.1", "keys.1"}
    key_loss = -0.1 * F.cosine_similarity(queries, prefixes.keys[1][None]).mean()
    torch.testing.assert_close(prefixes.keys[1].grad, torch.autograd.grad(key_loss, prefixes.keys[1])[0])


def test_coda_prompt_weights_each_component_by_the_cosine_of_its_key_and_the_masked_query():
    components = PromptComponents(1, length=1, width=2)
    for key, mask, prefix in [([2.0, 0], [1.0, 1], [1.0, 2, 3, 4]), ([0, -1.0], [0, 7.0], [10.0, 0, 0, 20])]:
        components.add_task()
        for parameters, values in [
            (components.keys, key),
            (components.masks, mask),
            (components.prefixes, prefix),
        ]:
            parameters[-1].data[:] = torch.tensor(values)
    # The weights are 3 / 5 and -1.
    expected = torch.tensor([[[0.6 - 10, 1.2]], [[1.8, 2.4 - 20]]]).expand(5, 1, 2, 1, 2)
    torch.testing.assert_close(components.compose_prefixes(torch.tensor([[3.0, 4]])), expected)


def test_coda_prompt_trains_orthonormal_new_components_and_freezes_the_old():
    strategy, _ = begin_second_task("coda-prompt", {"pool_size": 9})
    components, copies = strategy.network.prompts, []
    earlier = copy.deepcopy(components)
    capture_fit_specs(strategy, strategy.task, lambda: copies.append(copy.deepcopy(components)))
    for name in ("keys", "masks", "prefixes"):
        (old, new), (final_old, final_new) = getattr(copies[0], name), getattr(components, name)
        torch.testing.assert_close(new @ torch.cat([new, old], 1).mT, torch.eye(3, 6).expand(5, 3, 6))
        assert final_old.equal(getattr(earlier, name)[0]) and not final_new.equal(new)


@pytest.mark.parametrize(
    ("name", "pool_size", "message"),
    [
        ("l2p", 4, "pool_size is 4; expected at least top_k, which is 5"),
        ("coda-prompt", 2, "pool_size is 2; expected from the number of tasks, 3, to .* 64"),
        ("coda-prompt", 65, "pool_size is 65"),
    ],
)
def test_an_impossible_pool_size_is_refused(name, pool_size, message):
    with pytest.raises(InputError, match=message):
        train_tasks(name, 1, {"pool_size": pool_size})


@pytest.mark.parametrize(
    ("augmentation", "frozen_views", "has_fixed_queries"),
    [((), 0, True), (("flip",), 2, True), (("flip",), 0, False), (("mixup",), 2, False)],
)
def test_queries_are_computed_once_if_the_recipe_allows_it(augmentation, frozen_views, has_fixed_queries):
    learner = make_learner("l2p", augmentation=augmentation, frozen_views=frozen_views)
    task = learner.begin_task(make_task_data(learner, 0))
    [spec] = capture_fit_specs(learner.strategy, task)
    assert ("queries" in spec.fields) == has_fixed_queries
    if has_fixed_queries:
        expected = learner.strategy.network.backbone(normalize(task.images))
        torch.testing.assert_close(spec.fields["queries"], expected)


def test_weight_decay_leaves_the_old_classes_rows_alone():
    learner = train_tasks("l2p", 1)
    old_head = copy.deepcopy(learner.strategy.network.head)
    recipe = learner.context.recipe.map_phases(lambda phase: replace(phase, weight_decay=0.1))
    learner.context = replace(learner.context, recipe=recipe)
    run_task(learner, 1)
    head = learner.strategy.network.head
    assert head.weight[:2].equal(old_head.weight) and head.bias[:2].equal(old_head.bias)
