"""The schema of a run's record. Accuracies are percentages."""

import hashlib
import json
import math
import operator
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, JsonValue, model_validator

from cilbench.budgets.encodings import DEFAULT_ENCODINGS
from cilbench.budgets.forms import Budget, ExemplarBudget
from cilbench.budgets.ledger import Ledger

RECORD_FORMAT = 2

# JSON has no NaN or infinity, so pydantic writes null for them.
LoggedValue = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


def make_optional_field(default: Any) -> Any:
    """Return a field that is left out of a record's JSON while it has the value `default`."""
    return Field(default, exclude_if=lambda value: value == default)


def compute_digest(value: Any) -> str:
    """Return 12 hexadecimal digits of the SHA-256 of `value` as JSON. Other objects count by `repr`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:12]


def convert_decisions(decisions: Mapping[str, Any]) -> dict[str, JsonValue]:
    """Return a copy of `task.decisions` as JSON values. Tensors, arrays and tuples become lists.

    Raises:
        TypeError: If a value has no JSON form.
    """

    def convert_array(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"found a {type(value).__name__}")
        return value.tolist()

    converted = {}
    for name, value in decisions.items():
        try:
            converted[str(name)] = json.loads(json.dumps(value, default=convert_array))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"task.decisions[{name!r}] cannot be recorded ({error}); expected a number, string, bool, "
                "None, tensor or array, or a list or dict of these"
            ) from error
    return converted


class Replicate(NamedTuple):
    """What tells apart the runs of one configuration whose results are pooled."""

    order: str
    """Names one of a suite's `class_orders`. Empty if the protocol fixes the class order."""
    seed: int

    def __str__(self) -> str:
        return f"order {self.order}, seed {self.seed}" if self.order else f"seed {self.seed}"


class Protocol(BaseModel, frozen=True):
    """The settings that runs must share to appear in one table.

    A field added later needs a default that describes older runs, which then keep their `id`.
    """

    data: str
    """The data set's name. It may be a directory's name, so `data_digest` identifies the data."""
    data_digest: str
    image_shape: tuple[int, int, int]
    """Channels, height, width."""
    tasks: list[int]
    """The number of classes in each task."""
    class_order: int | list[int | str] | Literal["seed", "pooled"]
    """With "pooled", each record has its own in `pooled_order`."""
    validation: float
    """The fraction of the training images that is scored in place of the test set."""
    accounting: str
    recipe: str
    overrides: dict[str, Any]
    """The suite keys that changed the recipe."""
    precision: str
    """Part of the run's environment: it does not change `id`."""
    exemplars: str
    weights: str
    trainer_version: int
    """The version of `recipe`, including the trainer and the backbones that it runs."""
    moved_copies: int = 0
    """The images that changed sides in the validation split, so that no image's copies straddle it."""
    scenario: str = make_optional_field("class-incremental")
    domains: list[str] = make_optional_field([])
    """The name of each task's domain, in a domain-incremental scenario. Every task then has all classes."""
    imbalance_ratio: float = make_optional_field(1.0)
    """The training images of the largest class of a long tail, divided by those of the smallest."""
    imbalance_order: str = make_optional_field("ordered")

    @property
    def id(self) -> str:
        """A digest that is equal for the runs of one protocol."""
        return compute_digest(self.model_dump(exclude={"data", "precision"}, exclude_defaults=True))

    @property
    def is_open(self) -> bool:
        """Whether exemplars or weights are encoded, which the papers' protocol does not allow."""
        return (self.exemplars, self.weights) != (DEFAULT_ENCODINGS.exemplars, DEFAULT_ENCODINGS.weights)

    @property
    def track(self) -> Self:
        """The protocol of the run's table. Runs with any encodings share one, apart from unencoded runs."""
        return self.model_copy(update={"exemplars": "any", "weights": "any"}) if self.is_open else self


class OperatingPoint(BaseModel):
    """The accuracy and per-image inference cost of the final model with the attributes in `settings`."""

    settings: dict[str, Any]
    accuracy: FiniteFloat
    task_choice_accuracy: FiniteFloat | None
    within_task_accuracy: FiniteFloat | None
    macs: int
    latency_seconds: float | None


class TaskRecord(BaseModel):
    """The measurements after one task. `docs/reference/file-formats.md` describes each field."""

    classes: list[int | str]
    accuracy: FiniteFloat
    task_accuracies: list[FiniteFloat]
    top5_accuracy: FiniteFloat | None
    bytes: int
    """As the protocol's accounting rule bills it. `ledger` is always the strict one."""
    exemplars: int
    holds_all_data: bool
    ledger: Ledger
    train_steps: int
    train_seconds: float
    trained_by_another_run: bool
    overhead_seconds: float
    """Growth, codecs, herding, metering, evaluation and the checkpoint."""
    train_macs: int
    inference_macs: int
    peak_memory_bytes: int
    task_choice_accuracy: FiniteFloat | None = None
    within_task_accuracy: FiniteFloat | None = None
    head_accuracy: FiniteFloat | None = make_optional_field(None)
    tail_accuracy: FiniteFloat | None = make_optional_field(None)
    operating_points: list[OperatingPoint] = []
    decisions: dict[str, Any] = {}
    """JSON values, as `convert_decisions` returns them."""
    logs: dict[str, list[tuple[int, LoggedValue]]] = {}
    """Downsampled training curves: for each name, its (step, value) pairs."""
    ignores_budget: bool = make_optional_field(False)
    """Whether the strategy is known to have read neither `task.budget` nor `task.free_bytes`."""
    anytime_accuracies: list[tuple[int, FiniteFloat]] = Field(default_factory=list, exclude_if=operator.not_)
    """In an online stream, the (training images seen in the run, accuracy) of each evaluation in the task."""
    continuation_key: str = make_optional_field("")
    """A digest of the settings behind the tasks so far. Empty if the strategy read the stream's length."""


class Record(BaseModel):
    """The settings and results of one run. `records.identity` lists the fields that identify it."""

    format: int = Field(RECORD_FORMAT, le=RECORD_FORMAT)
    id: str
    suite: str
    protocol: Protocol
    strategy: str
    strategy_version: str = ""
    """Identifies the code: `der@1`, `der@1+exits@1`, or `source:DIGEST+der@1` for a user's subclass."""
    strategy_digest: str
    """A digest of the strategy's source. For a built-in strategy it is provenance only."""
    strategy_source: dict[str, str] = {}
    """The text of a user's files, by relative path."""
    strategy_directory: str = ""
    """The directory of those files, with `~` for the home directory. Empty for a script or a notebook."""
    display_name: str = ""
    own_components: list[str] = []
    """Which of "backbone", "classifier" and "optimizer" a user's strategy replaced."""
    options: dict[str, Any]
    """The options that differ from the strategy's defaults."""
    option_defaults: dict[str, Any] = {}
    """The strategy's default for each option."""
    variant: str = ""
    trials: int = 0
    """The number of validation runs that chose the options, if they were tuned."""
    classifier: str
    backbone: str
    backbone_digest: str = ""
    """A digest of the source of a backbone that an entry point provides."""
    input_size: int | None = make_optional_field(None)
    """The side in pixels to which a timm backbone resizes images."""
    preprocessing: dict[str, Any] = make_optional_field({})
    """A timm backbone's interpolation, mean and std."""
    pretrained: str = ""
    """The name of the backbone's initial weights, and the first digits of their digest."""
    pretrained_digest: str = ""
    codec_digest: str = ""
    """A digest of the exemplar codec's output on fixed images, which depends on the Pillow build."""
    model_fraction: float | None = make_optional_field(None)
    """The fraction of the budget by which `backbone` was chosen, if it was."""
    budget_bytes: int | None
    """None for an unbudgeted strategy, and under an `exemplar_budget`."""
    exemplar_budget: ExemplarBudget | None = make_optional_field(None)
    budget_label: str = make_optional_field("")
    """The budget as it was typed. It does not identify the run."""
    seed: int
    pooled_order: int | list[int | str] | None = make_optional_field(None)
    """The run's entry in the suite's `class_orders`: a seed or a list of labels."""
    class_order: list[int | str]
    test_overlap: float | None = None
    """The fraction of test images that are also training images, if the test set was scored."""
    generated_split: bool | None = None
    """Whether cilbench split off the test set because the data had none. None if unknown."""
    white_levels: dict[str, int] = {}
    """The pixel value for white in the data's files, by storage type. A saved model scales inputs by it."""
    recipe: dict[str, Any]
    environment: dict[str, Any]
    status: Literal["done", "does-not-fit", "failed"]
    message: str = ""
    error_type: str = ""
    """The class name of the exception that ended a failed run."""
    traceback: str = ""
    started_at: datetime | None = None
    tasks: list[TaskRecord] = []

    @property
    def budget(self) -> Budget | None:
        """The run's limit in bytes or in exemplars, or None for an unbudgeted strategy."""
        return self.exemplar_budget or self.budget_bytes

    @property
    def replicate(self) -> Replicate:
        """The run's class order and seed. A listed order is named by a digest."""
        order = self.pooled_order
        name = f"#{compute_digest(order)[:6]}" if isinstance(order, list) else "" if order is None else order
        return Replicate(order=str(name), seed=self.seed)

    def as_failed(self, message: str) -> Self:
        """Return a copy with the status "failed" and `message`."""
        return self.model_copy(update={"status": "failed", "message": message})

    @model_validator(mode="after")
    def _check_task_count(self) -> Self:
        if self.status == "done" and len(self.tasks) != len(self.protocol.tasks):
            raise ValueError(f"it is marked done with {len(self.tasks)} of {len(self.protocol.tasks)} tasks")
        return self
