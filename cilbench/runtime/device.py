"""Choosing and preparing the device and the precision."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from cilbench.errors import InputError
from cilbench.runtime.threads import limit_spin_wait

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Where and how a run computes."""

    device: torch.device
    precision: str
    """Either "bf16" or "fp32"."""
    cuda_graphs: bool = False
    compiles_layers: bool = False
    """Whether the graphs of long phases hold compiled layers, which have no second derivatives."""

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto", cuda_graphs: bool = False) -> "Hardware":
        """Resolve the suite keys `device`, `precision` and `cuda_graphs` on this machine."""
        is_present = {
            "cuda": torch.cuda.is_available(),
            "mps": torch.backends.mps.is_available(),
            "cpu": True,
        }
        available = [name for name in is_present if is_present[name]]
        if device not in ("auto", *available):
            raise InputError(f"device {device!r} is not available here; use auto or {' or '.join(available)}")
        limit_spin_wait()
        # MPS is untested: it lacks float64, and some releases have wrong BatchNorm gradients on it.
        chosen = torch.device(("cuda" if is_present["cuda"] else "cpu") if device == "auto" else device)
        if precision == "auto":
            precision = "bf16" if has_native_bf16(chosen) else "fp32"
        return cls(device=chosen, precision=precision, cuda_graphs=cuda_graphs and chosen.type == "cuda")

    @property
    def dtype(self) -> torch.dtype:
        """The type of activations."""
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def name(self) -> str:
        """The GPU's model, or the CPU's architecture and vector instructions."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"

    def autocast(self) -> torch.autocast:
        """Return the context in which networks run in this precision."""
        # Weights are cast once a step either way, and CUDA graphs forbid the cache.
        enabled = self.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    @contextmanager
    def autotune(self) -> Iterator[None]:
        """Let cuDNN time its algorithms for the shapes in the body, and keep its choices afterwards.

        That synchronizes the device many times, which does not pay for shapes that are rarely used.
        """
        was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = was_enabled

    def prepare(self) -> None:
        """Configure the whole process at the start of a run."""
        limit_spin_wait()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        elif platform.libc_ver()[0] == "glibc":
            # By default glibc returns each large activation to the kernel, which then zeroes it again.
            libc = ctypes.CDLL(None)
            libc.malloc_trim(0)
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, 2**30)

    def get_memory_usage(self) -> int:
        """Return the GPU's peak allocation since `prepare`, or the process's resident size, in bytes."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return psutil.Process().memory_info().rss


def has_onednn(dtype: torch.dtype) -> bool:
    """Return whether oneDNN's fused CPU convolutions support `dtype` here."""
    if not torch.backends.mkldnn.is_available() or torch.ops.mkldnn._is_mkldnn_acl_supported():
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` computes in bf16 without emulation, which is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and has_onednn(torch.bfloat16)
