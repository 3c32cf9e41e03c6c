"""The sizes that a plan derives from a scenario, and the scenarios that it refuses."""

import pytest

from cilbench.errors import InputError
from cilbench.planning.planner import make_plan
from cilbench.strategies.replay import Replay
from cilbench.suites.loader import load_suite
from tests.support.layouts import make_samples, write_tree

DOMAINS = {"scenario": "domain-incremental"}
ROTATED = DOMAINS | {"rotations": [0, 90]}


def plan_suite(**settings):
    return make_plan(load_suite("quickstart", {"strategies": "replay", "budgets": "64KiB"} | settings))


def write_sessions(root):
    """Write three classes in the domains s1, s2 and s10, with 1, 2 and 3 training images of each."""
    for index, domain in enumerate(("s1", "s2", "s10")):
        splits = {"train": make_samples(3 * (index + 1), index), "test": make_samples(3, 10 + index)}
        write_tree(root, splits, f"{{split}}/{domain}/{{label}}/{{name}}")
    return root


@pytest.mark.parametrize(("domains", "counts"), [(None, [1, 2, 3]), (["s10", "s1"], [3, 1])])
def test_directories_are_tasks_in_natural_or_listed_order(tmp_path, domains, counts):
    [plan] = plan_suite(data=write_sessions(tmp_path), domains=domains, **DOMAINS)
    assert plan.spec.image_counts == [[count] * 3 for count in counts]


def test_domain_without_a_class_is_refused_unless_that_class_is_left_out(tmp_path):
    for path in write_sessions(tmp_path).glob("train/s2/apple/*"):
        path.unlink()
    with pytest.raises(InputError, match="'s2' has no training images of the classes 'apple'"):
        plan_suite(data=tmp_path, **DOMAINS)
    [plan] = plan_suite(data=tmp_path, class_order=["train", "café au lait"], **DOMAINS)
    assert plan.spec.image_counts == [[1, 1], [2, 2], [3, 3]]


def test_domain_without_test_images_is_refused(tmp_path):
    for path in write_sessions(tmp_path).glob("test/s10/*/*"):
        path.unlink()
    with pytest.raises(InputError, match="'s10' has no test images"):
        plan_suite(data=tmp_path, **DOMAINS)


def test_unknown_domain_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"unknown domain 's3'.*s1, s10, s2"):
        plan_suite(data=write_sessions(tmp_path), domains=["s1", "s3"], **DOMAINS)


def test_subclass_does_not_inherit_its_scenarios():
    class Mine(Replay):
        name = "mine"

    with pytest.raises(InputError, match=r"not supported by mine\..*Your own class"):
        plan_suite(strategies=[Mine], **ROTATED)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (ROTATED | {"strategies": ["der", "replay", "wa"]}, r"not supported by der, wa\..* icarl, "),
        (ROTATED | {"options.replay.exits": "plain"}, "not supported by replay with Exits"),
        (DOMAINS, "digits has no domains"),
        ({"rotations": [0, 90]}, 'rotations needs scenario = "domain-incremental"'),
        (ROTATED | {"permutations": 2}, "rotations and permutations are set"),
        (DOMAINS | {"rotations": [0, 90, 360]}, "rotations repeats 0"),
        (ROTATED | {"tasks": [5, 5]}, "one task for each domain"),
        (ROTATED | {"augmentation": ["flip"]}, "'flip', which would move images out of their rotation"),
        (DOMAINS | {"permutations": 2}, "'mirrored-crop', which would move images out of their permutation"),
        (ROTATED | {"imbalance_ratio": 10}, "expected 1 in a domain-incremental scenario"),
        ({"imbalance_ratio": 0.01}, "0.01 is below 1.*so write 100"),
        ({"imbalance_ratio": 500}, "expected a ratio of at most 130"),
        ({"imbalance_order": "shuffled"}, "needs an imbalance_ratio above 1"),
    ],
)
def test_invalid_scenario_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        plan_suite(**settings)
