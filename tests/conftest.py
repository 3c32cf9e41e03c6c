import os
import shlex
import sys
import textwrap
from contextlib import closing

import pytest
import torch
from hypothesis import settings

import cilbench
from cilbench.cli.commands import main
from tests.support.settings import HEADER, TINY

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CILBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # The networks here are too small to gain from threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def shorten_latency_timing():
    """No test judges a latency, and timing hundreds of images outlasts a tiny run's training."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TIMED_IMAGES", "TIMED_IMAGES_IF_DYNAMIC"):
            patch.setattr(f"cilbench.engine.latency.{name}", 3)
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def run(tmp_path_factory):
    """A few steps on digits, into a new directory unless one is given."""

    def run(strategy="replay", **settings):
        defaults = TINY | {"out": tmp_path_factory.mktemp("out"), "progress": False}
        return cilbench.run("quickstart", strategy=strategy, **defaults | settings)

    return run


@pytest.fixture
def strategy_file(tmp_path):
    """A user's file with a subclass of Replay, named "mine"."""

    def write(body, top=""):
        path = tmp_path / "mine.py"
        members = textwrap.indent(textwrap.dedent(body), "    ")
        path.write_text(
            f"{HEADER}{textwrap.dedent(top)}\nclass Mine(Replay):\n    name = 'mine'\n{members}\n"
        )
        return str(path)

    return write


@pytest.fixture
def commands(tmp_path):
    from tests.support.commands import Commands

    with closing(Commands(tmp_path)) as commands:
        yield commands


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(command):
        monkeypatch.setattr(sys, "argv", ["cilbench", *shlex.split(command)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
