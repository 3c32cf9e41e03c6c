"""The forms of a budget."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cilbench.budgets.forms import ACCEPTED_FORMS, ExemplarBudget, MatchedBudget, parse_budgets
from cilbench.budgets.ladders import LADDER_LABELS, LADDERS
from cilbench.budgets.memory_budget import DoesNotFitError, MemoryBudget
from cilbench.budgets.units import MIB, UNITS

TOTAL, PER_CLASS = ExemplarBudget(count=2000), ExemplarBudget(count=20, per_class=True)
SIZES = st.builds("{}{}".format, st.integers(1, 2000), st.sampled_from(sorted(UNITS)))
EXEMPLAR_BUDGETS = st.builds(ExemplarBudget, count=st.integers(1, 10**6), per_class=st.booleans())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2000 exemplars", TOTAL),
        ("2_000Exemplars", TOTAL),
        ("20/class", PER_CLASS),
        ("20 exemplars per class", PER_CLASS),
        ("match:der", MatchedBudget(strategy="der", exemplars=TOTAL)),
        ("match: der:500", MatchedBudget(strategy="der", exemplars=ExemplarBudget(count=500))),
        ("match:der:20/class", MatchedBudget(strategy="der", exemplars=PER_CLASS)),
        ("12.4MiB", 13_018_240),
        ("16.0 mib", 16_906_880),
        ("16MiB", 16 * MIB),
        ("12.4MB", 12_400_000),
        ("2000", 2000),
    ],
)
def test_a_budget_keeps_its_text_as_its_label(text, expected):
    assert parse_budgets([text]) == {expected: text}


@pytest.mark.parametrize(
    "text",
    [
        *["", "0 exemplars", "-5/class", "2.5/class", "2,000 exemplars", "2000 images", "20/task"],
        *["match", "match:", "match:der:", "match:der:0", "match:der:1MiB"],
        *["4MiB..1MiB", "1..32MiB", "1MiB..", "..", "1MiB..2MiB..4MiB", "10/class..20/class"],
    ],
)
def test_an_unreadable_budget_lists_the_accepted_forms(text):
    with pytest.raises(ValueError) as error:
        parse_budgets([text])
    assert str(error.value).endswith(ACCEPTED_FORMS)


@pytest.mark.parametrize("ladder", LADDERS)
def test_a_published_label_is_its_budget_rounded(ladder):
    assert parse_budgets(LADDER_LABELS[ladder]) == parse_budgets([ladder])
    for size, label in parse_budgets([ladder]).items():
        assert size / MIB == pytest.approx(float(label.removesuffix("MiB")), rel=0.008)


def test_a_range_doubles_and_budgets_are_sorted_with_their_first_labels():
    labels = parse_budgets(["match:der", "1024KiB", "512KiB..5MiB", "20/class", "2000 exemplars"]).values()
    assert list(labels) == ["2000 exemplars", "20/class", "512KiB", "1024KiB", "2MiB", "4MiB", "match:der"]


@given(SIZES, SIZES)
def test_every_label_of_a_range_reads_back_as_its_own_budget(first, second):
    ends = parse_budgets([first, second])
    labels = parse_budgets([f"{ends[min(ends)]}..{ends[max(ends)]}"])
    assert min(labels) == min(ends) and max(labels) <= max(ends) < 2 * max(labels)
    assert all(larger == 2 * smaller for smaller, larger in pairwise(labels))
    assert parse_budgets(labels.values()) == labels


def test_a_step_of_a_range_does_not_take_a_published_label():
    size = 329 * MIB
    assert parse_budgets([f"{size // 2}..{size * 2}"])[size] == f"{329 * 1024}KiB"


@given(EXEMPLAR_BUDGETS)
def test_a_printed_budget_reads_back(budget):
    matched = MatchedBudget(strategy="my-method", exemplars=budget)
    assert list(parse_budgets([str(budget), str(matched)])) == [budget, matched]


@given(st.text("0123456789.:/_ ²٣eMiBmatchlsxpr", max_size=20))
def test_any_text_is_read_or_raises_value_error(text):
    try:
        labels = parse_budgets([text])
    except ValueError as error:
        assert ACCEPTED_FORMS in str(error)
    else:
        assert labels and parse_budgets(labels.values()) == labels


@given(st.integers(1, 100), st.booleans(), st.lists(st.integers(1, 60), min_size=1, max_size=12))
def test_quotas_fill_an_exemplar_budget_and_never_exceed_it(count, per_class, available):
    exemplar_budget = ExemplarBudget(count=count, per_class=per_class)
    budget = MemoryBudget(limit_bytes=None, exemplar_budget=exemplar_budget)
    if exemplar_budget.get_limit(len(available)) < len(available):
        with pytest.raises(DoesNotFitError, match=f"may keep {count}"):
            budget.compute_quotas([], available)
        return
    quotas = budget.compute_quotas([], available)
    assert all(0 < quota <= limit for quota, limit in zip(quotas, available, strict=True))
    if per_class:
        assert max(quotas) <= count and all(
            quota in (count, n) for quota, n in zip(quotas, available, strict=True)
        )
    else:
        assert sum(quotas) == min(count, sum(available))
