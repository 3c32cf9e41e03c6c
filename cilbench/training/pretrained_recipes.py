"""The recipes of the methods that tune a pretrained transformer.

Prompts, adapters and whole networks need learning rates that differ by orders of magnitude, so no single
rate suits them all.
"""

from dataclasses import dataclass, replace

from cilbench.training.recipes import Augmentation, Phase, Recipe

WEIGHT_DECAY = 5e-4


@dataclass(frozen=True, kw_only=True)
class _Method:
    """A method's published settings, and Adam's learning rate for it under the `fast` recipe."""

    phase: Phase
    batch_size: int
    augmentation: tuple[Augmentation, ...] = ("resized-crop", "flip")
    fast_learning_rate: float


def _make_sgd_phase(learning_rate: float) -> Phase:
    return Phase(
        length=20, unit="epochs", lr_schedule="cosine", weight_decay=WEIGHT_DECAY, learning_rate=learning_rate
    )


def _make_adam_phase(learning_rate: float) -> Phase:
    return Phase(
        length=5,
        unit="epochs",
        lr_schedule="milestones",
        weight_decay=0.0,
        optimizer="adam",
        learning_rate=learning_rate,
    )


_FIRST_TASK_TUNING = _Method(phase=_make_sgd_phase(0.01), batch_size=48, fast_learning_rate=3e-3)
# The published settings are those of the authors' code, or of LAMDA-PILOT for l2p and dualprompt.
_METHODS = {
    "aper": _FIRST_TASK_TUNING,
    "ranpac": _FIRST_TASK_TUNING,
    "ease": _Method(phase=_make_sgd_phase(0.025), batch_size=48, fast_learning_rate=3e-3),
    "slca": _Method(
        phase=replace(_make_sgd_phase(0.01), lr_schedule="milestones", milestones=(18,)),
        batch_size=128,
        augmentation=("resized-crop", "flip", "brightness"),
        fast_learning_rate=1e-2,
    ),
    "l2p": _Method(phase=_make_adam_phase(0.001875), batch_size=16, fast_learning_rate=1e-2),
    "dualprompt": _Method(phase=_make_adam_phase(0.001), batch_size=24, fast_learning_rate=1e-2),
    "coda-prompt": _Method(
        phase=replace(_make_adam_phase(0.001), length=20, lr_schedule="quarter-cosine"),
        batch_size=128,
        fast_learning_rate=1e-2,
    ),
}


def adapt_recipe(recipe: Recipe, *strategy_names: str) -> Recipe:
    """Return `recipe` for the first of `strategy_names` that tunes a transformer, or else unchanged.

    The `paper` recipe becomes the method's published one. The `fast` recipe keeps its length, schedule,
    batches and augmentation, and gets Adam at the method's learning rate, without weight decay.
    """
    method = next((_METHODS[name] for name in strategy_names if name in _METHODS), None)
    if method is None:
        return recipe
    if recipe.name == "paper":
        recipe = replace(recipe, batch_size=method.batch_size, augmentation=method.augmentation)
        return recipe.map_phases(lambda _: method.phase)
    return recipe.map_phases(
        lambda phase: replace(
            phase.with_optimizer("adam"), learning_rate=method.fast_learning_rate, weight_decay=0.0
        )
    )
