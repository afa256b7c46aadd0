"""Which backend runs a call, and why another cannot."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Mapping

import torch

BACKENDS = (None, "reference", "triton", "hopper")
MAX_TOKENS = 2**30  # kernels add and subtract positions in 32 bits; addresses are 64-bit


def check_backend(backend: object) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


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


def triton_obstacle(tensor: torch.Tensor, oldest_triton: tuple[int, int] = (3, 6)) -> str | None:
    """Why no Triton kernel can take `tensor`, or None if one can."""
    return _kernel_obstacle(tensor.device, tensor.dtype, oldest_triton)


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


def limit_obstacle(*limits: tuple[str, int, int]) -> str | None:
    """The first of the (what, size, largest size) limits that is exceeded, in words."""
    for what, size, largest in limits:
        if size > largest:
            return f"kernels take {what} up to {largest}, got {size}"
    return None


def wants_reference(backend: str | None, device: torch.device) -> bool:
    """True when the choice needs no look at Triton, which then stays unloaded."""
    return backend == "reference" or (backend is None and device.type == "cpu")


def choose_backend(operator: str, backend: str | None, obstacles: Mapping[str, str | None]) -> str:
    """`obstacles` lists the operator's kernel backends, fastest first, with what stops each."""
    if backend is not None:
        obstacle = obstacles.get(backend, "it has no such kernels")
        if obstacle is not None:
            raise ValueError(f"{operator} cannot run on backend={backend!r}: {obstacle}")
        return backend
    for name, obstacle in obstacles.items():
        if obstacle is None:
            return name
    _warn_once(f"longspan.{operator} falls back to its slow reference: {obstacles['triton']}")
    return "reference"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
