"""Launching a kernel, and the facts about a device that choose its tiles."""

import functools
import threading
from typing import Any, NamedTuple

import torch
import triton

from longspan.core.backends import interpreting
from longspan.device.obstacles import architecture_of
from longspan.device.ptxas import Guarded


class Target(NamedTuple):
    architecture: str  # "sm_90", "gfx942", ... or "interpreter"
    processors: int


@functools.cache
def target_of(device: torch.device) -> Target:
    if interpreting():
        return Target("interpreter", 2)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Target(architecture_of(device), properties["multiprocessor_count"])


_this_thread = threading.local()


def _bind_context(device: torch.device) -> None:
    """A new thread has no CUDA context until a runtime call needs one, and Triton makes TMA descriptors before that."""
    if device.type == "cuda":
        torch.cuda.Event().record()  # needs one, takes no memory, waits for nothing, and is allowed during a capture
        _this_thread.has_context = True


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> Any:
    """Run on `device`'s current stream. Grids have one axis, since the others stop at 65,535.

    Returns the compiled kernel, if one ran.
    """
    if programs == 0:
        return None
    if type(kernel) is triton.JITFunction:  # not the interpreter's, nor Gluon's, whose tiles have one swizzle
        kernel.__class__ = Guarded
    with torch.accelerator.device_index(device.index):
        if not hasattr(_this_thread, "has_context"):
            _bind_context(device)
        return kernel.run(*args, grid=(programs,), warmup=False, enable_fp_fusion=True, **options)


class Series:
    """Launches of one kernel that differ only in `do_not_specialize` integers.

    After the first, they skip Triton's look-up of the compiled variant, which is most of a launch's cost.
    """

    def __init__(self, kernel: Any, device: torch.device, **options: Any) -> None:
        self.kernel, self.device, self.options = kernel, device, options
        self.compiled: Any = None

    def launch(self, programs: int, *args: Any) -> None:
        if self.compiled is None:
            self.compiled = launch(self.kernel, programs, self.device, *args, **self.options)
        else:
            with torch.accelerator.device_index(self.device.index):
                self.compiled[programs, 1, 1](*args)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, least: int = 16) -> int:
    """The power of two that holds `size`; matrix products need at least 16."""
    return max(least, 1 << (size - 1).bit_length())
