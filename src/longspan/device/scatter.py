"""Adding [rows, features] tiles into a gradient by row id, from many programs at once.

Float32 atomics are fastest, but their sum depends on the order of arrival. For repeatable gradients
the sums are int64 fixed point, where addition is associative. Each key has its own *step*, the value of one
unit, so a small gradient keeps its precision beside a large one. Terms are stored doubled, which leaves the
lowest bit to record that one of them was not finite.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch
from longspan.device.maths import inverse_of_power

_BOUND_BITS = tl.constexpr(60)  # a sum is below 2^60 steps: one bit is left for the flag, two for the terms' rounding
_TERM_LIMIT = tl.constexpr(2.0**61)
NAN_BITS = tl.constexpr(0x7FC00000)
_IDS = 1024  # ids that `_step_kernel` reads at a time
_ROWS, _FEATURES = 32, 64  # the tile of `_from_fixed_point_kernel`


class Accumulator(NamedTuple):
    """The sums are float32, or int64 counts of half a step."""

    sums: Tensor  # contiguous [keys, groups, features], or [keys, features] for one group
    steps: Tensor | None  # int32 [groups, keys], the bits of float32 powers of two; None beside float32 sums


@triton.jit(do_not_specialize=["token_stride", "group_stride", "id_stride", "count", "keys", "groups", "token_bits"])
def _step_kernel(
    steps: tl.tensor, bounds: tl.tensor,
    indices: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    count: tl.tensor, keys: tl.tensor, groups: tl.tensor, token_bits: tl.tensor, IDS: tl.constexpr,
) -> None:  # fmt: skip
    """Raises the step of each key that a row names, so that its sum would fit even if all tokens added as much.

    A maximum does not depend on the order of arrival, and positive floats order as their bits do.
    """
    row = tl.program_id(0).to(tl.int64)
    indices += row // groups * token_stride + row % groups * group_stride
    steps += row % groups * keys
    exponent = tl.load(bounds + row).to(tl.int32, bitcast=True) >> 23 & 255  # bound < 2^(exponent - 126)
    step = tl.where(exponent == 255, NAN_BITS, tl.maximum(exponent + 1 + token_bits - _BOUND_BITS, 1) << 23)
    for first in range(0, count, IDS):
        slots = first + tl.arange(0, IDS)
        ids = tl.load(indices + slots.to(tl.int64) * id_stride, slots < count, -1)
        valid = (ids >= 0) & (ids < keys)
        lower = valid & (tl.load(steps + ids, valid, 0) < step)  # steps only rise, so a stale read is harmless
        tl.atomic_max(steps + ids, step, lower, sem="relaxed")


def new_accumulator(shape: Sequence[int], indices: Tensor, bounds: Tensor | None = None) -> Accumulator:
    """Zeroed sums for the keys that `indices` [tokens, groups, ids] names: float32, or fixed point given `bounds`.

    `bounds` [tokens, groups] is at least the sum of the magnitudes of the finite terms that a row adds to any one
    element. A key's step is about `tokens * 2**-60` of the largest bound among the rows that name it. If that
    bound is not finite in float32, the key's gradient becomes NaN. Never waits for the device.
    """
    if bounds is None:
        return Accumulator(indices.new_zeros(shape, dtype=torch.float32), None)
    tokens, groups, count = indices.shape
    steps = indices.new_zeros((groups, shape[0]), dtype=torch.int32)
    launch(
        _step_kernel, tokens * groups, indices.device, steps, bounds.float().contiguous(),
        indices, *indices.stride(), count, shape[0], groups, (tokens - 1).bit_length(), _IDS,
    )  # fmt: skip
    return Accumulator(indices.new_zeros(shape, dtype=torch.int64), steps)


@triton.jit
def scatter_add(
    sums: tl.tensor,
    steps: tl.tensor,
    row_stride: tl.tensor,
    ids: tl.tensor,
    valid: tl.tensor,
    first_feature: tl.tensor,
    tile: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """`sums[ids[i], first_feature + j] += tile[i, j]`, for `valid` rows and features below FEATURES.

    `sums` and `steps` point to one group of an `Accumulator`'s fields, and `tile` is float32. Ids may repeat.
    Float32 atomics are vectorised when `row_stride` and `first_feature` are known multiples of 4.
    """
    features = first_feature + tl.arange(0, tile.shape[1])[None, :]
    addresses = sums + (ids.to(tl.int64)[:, None] * row_stride + features)
    present = valid[:, None] & (features < FEATURES)
    if sums.dtype.element_ty == tl.int64:
        # There are no 64-bit vector atomics. Claiming no alignment puts neighbouring elements in
        # neighbouring threads, so that one instruction fills whole sectors.
        addresses = tl.multiple_of(addresses, (8, 8))
        scaled = tile * inverse_of_power(tl.load(steps + ids[:, None], valid[:, None], 0))
        finite = tl.abs(scaled) < _TERM_LIMIT
        units = tl.where(finite, scaled + tl.where(scaled < 0, -0.5, 0.5), 0.0).to(tl.int64)
        tl.atomic_add(addresses, units * 2, present, sem="relaxed")
        if tl.min(finite.to(tl.int32)) == 0:
            tl.atomic_or(addresses, 1, present & ~finite, sem="relaxed")
    else:
        tl.atomic_add(addresses, tile, present, sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def _from_fixed_point_kernel(
    gradient: tl.tensor, sums: tl.tensor, steps: tl.tensor, rows: tl.tensor, features: tl.tensor,
    ROWS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    step = tl.load(steps + row, row < rows, 0).to(tl.float32, bitcast=True)
    for first in range(0, features, FEATURES):
        feature = first + tl.arange(0, FEATURES)[None, :]
        places, present = row * features + feature, (row < rows) & (feature < features)
        halves = tl.load(sums + places, present, 0)
        values = tl.where((halves & 1) == 0, (halves >> 1).to(tl.float32) * step, float("nan"))
        tl.store(gradient + places, values.to(gradient.dtype.element_ty), present)


def to_gradient(accumulator: Accumulator, dtype: torch.dtype) -> Tensor:
    """The sums in `dtype`. In fixed point, an element that received a non-finite term is NaN."""
    sums, steps = accumulator
    if steps is None:
        return sums.to(dtype)
    gradient, rows = sums.new_empty(sums.shape, dtype=dtype), steps.numel()
    launch(
        _from_fixed_point_kernel, ceil_div(rows, _ROWS), sums.device,
        gradient, sums, steps.T.contiguous(), rows, sums.shape[-1], _ROWS, _FEATURES,
    )  # fmt: skip
    return gradient
