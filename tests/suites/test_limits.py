"""Limits on the size of a suite."""

import pytest

import cilbench


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"seed": range(100_001)}, "the limit is 100,000"), ({"tasks": [1] * 2001}, "the limit is 2,000")],
)
def test_a_suite_past_a_limit_is_refused(run, settings, message):
    with pytest.raises(cilbench.InputError, match=message):
        run(**settings)
