"""Launching a kernel, and the facts about a device that choose its tiles."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import triton

from longspan.core import tape
from longspan.core.backends import interpreting
from longspan.device.obstacles import architecture_of
from longspan.device.ptxas import Guarded

TRITON_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
KNOWN_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))  # whose launchers `start` can call; others always take Triton's way


class Target(NamedTuple):
    architecture: str  # "sm_90", "gfx942", ... or "interpreter"
    processors: int


@functools.cache
def target_of(device: torch.device) -> Target:
    if interpreting():
        return Target("interpreter", 2)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Target(architecture_of(device), properties["multiprocessor_count"])


class _Variants(NamedTuple):
    """A kernel's compiled forms on one device."""

    bind: Callable[..., Any]  # Triton's own reading of the arguments, so both tell variants apart alike
    compiled: dict[tuple[Any, ...], Any]


_variants: dict[tuple[Any, torch.device], _Variants] = {}
_this_thread = threading.local()


def _bind_context(device: torch.device) -> None:
    """A new thread has no CUDA context until a runtime call needs one, and Triton makes TMA descriptors before that."""
    if device.type == "cuda":
        torch.cuda.Event().record()  # needs one, takes no memory, waits for nothing, and is allowed during a capture
    _this_thread.has_context = True


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> Any:
    """Run on `device`'s current stream. Grids have one axis, since the others stop at 65,535.

    Returns the compiled kernel, if one ran. Only a variant's first launch takes Triton's own way, which is slow.
    """
    if programs == 0:
        return None
    if (variants := _variants.get((kernel.fn, device))) is None:
        return _launch_through_triton(kernel, programs, device, args, options)
    key, values = _bound(variants, args, options)
    if (compiled := variants.compiled.get(key)) is None:
        return _launch_through_triton(kernel, programs, device, args, options)
    start(compiled, programs, device, values)
    return compiled


def _bound(variants: _Variants, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
    """All that selects a variant, and the value of each of the kernel's parameters."""
    named, specialisation, compiling = variants.bind(*args, **options)
    modes = triton.knobs.runtime.debug, triton.knobs.compilation.instrumentation_mode
    return (*specialisation, *compiling.items(), modes), named.values()


def _launch_through_triton(
    kernel: Any, programs: int, device: torch.device, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    tape.spoil()
    if type(kernel) is triton.JITFunction:  # not the interpreter's, nor Gluon's, whose tiles have one swizzle
        kernel.__class__ = Guarded
    with torch.accelerator.device_index(device.index):
        if not hasattr(_this_thread, "has_context"):
            _bind_context(device)
        compiled = kernel.run(*args, grid=(programs,), warmup=False, enable_fp_fusion=True, **options)
        if compiled is not None and TRITON_RELEASE in KNOWN_RELEASES:
            bind = kernel.device_caches[triton.runtime.driver.active.get_current_device()][-1]
            variants = _variants.setdefault((kernel.fn, device), _Variants(bind, {}))
            variants.compiled[_bound(variants, args, options)[0]] = compiled
    return compiled


def start(compiled: Any, programs: int, device: torch.device, values: Iterable[Any]) -> None:
    """Launch a variant that has run before. `values` has one for each parameter, constants too."""
    tape.note_launch(_start, (compiled, programs, device), values)
    _start(compiled, programs, device, values)


def _start(compiled: Any, programs: int, device: torch.device, values: Iterable[Any]) -> None:
    with torch.accelerator.device_index(device.index):
        if not hasattr(_this_thread, "has_context"):
            _bind_context(device)
        enter, leave = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):  # a profiler is listening
            compiled[programs, 1, 1](*values)
        else:
            stream = triton.runtime.driver.active.get_current_stream(device.index)
            compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *values)


class Series:
    """Launches of one kernel that differ only in `do_not_specialize` integers, and so share a compiled variant."""

    def __init__(self, kernel: Any, device: torch.device, **options: Any) -> None:
        self.kernel, self.device, self.options = kernel, device, options
        self.compiled: Any = None

    def launch(self, programs: int, *args: Any) -> None:
        if self.compiled is None or TRITON_RELEASE not in KNOWN_RELEASES:
            self.compiled = launch(self.kernel, programs, self.device, *args, **self.options)
        else:
            start(self.compiled, programs, self.device, args)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, least: int = 16) -> int:
    """The power of two that holds `size`; matrix products need at least 16."""
    return max(least, 1 << (size - 1).bit_length())
