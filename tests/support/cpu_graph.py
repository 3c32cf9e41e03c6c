"""A CUDA graph emulated on the CPU: a step's operators are recorded once, and replayed without its Python."""

from contextlib import AbstractContextManager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# These read device values on the host, or copy host values to the device, which a capture forbids.
HOST_OPERATORS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.bincount,
    aten.equal,
    aten.masked_select,
    aten._unique2,
}
HOST_OPERATORS |= {aten.lift_fresh}


def detach_all(values):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_mask_index = operator is aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        assert operator.overloadpacket not in HOST_OPERATORS and not is_mask_index, (
            f"{operator} needs the host"
        )
        inputs = detach_all((args, kwargs or {}))
        output = operator(*args, **kwargs or {})
        if operator.namespace != "profiler":
            self.calls.append((operator, inputs, detach_all(output)))
        return output

    @torch.no_grad()
    def replay(self):
        for operator, inputs, recorded in self.calls:
            args, kwargs = detach_all(inputs)
            for target, value in zip(
                tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True
            ):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


class EmulatedGraphedStep(AbstractContextManager):
    """Stands in for `GraphedStep`. `replay_count` counts the replays of all instances."""

    replay_count = 0

    def __init__(self, step):
        self.step, self.graphs = step, {}

    def __call__(self, batch_size):
        if batch_size in self.graphs:
            EmulatedGraphedStep.replay_count += 1
            return self.graphs[batch_size].replay()
        with RecordedGraph() as self.graphs[batch_size]:
            self.step(batch_size)

    def __exit__(self, *exception):
        self.graphs.clear()
