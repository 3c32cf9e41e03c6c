"""The CPU time of `--help`, and of `report` on 10,000 records. The targets are 0.3 s and 5 s.

Run with `pytest tests/benchmarks/test_reports.py -s`.
"""

import resource
import subprocess
import sys
import time

import pytest

from cilbench.reporting.report import OUTPUT_FORMATS
from tests.support.browser import open_browser, open_page
from tests.support.records import generate_records, render_report, write_records


@pytest.fixture(autouse=True)
def cache_bytecode(monkeypatch, tmp_path_factory):
    """Let the first repeat write the bytecode that an installed package has."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


def measure_cpu_seconds(*arguments, repeats):
    """Return the least user and system time that `cilbench ARGUMENTS` takes in `repeats` new processes."""
    seconds = []
    for _ in range(repeats):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-m", "cilbench", *arguments], stdout=subprocess.DEVNULL, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds.append(after.ru_utime - before.ru_utime + after.ru_stime - before.ru_stime)
    return min(seconds)


@pytest.fixture(scope="module")
def records():
    return list(generate_records(strategy_count=20, budget_count=5, seed_count=100))


@pytest.fixture(scope="module")
def directory(records, tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("records"), records)


def test_help(add_figures):
    add_figures("reports", "Command", "--help", {"CPU time (s)": measure_cpu_seconds("--help", repeats=5)})


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_report(add_figures, directory, output_format):
    seconds = measure_cpu_seconds("report", directory, "--format", output_format, repeats=2)
    add_figures("reports", "Command", f"report --format {output_format}", {"CPU time (s)": seconds})


def test_page(records, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(render_report(records, "html"), encoding="utf-8")
    with open_browser() as browser:
        start = time.perf_counter()
        with open_page(browser, path) as page:
            page.locator("table[data-name=main] button[data-group]").first.click()
            seconds = time.perf_counter() - start
            assert page.locator("select[name=seed] option").count() == 100
            assert page.locator(".plot[data-name=tasks] .scatterlayer .trace").count() == 20
    print(f"page of {path.stat().st_size / 1e6:.1f} MB: {seconds:.1f} s of wall time to the first ledger")
