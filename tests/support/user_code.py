"""Writing users' strategies of several files."""

import textwrap

from cilbench.registry import discovery
from cilbench.registry.fingerprint import compute_fingerprint
from tests.support.settings import HEADER


def write_files(directory, files):
    """Write the text of each relative path in `files`, and return the path of mine.py."""
    for name, text in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    return directory / "mine.py"


def format_strategy(body, top=""):
    """Return a file with the code `top` and a subclass of Replay named "mine" with the members `body`."""
    members = textwrap.indent(textwrap.dedent(body), "    ")
    return f"{HEADER}{textwrap.dedent(top)}\nclass Mine(Replay):\n    name = 'mine'\n{members}\n"


def load_strategy_class(path):
    [strategy_class] = discovery.resolve(str(path))
    return strategy_class


def get_version(path):
    return compute_fingerprint(load_strategy_class(path)).version
