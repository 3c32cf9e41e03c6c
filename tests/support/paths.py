"""Paths in the repository."""

from pathlib import Path

ROOT = Path(__file__).parents[2]


REFERENCE = ROOT / "results/reference"


FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"
