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
KNOWN_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))  # whose launchers `_start` can call; others always take Triton's way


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

    Only a variant's first launch takes Triton's own way, which is slow. Returns the variant, if that is now known.
    """
    if programs == 0:
        return None
    if (variants := _variants.get((kernel.fn, device))) is not None:
        key, values = _bound(variants, args, options)
        if (compiled := variants.compiled.get(key)) is not None and _start(compiled, programs, device, values):
            return compiled
    return _launch_through_triton(kernel, programs, device, args, options)


def _bound(variants: _Variants, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
    """All that selects a variant, and the value of each of the kernel's parameters."""
    named, specialisation, compiling = variants.bind(*args, **options)
    modes = triton.knobs.runtime.debug, triton.knobs.compilation.instrumentation_mode
    return (*specialisation, *compiling.items(), modes), named.values()


def _launch_through_triton(
    kernel: Any, programs: int, device: torch.device, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if type(kernel) is triton.JITFunction:  # not the interpreter's, nor Gluon's, whose tiles have one swizzle
        kernel.__class__ = Guarded
    with torch.accelerator.device_index(device.index):
        if not hasattr(_this_thread, "has_context"):
            _bind_context(device)
        compiled = kernel.run(*args, grid=(programs,), warmup=False, **{"enable_fp_fusion": True} | options)
        if compiled is None or TRITON_RELEASE not in KNOWN_RELEASES or _is_profiled():
            tape.spoil()
            return None
        bind = kernel.device_caches[triton.runtime.driver.active.get_current_device()][-1]
    variants = _variants.setdefault((kernel.fn, device), _Variants(bind, {}))
    key, values = _bound(variants, args, options)
    variants.compiled[key] = compiled
    tape.note_launch(_on_stream, compiled.run, (programs, 1, 1), _after_the_stream(compiled, values))
    return compiled


def _start(compiled: Any, programs: int, device: torch.device, values: Iterable[Any]) -> bool:
    """Launch a variant that has run before, unless it must take Triton's way. `values` includes the constants."""
    launcher, rest = compiled.run, _after_the_stream(compiled, values)
    if not _on_stream(device, lambda stream: launcher(programs, 1, 1, stream, *rest) or True):
        return False
    tape.note_launch(_on_stream, launcher, (programs, 1, 1), rest)
    return True


def _after_the_stream(compiled: Any, values: Iterable[Any]) -> tuple[Any, ...]:
    """The launcher's last arguments. The three left out are for profilers."""
    return compiled.function, compiled.packed_metadata, None, None, None, *values


def _on_stream(device: torch.device, run: Callable[..., Any], *args: Any) -> Any:
    """`run(stream, *args)` with `device` current. None, with nothing run, if launches must take Triton's way."""
    if _is_profiled() or not hasattr(_this_thread, "has_context"):
        return None
    driver, index = triton.runtime.driver.active, device.index
    if driver.get_current_device() == index:
        return run(driver.get_current_stream(index), *args)
    with torch.accelerator.device_index(index):
        return run(driver.get_current_stream(index), *args)


def _is_profiled() -> bool:
    """Whether anything listens to Triton's launches. A hook is a chain of functions, one function, or None."""
    enter, leave = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


class Series:
    """Launches of one kernel that differ only in `do_not_specialize` integers, and so share a compiled variant."""

    def __init__(self, kernel: Any, device: torch.device, **options: Any) -> None:
        self.kernel, self.device, self.options = kernel, device, options
        self.compiled: Any = None

    def launch(self, programs: int, *args: Any) -> None:
        if self.compiled is None or not _start(self.compiled, programs, self.device, args):
            self.compiled = launch(self.kernel, programs, self.device, *args, **self.options)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, least: int = 16) -> int:
    """The power of two that holds `size`; matrix products need at least 16."""
    return max(least, 1 << (size - 1).bit_length())
