import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from cilbench.reporting.leaderboard import LEADERBOARD_SUITES

LEADERBOARD_PACKAGE = "cilbench/reporting/reference"
ROOT = Path(__file__).parent.parent
CODE = {"cilbench": "cilbench", "budgets": "cilbench/budgets", "strategies": "cilbench/strategies"}


def test_the_wheel_holds_every_module_and_runs_elsewhere(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for directory in (*CODE, "results/reference"):
        shutil.copytree(ROOT / directory, source / directory, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        wheel.extractall(installed)
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    leaderboard = {name for name in shipped if name.startswith(f"{LEADERBOARD_PACKAGE}/")}
    assert leaderboard - {f"{LEADERBOARD_PACKAGE}/leaderboard.py"} == {
        f"{LEADERBOARD_PACKAGE}/{name}/{path.name}"
        for name in LEADERBOARD_SUITES
        for path in (ROOT / "results/reference" / name).rglob("*.record.json")
    }
    assert 0 < sum((installed / name).stat().st_size for name in leaderboard) < 2_000_000
    assert shipped - leaderboard == {
        f"{package}/{path.relative_to(ROOT / directory).as_posix()}"
        for directory, package in CODE.items()
        for path in (ROOT / directory).rglob("*")
        if path.suffix in (".py", ".toml", ".html", ".js", ".jsonl", ".typed")
    }
    script = "import cilbench as c; print(c.__file__, *c.run('quickstart', strategy='memo', steps=2).status)"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.split() == [str(installed / "cilbench/__init__.py"), "done", "done", "done"]
