"""A run's final strategy as one safetensors file, and predicting with it."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from cilbench.budgets.meter import measure
from cilbench.budgets.snapshot import Snapshot
from cilbench.data import pixels
from cilbench.data.examples import Example
from cilbench.data.images import split_into_chunks
from cilbench.data.readers.arrays import convert_image
from cilbench.engine import checkpoint
from cilbench.engine.boundary import load_state
from cilbench.engine.evaluation import prepare_for_inference
from cilbench.engine.spec import RunSpec
from cilbench.errors import InputError
from cilbench.files import open_atomic
from cilbench.networks.backbones import check_name, make_backbone
from cilbench.networks.timm_models import is_timm_name
from cilbench.records import store
from cilbench.records.migrations import migrate_record
from cilbench.records.schema import Record
from cilbench.registry import discovery
from cilbench.registry.code_graph import CodeGraph
from cilbench.registry.fingerprint import compute_fingerprint
from cilbench.registry.module_state import ModuleState
from cilbench.registry.options import configure_strategy_class, get_declared_options
from cilbench.registry.values import ValueDescriber
from cilbench.runtime.device import Hardware
from cilbench.serialization.migrations import migrate_class_attributes
from cilbench.serialization.object_graph import Reader, UnknownTypeError, Writer
from cilbench.serialization.pretrained_source import find_pretrained_weights
from cilbench.serialization.type_names import get_type_names
from cilbench.training.inference import infer
from cilbench.training.strategy import Strategy, is_user_defined

MODEL_FORMAT = 4
METADATA_KEY = "cilbench"
_DAMAGED_FILE_ERRORS = (OSError, KeyError, TypeError, ValueError, AttributeError, safetensors.SafetensorError)


def get_model_path(directory: Path, record: Record) -> Path:
    """Return the path of the model of `record`'s run in `directory`."""
    return directory / f"{store.format_run_name(record)}.safetensors"


def check_saveable(strategy_class: type[Strategy], snapshot: Snapshot) -> None:
    """Raise `InputError` if the state in `snapshot` cannot be written as a model file."""
    try:
        _serialize_state(strategy_class, snapshot)
    except TypeError as error:
        raise InputError(
            f"{strategy_class.name} cannot be saved: {error}. Change that, or drop --save-model"
        ) from error


def save_final(
    *, spec: RunSpec, record: Record, checkpoint_path: Path, directory: Path, test_crop: float
) -> Record:
    """Write the model of the finished run of `spec` from its checkpoint into `directory`.

    Returns `record`, or a failed record if the model cannot be written. `test_crop` is the suite's.
    """
    strategy_class = spec.load_strategy_class()
    snapshot, _ = checkpoint.load(checkpoint_path, strategy_class, torch.device("cpu"))
    if snapshot is None:
        return record.as_failed("its checkpoint was removed before the model was saved; run the suite again")
    try:
        attributes, tensors = _serialize_state(strategy_class, snapshot, spec.encodings.weights)
    except TypeError as error:
        return record.as_failed(f"its model cannot be saved: {error}")
    header = {
        "format": MODEL_FORMAT,
        "record": record.model_dump(mode="json"),
        "test_crop": test_crop,
        "refers_to_pretrained": snapshot.pretrained is not None,
        "attributes": attributes,
    }
    metadata = {METADATA_KEY: json.dumps(header, separators=(",", ":"))}
    with open_atomic(get_model_path(directory, record)) as stream:
        stream.write(safetensors.torch.save(tensors, metadata))
    return record


def _serialize_state(
    strategy_class: type[Strategy], snapshot: Snapshot, weight_type: str = "fp32"
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    owner = strategy_class.__new__(strategy_class)
    attributes = snapshot.restore(owner)
    # A later release may have other defaults. The options of a user's class are in its module state.
    stored_labels = {f"{base.__name__}." for base in strategy_class.__mro__}
    for name in get_declared_options(strategy_class):
        if not any(prefix + name in attributes for prefix in stored_labels):
            attributes.setdefault(name, getattr(strategy_class, name))
    module_state = ModuleState(strategy_class)
    make_writer = partial(Writer, type_names=get_type_names(module_state.graph), owner=owner)
    describe = ValueDescriber(module_state.graph).describe
    for label, initial in module_state.get_state().items():
        try:
            make_writer().write(attributes.get(label), label)
        except TypeError:
            # A value that the run left unchanged, such as a table of functions, comes back with the code.
            if describe(attributes[label]) == describe(initial):
                del attributes[label]
    writer = make_writer(weight_type=weight_type, pretrained=snapshot.pretrained)
    return {name: writer.write(value, name) for name, value in attributes.items()}, writer.tensors


def read_tensors(path: Path, key: str, what: str, newest: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the JSON header under the metadata `key` of the safetensors file at `path`, and its tensors.

    Raises `InputError`, which calls the file a `what`, if the header's format is above `newest`.
    """
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()[key])
    if header["format"] > newest:
        raise InputError(f"{path} has {what} format {header['format']}; upgrade cilbench to read it")
    return header, safetensors.torch.load_file(path)


class SavedModel:
    """The model in the file at `path`, on `device`. `source` provides a strategy that is not built in.

    Attributes:
        record: The record of the run that trained it.
        strategy: The strategy, with its network and replay buffer.
        classes: The label of each column of `scores`.
    """

    def __init__(self, path: Path, source: str | Path | type | None, device: str) -> None:
        try:
            header, tensors = read_tensors(path, METADATA_KEY, "model", MODEL_FORMAT)
            self.record = migrate_record(Record.model_validate(header["record"]))
            self.test_crop = header["test_crop"]
            self.hardware = Hardware.choose(device, self.record.protocol.precision)
            if is_timm_name(self.record.backbone):
                check_name(self.record.backbone)  # Imports timm, which defines the stored types.
            refers_to_pretrained = header.get("refers_to_pretrained", False)
            self._pretrained = find_pretrained_weights(path, self.record) if refers_to_pretrained else None
            strategy_class = self._find_strategy_class(path, source)
            try:
                self._read_strategy(strategy_class, header, tensors)
            except UnknownTypeError:
                # The package of the backbone may define the type, and import it only on first use.
                with torch.random.fork_rng([]):
                    make_backbone(self.record.backbone, self.record.protocol.image_shape)
                self._read_strategy(strategy_class, header, tensors)
        except InputError:
            raise
        except _DAMAGED_FILE_ERRORS as error:
            raise InputError(
                f"cannot load {path}: expected a complete safetensors file with `{METADATA_KEY}` metadata, "
                f"as written by --save-model ({error!r})"
            ) from error
        self.classes = self.record.class_order

    def _find_strategy_class(self, path: Path, source: str | Path | type | None) -> type[Strategy]:
        name = self.record.strategy
        # A strategy's code comes from the caller, never from the file.
        found = discovery.resolve(str(source) if isinstance(source, Path) else source) if source else []
        by_name = discovery.get_builtin_strategies() | {cls.name: cls for cls in found}
        if name not in by_name:
            raise InputError(f"{path} is a model of {name!r}; pass its file or class as `strategy`")
        strategy_class = configure_strategy_class(by_name[name], self.record.options)
        # The digests of record format 1 cannot be recomputed.
        if is_user_defined(strategy_class) and self.record.format > 1:
            versions = compute_fingerprint(strategy_class).version, self.record.strategy_version
            if len({version.partition("+")[0] for version in versions}) > 1:
                warnings.warn(f"the code of {name!r} has changed since {path.name} was saved", stacklevel=4)
        return strategy_class

    def _read_strategy(
        self, strategy_class: type[Strategy], header: dict[str, Any], tensors: Mapping[str, Tensor]
    ) -> None:
        self.strategy = strategy_class.__new__(strategy_class)
        type_names = get_type_names(CodeGraph(strategy_class))
        reader = Reader(
            type_names=type_names,
            tensors=tensors,
            owner=self.strategy,
            device=self.hardware.device,
            pretrained=self._pretrained,
        )
        attributes = reader.read_attributes(strategy_class, header["attributes"])
        if header["format"] < 3:
            attributes = migrate_class_attributes(strategy_class, attributes)
        self.module_state = load_state(self.strategy, attributes)

    def scores(self, images: Sequence[Any] | np.ndarray | Tensor) -> np.ndarray:
        """Return scores of shape (images, classes) for paths, Pillow images or unnormalized arrays."""
        strategy_class = type(self.strategy)
        strategy, module_state = strategy_class.__new__(strategy_class), ModuleState(strategy_class)
        with module_state.isolate_state():
            # Copied as in a run, since deepcopy drops the attributes of parameters.
            snapshot = measure(
                vars(self.strategy) | self.module_state, owner=self.strategy, pretrained=self._pretrained
            )
            module_state.update_state(load_state(strategy, snapshot.restore(strategy)))
            return self.apply(prepare_for_inference(strategy, self.hardware).predict, images)

    def apply(self, function: Callable[[Tensor], Tensor], images: Any) -> np.ndarray:
        """Return `function` of `images`, which are resized and normalized like the run's test images."""
        if isinstance(images, str | Path | Image.Image) or not len(images):
            raise InputError("give a list or an array of one or more images")
        channels, height, width = self.record.protocol.image_shape
        shape, white_levels, outputs = (height, width, channels), self.record.white_levels, []
        for indices in split_into_chunks(np.arange(len(images)), channels * height * width):
            examples = (_make_example(index, images[index]) for index in indices.tolist())
            decoded = [pixels.decode(example, shape, self.test_crop, white_levels) for example in examples]
            batch = torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2)
            outputs.append(infer(function, batch, self.hardware).float().cpu())
        return torch.cat(outputs).numpy()

    def predict(self, images: Sequence[Any] | np.ndarray | Tensor) -> list[int | str]:
        """Return the predicted label of each of `images`, as the data set names it."""
        return [self.classes[column] for column in self.scores(images).argmax(1)]


def _make_example(index: int, image: Any) -> Example:
    if isinstance(image, str | Path):
        return Example(str(image), Path(image), None)
    try:
        return Example(f"image {index}", convert_image(image), None)
    except ValueError as error:
        raise InputError(f"image {index} cannot be used: {error}") from error
