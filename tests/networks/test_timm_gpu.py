"""References to a checkpoint and the feature cache on a GPU."""

import pytest
import torch

from cilbench.budgets.ledger import Category, sum_bytes
from cilbench.budgets.meter import measure
from cilbench.budgets.pretrained_weights import open_weights
from cilbench.networks.frozen_backbone import FrozenBackbone
from cilbench.runtime.device import Hardware
from cilbench.training.inference import infer
from tests.support.helpers import make_noise
from tests.support.tiny_vit import get_tiny_vit_digest, get_tiny_vit_settings, make_tiny_vit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_restored_backbone_stays_on_the_gpu_and_finds_its_features(precision):
    hardware, backbone = Hardware.choose("cuda", precision), FrozenBackbone(make_tiny_vit()).cuda()
    images = torch.from_numpy(make_noise(8, (16, 16, 3))).permute(0, 3, 1, 2)
    snapshot = measure({"network": backbone}, pretrained=open_weights(get_tiny_vit_digest()))
    assert sum_bytes(snapshot.ledger, Category.PRETRAINED) == sum_bytes(snapshot.ledger)
    features = infer(backbone, images, hardware)
    assert features.is_cuda and infer(snapshot.restore()["network"], images[:3], hardware).equal(features[:3])
    torch.testing.assert_close(features, infer(backbone.blocks, images, hardware), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("strategy", ["simplecil", "replay"])
def test_a_run_finishes_on_the_gpu(run, strategy):
    settings = get_tiny_vit_settings() | {"device": "cuda", "cuda_graphs": True, "budget": "4MiB"}
    result = run(strategy, **settings).iloc[0]
    assert result.status == "done", result.message
