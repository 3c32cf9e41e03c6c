"""Running a golden case, and comparing its values with the stored ones."""

import json
import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from sklearn.datasets import load_digits

import cilbench
from tests.support.tiny_vit import get_tiny_vit_settings

SUITE_PATH = Path(__file__).with_name("suite.toml")
VALUES_PATH = Path(__file__).with_name("values.json")
VERSION_FIELDS = ("version", "recipe_version")
FLOAT_FIELDS = ("losses", "logits")
# Absolute and relative. AVX2 and SSE4.1 kernels differ by at most 1e-5, the precision of the stored values.
TOLERANCE = 2e-4
DECIMALS = 5
IMAGE_COUNT = 8


def load_images():
    """Return the images whose logits are stored, as uint8 of shape (IMAGE_COUNT, 8, 8)."""
    return (load_digits().images[:IMAGE_COUNT] * 15).astype(np.uint8)


@contextmanager
def capture_losses():
    """Yield a list that receives the value of every tensor on which `backward` is called."""
    losses, original_backward = [], torch.Tensor.backward

    def backward(loss, *args, **kwargs):
        losses.append(loss.item())
        original_backward(loss, *args, **kwargs)

    with mock.patch.object(torch.Tensor, "backward", backward):
        yield losses


def run_case(case, output_directory):
    """Train `case` into the empty `output_directory`, and return its record and its loss per step."""
    with capture_losses() as losses:
        runs = cilbench.run(
            SUITE_PATH,
            strategy=case.strategy,
            budget=case.budget,
            options={case.strategy: case.options} if case.options else {},
            out=output_directory,
            save_model=True,
            progress=False,
            **(get_tiny_vit_settings() if case.is_pretrained else {}) | case.settings,
        )
    (record,) = runs.to_dict("records")
    assert record["status"] == "done", record["message"]
    # The planner's dry run, which comes first, may also call `backward`.
    step_count = sum(task["train_steps"] for task in record["tasks"])
    return record, losses[len(losses) - step_count :]


def measure_case(case, output_directory):
    """Train `case` into the empty `output_directory`, and return its golden values.

    Values that depend on Pillow's version are omitted: the bytes of encoded exemplars, and with a lossy
    codec everything that is computed from pixels.
    """
    record, losses = run_case(case, output_directory)
    tasks, codec = record["tasks"], record["protocol"]["exemplars"]
    values = {
        "version": record.get("strategy_version"),
        "recipe_version": record["protocol"]["trainer_version"],
        "backbone": record["backbone"],
        "ledger": [summarize_ledger(task["ledger"], codec) for task in tasks],
    }
    for name in ("exemplars", "train_steps", "train_macs", "inference_macs"):
        values[name] = [task[name] for task in tasks]
    if case.strategy == "auto":
        values["grew"] = [task["decisions"]["grew"] for task in tasks]
    if codec not in ("raw", "png"):
        return values
    (model_path,) = output_directory.glob("*.safetensors")
    model = cilbench.load_model(model_path, device="cpu")
    if tasks[-1]["exemplars"]:
        values["exemplar_checksum"] = zlib.crc32(model.strategy.memory.images.numpy().tobytes())
    floats = {"losses": losses, "logits": model.scores(load_images())}
    return values | {name: np.array(array, float).round(DECIMALS).tolist() for name, array in floats.items()}


def summarize_ledger(ledger, codec):
    """Return the bytes of `ledger` by "attribute/kind", without the exemplars unless `codec` is "raw"."""
    return {
        f"{entry['attribute']}/{entry['kind']}": entry["bytes"]
        for entry in ledger
        if codec == "raw" or entry["kind"] != "exemplars"
    }


def find_changed_fields(expected, actual):
    """Return the names of the results that differ between two sets of golden values. Versions are ignored."""
    names = sorted((expected.keys() | actual.keys()) - set(VERSION_FIELDS))
    return [name for name in names if not is_equal(name, expected.get(name), actual.get(name))]


def is_equal(name, expected, actual):
    """Compare two values of the field `name`: floats within TOLERANCE, and all others exactly."""
    if name not in FLOAT_FIELDS or expected is None or actual is None:
        return expected == actual
    return np.shape(expected) == np.shape(actual) and np.allclose(actual, expected, TOLERANCE, TOLERANCE)


def read_values(path=VALUES_PATH):
    """Return the golden values in the file `path`, by case name."""
    return json.loads(path.read_text())


def write_values(values, path=VALUES_PATH):
    """Write `values` to `path` as JSON with one line per field, so that a diff shows which fields changed."""
    cases = []
    for name, fields in sorted(values.items()):
        lines = [f'  "{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in fields.items()]
        cases.append(f' "{name}": {{\n' + ",\n".join(lines) + "\n }")
    path.write_text("{\n" + ",\n".join(cases) + "\n}\n")
