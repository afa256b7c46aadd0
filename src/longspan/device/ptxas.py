"""Keeping a fault of `ptxas` out of Triton's kernels for sm_90.

A `wgmma` finds an operand through a 64-bit descriptor: an address plus a constant, whose high word
names the swizzle. Where tiles of two swizzles take turns at one address, `ptxas` 12.8 can lose the
address from one of the sums. The kernel then gives wrong results, or faults. Which variants do depends
on dims and strides, so every kernel with two swizzles is assembled again, its sums done as 32-bit halves.

The cases that fail on an H100 with `ptxas` 12.8 pass with 13.4, which Triton 3.9 brings. Releases between are untried.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

_SUM = re.compile(r"add\.s64\s+(%rd\d+), (%rd\d+), (-?\d+);")
_WORD = 2**32
FIRST_SOUND = (13, 4)  # release of `ptxas`


def _descriptor_sums(ptx: str) -> dict[str, tuple[int, int]]:
    """By the register that a `wgmma` reads: the (high, low) words of the constant in its sum, if it has a high one."""
    descriptors = set(re.findall(r"%rd\d+", "".join(re.findall(r"wgmma\.mma_async[^;]*;", ptx))))
    words = {name: divmod(int(constant) % _WORD**2, _WORD) for name, _, constant in _SUM.findall(ptx)}
    return {name: pair for name, pair in words.items() if name in descriptors and 0 < pair[0] < _WORD - 1}


def at_risk(ptx: str) -> bool:
    return len({high for high, _ in _descriptor_sums(ptx).values()}) > 1


def in_halves(ptx: str) -> str:
    """The same program, since no descriptor's address carries into its high word."""
    sums = _descriptor_sums(ptx)

    def split(match: re.Match[str]) -> str:
        name, base, constant = match.groups()
        high, low = divmod(int(constant) % _WORD**2, _WORD)
        if sums.get(name) != (high, low):
            return match[0]
        return (
            f"{{ .reg .b32 low, high; mov.b64 {{low, high}}, {base}; "
            f"add.u32 low, low, {low}; add.u32 high, high, {high}; mov.b64 {name}, {{low, high}}; }}"
        )

    return _SUM.sub(split, ptx)


def assembler_is_faulty() -> bool:
    from triton.backends.nvidia.compiler import get_ptxas

    return tuple(map(int, get_ptxas(90).version.split(".")[:2])) < FIRST_SOUND


def _for_this_assembler(ptx: str) -> str:
    """`torch.compile` switches a process to torch's newer `ptxas`, so cached PTX may name a version that ours lacks."""
    from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version

    major, minor = divmod(ptx_get_version(get_ptxas(90).version), 10)
    return re.sub(r"\.version \d+\.\d+", f".version {major}.{minor}", ptx, count=1)


def _compile(source: Any, target: Any, options: dict[str, Any], **rest: Any) -> Any:
    compiled = triton.compile(source, target, options, **rest)
    if (target.backend, target.arch) != ("cuda", 90) or not assembler_is_faulty():
        return compiled
    if "ptx" not in compiled.asm:  # it was cached under TRITON_STORE_BINARY_ONLY
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile, triton.knobs.compilation.store_binary_only = True, False
            compiled = triton.compile(source, target, options, **rest)
    if not at_risk(compiled.asm["ptx"]):
        return compiled
    ptx = _for_this_assembler(in_halves(compiled.asm["ptx"]))
    path = get_cache_manager(hashlib.sha256(ptx.encode()).hexdigest()).put(ptx, "kernel.ptx", binary=False)
    return triton.compile(source, target, options | {"ir_override": path}, **rest)


class Guarded(triton.JITFunction):  # type: ignore[misc]
    """Compiles as above. Triton's own hooks would reach every library's kernels, so this replaces one attribute."""

    @property
    def compile(self) -> Callable[..., Any]:
        return _compile

    @compile.setter
    def compile(self, stock: object) -> None:
        pass
