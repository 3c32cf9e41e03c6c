"""Which Avalanche plugins cannot take effect here, and what to use instead."""

from typing import Any

from cilbench.quiet import suppress_avalanche_warnings

with suppress_avalanche_warnings():
    from avalanche.core import SupervisedPlugin
    from avalanche.training.plugins import RARPlugin

_REASONS = {
    ("BiCPlugin",): "it corrects logits in an evaluation hook; use the strategy `bic`",
    ("CoPEPlugin",): "it classifies in an evaluation hook; keep its prototypes in a strategy's `predict`",
    ("GDumbPlugin",): "it replaces the model and the data set; use the strategy `gdumb`",
    ("SynapticIntelligencePlugin",): (
        "its snapshots are views of the live weights, so on a CPU every importance is 0; use `EWCPlugin`, "
        "`MASPlugin` or `RWalkPlugin`"
    ),
    ("LRSchedulerPlugin",): "the recipe sets the rate at every step; set `learning_rate` or `milestones`",
    ("EarlyStoppingPlugin",): "nothing is evaluated during training; set `epochs` or `steps`",
    ("FromScratchTrainingPlugin",): "it resets the recipe's optimizer; make a new network in `before_task`",
    ("GenerativeReplayPlugin", "TrainGeneratorAfterExpPlugin"): (
        "its generator would train outside the step and MAC counts; keep a generator in your strategy, and "
        "train it with `task.fit`"
    ),
    ("FeatureDistillationPlugin", "LFLPlugin"): (
        "it needs one of Avalanche's model classes; distill `network.features` in your strategy's `loss`"
    ),
    ("CurrentDataNCMUpdate", "MemoryNCMUpdate", "NCMOracle"): (
        "it needs a model with Avalanche's `NCMClassifier`; set the option `classifier` to `nearest-mean`"
    ),
    ("CurrentDataFeCAMUpdate", "MemoryFeCAMUpdate", "FeCAMOracle"): (
        "it needs a model with Avalanche's `FeCAMClassifier`; keep class statistics in `after_task`, and "
        "use them in `predict`"
    ),
    ("PackNetPlugin",): "it needs Avalanche's `PackNetModel`, and task labels at test time; use `der-pruned`",
    (
        "ICaRLLossPlugin",
        "MaskedCrossEntropy",
    ): "it acts only as a criterion; write it as your strategy's `loss`",
    ("Clock",): "the trainer has its own; remove it",
    ("EvaluationPlugin", "BaseLogger"): "the harness evaluates; use `--log`, or `cilbench.as_avalanche`",
}
UNSUPPORTED_PLUGINS = {name: reason for names, reason in _REASONS.items() for name in names}
"""For the name of each stock class that is refused with its subclasses: the reason, and the alternative."""


def check_plugin(plugin: Any) -> None:
    """Raise TypeError unless `plugin` is an Avalanche plugin that takes effect here."""
    name = type(plugin).__name__
    for base in type(plugin).__mro__:
        if base.__module__.startswith("avalanche.") and base.__name__ in UNSUPPORTED_PLUGINS:
            raise TypeError(f"{name} is not supported: {UNSUPPORTED_PLUGINS[base.__name__]}")
    if isinstance(plugin, RARPlugin) and plugin.use_adversarial_replay:
        raise TypeError(
            f"{name} is not supported with use_adversarial_replay=True: torch.fx cannot trace the network; "
            "pass use_adversarial_replay=False"
        )
    if not isinstance(plugin, SupervisedPlugin):
        raise TypeError(f"make_plugins returned {plugin!r}; expected instances of SupervisedPlugin")
    for hook in dir(SupervisedPlugin):
        if "_eval" in hook and getattr(type(plugin), hook) is not getattr(SupervisedPlugin, hook):
            raise TypeError(
                f"{name} overrides {hook}, which is never called; move that code to your strategy's predict"
            )
