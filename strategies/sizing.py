"""Choosing a size, such as a width or a rank, that fills a number of bytes."""

from bisect import bisect_right
from collections.abc import Callable


def choose_largest_size(count_bytes: Callable[[int], int], free_bytes: int | None, sizes: range) -> int:
    """Return the largest of the ascending `sizes` whose `count_bytes(size)` is at most `free_bytes`.

    Returns the last size if `free_bytes` is None. If none fits it returns the first, so that the harness
    reports the bytes that the strategy needs. `count_bytes` must not decrease with the size.
    """
    if free_bytes is None:
        return sizes[-1]
    return sizes[max(bisect_right(sizes, free_bytes, key=count_bytes) - 1, 0)]
