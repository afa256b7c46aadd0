"""Kernels that put offsets and spans in order, and that find each token's causal range."""

import triton
import triton.language as tl
from torch import Tensor

from longspan.core.offsets import INT32_MAX
from longspan.device.launch import ceil_div, launch

BLOCK = 512  # sequences per step, or tokens per program


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _load_clamped(addresses: tl.tensor, present: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(addresses, present, 0), 0), total).to(tl.int32)


@triton.jit
def _order(
    ordered: tl.tensor, bounds: tl.tensor, rows: tl.tensor, row_stride: tl.tensor, end_stride: tl.tensor,
    total: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Offsets [rows] or, given an `end_stride`, spans [rows, 2]."""
    highest = tl.zeros((), tl.int32)
    for first in range(0, rows, BLOCK):
        row = (first + tl.arange(0, BLOCK)).to(tl.int64)
        addresses, present = bounds + row * row_stride, row < rows
        values = _load_clamped(addresses, present, total)
        if end_stride is None:
            values = tl.maximum(tl.associative_scan(values, 0, _larger), highest)
            highest = tl.max(values)
            tl.store(ordered + row, values, present)
        else:
            ends = _load_clamped(addresses + end_stride, present, total)
            tl.store(ordered + 2 * row, values, present)
            tl.store(ordered + 2 * row + 1, tl.maximum(values, ends), present)


@triton.jit(do_not_specialize=range(12))
def _order_kernel(
    ordered: tl.tensor, bounds: tl.tensor, rows: tl.tensor, row_stride: tl.tensor, end_stride: tl.tensor,
    total: tl.tensor,
    ordered_2: tl.tensor, bounds_2: tl.tensor, rows_2: tl.tensor, row_stride_2: tl.tensor, end_stride_2: tl.tensor,
    total_2: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes both tensors. The second may be None."""
    _order(ordered, bounds, rows, row_stride, end_stride, total, BLOCK)
    if bounds_2 is not None:
        _order(ordered_2, bounds_2, rows_2, row_stride_2, end_stride_2, total_2, BLOCK)


@triton.jit(do_not_specialize=["count", "steps", "first_token", "tokens"])
def _ranges_kernel(
    starts: tl.tensor, ends: tl.tensor, offsets: tl.tensor, count: tl.tensor, steps: tl.tensor,
    first_token: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The `count` offsets are in order, and `steps` is the bit length of that count."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    position = first_token + row
    reached = tl.zeros((BLOCK,), tl.int32)  # offsets at or before the position, found one bit at a time
    start = tl.zeros((BLOCK,), tl.int32)
    for step in range(steps):
        more = reached + (1 << (steps - 1 - step))
        offset = tl.load(offsets + more - 1, more <= count, 0)
        taken = (more <= count) & (offset <= position)
        reached, start = tl.where(taken, more, reached), tl.where(taken, offset, start)
    inside = (reached > 0) & (reached < count)
    tl.store(starts + row, tl.where(inside, start, 0), row < tokens)
    tl.store(ends + row, tl.where(inside, position + 1, 0).to(tl.int32), row < tokens)


def _arguments(ordered: Tensor, bounds: Tensor, total: int) -> tuple[object, ...]:
    row_stride, end_stride, *_ = *bounds.stride(), None
    return ordered, bounds, bounds.shape[0], row_stride, end_stride, min(total, INT32_MAX)


def fill_ordered(
    ordered: list[Tensor], first: Tensor, first_total: int, second: Tensor | None, second_total: int
) -> None:
    others = (None,) * 6 if second is None else _arguments(ordered[1], second, second_total)
    launch(_order_kernel, 1, first.device, *_arguments(ordered[0], first, first_total), *others, BLOCK)


def fill_ranges(starts: Tensor, ends: Tensor, offsets: Tensor, first_token: int) -> None:
    tokens, count = starts.shape[0], offsets.shape[0]
    launch(
        _ranges_kernel, ceil_div(tokens, BLOCK), starts.device,
        starts, ends, offsets, count, count.bit_length(), first_token, tokens, BLOCK,
    )  # fmt: skip
