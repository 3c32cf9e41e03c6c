"""The trainer's step inside Avalanche's template, for stock plugins."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn

from cilbench.quiet import hide_avalanche_deprecations, suppress_avalanche_warnings
from cilbench.training.augmentation import denormalize
from cilbench.training.avalanche.plugin_state import Samples, pack_plugins, unpack_plugins
from cilbench.training.batch import Batch
from cilbench.training.trainer import FitState, Trainer

with suppress_avalanche_warnings():
    from avalanche.benchmarks.scenarios import CLExperience
    from avalanche.logging import BaseLogger
    from avalanche.training import plugins as stock
    from avalanche.training.templates import SupervisedTemplate

GSS_REPLAY_BATCH_SIZE = 32


class AvalanchePluginTrainer(Trainer):
    """Runs the task's first phase under the plugins from `get_plugins`.

    They see `images`, uint8 (N, channels, height, width), and `labels`, (N,), as the experience.
    """

    def __init__(
        self, *, get_plugins: Callable[[], list[Any]], images: Tensor, labels: Tensor, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.get_plugins, self.images, self.labels = get_plugins, images, labels

    def run_steps(self, state: FitState) -> None:
        """Run the first phase eagerly, since a CUDA graph would skip the plugins' Python code."""
        plugins = self.get_plugins()
        if self.phase_count > 1 or not plugins:
            return super().run_steps(state)
        min_gss_size = self.context.recipe.batch_size + GSS_REPLAY_BATCH_SIZE
        for plugin in plugins:
            if isinstance(plugin, stock.GSS_greedyPlugin) and plugin.mem_size < min_gss_size:
                raise ValueError(
                    f"GSS_greedyPlugin has mem_size={plugin.mem_size}; expected at least batch_size + "
                    f"{GSS_REPLAY_BATCH_SIZE}, the size of its batches"
                )
        # The experience has no benchmark behind it, through which to reach other tasks' data.
        experience = CLExperience(self.task_index, None)
        experience.dataset = Samples(self.images.cpu(), self.labels.cpu()).to_avalanche()
        unpack_plugins(plugins)
        template = _PluginTemplate(trainer=self, state=state)
        with (
            hide_avalanche_deprecations(),
            template.mac_counting,
            _use_contiguous_weights(state.spec.network, plugins),
        ):
            template.train(experience, eval_streams=[])
        pack_plugins(plugins)


@contextmanager
def _use_contiguous_weights(network: nn.Module, plugins: Sequence[Any]) -> Iterator[None]:
    """Leave the channels-last format if a plugin flattens gradients with `view`, which rejects it."""
    needs_contiguous = any(isinstance(each, stock.AGEMPlugin | stock.GSS_greedyPlugin) for each in plugins)
    weights = [weight for weight in network.parameters() if needs_contiguous and weight.dim() == 4]
    weights = [weight for weight in weights if not weight.is_contiguous()]
    for weight in weights:
        weight.data = weight.data.contiguous()
    yield
    for weight in weights:
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)


class _PluginTemplate(SupervisedTemplate):
    """Calls the parts of the trainer's step between Avalanche's hooks."""

    dataloader: Iterable[Batch]

    def __init__(self, *, trainer: AvalanchePluginTrainer, state: FitState) -> None:
        self.trainer, self.state, self.completed_steps = trainer, state, 0
        self.mac_counting = ExitStack()
        self.own_loader = _EpochLoader(self, None)
        super().__init__(
            model=state.spec.network,
            optimizer=state.optimizer,
            train_mb_size=trainer.context.recipe.batch_size,
            eval_mb_size=trainer.context.recipe.batch_size,
            train_epochs=-(-state.sampler.step_count // state.sampler.steps_per_epoch),
            device=trainer.context.hardware.device,
            plugins=trainer.get_plugins(),
            evaluator=stock.EvaluationPlugin(loggers=[BaseLogger()]),  # Avalanche warns without a logger.
        )
        self.clock.train_exp_counter = trainer.task_index

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        self.adapted_dataset = self.experience.dataset

    def make_train_dataloader(self, **kwargs: Any) -> None:
        self.dataloader = self.own_loader

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        """Strategies grow their own networks, and each phase has a new optimizer."""

    def _before_training_exp(self, **kwargs: Any) -> None:
        super()._before_training_exp(**kwargs)
        if self.model is not self.state.spec.network or self.adapted_dataset is not self.experience.dataset:
            raise TypeError(
                "a plugin replaced the model or the data set; do that in a strategy's hooks instead"
            )
        if self.dataloader is not self.own_loader:
            if len(self.state.spec.labels) != len(self.trainer.labels):
                raise TypeError(
                    "a plugin's loader would omit the replay buffer; subclass Strategy, which has none"
                )
            self.dataloader = _EpochLoader(self, chain.from_iterable(repeat(self.dataloader)))

    def _unpack_minibatch(self) -> None:
        if self.completed_steps == 0:
            self.mac_counting.enter_context(self.trainer.count_phase_macs(self.state))
        self.batch: Batch = self.mbatch
        # Plugins may replace the parts of this list, and read the third as task labels.
        self.mbatch: Any = [self.batch.images, self.batch.labels, torch.zeros_like(self.batch.labels)]

    def forward(self) -> Tensor | None:
        network, outputs = self.state.spec.network, []
        last_layer = getattr(network, "head", network)
        batch = replace(self.batch, images=self.mb_x, labels=self.mb_y)
        with last_layer.register_forward_hook(lambda module, inputs, logits: outputs.append(logits)):
            self.strategy_loss = self.trainer.compute_loss(self.state, batch)
        return outputs[0] if outputs else None

    def criterion(self) -> Tensor:
        return self.strategy_loss

    def optimizer_step(self) -> None:
        self.mac_counting.close()
        self.trainer.update_parameters(self.state, self.loss)
        self.completed_steps += 1
        self.trainer.end_step(self.state, self.completed_steps)


class _EpochLoader:
    """One epoch of the recipe's length for each iteration, from `plugin_batches` or else the sampler."""

    def __init__(self, template: _PluginTemplate, plugin_batches: Iterator[Any] | None) -> None:
        self.template, self.sampler, self.plugin_batches = template, template.state.sampler, plugin_batches
        if plugin_batches is not None and template.trainer.context.scenario.name == "domain-incremental":
            raise TypeError(
                "a plugin replaces the data loader in a domain-incremental scenario, where labels do not "
                "tell its exemplars from new images; expected self.memory, as in a subclass of Replay"
            )

    def __len__(self) -> int:
        return self.sampler.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        sampler, device, first_step = self.sampler, self.template.device, self.template.completed_steps
        context = self.template.trainer.context
        for step in range(first_step, min(first_step + len(self), sampler.step_count)):
            if self.plugin_batches is None:
                yield sampler.draw_batch(sampler.prepare_step(step))
            else:
                inputs, labels, *_ = next(self.plugin_batches)
                if context.is_dry_run:  # After one step, GSS has stored too few samples for a larger batch.
                    inputs, labels = inputs[: context.recipe.batch_size], labels[: context.recipe.batch_size]
                raw_images = denormalize(inputs.to(device))
                yield sampler.make_batch(raw_images, labels.to(device), None, {})  # type: ignore[arg-type]
