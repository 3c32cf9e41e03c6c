"""The built-in suites, as TOML files."""

from pathlib import Path

BUILTIN_SUITES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
