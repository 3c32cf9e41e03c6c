"""Strategies, backbones and data sets from installed packages."""

import os
import subprocess
import sys

from cilbench.records import store

PACKAGE = """
import torch
from cilbench.networks.backbones import Backbone
from cilbench.networks.units import GlobalPool, ConvNormAct
from cilbench.strategies.replay import Replay

class Theirs(Replay):
    name = "theirs"

def tiny(shape):
    from their_layers import Doubling
    blocks = [ConvNormAct(shape[0], 4), Doubling(), ConvNormAct(4, 8), GlobalPool()]
    return Backbone(blocks, split=1, feature_size=8)

def stripes():
    images = torch.rand(80, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(images, torch.arange(80) % 4)
"""


LAYERS = """
import torch

class Doubling(torch.nn.Module):
    def forward(self, feature_maps):
        return 2 * feature_maps
"""


ENTRY_POINTS = """
[cilbench.strategies]
theirs = theirs:Theirs
broken = absent:Broken
[cilbench.backbones]
tiny = theirs:tiny
[cilbench.datasets]
stripes = theirs:stripes
"""


def test_an_installed_package_adds_a_strategy_a_backbone_and_data(tmp_path):
    (info := tmp_path / "site/theirs-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (module := tmp_path / "site/theirs.py").write_text(PACKAGE)
    (tmp_path / "site/their_layers.py").write_text(LAYERS)

    def run_python(*arguments):
        paths = os.pathsep.join(filter(None, [str(module.parent), os.environ.get("PYTHONPATH")]))
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
        )

    def run_command(text):
        return run_python("-m", "cilbench", *text.split())

    run = "run quickstart --strategy theirs --data stripes --budget 9KiB --set backbone=tiny"
    run += " --set tasks=[2,2] --set steps=2"
    assert run_command(f"{run} --jobs 2 --strategy theirs,replay --save-model").returncode == 0
    [path] = tmp_path.glob("results/quickstart/replay-*.safetensors")
    script = "import cilbench, sys, torch\n"
    script += "print(cilbench.load_model(sys.argv[1]).scores(torch.rand(3, 1, 8, 8)).shape)"
    loaded = run_python("-c", script, path)
    assert loaded.stdout == "(3, 4)\n", loaded.stderr
    module.write_text(PACKAGE.replace("ConvNormAct(4, 8)", "ConvNormAct(4, 8, kernel=1)"))
    assert run_command(run).returncode == 0
    records = [record for record in store.find(tmp_path / "results") if record.strategy == "theirs"]
    assert [record.status for record in records] == ["done", "done"]
    assert records[0].backbone_digest != records[1].backbone_digest
    broken = run_command("plan quickstart --strategy broken")
    assert broken.returncode == 2 and "absent:Broken, which does not import" in broken.stderr
