"""A suite's recipe, with the suite's overrides applied."""

from dataclasses import replace

from cilbench.networks.timm_models import is_timm_name
from cilbench.suites.schema import Suite
from cilbench.training.pretrained_recipes import adapt_recipe
from cilbench.training.recipes import RECIPES, Phase, Recipe
from cilbench.training.strategy import Strategy

RECIPE_KEYS = {
    "epochs",
    "steps",
    "milestones",
    "optimizer",
    "learning_rate",
    "weight_decay",
    "batch_size",
    "replay_batch_size",
    "augmentation",
    "frozen_views",
    "evaluation_interval",
}


def resolve_recipe(
    suite: Suite, strategy_class: type[Strategy], *, allows_flips: bool, backbone: str | None = None
) -> Recipe:
    """Return the recipe of `suite` for `strategy_class`. Its default flip needs `allows_flips`.

    `backbone` is the run's, by default the suite's. A timm backbone has fine-tuning optimizers and rates.
    """
    names, is_fine_tuned = _get_schedule_names(strategy_class), is_timm_name(backbone or suite.backbone)
    recipe = RECIPES[suite.recipe](*names)
    if is_fine_tuned:
        recipe = adapt_recipe(recipe.map_phases(lambda phase: phase.for_fine_tuning("adamw")), *names)
    recipe = recipe.map_phases(lambda phase: _override_phase(suite, phase, is_fine_tuned))
    if not allows_flips:
        recipe = recipe.without_flips()
    default_augmentation = tuple(
        name for name in recipe.augmentation if name not in suite.conflicting_augmentations
    )
    return replace(
        recipe,
        batch_size=suite.batch_size or recipe.batch_size,
        replay_batch_size=suite.replay_batch_size or recipe.replay_batch_size,
        evaluation_interval=suite.evaluation_interval or recipe.evaluation_interval,
        augmentation=default_augmentation if suite.augmentation is None else tuple(suite.augmentation),
        frozen_views=recipe.frozen_views if suite.frozen_views is None else suite.frozen_views,
    )


def _get_schedule_names(strategy_class: type[Strategy]) -> list[str]:
    """Return the strategy's name and its ancestors', so that a subclass inherits its parent's schedule."""
    return [vars(base)["name"] for base in strategy_class.__mro__ if "name" in vars(base)]


def _override_phase(suite: Suite, phase: Phase, is_fine_tuned: bool) -> Phase:
    if length := suite.epochs or suite.steps:
        phase = phase.with_length(length, "epochs" if suite.epochs else "steps")
    if suite.milestones is not None:
        phase = replace(phase, lr_schedule="milestones", milestones=tuple(suite.milestones))
    if suite.optimizer and is_fine_tuned:
        phase = phase if suite.optimizer == phase.optimizer else phase.for_fine_tuning(suite.optimizer)
    elif suite.optimizer:
        phase = phase.with_optimizer(suite.optimizer)
    if suite.weight_decay is not None:
        phase = replace(phase, weight_decay=suite.weight_decay)
    if rate := suite.learning_rate:
        phase = replace(phase, learning_rate=rate, muon_lr=phase.muon_lr * rate / phase.learning_rate)
    return phase
