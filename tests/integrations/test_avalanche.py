"""cilbench strategies in an Avalanche script."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torchvision.transforms import RandomCrop

import cilbench
from cilbench.quiet import suppress_avalanche_warnings

with suppress_avalanche_warnings():
    from avalanche.benchmarks import nc_benchmark
    from avalanche.evaluation import metrics
    from avalanche.logging import TextLogger
    from avalanche.training.plugins import EvaluationPlugin

GRAY_LEVELS = [20, 80, 140, 200]
STREAM_ACCURACY = "Top1_Acc_Stream/eval_phase/test_stream/Task000"


class FlatImages(torch.utils.data.Dataset):
    """Noisy 8x8 Pillow images, with one of `colors` for each class. A color is a gray level or RGB."""

    def __init__(self, colors, seed, transform=lambda image: image):
        generator, self.transform = np.random.default_rng(seed), transform
        self.targets = list(range(len(colors))) * 16
        self.images = [
            np.uint8(colors[label] + generator.integers(0, 20, (8, 8, *np.shape(colors[label]))))
            for label in self.targets
        ]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.targets[index]


def make_benchmark(colors=GRAY_LEVELS, **train_settings):
    train, test = FlatImages(colors, 0, **train_settings), FlatImages(colors, 1)
    return nc_benchmark(train, test, 2, task_labels=False, shuffle=False)


def make_strategy(*metric_plugins, **settings):
    evaluator = EvaluationPlugin(*metric_plugins, loggers=[TextLogger(io.StringIO())])
    settings = {"backbone": "small2", "steps": 4, "batch_size": 16, "device": "cpu"} | settings
    return cilbench.as_avalanche("replay", "64KiB", evaluator=evaluator, **settings)


@pytest.mark.parametrize("name", ["memo", "gdumb"])
def test_a_strategy_trains_and_is_scored_with_the_benchmarks_labels(name):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train, test = (
        torch.utils.data.TensorDataset(images[start::2].view(-1, 1, 8, 8) / 16, labels[start::2])
        for start in (0, 1)
    )
    # Labels that do not arrive in order, and a transform that the recipe must replace.
    order = [7, 2, 9, 0, 4, 5, 1, 8, 3, 6]
    benchmark = nc_benchmark(train, test, 2, False, fixed_class_order=order, eval_transform=torch.neg)
    evaluator = EvaluationPlugin(
        metrics.accuracy_metrics(epoch=True, experience=True, stream=True),
        metrics.loss_metrics(epoch=True, stream=True),
        metrics.forgetting_metrics(experience=True),
        loggers=[TextLogger(log := io.StringIO())],
    )
    settings = {"backbone": "small3", "steps": 80, "batch_size": 32, "augmentation": [], "device": "cpu"}
    strategy, accuracies = cilbench.as_avalanche(name, "40KiB", evaluator=evaluator, **settings), []
    for experience in benchmark.train_stream:
        assert strategy.train(experience)["Top1_Acc_Epoch/train_phase/train_stream/Task000"] > 0.9
        accuracies.append(strategy.eval(benchmark.test_stream)[STREAM_ACCURACY])
        assert 40 * 1024 - 66 < sum(entry.bytes for entry in strategy.ledger) <= 40 * 1024
    assert 0.45 < accuracies[0] < 0.55 and accuracies[1] > 0.85
    assert "ExperienceForgetting" in log.getvalue() and "Loss_Epoch" in log.getvalue()
    with pytest.raises(cilbench.InputError, match="were in an earlier experience"):
        strategy.train(benchmark.train_stream[0])


def test_model_is_the_real_network_for_metrics_and_state_dict():
    benchmark, strategy = make_benchmark(), make_strategy(metrics.MAC_metrics(experience=True))
    strategy.train(benchmark.train_stream[0])
    [macs] = strategy.eval(benchmark.test_stream[:1]).values()
    assert macs > 1000 and strategy.model is strategy.learner.strategy.network


def test_forward_transfer_has_a_value_with_eval_every():
    benchmark = make_benchmark()
    strategy = make_strategy(metrics.forward_transfer_metrics(experience=True, stream=True), eval_every=0)
    for experience in benchmark.train_stream:
        results = strategy.train(experience, eval_streams=[benchmark.test_stream])
    assert any("ForwardTransfer" in name for name in results)


def test_periodic_evaluation_follows_training_and_does_not_change_it():
    benchmark, weights, curves = make_benchmark(), [], []
    for eval_every in (-1, 1):
        torch.manual_seed(0)
        strategy = make_strategy(metrics.loss_metrics(stream=True), eval_every=eval_every)
        for experience in benchmark.train_stream:
            strategy.train(experience, eval_streams=[benchmark.test_stream[:1]])
        weights.append(strategy.model.state_dict())
        curves.append([values for _, values in strategy.evaluator.get_all_metrics().values()])
    assert curves[0] == [] and len(set(*curves[1])) >= 4
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_random_transform_inside_the_data_set_is_refused():
    benchmark = make_benchmark(transform=RandomCrop(8, padding=2))
    with pytest.raises(cilbench.InputError, match="remove the random transforms"):
        make_strategy().train(benchmark.train_stream[0])


def test_color_images_after_gray_ones_keep_their_color():
    benchmark, strategy = make_benchmark([20, 80, (200, 0, 0), (0, 0, 200)]), make_strategy()
    strategy.train(benchmark.train_stream)
    memory = strategy.learner.strategy.memory
    red, green, _ = memory.images[memory.labels == 2].float().mean((0, 2, 3))
    assert red > 200 and green < 20


@pytest.mark.parametrize(
    ("settings", "message"), [({"eval_every": -2}, "is -2"), ({"eval_evry": 0}, "eval_every")]
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(cilbench.InputError, match=message):
        make_strategy(**settings)


def test_a_metric_imports_the_library_that_was_deferred():
    accuracy = metrics.TopkAccuracy(top_k=2)
    accuracy.update(torch.tensor([[3.0, 2, 1], [3, 2, 1]]), torch.tensor([1, 2]), 0)
    assert accuracy.result() == {0: 0.5}
