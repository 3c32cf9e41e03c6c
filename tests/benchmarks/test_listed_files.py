"""CPU time and peak memory of `cilbench data` on lists of image files, with a cold and a warm cache.

Run with `pytest tests/benchmarks/test_listed_files.py -s`.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import make_noise
from tests.support.layouts import encode_image, write_file, write_lines

DISTINCT_IMAGES, CLASS_COUNT = 1_000, 100
# The process reports its own peak, because the rusage of a child starts at its parent's size.
PROGRAM = """
import atexit, re, sys, time
from pathlib import Path
from cilbench.cli.commands import main

def report():
    peak = int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
    print(time.process_time(), peak / 2**10, file=sys.stderr)

atexit.register(report)
main()
"""


@pytest.fixture
def root(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def write_listed_files(root, file_count):
    """Write `file_count` hard links to 32x32 PNG files, of which a tenth are test images, and their lists."""
    images = make_noise(DISTINCT_IMAGES, (32, 32, 3))
    originals = [
        write_file(root / f"originals/{i}.png", encode_image(image)) for i, image in enumerate(images)
    ]
    lines = {"train": [], "test": []}
    for label in range(CLASS_COUNT):
        (root / f"data/images/{label}").mkdir(parents=True)
    for index in range(file_count):
        label, original = index % CLASS_COUNT, index % DISTINCT_IMAGES
        (root / f"data/images/{label}/{index}.png").hardlink_to(originals[original])
        lines["test" if original < DISTINCT_IMAGES // 10 else "train"].append(
            f"images/{label}/{index}.png {label}"
        )
    for split, split_lines in lines.items():
        write_lines(root / f"data/{split}.txt", split_lines)
    return root / "data"


@pytest.mark.parametrize("file_count", [50_000, 500_000])
def test_data_command(add_figures, root, file_count):
    command = [
        sys.executable,
        "-c",
        PROGRAM,
        "data",
        write_listed_files(root, file_count),
        "--format",
        "json",
    ]
    for cache_state in ("cold", "warm"):
        environment = os.environ | {"CILBENCH_CACHE": str(root / "cache")}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        summary = json.loads(result.stdout)
        assert (summary["train_images"], summary["test_images"]) == (file_count * 9 // 10, file_count // 10)
        seconds, mebibytes = map(float, result.stderr.split()[-2:])
        figures = {f"CPU time, {cache_state} (s)": seconds, f"Memory, {cache_state} (MiB)": mebibytes}
        add_figures("listed-files", "Files", f"{file_count:,}", figures)
