"""Splits and class orders."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cilbench import InputError
from cilbench.suites.loader import load_suite


def get_task_sizes(tasks):
    suite = load_suite("cifar100-cpu", {"tasks": tasks})
    return list(map(len, suite.get_task_classes(suite.dataset_info, 0)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("B50-Inc10", [50, 10, 10, 10, 10, 10]), ("B0-Inc25", [25] * 4), ("Base40\u2013inc30", [40, 30, 30])],
)
def test_a_split_has_the_name_that_papers_give_it(name, expected):
    assert get_task_sizes(name) == expected


@given(st.integers(0, 100), st.integers(1, 100))
def test_a_named_split_uses_every_class(first, increment):
    first_size, *sizes = get_task_sizes(f"B{first}-Inc{increment}")
    assert first_size == (first or increment) and first_size + sum(sizes) == 100
    assert all(size == increment for size in sizes[:-1]) and all(size <= increment for size in sizes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks": "B50"}, """found 'B50'; expected a list of sizes above 0, a name such as "B50-Inc10\""""),
        ({"tasks": "B50-Inc0"}, '"B0-Inc10", or a table'),
        ({"class_orders": 3}, "class_orders: found 3; expected a list of seeds"),
        ({"class_orders": []}, "expected a list of seeds"),
        ({"class_orders": [1, 2], "class_order": 1}, "class_order and class_orders are both set"),
        ({"class_order": 1.5}, 'expected a seed, a list of labels, or "seed"'),
        ({"budget": "20 per task"}, 'an exemplar count ("2000 exemplars" or "20/class")'),
        ({"model_fraction": 40}, "model_fraction has 40; input should be less than or equal to 1"),
    ],
)
def test_an_unreadable_protocol_lists_the_accepted_forms(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_suite("cifar100-cpu", overrides)


def test_class_orders_replace_the_order_of_the_file_and_multiply_the_seeds():
    suite = load_suite("cifar100-cpu", {"class_orders": [0, [3, 1], 0], "seeds": [5, 6]})
    assert suite.replicates == [(5, 0), (5, [3, 1]), (6, 0), (6, [3, 1])]
