"""Every built-in strategy adds the log prior to its logits once if the option is set, and otherwise never."""

import pytest
import torch
import torch.nn.functional as F

from cilbench.registry.discovery import get_builtin_strategies
from cilbench.registry.options import configure_strategy_class
from cilbench.training.batch import Batch
from cilbench.training.fit_spec import TrainerCallback
from tests.support.builtins import FROZEN_FEATURE_STRATEGIES, get_small_backbone, get_small_options
from tests.support.helpers import make_strategy_at_task
from tests.support.second_task import fill_memory_from_task

LOG_PRIOR = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
CONFIGS = [(name, {}) for name in get_builtin_strategies()] + [("replay", {"exits": "imitation"})]
# Equal class weights keep FOSTER's logits unscaled.
FIXED_OPTIONS = {"foster": {"boosting_beta": 0, "compression_beta": 0}}
TRAINED_ON_FIRST_TASK_ONLY = [*FROZEN_FEATURE_STRATEGIES, "aper"]


class StopTrainingError(Exception):
    pass


def record_first_step(name, options, log_prior, monkeypatch):
    """Return the logits of each cross-entropy in the last task's first step, and that step's loss."""
    strategy_class = configure_strategy_class(get_builtin_strategies()[name], options)
    options = options | FIXED_OPTIONS.get(name, {}) | get_small_options(name)
    task_count = 1 if name in TRAINED_ON_FIRST_TASK_ONLY else 2
    strategy, task = make_strategy_at_task(
        strategy_class, task_count, get_small_backbone(name), options=options, size=4 // task_count, side=8
    )
    if task.index:
        fill_memory_from_task(strategy, task)
    all_logits, losses, cross_entropy = [], [], F.cross_entropy

    def record_logits(logits, *arguments, **keywords):
        all_logits.append(logits.detach())
        return cross_entropy(logits, *arguments, **keywords)

    class StopAfterFirstStep(TrainerCallback):
        def on_log(self, values, step, phase_fraction):
            losses.append(values["loss"])
            raise StopTrainingError

    task.trainer.callbacks.append(StopAfterFirstStep())
    with monkeypatch.context() as patch, pytest.raises(StopTrainingError):
        patch.setattr(F, "cross_entropy", record_logits)
        patch.setattr(Batch, "log_prior", log_prior)
        strategy.train(task)
        strategy.refresh(task)
    return all_logits, losses[0]


@pytest.mark.parametrize(("name", "options"), CONFIGS, ids=str)
def test_the_log_prior_is_added_once_if_the_option_is_set(name, options, monkeypatch):
    def record(logit_adjustment, log_prior):
        return record_first_step(
            name, options | {"logit_adjustment": logit_adjustment}, log_prior, monkeypatch
        )

    plain_logits, plain_loss = record(True, torch.zeros(4))
    assert record(False, LOG_PRIOR)[1] == record(False, torch.zeros(4))[1]
    logits, loss = record(True, LOG_PRIOR)
    assert loss != plain_loss
    offsets = [adjusted - plain for adjusted, plain in zip(logits, plain_logits, strict=True)]
    offsets = [offset for offset in offsets if offset.any()]
    assert offsets
    for offset in offsets:
        torch.testing.assert_close(offset, LOG_PRIOR[-offset.shape[1] :].expand_as(offset))


def test_only_balanced_replay_and_our_own_designs_adjust_by_default():
    names = {name for name, strategy in get_builtin_strategies().items() if strategy.logit_adjustment}
    assert names == {"balanced-replay", "auto", "pnc", "routed"}
