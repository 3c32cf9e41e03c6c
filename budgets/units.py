"""Parsing and formatting of byte sizes: `MB` is 10^6 bytes and `MiB` is 2^20."""

import re
from decimal import Decimal

MIB = 2**20
UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
UNITS |= {"KiB": 2**10, "MiB": MIB, "GiB": 2**30, "TiB": 2**40}

_SIZE = re.compile(r"\s*(\d+(?:_\d+)*(?:\.\d+)?)\s*([A-Za-z]*)\s*")


def parse_size(size: object) -> int:
    """Return `size`, such as `7998016` or `"7.6MiB"`, in bytes rounded down, or raise ValueError."""
    # pydantic's ByteSize would read "7,6MiB" as 7 bytes and "8.2MB" as 8,199,999.
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise ValueError(f"{size!r} is not a size; expected one such as 7998016 or 7.6MiB")
    number, unit = Decimal(match[1]), match[2] or "B"
    factor = {name.lower(): value for name, value in UNITS.items()}.get(unit.lower())
    if factor is None:
        raise ValueError(f"unknown unit {unit!r} in {size!r}; use one of {', '.join(UNITS)}")
    if factor == 1 and number % 1:
        raise ValueError(f"{size!r} is not a whole number of bytes (add a unit, as in {number}MiB)")
    if number * factor < 1:
        raise ValueError(f"{size!r} is less than one byte")
    return int(number * factor)


def format_size(size: float) -> str:
    """Return `size`, in bytes, with the largest binary unit that it reaches, as in "7.63 MiB"."""
    for unit in ("GiB", "MiB", "KiB"):
        if size >= UNITS[unit]:
            return f"{size / UNITS[unit]:.2f} {unit}"
    return f"{size:.0f} B"
