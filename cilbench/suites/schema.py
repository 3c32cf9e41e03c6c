"""A suite's keys, their types and their limits."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PrivateAttr, model_validator

from cilbench.budgets.encodings import Codec, Encodings, WeightType
from cilbench.budgets.forms import ExemplarBudget, MatchedBudget, parse_budgets, parse_byte_budget
from cilbench.data import sources
from cilbench.data.examples import DatasetOptions, ImageSize, SplitName
from cilbench.data.images import DatasetInfo, ImageSet, Label
from cilbench.data.splits import assign_task_classes, make_task_sizes
from cilbench.data.summary import format_summary_lines
from cilbench.errors import InputError
from cilbench.suites.scenario_keys import ScenarioKeys
from cilbench.suites.tasks import ClassOrder, Increments, PooledClassOrders, SingleClassOrder, TaskSplit
from cilbench.suites.values import Count, NonEmpty, Seed, Unique, as_list
from cilbench.training.recipes import Augmentation, OptimizerName

SUITE_FORMAT = 1
MAX_RUNS = 100_000
MAX_TASKS = 2_000
VALIDATION_FRACTION = 0.1


def _expand_pin(value: Any) -> Any:
    return {1: value} if isinstance(value, str) else value


def _parse_validation(value: Any) -> Any:
    return VALIDATION_FRACTION * value if isinstance(value, bool) else value


def expand_wildcard(value: Any) -> Any:
    """Return `value` as a table. A single value gets the key "*", which stands for every name."""
    return value if isinstance(value, dict) else {"*": value}


Size = Annotated[int, BeforeValidator(parse_byte_budget)]
Budgets = Annotated[
    list[int | ExemplarBudget | MatchedBudget],
    NonEmpty,
    BeforeValidator(lambda value: list(parse_budgets(as_list(value)))),
]


class Suite(ScenarioKeys, BaseModel):
    """A validated suite. docs/reference/suites.md describes each key."""

    format: Literal[1] = 1
    description: str = ""
    data: Any
    """A name or a path, or from Python the data itself."""
    image_size: ImageSize = None
    test_crop: Annotated[float, Field(gt=0, le=1)] = DatasetOptions.test_crop
    test_share: Annotated[float, Field(gt=0, lt=1)] = DatasetOptions.test_share
    split_seed: Seed = DatasetOptions.split_seed
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    train_split: SplitName = None
    test_split: SplitName = None
    tasks: TaskSplit | None = None
    """None in a domain-incremental scenario, which has a task for each domain."""
    class_order: SingleClassOrder = 1993
    class_orders: PooledClassOrders | None = None
    validation: Annotated[float, BeforeValidator(_parse_validation), Field(ge=0, lt=1)] = 0.0
    strategies: Annotated[list[str | type], NonEmpty, BeforeValidator(as_list), Unique]
    budgets: Budgets
    seeds: Annotated[list[Seed], NonEmpty, BeforeValidator(as_list), Unique] = [0]
    accounting: Literal["strict", "paper", "exclude-pretrained"] = "strict"
    backbone: str = "small32"
    input_size: Annotated[int, Field(gt=0, le=4096)] | None = None
    pins: dict[str, Annotated[dict[Size, str], NonEmpty, BeforeValidator(_expand_pin)]] = {}
    model_fraction: Annotated[
        dict[str, Annotated[float, Field(gt=0, le=1)]], BeforeValidator(expand_wildcard)
    ] = {}
    pretrained: Annotated[dict[str, str], BeforeValidator(expand_wildcard)] = {}
    options: dict[str, dict[str, Any]] = {}
    display_names: dict[str, str] = {}
    variants: dict[str, dict[str, Any]] = {}
    grid: dict[str, dict[str, Annotated[list[Any], NonEmpty, BeforeValidator(as_list)]]] = {}
    trials: Count | None = None
    evaluation_interval: Count | None = None
    recipe: Literal["fast", "paper", "online"] = "fast"
    epochs: Count | None = None
    steps: Count | None = None
    milestones: list[Count] | None = None
    learning_rate: Annotated[float, Field(gt=0, le=100)] | None = None
    optimizer: OptimizerName | None = None
    weight_decay: Annotated[float, Field(ge=0, le=1)] | None = None
    batch_size: Count | None = None
    replay_batch_size: Count | None = None
    augmentation: list[Augmentation] | None = None
    frozen_views: Annotated[int, Field(ge=0, le=64)] | None = None
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    cuda_graphs: bool = True
    compile_layers: bool = False
    share_first_task: bool = True
    exemplars: Codec = "raw"
    quality: int | None = None
    weights: WeightType = "fp32"

    _name: str = PrivateAttr("")
    _listed: list[str] = PrivateAttr([])
    _overridden: set[str] = PrivateAttr(set())
    _budget_labels: dict[Any, str] = PrivateAttr({})

    @property
    def name(self) -> str:
        return self._name

    @property
    def listed_strategies(self) -> list[str]:
        """The strategies in the file, which pins and options may name even when others were selected."""
        return self._listed

    @property
    def overridden(self) -> dict[str, Any]:
        """The keys that the caller overrode, which take precedence over a strategy's `choose_storage`."""
        return {key: getattr(self, key) for key in self._overridden & type(self).model_fields.keys()}

    @property
    def replicates(self) -> list[tuple[int, ClassOrder | None]]:
        """The seed and the entry of `class_orders`, if there is one, of each run of a configuration."""
        orders: Sequence[ClassOrder | None] = self.class_orders or (None,)
        return [(seed, order) for seed in self.seeds for order in orders]

    def get_budget_label(self, budget: int | ExemplarBudget | MatchedBudget) -> str:
        """Return one of `budgets` as it was typed."""
        return self._budget_labels.get(budget, "")

    @property
    def dataset_options(self) -> DatasetOptions:
        return DatasetOptions(**{field.name: getattr(self, field.name) for field in fields(DatasetOptions)})

    @property
    def encodings(self) -> Encodings:
        return Encodings(self.exemplars, self.weights, self.quality)

    @cached_property
    def image_set(self) -> ImageSet:
        return sources.load(self.data, self.dataset_options)

    @cached_property
    def dataset_info(self) -> DatasetInfo:
        """The data's description, which for a named data set takes no download."""
        known = sources.get_known_dataset_info(self.data, self.dataset_options, self.validation)
        return known or self.image_set.dataset_info

    def format_data_summary(self) -> list[str]:
        """Return two lines that describe the data, which for a named data set takes no download."""
        known = sources.get_known_dataset_info(self.data, self.dataset_options, self.validation)
        return format_summary_lines(known or self.image_set)

    def get_task_classes(
        self, dataset_info: DatasetInfo, seed: int, order: ClassOrder | None = None
    ) -> list[list[Label]]:
        """Return the labels of each task, for the data in `dataset_info` and one of `replicates`."""
        if order is None:
            order = seed if self.class_order == "seed" else self.class_order
        if isinstance(order, list):
            order = dataset_info.resolve_class_names(order)
        labels, sizes = list(dataset_info.counts), self.tasks
        class_count = len(order if isinstance(order, list) else labels)
        if sizes is None:
            domain_count = len(self.get_stream_options(dataset_info).domains)
            return assign_task_classes(labels, [class_count], order) * domain_count
        if isinstance(sizes, Increments):
            sizes = make_task_sizes(class_count, sizes.first or sizes.increment, sizes.increment)
        if len(sizes) > MAX_TASKS:
            raise InputError(f"the suite has {len(sizes):,} tasks; the limit is {MAX_TASKS:,}")
        return assign_task_classes(labels, sizes, order)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_budget_labels(cls, content: Any, handler: Callable[[Any], Self]) -> Self:
        suite = handler(content)
        suite._budget_labels = parse_budgets(as_list(content["budgets"]))
        return suite

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        self.check_tasks_and_augmentation(has_tasks=self.tasks is not None, augmentation=self.augmentation)
        if self.class_orders and "class_order" in self.model_fields_set:
            raise ValueError("class_order and class_orders are both set; set one of them")
        return self

    @model_validator(mode="after")
    def _check_data_and_run_count(self) -> Self:
        if isinstance(self.data, int | float | dict) or (isinstance(self.data, str) and not self.data):
            raise ValueError(f"data is {self.data!r}; give a name or a path, in quotes")
        if (
            runs := len(self.strategies) * len(self.budgets) * len(self.seeds) * len(self.class_orders or [0])
        ) > MAX_RUNS:
            raise ValueError(f"it has {runs:,} runs; the limit is {MAX_RUNS:,}, so divide it")
        return self

    @model_validator(mode="after")
    def _resolve_quality(self) -> Self:
        self.quality = self.encodings.quality
        return self

    @model_validator(mode="after")
    def _resolve_online_recipe(self) -> Self:
        if self.scenario != "online":
            if self.recipe == "online" or self.evaluation_interval:
                key = "evaluation_interval" if self.evaluation_interval else 'recipe = "online"'
                raise ValueError(f'{key} needs scenario = "online", but scenario is "{self.scenario}"')
            return self
        expected = {"recipe": ("online", "fast"), "exemplars": ("raw",), "weights": ("fp32",)}
        for key, values in expected.items():
            if (value := getattr(self, key)) not in values:
                raise ValueError(f'{key} is "{value}"; scenario = "online" expects "{values[0]}"')
        self.recipe = "online"  # In place of the default.
        return self

    @model_validator(mode="after")
    def _check_schedule_length(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError(
                f"epochs is {self.epochs} and steps is {self.steps}; set epochs or steps, not both"
            )
        if self.milestones is not None and max(self.milestones, default=0) >= (
            self.epochs or self.steps or 0
        ):
            raise ValueError(
                f"milestones is {self.milestones}; milestones need epochs or steps, "
                "and must be smaller than that"
            )
        return self
