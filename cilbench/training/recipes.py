"""Recipes: the optimizer, schedule, batches and augmentation that all strategies of a table share."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Augmentation = Literal[
    "crop",
    "mirrored-crop",
    "resized-crop",
    "flip",
    "brightness",
    "colour",
    "cutout",
    "autoaugment",
    "mixup",
    "cutmix",
]
OptimizerName = Literal["sgd", "muon", "adam", "adamw"]
LengthUnit = Literal["epochs", "steps"]
WARM_UP_FRACTION = 0.05
SGD_LEARNING_RATE, MUON_LEARNING_RATE, ADAM_LEARNING_RATE = 0.1, 0.02, 1e-3
_FINE_TUNING_FACTORS = {"sgd": 0.01, "muon": 0.01, "adam": 0.1, "adamw": 0.1}

_RECORDED_NAMES = {
    "lr_schedule": "decay",
    "muon_lr": "muon_rate",
    "initial_phase": "first",
    "incremental_phase": "later",
    "drop_last": "full_batches",
}
# A record omits these values, so that runs keep the identity that they had before the fields existed.
# Its `muon_rate` tells Muon from SGD.
_UNRECORDED_VALUES = [
    ("name", "fast"),
    ("name", "paper"),
    ("name", "online"),
    ("optimizer", "sgd"),
    ("optimizer", "muon"),
    ("replay_fraction", 0),
    ("replay_batch_size", 0),
    ("evaluation_interval", 0),
]


@dataclass(frozen=True, kw_only=True)
class Phase:
    """The schedule of one call of `task.fit`, which is `length` epochs or steps long."""

    length: int
    unit: LengthUnit
    lr_schedule: Literal["milestones", "cosine", "quarter-cosine", "linear"]
    weight_decay: float
    milestones: tuple[float, ...] = ()
    """The epochs or steps at which the learning rate falls tenfold."""
    optimizer: OptimizerName = "sgd"
    """With "muon", convolutions train with Muon at `muon_lr`, and the rest with Nesterov momentum."""
    learning_rate: float = SGD_LEARNING_RATE
    muon_lr: float = 0.0

    def compute_lr_factors(self, step_count: int, steps_per_epoch: int) -> list[float]:
        """Return the multiplier of the learning rates at each of the phase's `step_count` steps."""
        steps = range(step_count)
        if self.lr_schedule == "linear":
            warm_up_steps, decay_steps = WARM_UP_FRACTION * step_count, (1 - WARM_UP_FRACTION) * step_count
            return [min(1.0, (step + 1) / warm_up_steps, (step_count - step) / decay_steps) for step in steps]
        positions = steps if self.unit == "steps" else [step // steps_per_epoch for step in steps]
        if self.lr_schedule == "cosine":
            return [(1 + math.cos(math.pi * position / self.length)) / 2 for position in positions]
        if self.lr_schedule == "quarter-cosine":  # CODA-Prompt's, which stops just short of zero.
            return [math.cos(0.495 * math.pi * position / max(self.length - 1, 1)) for position in positions]
        return [0.1 ** sum(position >= milestone for milestone in self.milestones) for position in positions]

    def with_length(self, length: int, unit: LengthUnit) -> "Phase":
        """Return this phase with `length` epochs or steps, and its milestones scaled in proportion."""
        milestones = tuple(milestone * length / self.length for milestone in self.milestones)
        return replace(self, length=length, unit=unit, milestones=milestones)

    def with_optimizer(self, optimizer: OptimizerName) -> "Phase":
        """Return this phase with `optimizer` at its default learning rates."""
        return replace(
            self,
            optimizer=optimizer,
            learning_rate=ADAM_LEARNING_RATE if optimizer in ("adam", "adamw") else SGD_LEARNING_RATE,
            muon_lr=MUON_LEARNING_RATE if optimizer == "muon" else 0.0,
        )

    def for_fine_tuning(self, optimizer: OptimizerName) -> "Phase":
        """Return this phase with `optimizer` at learning rates that preserve pretrained weights."""
        return self.with_optimizer(optimizer).scaled(rate=_FINE_TUNING_FACTORS[optimizer])

    def scaled(self, length: float = 1.0, rate: float = 1.0) -> "Phase":
        """Return this phase with its length multiplied by `length` and its learning rates by `rate`."""
        phase = self.with_length(max(round(self.length * length), 1), self.unit)
        return replace(phase, learning_rate=self.learning_rate * rate, muon_lr=self.muon_lr * rate)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How every task of a run is trained."""

    name: Literal["fast", "paper", "online"]
    initial_phase: Phase
    incremental_phase: Phase
    batch_size: int
    augmentation: tuple[Augmentation, ...]
    drop_last: bool = False
    """Drop each epoch's last partial batch, so that every step costs the same."""
    replay_fraction: float = 0.0
    """The part of each batch that is drawn from exemplars, if shuffling would give them less."""
    replay_batch_size: int = 0
    """If positive, each batch has this many exemplars in addition to `batch_size` new images."""
    frozen_views: int = 0
    """If positive, frozen branches run once on this many fixed views of each image."""
    evaluation_interval: int = 0
    """In an online stream, the number of training images between two anytime evaluations."""

    def get_phase(self, task_index: int) -> Phase:
        """Return the schedule of the task numbered `task_index` from 0."""
        return self.incremental_phase if task_index else self.initial_phase

    def map_phases(self, change: Callable[[Phase], Phase]) -> "Recipe":
        """Return this recipe with `change` applied to both its phases."""
        return replace(
            self, initial_phase=change(self.initial_phase), incremental_phase=change(self.incremental_phase)
        )

    def without_flips(self) -> "Recipe":
        """Return this recipe for data whose classes change under a horizontal flip."""
        return replace(self, augmentation=tuple(name for name in self.augmentation if name != "flip"))

    def to_record(self) -> dict[str, Any]:
        """Return the JSON value of a record's `recipe` field."""
        return asdict(self, dict_factory=_make_recorded_fields)


def _make_recorded_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        _RECORDED_NAMES.get(name, name): list(value) if isinstance(value, tuple) else value
        for name, value in fields
        if (name, value) not in _UNRECORDED_VALUES
    }


def _make_step_phase(epochs: int, milestones: tuple[int, ...], weight_decay: float = 2e-4) -> Phase:
    return Phase(
        length=epochs,
        unit="epochs",
        lr_schedule="milestones",
        weight_decay=weight_decay,
        milestones=milestones,
    )


def _make_cosine_phase(epochs: int, weight_decay: float = 5e-4) -> Phase:
    return Phase(length=epochs, unit="epochs", lr_schedule="cosine", weight_decay=weight_decay)


_INITIAL_PHASE = _make_step_phase(200, (60, 120, 170), weight_decay=5e-4)
# The initial and the incremental phase of each method in the code of Zhou et al. (2023).
_PAPER_PHASES = {
    "finetune": (_make_cosine_phase(200), _make_step_phase(80, (40, 70))),
    "replay": (_INITIAL_PHASE, _make_step_phase(70, (30, 50))),
    "icarl": (_INITIAL_PHASE, _make_step_phase(170, (80, 120))),
    "der": (_INITIAL_PHASE, _make_step_phase(170, (80, 120, 150))),
    "der-pruned": (_INITIAL_PHASE, _make_step_phase(170, (80, 120, 150))),
    "memo": (_make_cosine_phase(200), _make_cosine_phase(170, weight_decay=2e-4)),
    "lwf": (replace(_INITIAL_PHASE, milestones=(60, 120, 160)), _make_step_phase(250, (60, 120, 180, 220))),
    "ewc": (_INITIAL_PHASE, _make_step_phase(180, (70, 120, 150))),
    "wa": (_INITIAL_PHASE, _make_step_phase(170, (60, 100, 140))),
    "bic": (_make_step_phase(170, (60, 100, 140)),) * 2,
    "podnet": (_make_cosine_phase(160),) * 2,
    "foster": (_make_cosine_phase(200), _make_cosine_phase(170)),
}


def make_paper_recipe(*strategy_names: str) -> Recipe:
    """Return the recipe of Zhou et al. (2023) for the first of `strategy_names` that it has, or iCaRL's."""
    listed_name = next((name for name in strategy_names if name in _PAPER_PHASES), "icarl")
    initial_phase, incremental_phase = _PAPER_PHASES[listed_name]
    return Recipe(
        name="paper",
        initial_phase=initial_phase,
        incremental_phase=incremental_phase,
        batch_size=128,
        augmentation=("crop", "flip", "brightness"),
    )


def make_fast_recipe(*strategy_names: str) -> Recipe:
    """Return the short recipe, whose fixed step count gives a larger replay buffer no extra compute."""
    phase = Phase(length=600, unit="steps", lr_schedule="linear", weight_decay=5e-4).with_optimizer("muon")
    return Recipe(
        name="fast",
        initial_phase=phase,
        incremental_phase=phase,
        batch_size=128,
        augmentation=("mirrored-crop", "flip", "colour", "cutout"),
        drop_last=True,
        replay_fraction=0.5,
        frozen_views=2,
    )


def make_online_recipe(*strategy_names: str) -> Recipe:
    """Return the recipe of online streams. Its schedule is for `task.fit`: `task.step` has one rate."""
    phase = Phase(length=1000, unit="steps", lr_schedule="cosine", weight_decay=0.0)
    return Recipe(
        name="online",
        initial_phase=phase,
        incremental_phase=phase,
        batch_size=10,
        augmentation=("mirrored-crop", "flip"),
        replay_batch_size=10,
        evaluation_interval=1000,
    )


RECIPES = {"fast": make_fast_recipe, "paper": make_paper_recipe, "online": make_online_recipe}
