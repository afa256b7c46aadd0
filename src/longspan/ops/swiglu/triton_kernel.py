"""One kernel for clamped SwiGLU in both directions and both layouts.

It keeps to what Triton 3.2 has, the version on MUSA cards: no tuple arguments, no descriptors.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch

BLOCK = 1024  # gate-up pairs per program
WARPS = 4


@triton.jit
def _locate(
    first: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Rows and columns of COUNT consecutive elements. Blocks run across rows, so any width fills them."""
    local = (first % WIDTH).to(tl.int32) + tl.arange(0, COUNT)
    return first // WIDTH + local // WIDTH, (local % WIDTH).to(tl.int64)


@triton.jit(do_not_specialize=["rows", "row_step"])
def _swiglu_kernel(
    x: tl.tensor,
    grad_out: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    row_step: tl.tensor,
    column_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_bias: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    row, column = _locate(first, BLOCK, WIDTH)
    present = row < rows
    if INTERLEAVED:
        pair_row, pair_column = _locate(2 * first, 2 * BLOCK, 2 * WIDTH)
        pairs = tl.load(x + pair_row * row_step * ALIGNMENT + pair_column * column_stride, pair_row < rows)
        raw_gate, raw_up = tl.split(tl.reshape(pairs.to(tl.float32), (BLOCK, 2)))
    else:
        source = x + row * row_step * ALIGNMENT
        raw_gate = tl.load(source + column * column_stride, present).to(tl.float32)
        raw_up = tl.load(source + (column + WIDTH) * column_stride, present).to(tl.float32)

    # Comparisons rather than tl.minimum, which drops NaN.
    gate = tl.where(raw_gate > limit, limit, raw_gate)
    up = tl.where(raw_up > limit, limit, tl.where(raw_up < -limit, -limit, raw_up)) + up_bias
    sigmoid = 1 / (1 + tl.exp(-alpha * gate))

    flat = first + tl.arange(0, BLOCK)
    if grad_out is None:
        tl.store(result + flat, gate * sigmoid * up, present)
    else:
        grad = tl.load(grad_out + flat, present).to(tl.float32) * sigmoid
        grad_gate = tl.where(raw_gate > limit, 0.0, grad * up * (1 + alpha * gate * (1 - sigmoid)))
        grad_up = tl.where(tl.abs(raw_up) > limit, 0.0, grad * gate)
        if INTERLEAVED:
            grad_pairs = tl.reshape(tl.join(grad_gate, grad_up), (2 * BLOCK,))
            tl.store(result + 2 * first + tl.arange(0, 2 * BLOCK), grad_pairs, pair_row < rows)
        else:
            tl.store(result + flat + row * WIDTH, grad_gate, present)
            tl.store(result + flat + (row + 1) * WIDTH, grad_up, present)


def run(
    x: Tensor,
    grad_out: Tensor | None,
    result: Tensor,
    alpha: float,
    limit: float | None,
    up_bias: float,
    interleaved: bool,
) -> None:
    """Fill the contiguous `result` with the output or, given a contiguous `grad_out`, `x`'s gradient."""
    if x.numel() == 0:
        return
    if x.dim() != 2:
        x = x.reshape(-1, x.shape[-1])
    rows, width = x.shape[0], x.shape[1] // 2
    row_stride, column_stride = x.stride()
    alignment = math.gcd(row_stride, 8)  # Triton by itself notices only multiples of 16
    launch(
        _swiglu_kernel, ceil_div(rows * width, BLOCK), x.device,
        x, grad_out, result, rows, row_stride // alignment, column_stride,
        alpha, math.inf if limit is None else limit, up_bias,
        width, alignment, interleaved, BLOCK, num_warps=WARPS,
    )  # fmt: skip
