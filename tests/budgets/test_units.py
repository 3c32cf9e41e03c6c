import pytest
from hypothesis import given
from hypothesis import strategies as st

from cilbench.budgets.rules import RULES, convert_parameters_to_exemplars
from cilbench.budgets.units import UNITS, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [(7998016, 7998016), ("7_998_016", 7998016), ("7.6MiB", 7969177), (" 8.2 mb ", 8200000), (8e6, 8000000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "7,6MiB", "7.6", 7.6, "8M", "-1", 0, True, "1MiB extra", "nan", None])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(ValueError):
        parse_size(text)


@given(st.integers(1, 10**6), st.integers(0, 99), st.sampled_from(sorted(set(UNITS) - {"B"})))
def test_sizes_are_exact(whole, hundredths, unit):
    assert parse_size(f"{whole}.{hundredths:02}{unit}") == (100 * whole + hundredths) * UNITS[unit] // 100


@given(st.integers(1, 2**40))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


def test_a_resnet32_is_603_images():
    assert convert_parameters_to_exemplars(463_504, 3072) == 603


@given(st.integers(0, 500), st.lists(st.integers(0, 60), min_size=1, max_size=12))
def test_strict_quotas_use_the_whole_cap_evenly(cap, available):
    quotas = RULES["strict"].compute_quotas(cap, available)
    assert sum(quotas) == min(cap, sum(available))
    for quota, count in zip(quotas, available, strict=True):
        assert quota == count or max(quotas) - 1 <= quota < count


def test_paper_quotas_leave_the_remainder_unused():
    assert sum(RULES["paper"].compute_quotas(7431, [500] * 10)) == 5000
    assert sum(RULES["paper"].compute_quotas(7431, [500] * 100)) == 7400
    assert RULES["paper"].compute_quotas(40, [3, 500]) == [3, 20]
    assert RULES["strict"].compute_quotas(40, [3, 500]) == [3, 37]
