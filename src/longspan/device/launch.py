"""Launching a kernel, and the facts about a device that choose its tiles."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from longspan.core.backends import interpreting


class Target(NamedTuple):
    architecture: str  # "sm_90", "gfx942", ... or "interpreter"
    processors: int


@functools.cache
def target_of(device: torch.device) -> Target:
    if interpreting():
        return Target("interpreter", 2)
    driver = triton.runtime.driver.active
    with torch.accelerator.device_index(device.index):
        target = driver.get_current_target()
    architecture = f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)
    return Target(architecture, driver.utils.get_device_properties(device.index)["multiprocessor_count"])


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run on `device`'s current stream. Grids have one axis, since the others stop at 65,535."""
    if programs > 0:
        with torch.accelerator.device_index(device.index):
            kernel.run(*args, grid=(programs,), warmup=False, enable_fp_fusion=True, **options)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, least: int = 16) -> int:
    """The power of two that holds `size`; matrix products need at least 16."""
    return max(least, 1 << (size - 1).bit_length())
