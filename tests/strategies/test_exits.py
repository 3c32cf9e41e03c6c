from math import log

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import cilbench
from cilbench.memory.buffer import ReplayBuffer
from cilbench.registry.discovery import get_builtin_strategies
from cilbench.registry.options import configure_strategy_class
from cilbench.runtime.device import Hardware
from cilbench.strategies.exits import thresholds
from cilbench.strategies.exits.classifiers import ImitatingClassifier
from cilbench.strategies.exits.side_exits import compute_entropy
from cilbench.strategies.exits.training import compute_depth_weights
from cilbench.training.augmentation import normalize
from tests.support.helpers import make_noise_task, make_strategy_at_task, sum_billed_bytes

HOSTS = [
    name
    for name, strategy_class in get_builtin_strategies().items()
    if strategy_class.rehearses and name not in ("routed-ensemble", "latent-replay", "feature-replay")
]
FUSIONS = ["average", "concatenation", "attention", "sequential"]


@pytest.fixture(scope="module")
def load_trained_host(tmp_path_factory):
    """A host with imitating exits after blocks 2 and 4, and digits that it never trained on."""
    directories = {}

    def load(host="replay"):
        if host not in directories:
            options = {host: {"exits": "imitation", "exit_blocks": [2, 4]}}
            settings = {"tasks": [5, 5], "class_order": list(range(10)), "device": "cpu", "precision": "fp32"}
            directories[host] = out = tmp_path_factory.mktemp(host)
            cilbench.run(
                "quickstart",
                strategy=host,
                options=options,
                budget="160KiB",
                backbone="small4",
                out=out,
                save_model=True,
                progress=False,
                **settings,
            )
        model = cilbench.load_model(next(directories[host].glob("*.safetensors")), device="cpu")
        model.strategy.network.eval(), model.strategy.side_exits.eval()
        return model, images[unseen], labels[unseen]

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (pixels * 255 / 16).round().byte().view(-1, 1, 8, 8)
    unseen = ReplayBuffer(images.shape[1:], images.device).is_held_out(images)
    return load


@pytest.mark.parametrize("host", ["replay", "der", "memo"])
def test_deep_layers_see_only_the_images_that_have_not_exited(load_trained_host, host):
    model, images, _ = load_trained_host(host)
    strategy, inputs, batch_sizes = model.strategy, normalize(images), {}
    threshold = compute_entropy(strategy.run_with_exits(inputs, 0).logits[0]).quantile(0.1).item()
    single_results = [strategy.run_with_exits(one, threshold) for one in inputs.split(1)]
    path = [*strategy.network.shared, *strategy.network.branches[-1]]
    for name, block in {
        "middle": path[2],
        "deep": path[4],
        "oldest": strategy.network.branches[0][-1],
    }.items():
        block.register_forward_pre_hook(
            lambda block, inputs, name=name: batch_sizes.update({name: len(inputs[0])})
        )
    batch_result = strategy.run_with_exits(inputs, threshold)
    remaining_counts = [int((batch_result.exit_indices > exit).sum()) for exit in (0, 1)]
    assert len(inputs) > remaining_counts[0] > remaining_counts[1] > 0
    assert batch_sizes == {
        "middle": remaining_counts[0],
        "deep": remaining_counts[1],
        "oldest": remaining_counts[1],
    }
    assert torch.cat([one.exit_indices for one in single_results]).equal(batch_result.exit_indices)
    torch.testing.assert_close(
        torch.cat([one.scores for one in single_results]), batch_result.scores, atol=1e-4, rtol=1e-4
    )


def test_the_extreme_thresholds(load_trained_host):
    model, images, _ = load_trained_host()
    strategy, inputs = model.strategy, normalize(images)
    assert strategy.run_with_exits(inputs, 0).scores.equal(strategy.network(inputs))
    before = strategy.run_with_exits(inputs, thresholds.ALWAYS_EXIT_THRESHOLD)
    for parameter in strategy.network.branches[0][2:].parameters():
        parameter.data.fill_(torch.nan)
    assert not before.exit_indices.any() and strategy.run_with_exits(
        inputs, thresholds.ALWAYS_EXIT_THRESHOLD
    ).scores.equal(before.scores)


def test_macs_fall_with_the_threshold_and_match_a_hand_count(run):
    plain, with_exits = (
        run(options={"replay": options}, steps=40).tasks[0][-1] for options in ({}, {"exits": "plain"})
    )
    macs = [point["macs"] for point in with_exits["operating_points"][1:]]
    # small2 on 8x8 digits, with exits 8 wide after blocks 2 and 4, and 7 classes.
    trunk, first, second = 64 * 9 * (1 * 2 + 2 * 4), 16 * 4 * 8 + 8 * 7, 4 * 8 * 8 + 8 * 7
    assert macs == sorted(macs, reverse=True) and len(set(macs)) > 3
    assert (macs[0], macs[-1]) == (plain["inference_macs"] + first + second, trunk + first)
    assert all(point["latency_seconds"] > 0 for point in with_exits["operating_points"])
    # The exits' bytes come out of the exemplars, exactly.
    free_bytes = (
        24 * 1024
        - sum_billed_bytes(plain, attribute="network")
        - sum_billed_bytes(with_exits, attribute="side_exits")
    )
    assert with_exits["exemplars"] == free_bytes // 66 < plain["exemplars"]


def test_imitation_beats_the_mean_and_shuffled_pairs(load_trained_host):
    model, images, _ = load_trained_host()
    strategy, inputs = model.strategy, normalize(images)
    classifier, states = strategy.side_exits.classifier, strategy.run_with_exits(inputs, 0).states
    deeper = torch.stack([states[1], classifier.deepest(strategy.network.features(inputs))], dim=1)
    imitated = classifier.exits[0].predict_deeper_states(states[0])
    cosines, *baselines = (
        F.cosine_similarity(prediction, deeper, dim=2).mean(0)
        for prediction in (imitated, deeper.mean(0)[None], imitated.roll(7, 0))
    )
    assert all((cosines > baseline + 0.03).all() for baseline in baselines)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_the_gate_chooses_between_real_and_imitated_states(fusion):
    torch.manual_seed(0)
    classifier, states = ImitatingClassifier(3, 8, fusion), list(torch.randn(2, 5, 8))
    classifier.grow(8, 4)
    classifier(states).square().sum().backward()
    exit = classifier.exits[1]
    assert all(parameter.grad.abs().sum() > 0 for parameter in exit.parameters())
    exit.gate[0].bias.data.fill_(-1e4)
    torch.testing.assert_close(exit(states), exit.fuse_imitated(exit.predict_deeper_states(states[-1])))
    exit.gate[0].bias.data.fill_(1e4)
    before = exit(states)
    for parameter in exit.imitators.parameters():
        parameter.data.normal_()
    assert exit(states).equal(before)


def test_the_four_fusions_differ():
    states = torch.randn(2, 2, 8)
    fused = [ImitatingClassifier(2, 8, name).exits[1].fuse_real(states) for name in FUSIONS]
    assert torch.pdist(torch.stack(fused).flatten(1)).min() > 0.01


def test_the_correction_undoes_an_injected_recency_bias(load_trained_host):
    model, images, labels = load_trained_host()
    strategy = model.strategy

    def compute_old_accuracy():
        predictions = strategy.run_with_exits(
            normalize(images), thresholds.ALWAYS_EXIT_THRESHOLD
        ).scores.argmax(1)
        return (predictions == labels)[labels < 5].float().mean()

    clean = compute_old_accuracy()
    strategy.side_exits.classifier.head.bias.data[5:] += 6
    assert compute_old_accuracy() < clean - 0.3
    task, held = (
        make_noise_task(1, "small4", Hardware.choose("cpu", "fp32"), size=5),
        strategy.memory.is_held_out(strategy.memory.images),
    )
    strategy.fit_threshold(task, strategy.memory.images[held], strategy.memory.labels[held].long())
    assert compute_old_accuracy() > clean - 0.1


def test_thresholds_and_weights_by_hand():
    entropies = torch.tensor([[0.105, 0.205, 0.905, 0.905], [0.905, 0.905, 0.305, 0.405]]).T
    predictions, host, labels = (
        torch.tensor([[0, 1, 1, 1], [0, 0, 2, 0]]).T,
        torch.zeros(4),
        torch.tensor([0, 0, 0, 3]),
    )
    # Four predictions differ from the host's and three of those lose, so each costs 3/4. Image 2 changes its
    # answer from 0.205 on, and image 3 from 0.305.
    fitted = [
        thresholds.fit_to_tolerance(
            entropies, predictions=predictions, host_predictions=host, labels=labels, tolerance=share / 4
        )
        for share in (0.7, 0.8, 4)
    ]
    assert torch.stack(fitted).tolist() == pytest.approx([0.2, 0.3, 0.9])
    assert thresholds.fit_to_exit_fraction(entropies, 0.5).item() == pytest.approx(0.255)
    assert compute_entropy(torch.tensor([0, 0, -1e4, -1e4])).item() == pytest.approx(log(2) / log(4))
    assert compute_depth_weights(3) == pytest.approx([1 / 6, 2 / 6, 3 / 6])


def test_held_out_images_are_never_trained_on_and_frozen_blocks_do_not_change():
    options = {"exits": "plain", "exit_freezing": True}
    strategy_class = configure_strategy_class(get_builtin_strategies()["replay"], options)
    strategy, task = make_strategy_at_task(
        strategy_class, 2, "small2", options=options, count=100, steps=20, batch_size=10
    )
    blocks, indices, host_loss = strategy.network.branches[0][:6], set(), strategy.loss
    snapshots = []

    def loss(batch):
        indices.update(batch.indices.tolist())
        snapshots.append([next(block.parameters()).clone() for block in blocks])
        return host_loss(batch)

    task.fit(strategy.network, loss, task.images, task.labels)
    assert (
        indices == set((~strategy.memory.is_held_out(task.images)).nonzero()[:, 0].tolist())
        and len(indices) < 100
    )
    change_counts = [
        sum(not snapshots[step][index].equal(snapshots[step + 1][index]) for step in range(19))
        for index in range(6)
    ]
    assert change_counts[0] == 0 < change_counts[1] < change_counts[4] < change_counts[5] == 19


@pytest.mark.parametrize("host", HOSTS)
def test_any_rehearsal_strategy_can_have_exits(run, host):
    # Pruning replaces the exits' branches, which then train for the last 40% of the steps only.
    steps = 100 if host == "der-pruned" else 40
    settings = {"steps": steps, "budget": "99KiB", "backbone": "small4", "tasks": [2, 2]}
    [result] = run(
        host, options={host: {"exits": "plain", "exit_width": 16, "exit_kernel": 3}}, **settings
    ).itertuples()
    assert result.status == "done", result.message
    assert result.tasks[-1]["operating_points"][-1]["accuracy"] > 40
