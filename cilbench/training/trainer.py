"""The trainer: one training step for every device, and the loop around it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from cilbench.errors import format_source_location
from cilbench.networks.compilation import compile_layers
from cilbench.runtime.cuda_graph import GraphedStep
from cilbench.runtime.cuda_streams import get_cuda_generator
from cilbench.runtime.device import Hardware
from cilbench.training.augmentation import HOST_AUGMENTATIONS
from cilbench.training.batch import Batch
from cilbench.training.context import RunContext
from cilbench.training.fit_spec import FitSpec, TrainerCallback
from cilbench.training.frozen import FrozenBranchCache
from cilbench.training.metrics import TrainingMetrics
from cilbench.training.optimizers import LearningRateTable, make_optimizer
from cilbench.training.sampler import BatchSampler
from cilbench.training.step_log import StepLog

# Compiling takes seconds for each shape of a layer, which only long phases can repay.
MIN_COMPILED_STEPS = 3000
_NO_GRADIENT = (
    "returned a loss with no gradient for any trained parameter, so nothing would learn. "
    "Check for detach(), item(), no_grad() or a frozen copy between the network and the result"
)


@dataclass(frozen=True, kw_only=True)
class FitState:
    """The objects of the phase in progress. Whatever changes from step to step is a device tensor."""

    spec: FitSpec
    callbacks: Sequence[TrainerCallback]
    sampler: BatchSampler
    optimizer: torch.optim.Optimizer
    learning_rates: LearningRateTable
    step_log: StepLog
    step_index: Tensor


class Trainer:
    """Trains the phases of the task numbered `task_index` from 0, and counts their cost in `metrics`.

    With `supports_cuda_graph`, the losses must do the same device work for every batch of one size.
    """

    def __init__(
        self,
        *,
        context: RunContext,
        task_index: int,
        callbacks: Sequence[TrainerCallback] = (),
        supports_cuda_graph: bool = False,
    ) -> None:
        self.context, self.task_index, self.callbacks = context, task_index, list(callbacks)
        self.supports_cuda_graph = supports_cuda_graph
        self.metrics = TrainingMetrics()
        self.phase_count = 0
        self.has_read_log_prior = False
        self._step_log: StepLog | None = None
        self.frozen_branches = FrozenBranchCache(context, self.metrics.mac_counter)

    def fit(self, spec: FitSpec) -> None:
        """Train the phase `spec`, after each callback has had the chance to alter it."""
        for callback in self.callbacks:
            spec = callback.on_fit_start(spec)
        self.phase_count += 1
        with self.metrics.time_training():
            self.run_phase(spec)

    def run_phase(self, spec: FitSpec) -> None:
        """Set up the sampler and the optimizer for `spec`, and run all its steps."""
        with ExitStack() as stack:
            nn.ModuleList([spec.network, *spec.extra_modules]).train()
            if stack.enter_context(self.frozen_branches.substitute(spec)):
                spec = replace(spec, callbacks=[*spec.callbacks, self.frozen_branches])
            state = self._make_state(spec)
            stack.callback(state.optimizer.zero_grad)
            stack.callback(setattr, self, "_step_log", self._step_log)
            self._step_log = state.step_log
            self.run_steps(state)
        self.has_read_log_prior |= state.sampler.has_read_log_prior

    def _make_state(self, spec: FitSpec) -> FitState:
        hardware = self.context.hardware
        sampler = BatchSampler(spec, self.context.recipe)
        optimizer = _make_checked_optimizer(spec, hardware)
        factors = spec.phase.compute_lr_factors(sampler.step_count, sampler.steps_per_epoch)
        return FitState(
            spec=spec,
            callbacks=[*self.callbacks, *spec.callbacks],
            sampler=sampler,
            optimizer=optimizer,
            learning_rates=LearningRateTable(optimizer, factors, hardware.device),
            step_log=StepLog(sampler.step_count, self.task_index, hardware.device),
            step_index=torch.zeros(1, dtype=torch.long, device=hardware.device),
        )

    def run_steps(self, state: FitState) -> None:
        """Call `train_step` for every step of the phase, through CUDA graphs where that is safe."""
        hardware, sampler = self.context.hardware, state.sampler
        train_step = partial(self.train_step, state)
        uses_graph = hardware.cuda_graphs and self.is_capturable(state)
        graphed_step = GraphedStep(partial(self.train_step_for_graph, state))
        with graphed_step if uses_graph else nullcontext(train_step) as run_step:
            for step in range(sampler.step_count):
                batch_size = sampler.prepare_step(step, get_cuda_generator())
                if step:
                    run_step(batch_size)
                else:
                    with hardware.autotune():
                        train_step(batch_size, self.count_phase_macs(state))
                self.end_step(state, step + 1)

    def is_capturable(self, state: FitState) -> bool:
        """Return whether every part of the step may be replayed without running its Python code."""
        return (
            self.supports_cuda_graph
            and state.learning_rates.is_on_device
            and HOST_AUGMENTATIONS.isdisjoint(state.sampler.augmentation)
            and all(callback.supports_cuda_graph for callback in state.callbacks)
        )

    def count_phase_macs(self, state: FitState) -> AbstractContextManager[None]:
        """Return a context that counts the first step's passes, scaled to the whole phase."""
        sampler = state.sampler
        return self.metrics.mac_counter.count(sampler.count_sampled_images() / sampler.batch_sizes[0])

    def train_step(
        self, state: FitState, batch_size: int, pass_context: AbstractContextManager[None] | None = None
    ) -> None:
        """Draw a batch of `batch_size` images and update the parameters, reading nothing from the device.

        The forward and backward passes run inside `pass_context`.
        """
        batch = state.sampler.draw_batch(batch_size)
        state.optimizer.zero_grad()
        with pass_context or nullcontext():
            loss = self.compute_loss(state, batch)
            loss.backward()
        self.update_parameters(state, loss)

    def train_step_for_graph(self, state: FitState, batch_size: int) -> None:
        """Call `train_step`, with compiled layers if `batch_size` is the full size in a long phase."""
        sampler, modules = state.sampler, [state.spec.network, *state.spec.extra_modules]
        is_frequent = sampler.step_count >= MIN_COMPILED_STEPS and batch_size == sampler.batch_sizes[0]
        is_compiled = self.context.hardware.compiles_layers and is_frequent
        with compile_layers(modules) if is_compiled else nullcontext():
            self.train_step(state, batch_size)

    def compute_loss(self, state: FitState, batch: Batch) -> Tensor:
        """Return the scalar loss of `batch`, computed in the run's precision."""
        for callback in state.callbacks:
            callback.on_batch_start(batch)
        spec = state.spec
        if spec.transform_batch and not isinstance(batch := spec.transform_batch(batch), Batch):
            raise TypeError(
                f"transform_batch must return a Batch, not {type(batch).__name__}"
                f"{format_source_location(spec.transform_batch)}"
            )
        with self.context.hardware.autocast():
            loss = spec.loss(batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise _make_loss_error(spec, f"must return one number, as a tensor; found {found}")
        if not loss.requires_grad:
            raise _make_loss_error(spec, _NO_GRADIENT)
        return loss

    def update_parameters(self, state: FitState, loss: Tensor) -> None:
        """Apply the gradients at the current step's learning rate, and log `loss`."""
        if all(
            parameter.grad is None for group in state.optimizer.param_groups for parameter in group["params"]
        ):
            raise _make_loss_error(state.spec, _NO_GRADIENT)
        for callback in state.callbacks:
            callback.after_backward()
        state.learning_rates.set_rates(state.step_index)
        state.optimizer.step()
        state.step_log.add_loss(loss, state.step_index)
        state.step_index.add_(1)

    def end_step(self, state: FitState, completed_steps: int) -> None:
        """Do the host's bookkeeping after the phase's first `completed_steps` steps."""
        self.metrics.steps += 1
        for callback in state.callbacks:
            callback.on_step_end()
        if state.step_log.is_due(completed_steps):
            values = state.step_log.read(completed_steps)
            self.update_peak_memory()
            self._report(values, state.callbacks, completed_steps / state.sampler.step_count)

    def log(self, name: str, value: Tensor | float) -> None:
        """Record the scalar `value`. During a phase it stays on the device until the next read-back."""
        if self._step_log:
            self._step_log.add_value(name, value)
        else:
            self._report({name: float(value)}, self.callbacks, 0.0)

    def _report(
        self, values: dict[str, float], callbacks: Sequence[TrainerCallback], phase_fraction: float
    ) -> None:
        self.metrics.add_log_values(values)
        for callback in callbacks:
            callback.on_log(values, self.metrics.steps, phase_fraction)

    def update_peak_memory(self) -> None:
        """Raise `metrics.peak_memory_bytes` to the memory that is in use now."""
        usage = self.context.hardware.get_memory_usage()
        self.metrics.peak_memory_bytes = max(self.metrics.peak_memory_bytes, usage)


def _make_checked_optimizer(spec: FitSpec, hardware: Hardware) -> torch.optim.Optimizer:
    candidates = [*nn.ModuleList([spec.network, *spec.extra_modules]).parameters(), *spec.extra_parameters]
    parameters = [parameter for parameter in dict.fromkeys(candidates) if parameter.requires_grad]
    if not parameters:
        raise _make_loss_error(
            spec, "has nothing to train: no parameter given to task.fit requires a gradient"
        )
    if spec.configure_optimizer is None:
        return make_optimizer(parameters, spec.phase, hardware)
    optimizer = spec.configure_optimizer(parameters, spec.phase)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"configure_optimizer must return a torch optimizer, not {type(optimizer).__name__}"
            f"{format_source_location(spec.configure_optimizer)}"
        )
    return optimizer


def _make_loss_error(spec: FitSpec, problem: str) -> TypeError:
    name = getattr(spec.loss, "__qualname__", "the loss")
    return TypeError(f"{name} {problem}{format_source_location(spec.loss)}")


class NoOpTrainer(Trainer):
    """Takes no steps, for a dry run that needs only the sizes."""

    def run_phase(self, spec: FitSpec) -> None:
        """Do nothing."""
