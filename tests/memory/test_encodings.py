"""Encoded exemplars and weights."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cilbench
from cilbench.budgets import image_codec, quantization
from cilbench.budgets.encodings import Encodings
from cilbench.budgets.ledger import sum_bytes
from cilbench.budgets.meter import measure
from cilbench.data import sources
from cilbench.memory.buffer import ReplayBuffer
from cilbench.memory.encoded_buffer import EncodedReplayBuffer
from tests.support.builtins import CONVOLUTIONAL_STRATEGIES
from tests.support.helpers import get_results, make_noise, sum_billed_bytes
from tests.support.runs import measure_accuracy, run_and_save

CODECS = ["png", "jpeg", "webp", "avif"]
CPU = torch.device("cpu")


def make_smooth_images(count, shape=(3, 32, 32), seed=0):
    """Return `count` uint8 images of `shape` that are smooth, as photographs are."""
    coarse = torch.rand(count, shape[0], 3, 3, generator=torch.Generator().manual_seed(seed))
    return (255 * nn.functional.interpolate(coarse, shape[1:], mode="bilinear")).byte()


def make_filled_buffer(codec, tasks=2, count=60, shape=(3, 16, 16)):
    memory, added = EncodedReplayBuffer(shape, CPU, Encodings(codec)), []
    for task in range(tasks):
        added.append(make_smooth_images(2 * count, shape, task))
        memory.add(added[-1], 2 * task + torch.arange(2).repeat_interleave(count))
    return memory, torch.cat(added)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 9, 13)])
@pytest.mark.parametrize("codec", CODECS)
def test_exemplars_come_back_in_order_with_their_labels(codec, shape):
    memory, originals = make_filled_buffer(codec, shape=shape)
    assert memory.labels.tolist() == torch.arange(4).repeat_interleave(60).tolist()
    nearest = torch.cdist(memory.images.flatten(1).float(), originals.flatten(1).float()).argmin(1)
    assert nearest.tolist() == list(range(240)) and memory.images.equal(originals) == (codec == "png")


@pytest.mark.parametrize("codec", ["jpeg", "avif"])
def test_sheets_share_the_header(codec):
    memory, originals = make_filled_buffer(codec, tasks=1, shape=(3, 32, 32))
    alone = sum(len(image_codec.encode(image[None], memory.encodings)) for image in originals)
    assert len(memory.encoded_bytes) < 0.5 * alone


@given(st.integers(1, 3000), st.integers(4, 1024), st.integers(4, 1024))
def test_sheets_hold_every_image_within_the_codecs_limits(images, height, width):
    sizes = image_codec.get_sheet_sizes(images, (3, height, width))
    assert sum(sizes) == images and min(sizes) > 0 and max(sizes) * height <= 16_383


def test_shrinking_keeps_each_classs_best_and_encodes_nothing(monkeypatch):
    memory, _ = make_filled_buffer("webp")
    before, memory.fields["logits"] = memory.images.view(4, 60, 3, 16, 16), torch.arange(240.0)[:, None]
    monkeypatch.delattr(image_codec, "encode")
    for free_bytes in range(len(memory.encoded_bytes), 3000, -3000):
        memory.shrink_to_budget([], free_bytes, field_bytes=4)
        memory = measure({"memory": memory}).restore()["memory"]
        counts = memory.count_per_class(4)
        assert free_bytes - 2500 < sum_bytes(measure({"memory": memory}).ledger) - 16 <= free_bytes
        assert max(counts) - min(counts) <= 8
        assert memory.images.equal(torch.cat([images[:n] for images, n in zip(before, counts, strict=True)]))
        assert memory.fields["logits"][:, 0].tolist() == [
            60 * label + n for label in range(4) for n in range(counts[label])
        ]
    memory.shrink_to_budget([], 0, 0)
    assert memory.count_per_class(4) == [8] * 4


def test_an_exemplar_stays_held_out_after_encoding():
    memory, originals = make_filled_buffer("jpeg")
    holdout_mask = ReplayBuffer(memory.shape, CPU).is_held_out(originals)
    assert holdout_mask.any() and memory.is_held_out(memory.images).equal(holdout_mask)
    assert memory.is_held_out(originals).equal(holdout_mask)


def test_exemplars_are_encoded_from_the_originals_and_billed_their_real_length(run, tmp_path, monkeypatch):
    encoded, encode = {}, image_codec.encode

    def record_encode(images, encodings):
        encoded[sheet := encode(images, encodings)] = images
        return sheet

    monkeypatch.setattr(image_codec, "encode", record_encode)
    row, path = run_and_save(run, tmp_path, "replay", exemplars="jpeg", quality=30, budget="16KiB")
    memory = cilbench.load_model(path).strategy.memory
    files = [part.numpy().tobytes() for part in memory.encoded_bytes.split(memory.index[:, 0].tolist())]
    originals = {image.tobytes() for image in sources.load("digits").train.images}
    assert all(image.numpy().tobytes() in originals for file in files for image in encoded[file])
    assert sum_billed_bytes(row.tasks[-1], "exemplars") == sum(map(len, files)) + 8 * len(files)
    assert not row.tasks[-1]["holds_all_data"] and row.tasks[-1]["exemplars"] == len(memory.images)


def test_artifacts_do_not_identify_old_classes(run, tmp_path, monkeypatch):
    """The classes overlap in tint, and all have noise that the codec removes."""
    labels = np.arange(800) % 4
    tints = 20 * np.eye(4)[labels, :3] + np.random.default_rng(0).normal(0, 8, (800, 3))
    images = (110 + make_noise(800, (16, 16, 1)) // 8 + tints[:, None, None]).astype(np.uint8)
    np.savez(
        tmp_path / "tints.npz",
        x_train=images[:600],
        y_train=labels[:600],
        x_test=images[600:],
        y_test=labels[600:],
    )
    settings = {"data": tmp_path / "tints.npz", "tasks": [2, 2], "class_order": [0, 1, 2, 3], "steps": 120}
    settings |= {"augmentation": [], "seed": [0, 1, 2]}
    settings |= {"exemplars": "webp", "quality": 10, "backbone": "small4", "budget": "64KiB"}

    def compute_old_accuracy():
        return np.mean([tasks[-1]["task_accuracies"][0] for tasks in run(**settings).tasks])

    with_codec = compute_old_accuracy()
    monkeypatch.setattr(image_codec, "apply_codec", lambda images, encodings: images)
    without_codec = compute_old_accuracy()
    assert with_codec > 55 and without_codec < with_codec - 30, (with_codec, without_codec)


@given(
    st.integers(0, 2**32),
    st.sampled_from([1e-12, 1e-3, 1, 300]),
    st.sampled_from(["fp16", "int8", "int6", "int4"]),
)
def test_weights_are_close_and_encode_again_to_the_same_bytes(seed, scale, weight_type):
    original = scale * torch.randn(5, 3, 3, 1, generator=torch.Generator().manual_seed(seed))
    original[0] = 0
    encoded = quantization.encode(original, weight_type)
    decoded = quantization.decode(encoded, weight_type, original.shape)
    assert (
        len(encoded) == {"fp16": 90, "int8": 45 + 2 * 5, "int6": 34 + 2 * 5, "int4": 23 + 2 * 5}[weight_type]
    )
    level_count = {"int6": 61, "int4": 13.8}.get(weight_type, 250)
    assert (decoded - original).abs().max() <= original.abs().max() / level_count + 1e-7
    assert quantization.encode(decoded, weight_type).equal(encoded)


def test_the_meter_bills_scales_and_keeps_ties_layouts_and_free_copies():
    network = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Conv2d(4, 6, 3)).to(memory_format=torch.channels_last)
    network[1].weight = network[0].weight
    stored = measure({"network": network, "teacher": copy.deepcopy(network)}, weight_type="int8")
    assert sum_bytes(stored.ledger) == 6 * 36 + 6 * 2 + 2 * 6 * 4
    first, second = stored.restore()["network"]
    assert first.weight is second.weight and first.weight.stride() == network[0].weight.stride()
    assert first.bias.equal(network[0].bias) and not first.weight.equal(network[0].weight)


def test_a_frozen_branch_never_drifts(run, tmp_path):
    short, long = (
        cilbench.load_model(run_and_save(run, tmp_path / str(n), "der", weights="int8", tasks=[2] * n)[1])
        for n in (1, 4)
    )
    first, last = (model.strategy.network.branches[0].state_dict() for model in (short, long))
    torch.testing.assert_close(first, last, rtol=0, atol=0)


def test_every_strategy_runs_encoded_within_its_budget(run, tmp_path):
    names = [name for name in CONVOLUTIONAL_STRATEGIES if name not in ("latent-replay", "feature-replay")]
    variants = {"with-exits": {"strategy": "icarl", "exits": "plain"}}
    settings = {"exemplars": "webp", "weights": "int8", "tasks": [3, 2], "steps": 2, "variants": variants}
    runs = run([*names, *variants], out=tmp_path, save_model=True, precision="fp32", **settings)
    assert set(runs.status) == {"done"}, runs.message.tolist()
    for row in runs.itertuples():
        [path] = tmp_path.glob(f"*{row.id}.safetensors")
        assert row.strategy == "joint" or all(task["bytes"] <= 24 * 1024 for task in row.tasks)
        assert measure_accuracy(cilbench.load_model(path)) == pytest.approx(row.last_accuracy)
        header = 8 + int.from_bytes(path.read_bytes()[:8], "little")
        assert path.stat().st_size - header == pytest.approx(row.tasks[-1]["bytes"], abs=32)


def test_a_codec_is_refused_for_exemplars_without_images():
    with pytest.raises(cilbench.InputError, match='returned no "images"'):
        cilbench.plan("quickstart", strategy="latent-replay", exemplars="webp")


@pytest.mark.parametrize("change", ["self.memory.images = task.images", "self.memory.images[:1] = 0"])
def test_a_change_that_the_sheets_cannot_keep_is_refused(run, strategy_file, change):
    with pytest.raises(cilbench.InputError, match=r"memory\.images"):
        run(strategy_file(f"def refresh(self, task):\n    {change}"), exemplars="png")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exemplars": "webp", "quality": 0}, "from 1 to 100"),
        ({"exemplars": "avif", "quality": 101}, "from 1 to 100"),
        ({"exemplars": "png", "quality": 50}, "have no quality"),
        ({"exemplars": "gif"}, "'avif'"),
        ({"weights": "int3"}, "'int8'"),
        ({"weights": "fp16", "accounting": "paper"}, "paper rule"),
        ({"grid": {"replay": {"exemplars": ["jpeg"], "quality": [50, 500]}}}, "replay: quality is 500"),
        ({"grid": {"replay": {"weights": ["int3"]}}}, "replay: weights has 'int3'"),
    ],
)
def test_plan_refuses_what_cannot_be_encoded(settings, message):
    with pytest.raises(cilbench.InputError, match=message):
        cilbench.plan("quickstart", strategy="replay", **settings)


def test_plan_refuses_a_codec_that_pillow_lacks(cli, monkeypatch):
    monkeypatch.setattr(image_codec.features, "check", lambda name: name != "avif")
    code, _, error = cli("plan quickstart --strategy replay --set exemplars=avif")
    assert code == 2 and "built without" in error


def test_the_plan_estimates_the_exemplars(run):
    settings = {"exemplars": "webp", "weights": "fp16", "backbone": "small2", "budget": "16KiB"}
    [planned] = cilbench.plan("quickstart", strategy="replay", tasks=[3, 2, 2], **settings).itertuples()
    end = run(**settings).tasks[0][-1]
    assert planned.estimated and planned.exemplars == pytest.approx(end["exemplars"], rel=0.3)


def test_the_plan_needs_bytes_for_each_tasks_first_sheet():
    [raw, png] = cilbench.plan(
        "quickstart", strategy="replay", budget="26KiB", grid={"replay": {"exemplars": ["raw", "png"]}}
    ).itertuples()
    assert raw.fits and not png.fits and png.needs_bytes > png.model_bytes + 3 * 32 * 25


def test_reports_separate_raw_from_encoded_runs(run, cli, tmp_path):
    plain = run(out=tmp_path).iloc[0]
    grid = {"replay": {"exemplars": ["raw", "png", "jpeg"], "weights": ["fp32"]}}
    raw, *_ = run(out=tmp_path, grid=grid).itertuples()
    assert raw.id == plain.id and get_results(raw) == get_results(plain)
    summary = json.loads(cli(f"report {tmp_path} --format json")[1])["summary"]
    assert [row["strategy"] for row in summary] == ["replay", "replay (jpeg-75, fp32)", "replay (png, fp32)"]
    assert summary[0]["protocol_id"] != summary[1]["protocol_id"] == summary[2]["protocol_id"]


def test_a_model_of_format_2_opens():
    directory = Path(__file__).parents[1] / "formats/2"
    [path] = directory.glob("*.safetensors")
    model = cilbench.load_model(path)
    assert measure_accuracy(model) == pytest.approx(model.record.tasks[-1].accuracy, abs=0.5)
    assert len(model.strategy.memory.images) == model.record.tasks[-1].exemplars
