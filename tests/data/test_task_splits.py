"""The assignment of classes to tasks."""

from hypothesis import given
from hypothesis import strategies as st

from cilbench.data.splits import assign_task_classes, make_task_sizes


def test_increments_leave_no_class_out(run):
    tasks = run(tasks={"first": 4, "increment": 4}).iloc[0].tasks
    assert [len(task["classes"]) for task in tasks] == [4, 4, 2]


@given(st.integers(1, 50), st.integers(0, 200), st.integers(1, 50))
def test_increments_add_up(first, rest, increment):
    sizes = make_task_sizes(first + rest, first, increment)
    assert sum(sizes) == first + rest and set(sizes[1:-1]) <= {increment} and min(sizes) > 0


def test_order_1993():
    tasks = assign_task_classes(range(100), [10] * 10, 1993)
    assert tasks[0] == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]
    assert tasks[9] == [51, 48, 73, 93, 39, 67, 29, 49, 57, 33]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=6), st.integers(0, 2**32 - 1), st.integers(0, 5))
def test_tasks_are_disjoint_and_a_prefix_of_the_order(sizes, seed, unused_count):
    labels = range(0, 3 * (sum(sizes) + unused_count), 3)
    tasks = assign_task_classes(labels, sizes, seed)
    [order] = assign_task_classes(labels, [len(labels)], seed)
    assert [len(task) for task in tasks] == sizes
    assert [label for task in tasks for label in task] == order[: sum(sizes)]
    assert sorted(order) == list(labels)
