"""A cilbench strategy, under its byte budget, as a strategy for a plain Avalanche script."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from cilbench.budgets.encodings import DEFAULT_ENCODINGS
from cilbench.budgets.ledger import Ledger
from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.budgets.rules import RULES
from cilbench.data import pixels, sources
from cilbench.data.images import ImageSet
from cilbench.data.readers import torch_dataset
from cilbench.engine.evaluation import prepare_for_inference
from cilbench.engine.learner import Learner, TaskData
from cilbench.errors import InputError, make_unknown_name_error
from cilbench.planning.digests import cache_weights
from cilbench.planning.recipe import RECIPE_KEYS, resolve_recipe
from cilbench.planning.storage import resolve_storage
from cilbench.planning.variants import expand_strategy_configs
from cilbench.quiet import suppress_avalanche_warnings
from cilbench.runtime.device import Hardware
from cilbench.suites.schema import Suite
from cilbench.training.augmentation import denormalize, normalize
from cilbench.training.context import RunContext, ScenarioInfo
from cilbench.training.inference import infer
from cilbench.training.losses import MASKED_LOGIT
from cilbench.validation import format_validation_error

with suppress_avalanche_warnings():
    from avalanche.core import SupervisedPlugin
    from avalanche.training.plugins.evaluation import default_evaluator
    from avalanche.training.templates import SupervisedTemplate

_SUITE_KEYS = {
    "backbone",
    "input_size",
    "pretrained",
    "recipe",
    "precision",
    "device",
    *vars(DEFAULT_ENCODINGS),
    *RECIPE_KEYS,
}
_FORWARDED_HOOKS = (
    "before_training_epoch",
    "before_training_iteration",
    "after_training_iteration",
    "after_training_epoch",
)
EVALUATION_BATCH_SIZE = 256


class MeteredStrategy(SupervisedTemplate):
    """An Avalanche strategy that trains the cilbench `strategy`. `cilbench.as_avalanche` has the arguments.

    Attributes:
        model: The strategy's network, from the start of the first experience.
        ledger: The bytes that the strategy holds after the last experience.
        classes: The benchmark's labels in order of arrival, which is the order of the outputs of `model`.
        learner: Holds the cilbench strategy, as `learner.strategy`.
    """

    def __init__(
        self, *, strategy: Any, budget: Any, options: dict[str, Any], evaluator: Any, settings: dict[str, Any]
    ) -> None:
        settings = dict(settings)
        eval_every = settings.pop("eval_every", -1)
        if not isinstance(eval_every, int) or eval_every < -1:
            raise InputError(f"eval_every is {eval_every!r}; expected -1, 0 or a number of epochs")
        self.suite = _make_suite(strategy, budget, options, settings)
        [self.strategy_config] = expand_strategy_configs(self.suite)
        self.hardware = Hardware.choose(self.suite.device, self.suite.precision)
        super().__init__(
            model=nn.Identity(),
            optimizer=None,
            device=self.hardware.device,
            evaluator=evaluator or default_evaluator,
            eval_every=eval_every,
        )
        self.classes: list[int] = []
        self.ledger: Ledger = []
        self._image_set: ImageSet | None = None
        self._predict: Callable[[Tensor], Tensor] | None = None

    def _train_exp(self, experience: Any, eval_streams: Any = None, **kwargs: Any) -> None:
        images, labels = self._read_experience(experience)
        new_classes, class_indices = labels.unique(return_inverse=True)
        if repeated := set(new_classes.tolist()) & set(self.classes):
            raise InputError(
                f"classes {sorted(repeated)} were in an earlier experience; expected only new classes"
            )
        task_index, old_class_count = self.clock.train_exp_counter, len(self.classes)
        if task_index == 0:
            self.learner = self._make_learner(experience)
        self.classes += new_classes.tolist()
        data = TaskData(
            index=task_index,
            old_classes=old_class_count,
            classes=len(self.classes),
            images=images,
            labels=old_class_count + class_indices,
        )
        snapshot = self.learner.run_task(data, self.learner.context.memory_budget).snapshot
        assert snapshot is not None
        self._predict = prepare_for_inference(self.learner.boundary.restore(snapshot), self.hardware).predict
        self.learner.restore(snapshot)
        self.model, self.ledger = self._get_model(), snapshot.ledger

    def _load_benchmark(self, experience: Any) -> ImageSet:
        """Check the whole benchmark of `experience` as `run` does, and decide its shape and pixel range."""
        if self._image_set is None:
            self._image_set = sources.load(experience.origin_stream.benchmark)
        return self._image_set

    def _read_experience(self, experience: Any) -> tuple[Tensor, Tensor]:
        """Return the uint8 images, (N, channels, height, width), and labels, (N,), without transforms."""
        image_set = self._load_benchmark(experience)
        channels, height, width = image_set.dataset_info.shape
        dataset = experience.dataset.remove_current_transform_group()
        images, labels = [], []
        for example in torch_dataset.read_examples("the experience", [dataset]):
            images.append(pixels.decode(example, (height, width, channels), 1.0, image_set.white_levels))
            labels.append(example.label)
        image_tensor = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        return image_tensor.to(self.device), torch.tensor(labels, device=self.device)

    def _make_learner(self, experience: Any) -> Learner:
        info, config = self._load_benchmark(experience).dataset_info, self.strategy_config
        sizes = [len(each.dataset) for each in experience.origin_stream]
        scenario = ScenarioInfo(
            image_shape=info.shape,
            task_count=len(sizes),
            image_count=sum(sizes),
            class_count=len(info.counts),
        )
        budget = cast(int, self.suite.budgets[0]) if config.strategy_class.budgeted else None
        backbone, encodings = resolve_storage(self.suite, config, budget, scenario, len(info.counts))
        exemplar_bytes = RULES["strict"].get_bytes_per_exemplar(info.image_bytes)
        context = RunContext(
            scenario=scenario,
            backbone=backbone,
            recipe=resolve_recipe(
                self.suite, config.strategy_class, allows_flips=info.mirrorable, backbone=backbone
            ),
            hardware=self.hardware,
            memory_budget=MemoryBudget(limit_bytes=budget, image_and_label_bytes=exemplar_bytes),
            encodings=encodings,
            pretrained_digest=cache_weights(self.suite, backbone, info.shape),
            input_size=self.suite.input_size,
        )
        plugin = SupervisedPlugin()
        vars(plugin).update({hook: partial(self._forward_hook, hook) for hook in _FORWARDED_HOOKS})
        return Learner(
            strategy_class=config.strategy_class,
            options=config.options,
            context=context,
            extra_plugins=[plugin],
        )

    def _get_model(self) -> nn.Module:
        """Return the strategy's `network`, or else all of its modules by attribute name."""
        attributes = vars(self.learner.strategy)
        modules = {name: value for name, value in attributes.items() if isinstance(value, nn.Module)}
        return modules["network"] if "network" in modules else nn.ModuleDict(modules)

    def _forward_hook(self, hook: str, template: Any, **kwargs: Any) -> None:
        """Call `hook` of this strategy's metrics and plugins, with the state of the trainer's `template`."""
        if hook == "before_training_epoch":
            self.model = self._get_model()
        elif hook == "after_training_iteration":
            labels = torch.tensor(self.classes, device=self.device)[template.mb_y]
            self.mbatch, self.loss = [template.mb_x, labels, template.mb_task_id], template.loss.detach()[0]
            self.mb_output = self._order_by_label(template.mb_output.detach())
        elif hook == "after_training_epoch":
            # Until the boundary there is no stored strategy, so a periodic evaluation scores the network.
            task = self.learner.strategy.task
            frozen_copy = cache(partial(task.frozen_copy, template.model))
            self._predict = lambda images: frozen_copy()(images)
        getattr(self, f"_{hook}")()

    def _order_by_label(self, scores: Tensor) -> Tensor:
        """Convert `scores`, (N, classes seen), to a column for each of the benchmark's labels."""
        label_count = max([*self._load_benchmark(self.experience).classes, int(self.mb_y.max())]) + 1  # type: ignore[operator]
        ordered = scores.new_full((len(scores), label_count), MASKED_LOGIT)
        ordered[:, self.classes] = scores.clamp(min=MASKED_LOGIT)
        return ordered

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        """Split the current experience into batches of normalized images."""
        images, labels = self._read_experience(self.experience)
        batches = zip(images.split(EVALUATION_BATCH_SIZE), labels.split(EVALUATION_BATCH_SIZE), strict=True)
        self.dataloader = [[normalize(x), y, torch.zeros_like(y)] for x, y in batches]

    def forward(self) -> Tensor:
        """Return the scores of the current evaluation batch, with a column for each label."""
        if self._predict is None:
            return self._order_by_label(torch.zeros(len(self.mb_y), 0, device=self.device))
        return self._order_by_label(infer(self._predict, denormalize(self.mb_x), self.hardware).float())

    def make_train_dataloader(self, **kwargs: Any) -> None:
        """Do nothing, since the trainer draws the batches."""

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        """Do nothing, since the strategy grows its own network."""


def _make_suite(strategy: Any, budget: Any, options: dict[str, Any], settings: dict[str, Any]) -> Suite:
    """Return a suite with `strategy` alone. Its data and tasks are placeholders for the benchmark's."""
    for key in settings.keys() - _SUITE_KEYS:
        raise make_unknown_name_error("setting", key, sorted({*_SUITE_KEYS, "eval_every"}))
    variant = {"strategy": strategy if isinstance(strategy, type) else str(strategy)} | options
    try:
        suite = Suite(
            data=None,
            tasks=[1],
            strategies=["chosen"],
            variants={"chosen": variant},
            budgets=budget,
            **settings,
        )
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from error
    if not isinstance(suite.budgets[0], int):
        raise InputError(f'budget is {budget!r}; as_avalanche expects a size in bytes, such as "8MiB"')
    suite._overridden = set(settings)
    return suite
