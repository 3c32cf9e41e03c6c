"""With `--record`, the benchmarks replace their tables in results/reference/measurements."""

import platform
from importlib.metadata import version

import cpuinfo
import joblib
import pytest
import torch

from cilbench.reporting.measurements import Measurements, get_measurements_path
from tests.support.paths import REFERENCE


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="store the figures that the manual shows")


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """Replaces the tests' fixture, which would limit the contenders to one thread."""


def describe_environment():
    hardware = f"{joblib.cpu_count()} cores ({cpuinfo.get_cpu_info()['brand_raw']}, "
    hardware += f"{torch.backends.cpu.get_cpu_capability()})"
    if torch.cuda.is_available():
        hardware = f"an {torch.cuda.get_device_name()} and {hardware}"
    versions = f"cilbench {version('cilbench')}, torch {version('torch')}"
    return f"{hardware}, with {versions} and Python {platform.python_version()}"


@pytest.fixture(scope="module")
def add_figures(request):
    """Return a function that prints figures by column name, and adds them to a row of a named table."""
    tables, command = {}, f"pytest -s tests/benchmarks/{request.path.name}"

    def add(table, row_header, row, figures):
        print(f"\n{row}: " + "; ".join(f"{column} {value:.4g}" for column, value in figures.items()))
        if table not in tables:
            tables[table] = Measurements(command=command, environment="", row_header=row_header)
        tables[table].rows.setdefault(row, {}).update(figures)

    yield add
    for name, measurements in tables.items() if request.config.getoption("--record") else ():
        measurements.environment = describe_environment()
        get_measurements_path(REFERENCE, name).write_text(measurements.model_dump_json(indent=2) + "\n")
