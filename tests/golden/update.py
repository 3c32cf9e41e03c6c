"""Rewrite values.json from the current code: `python -m tests.golden.update [CASE...]`.

A case's results may change only together with the version of its strategy or of its recipe, since the
version is what separates old records from new ones. To change a case's settings, give it a new name.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from tests.golden.cases import CASES
from tests.golden.measurement import (
    VALUES_PATH,
    find_changed_fields,
    measure_case,
    read_values,
    write_values,
)


def parse_versions(values):
    """Return a case's version numbers by component, such as {"der": 1, "exits": 1, "recipe_version": 1}."""
    components = (component.split("@") for component in values["version"].split("+"))
    return {name: int(number) for name, number in components} | {"recipe_version": values["recipe_version"]}


def is_version_raised(stored, measured):
    """Return whether some version in `measured` is higher than in `stored`, and none is lower."""
    old, new = parse_versions(stored), parse_versions(measured)
    differences = [new[name] - old[name] for name in old.keys() & new.keys()]
    return max(differences) > 0 and min(differences) >= 0


def update_values(case_names, path=VALUES_PATH):
    """Measure the cases `case_names` and store them in `path`. Return a message for each refused case."""
    values = {name: stored for name, stored in read_values(path).items() if name in CASES}
    refusals = []
    for name in case_names:
        with tempfile.TemporaryDirectory() as output_directory:
            measured = measure_case(CASES[name], Path(output_directory))
        stored = values.get(name)
        if stored is None or is_version_raised(stored, measured):
            values[name] = measured
        elif changed := find_changed_fields(stored, measured):
            refusals.append(
                f"{name}: {', '.join(changed)} changed, but the versions are {parse_versions(measured)}; "
                f"expected one above the stored {parse_versions(stored)}"
            )
    write_values(values, path)
    return refusals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help="by default, all cases")
    case_names = parser.parse_args().cases or list(CASES)
    torch.set_num_threads(1)
    sys.exit("\n".join(update_values(case_names)) or 0)


if __name__ == "__main__":
    main()
