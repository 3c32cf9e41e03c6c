"""Replaying a whole training step as one CUDA graph, in place of hundreds of kernel launches."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Self

import torch
from torch import Tensor, nn

from cilbench.runtime import cuda_streams


class GraphedStep:
    """A context in which calls of `step(batch_size)` are replayed from one graph for each batch size.

    The Python code in `step` runs for the first two calls of each size only: once to initialize lazy
    state, and once to capture.
    """

    def __init__(self, step: Callable[[int], None]) -> None:
        self._step = step
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._warm_sizes: set[int] = set()
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self._stream = cuda_streams.get_capture_stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        self._exit_stack.enter_context(torch.cuda.stream(self._stream))
        return self

    def __call__(self, batch_size: int) -> None:
        if batch_size not in self._graphs:
            cuda_streams.acquire_host()
            if batch_size not in self._warm_sizes:
                self._warm_sizes.add(batch_size)
                self._step(batch_size)
                return
            self._capture(batch_size)
        cuda_streams.release_host()
        self._graphs[batch_size].replay()

    def _capture(self, batch_size: int) -> None:
        # torch.cuda.graph would synchronize the device, and forbid other runs' threads to use it.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            self._step(batch_size)
        finally:
            graph.capture_end()
        self._graphs[batch_size] = graph

    def __exit__(self, *exception: object) -> None:
        with self._exit_stack:
            cuda_streams.acquire_host()
            self._stream.synchronize()
            # The garbage collector must not destroy a graph later, while another is being captured.
            self._graphs.clear()
            torch.cuda.empty_cache()


def run_on_streams(modules: Iterable[nn.Module], inputs: Tensor) -> list[Tensor]:
    """Return each module's output for `inputs`. In a graph, they are computed concurrently on side streams.

    Outside a capture, Python launches kernels too slowly for any to overlap, and another run that shares the
    side streams could reuse an output's memory before this run has read it.
    """
    if not torch.cuda.is_current_stream_capturing():
        return [module(inputs) for module in modules]
    main_stream, side_streams, outputs = torch.cuda.current_stream(), [], []
    for index, module in enumerate(modules):
        side_streams.append(stream := cuda_streams.get_side_stream(index, inputs.device))
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            outputs.append(module(inputs))
    for stream in side_streams:
        main_stream.wait_stream(stream)
    return outputs
