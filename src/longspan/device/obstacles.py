"""What keeps Triton or the Hopper kernels off a device: a reason, or None. Triton is imported only when asked about."""

import functools
import importlib.util

import torch

from longspan.core.backends import interpreting


@functools.cache
def _kernel_obstacle(device: torch.device, dtype: torch.dtype, oldest_triton: tuple[int, int]) -> str | None:
    if dtype == torch.float64:
        return "kernels do not take float64"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (GPU builds of torch bring it; otherwise `pip install triton`)"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < oldest_triton:
        return f"it needs Triton {oldest_triton[0]}.{oldest_triton[1]} or newer, found {triton.__version__}"
    if interpreting():
        return None
    if device.type in ("cpu", "meta"):
        return f"the tensors are on {device}; Triton needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    try:
        with torch.accelerator.device_index(device.index):
            target = triton.runtime.driver.active.get_current_target()
    except RuntimeError as error:
        return f"Triton has no driver for {device} ({error})"
    if device.type != ("cuda" if target.backend == "hip" else target.backend):
        return f"Triton drives {target.backend} devices here, and the tensors are on {device}"
    oldest = 89 if dtype == torch.float8_e4m3fn else 80
    if target.backend == "cuda" and target.arch < oldest:
        return f"{dtype} kernels need sm_{oldest} or newer, and {device} is sm_{target.arch}"
    return None


def triton_obstacle(
    tensor: torch.Tensor, oldest_triton: tuple[int, int] = (3, 6), dtype: torch.dtype | None = None
) -> str | None:
    """Why no Triton kernel can take `tensor`, or one like it of `dtype`. None if one can."""
    return _kernel_obstacle(tensor.device, dtype or tensor.dtype, oldest_triton)


@functools.cache
def hopper_obstacle(device: torch.device) -> str | None:
    """Why the Gluon kernels cannot run on a device that Triton can drive."""
    if interpreting():
        return "Gluon kernels do not run in Triton's interpreter"
    architecture = architecture_of(device)
    return None if architecture == "sm_90" else f"it needs an sm_90 GPU, and {device} is {architecture}"


def architecture_of(device: torch.device) -> str:
    """Triton's name for the device's instruction set: "sm_90", "gfx942", ..."""
    import triton

    with torch.accelerator.device_index(device.index):
        target = triton.runtime.driver.active.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)
