"""Every tensor that `predict` reads is stored state, or is computed from it."""

import pytest
import torch

READS_EXTRA = "def predict(self, images):\n    return self.network(images) + 0 * {}.sum()"


@pytest.fixture(autouse=True)
def library_tensors(monkeypatch, tmp_path):
    """Tensors in an installed library and in a file, neither of which the meter sees."""
    monkeypatch.setattr(torch.hub, "LARGE", torch.ones(1000), raising=False)
    monkeypatch.setattr(torch.hub, "SMALL", torch.ones(3), raising=False)
    torch.save(torch.ones(1000), tmp_path / "weights.pt")
    monkeypatch.chdir(tmp_path)


RELOADED = """
def __init__(self):
    self.box = Box()
def predict(self, images):
    return self.network(images) + 0 * self.box.weights.sum()
"""
BOX = """
class Box:
    def __getstate__(self): return True
    def __setstate__(self, state): self.weights = torch.hub.LARGE.clone()
"""


@pytest.mark.parametrize(
    "body",
    [READS_EXTRA.format("torch.hub.LARGE[:1]"), READS_EXTRA.format("torch.load('weights.pt')"), RELOADED],
    ids=["library", "file", "setstate"],
)
def test_weights_outside_the_stored_state_fail_the_run_at_its_first_task(run, strategy_file, body):
    row = run(strategy_file(body, BOX)).iloc[0]
    assert (row.status, row.tasks) == ("failed", [])
    assert "depends on 4,000 bytes" in row.message and "predict (mine.py, line" in row.message


def test_constants_exemplars_copies_and_numpy_results_pass(run, strategy_file):
    body = """
    def predict(self, images):
        scores = torch.from_numpy(2 * copy.deepcopy(self.network)(images).float().numpy())
        extras = torch.hub.SMALL, torch.tensor([0.5] * 500), torch.rand(500), self.memory.images, TABLE
        return scores + 0 * sum(extra.sum() for extra in extras)
    """
    path = strategy_file(body, "import copy\nTABLE = torch.ones(100)")
    row = run(path, exemplars="png", tasks=[3]).iloc[0]
    assert row.status == "done", row.message
