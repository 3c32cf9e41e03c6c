"""The published backbones' sizes, and fusing them for inference."""

import pytest
import torch

from cilbench.networks.backbones import make_backbone
from cilbench.networks.folding import fuse_for_inference
from cilbench.networks.network import ExpandableNetwork


@pytest.mark.parametrize(
    ("name", "shallow", "deep", "statistics"),
    [
        ("convnet2", 1920, 37056, 256),
        ("resnet14", 42320, 129536, 928),
        ("resnet20", 65552, 203520, 1376),
        ("resnet26", 88784, 277504, 1824),
        ("resnet32", 112016, 351488, 2272),
        ("convnet4", 314880, 591360, 1792),
        ("resnet10", 1232704, 3673088, 5760),
        ("resnet18", 2782784, 8393728, 9600),
        ("resnet26-bottleneck", 3444032, 10502144, 30848),
        ("resnet34", 8170304, 13114368, 17024),
        ("resnet50", 8543296, 14964736, 53120),
    ],
)
def test_published_backbones(name, shallow, deep, statistics):
    network = ExpandableNetwork(make_backbone(name, (3, 32, 32)), 10, share_shallow=True)
    assert [sum(p.numel() for p in part.parameters()) for part in (network.shared, network.branches)] == [
        shallow,
        deep,
    ]
    assert sum(buffer.numel() for buffer in network.buffers() if buffer.is_floating_point()) == statistics
    assert network.features(torch.zeros(2, 3, 32, 32)).shape == (2, network.feature_size)


@pytest.mark.parametrize("name", ["convnet2", "resnet14", "small4"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 17, 35), (3, 64, 64)])
def test_folding_keeps_the_output_at_any_image_size(name, shape):
    torch.manual_seed(0)
    network = ExpandableNetwork(make_backbone(name, shape), 5)
    network(torch.randn(1, *shape))  # A batch of one trains.
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.uniform_(-1, 1)
            module.bias.data.normal_()
    images = torch.randn(3, *shape)
    torch.testing.assert_close(
        fuse_for_inference(network, torch.float32)(images), network.eval()(images), atol=1e-4, rtol=1e-4
    )


def test_projection_shortcuts_fold():
    network, images = (
        ExpandableNetwork(make_backbone("resnet26-bottleneck", (3, 32, 32)), 5).eval(),
        torch.randn(2, 3, 32, 32),
    )
    torch.testing.assert_close(
        fuse_for_inference(network, torch.float32)(images), network(images), atol=1e-4, rtol=1e-4
    )
