"""A suite's scenario at planning time: the strategies that support it, and the size of its tasks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cilbench.budgets.rules import Rule
from cilbench.data.images import Label
from cilbench.data.splits import MAX_CLASSES
from cilbench.data.stream import Domain, LongTail
from cilbench.errors import InputError, format_names
from cilbench.registry import discovery
from cilbench.registry.options import get_host_class
from cilbench.suites.schema import Suite
from cilbench.training.strategy import Strategy, is_user_defined


def get_supported_scenarios(strategy_class: type[Strategy]) -> Sequence[str]:
    """Return the scenarios that `strategy_class` declares. A subclass may have changed the method."""
    declared = vars(strategy_class).get("scenarios", Strategy.scenarios)
    return [declared] if isinstance(declared, str) else declared


def check_scenario_support(suite: Suite, strategy_classes: Sequence[type[Strategy]]) -> None:
    """Raise InputError, with their names, if any of `strategy_classes` lacks the scenario of `suite`."""
    refused = [cls for cls in strategy_classes if suite.scenario not in get_supported_scenarios(cls)]
    if not refused:
        return
    names = dict.fromkeys(_describe_strategy(cls) for cls in refused)
    supported = [
        name
        for name, cls in discovery.get_builtin_strategies().items()
        if suite.scenario in get_supported_scenarios(cls)
    ]
    hint = (
        f' Your own class supports it if its body has scenarios = ("{suite.scenario}",)'
        if any(map(is_user_defined, refused))
        else ""
    )
    raise InputError(
        f'scenario = "{suite.scenario}" is not supported by {", ".join(names)}. The built-in strategies '
        f"that support it are {', '.join(sorted(supported))}.{hint}"
    )


def _describe_strategy(strategy_class: type[Strategy]) -> str:
    mixins = strategy_class.__bases__[:-1] if get_host_class(strategy_class) is not strategy_class else ()
    return " with ".join([strategy_class.name, *(mixin.__name__ for mixin in mixins)])


def adapt_rule(rule: Rule, suite: Suite) -> Rule:
    """Return `rule` for the scenario of `suite`.

    Equal quotas would leave most of the buffer empty where groups have fewer images than their quota.
    """
    return replace(rule, equal_quotas=False) if suite.has_domains or suite.imbalance_ratio > 1 else rule


def count_stream_images(
    suite: Suite, tasks: Sequence[Sequence[Label]], available: list[list[int]]
) -> list[list[int]]:
    """Return the number of training images of each class of each task of `suite`.

    Args:
        tasks: Each task's labels in the data set.
        available: The training images of each of those classes, without the validation images.
    """
    options = suite.get_stream_options(suite.dataset_info)
    if options.long_tail:
        return _count_long_tail_images(options.long_tail, available)
    if options.domains and (group_count := sum(map(len, tasks))) > MAX_CLASSES:
        raise InputError(f"classes times domains is {group_count:,}; the limit is {MAX_CLASSES:,}")
    if options.domains and options.domains[0].source_index is not None:
        return _count_domain_images(suite, tasks[0], options.domains)
    return available


def _count_long_tail_images(long_tail: LongTail, available: list[list[int]]) -> list[list[int]]:
    max_count, class_count = min(map(min, available)), sum(map(len, available))
    if class_count < 2:
        raise InputError(
            f"imbalance_ratio is {long_tail.ratio:g}, but the tasks have 1 class; expected 2 or more"
        )
    if long_tail.ratio > max_count:
        raise InputError(
            f"imbalance_ratio is {long_tail.ratio:g}, but a class has only {max_count:,} training images, so "
            f"the smallest class would keep none; expected a ratio of at most {max_count:,}"
        )
    counts = iter(long_tail.compute_counts(max_count, class_count))
    return [[next(counts) for _ in task] for task in available]


def _count_domain_images(suite: Suite, labels: Sequence[Label], domains: Sequence[Domain]) -> list[list[int]]:
    data = suite.image_set
    indices_by_label = {label: index for index, label in enumerate(data.classes)}
    class_indices = [indices_by_label[label] for label in labels]
    is_held_out = data.dataset_info.make_validation_mask(suite.validation)
    test_split, is_tested = (data.train, is_held_out) if suite.validation else (data.test, True)
    is_tested = is_tested & np.isin(test_split.labels, class_indices)
    image_counts = []
    for domain in domains:
        is_trained = domain.make_mask(data.train.domains) & ~is_held_out
        counts = np.bincount(data.train.labels[is_trained], minlength=len(data.classes))[class_indices]
        if missing := [label for label, count in zip(labels, counts, strict=True) if not count]:
            raise InputError(
                f"the domain {domain.name!r} has no training images of the classes {format_names(missing)}; "
                "every task needs all classes. List the other domains in domains, or the other classes in "
                "class_order"
            )
        if not (domain.make_mask(test_split.domains) & is_tested).any():
            raise InputError(
                f"the domain {domain.name!r} has no {'validation' if suite.validation else 'test'} images; "
                "add some, or list the other domains in domains"
            )
        image_counts.append(counts.tolist())
    return image_counts
