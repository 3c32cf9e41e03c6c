"""Messages for settings that fail pydantic validation."""

from pydantic import ValidationError


def format_validation_error(error: ValidationError) -> str:
    """Return one line that names the first invalid key of `error`, its value and what is expected."""
    first = error.errors()[0]
    key = str(first["loc"][0]) if first["loc"] else ""
    if first["type"] == "missing":
        return f"the key {key!r} is missing"
    if first["type"] == "value_error":
        return f"{key}: {first['msg'].removeprefix('Value error, ')}".removeprefix(": ")
    return f"{key} has {first['input']!r}; {first['msg'][0].lower()}{first['msg'][1:]}".strip()
