"""Adding [rows, features] tiles into a gradient by row id, from many programs at once.

Float32 atomics are fastest, but their sum depends on the order of arrival. For repeatable gradients
the sums are int64 fixed point, where addition is associative. Terms are even numbers there, which
leaves the lowest bit to record that one of them was not finite.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch

_BOUND_BITS = 60  # the scaled bound is below 2^60: one bit for the flag, two for the terms' rounding
_TERM_LIMIT = tl.constexpr(2.0 ** (_BOUND_BITS + 1))
_BLOCK = 2048


class Accumulator(NamedTuple):
    sums: Tensor  # contiguous; float32, or int64 in units of 1 / (2 * fixed_scale)
    fixed_scale: Tensor | None  # one float32 power of two; None beside float32 sums


def new_accumulator(shape: Sequence[int], device: torch.device, bound: Tensor | None = None) -> Accumulator:
    """Zeroed sums: float32, or fixed point if there is a `bound`. Never waits for the device.

    `bound` has one element, and is at least the sum of the magnitudes of the finite terms that any
    one element will receive. Terms are rounded to about `bound * 2**-60`. If `bound` is not finite
    in float32, every element that receives a term becomes NaN.
    """
    if bound is None:
        return Accumulator(torch.zeros(shape, dtype=torch.float32, device=device), None)
    bound = bound.float().abs().reshape(1)
    exponent = (bound.view(torch.int32) >> 23) - 126  # bound < 2^exponent
    fixed_scale = (((_BOUND_BITS - exponent).clamp(max=125) + 127) << 23).view(torch.float32)
    sums = torch.zeros(shape, dtype=torch.int64, device=device)
    return Accumulator(sums, fixed_scale.where(bound < torch.inf, torch.nan))


@triton.jit
def scatter_add(
    sums: tl.tensor,
    fixed_scale: tl.tensor,
    row_stride: tl.tensor,
    ids: tl.tensor,
    valid: tl.tensor,
    first_feature: tl.tensor,
    tile: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """`sums[ids[i], first_feature + j] += tile[i, j]`, for `valid` rows and features below FEATURES.

    `sums` and `fixed_scale` point to an `Accumulator`'s fields, and `tile` is float32. Ids may repeat.
    Float32 atomics are vectorised when `row_stride` and `first_feature` are known multiples of 4.
    """
    features = first_feature + tl.arange(0, tile.shape[1])[None, :]
    addresses = sums + (ids.to(tl.int64)[:, None] * row_stride + features)
    present = valid[:, None] & (features < FEATURES)
    if sums.dtype.element_ty == tl.int64:
        # There are no 64-bit vector atomics. Claiming no alignment puts neighbouring elements in
        # neighbouring threads, so that one instruction fills whole sectors.
        addresses = tl.multiple_of(addresses, (8, 8))
        scaled = tile * tl.load(fixed_scale)
        finite = tl.abs(scaled) < _TERM_LIMIT
        units = tl.where(finite, scaled + tl.where(scaled < 0, -0.5, 0.5), 0.0).to(tl.int64)
        tl.atomic_add(addresses, units * 2, present, sem="relaxed")
        if tl.min(finite.to(tl.int32)) == 0:
            tl.atomic_or(addresses, 1, present & ~finite, sem="relaxed")
    else:
        tl.atomic_add(addresses, tile, present, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _from_fixed_point_kernel(
    gradient: tl.tensor, sums: tl.tensor, fixed_scale: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    units = tl.load(sums + places, places < count, 0)
    exponent = tl.load(fixed_scale).to(tl.int32, bitcast=True) >> 23
    unit = (tl.maximum(253 - exponent, 0) << 23).to(tl.float32, bitcast=True)  # exactly 1 / (2 * fixed_scale)
    values = tl.where((units & 1) == 0, units.to(tl.float32) * unit, float("nan"))
    tl.store(gradient + places, values.to(gradient.dtype.element_ty), places < count)


def to_gradient(accumulator: Accumulator, dtype: torch.dtype) -> Tensor:
    """The sums in `dtype`. In fixed point, an element that received a non-finite term is NaN."""
    sums, fixed_scale = accumulator
    if fixed_scale is None:
        return sums.to(dtype)
    gradient = sums.new_empty(sums.shape, dtype=dtype)
    programs = ceil_div(sums.numel(), _BLOCK)
    launch(_from_fixed_point_kernel, programs, sums.device, gradient, sums, fixed_scale, sums.numel(), _BLOCK)
    return gradient
