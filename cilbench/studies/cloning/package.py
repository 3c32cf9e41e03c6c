"""The clone package: a file that rebuilds a cloned model from its zoo. It holds none of the zoo's weights."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from cilbench.errors import InputError
from cilbench.files import open_atomic
from cilbench.networks.heads import IncrementalClassifier
from cilbench.serialization.saved_model import read_tensors
from cilbench.strategies.pnc.network import Adapter, Clone, ClonedNetwork
from cilbench.studies.cloning.zoo import PACKAGE_SUFFIX, Sources, ZooModel, compute_content_digest

PACKAGE_FORMAT = 1


def _get_packaged_tensors(clone: Clone) -> dict[str, Tensor]:
    """Omit the module's parameters. Its BatchNorm statistics were estimated again, so they are included."""
    source_parameters = dict(clone.module.named_parameters("module"))
    return {name: tensor for name, tensor in clone.state_dict().items() if name not in source_parameters}


def _compute_checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    return compute_content_digest(tensors, json.dumps(header, sort_keys=True))


def write_package(directory: Path, target: ZooModel, sources: Sources, network: ClonedNetwork) -> Path:
    """Write the clones of `network`, made from `target` and `sources`, into `directory`. Return the path."""
    clones = []
    tensors: dict[str, Tensor] = {}
    for index, (clone, (source, labels)) in enumerate(zip(network.branches, sources, strict=True)):
        size = list(getattr(clone.adapter, "size", ()))
        clones.append({"source": source.digest, "classes": labels, "position": clone.position, "size": size})
        tensors |= {
            f"{index}.{name}": tensor.cpu().contiguous()
            for name, tensor in _get_packaged_tensors(clone).items()
        }
    header = {"format": PACKAGE_FORMAT, "target": target.digest, "clones": clones}
    checksum = _compute_checksum(header, tensors)
    directory.mkdir(parents=True, exist_ok=True)
    with open_atomic(path := directory / f"{checksum[:12]}{PACKAGE_SUFFIX}") as stream:
        stream.write(
            safetensors.torch.save(tensors, {"cilbench-clone": json.dumps(header | {"checksum": checksum})})
        )
    return path


def read_package(path: Path, zoo: Sequence[ZooModel]) -> tuple[ZooModel, Sources, ClonedNetwork]:
    """Return the target, the sources and the network of the package at `path`, using the models of `zoo`."""

    def find_model(digest: str, role: str) -> ZooModel:
        if found := next((model for model in zoo if model.digest == digest), None):
            return found
        raise InputError(
            f"{path} was made for other models: the zoo lacks its {role} (content {digest[:12]})"
        )

    try:
        header, tensors = read_tensors(path, "cilbench-clone", "package", PACKAGE_FORMAT)
        if header.pop("checksum") != _compute_checksum(header, tensors):
            raise ValueError("its checksum is wrong")
        target = find_model(header["target"], "target")
        sources = [(find_model(entry["source"], "source"), entry["classes"]) for entry in header["clones"]]
        network = ClonedNetwork(target.network)
        for index, (entry, (source, _)) in enumerate(zip(header["clones"], sources, strict=True)):
            clone_tensors = {
                name.partition(".")[2]: tensor
                for name, tensor in tensors.items()
                if name.startswith(f"{index}.")
            }
            network.branches.append(_rebuild_clone(entry, clone_tensors, source))
    except InputError:
        raise
    except (OSError, LookupError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is damaged, or is no clone package ({error!r}); copy or create it again"
        ) from error
    return target, sources, network


def _rebuild_clone(entry: dict[str, Any], clone_tensors: dict[str, Tensor], source: ZooModel) -> Clone:
    graph, position, device = source.make_dependency_graph(), entry["position"], source.saved.hardware.device
    bits = np.unpackbits(clone_tensors["masks"].numpy(), count=sum(graph.group_sizes))
    masks = torch.from_numpy(bits).bool().to(device).split(graph.group_sizes)
    adapter: nn.Module = nn.Identity()
    if position:
        out_channels, in_channels = clone_tensors["adapter.conv.weight"].shape[:2]
        adapter = Adapter(in_channels, out_channels, entry["size"])
    class_count, feature_size = clone_tensors["head.weight"].shape
    clone = Clone(
        position=position,
        adapter=adapter,
        module=graph.prune(masks, position),
        head=IncrementalClassifier(feature_size, class_count),
        old_class_weight=clone_tensors["older"],
    )
    clone.record_search(masks, clone_tensors["search"])
    clone.load_state_dict(dict(clone.module.named_parameters("module")) | clone_tensors)
    return clone.to(device).requires_grad_(False).eval()
