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
    VECTORS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    # A block is VECTORS runs of VECTOR pairs. It continues across rows, so any width fills it.
    first = tl.program_id(0).to(tl.int64) * VECTORS
    vector = tl.arange(0, VECTORS)[:, None]
    local = (first % (WIDTH // VECTOR)).to(tl.int32) + vector
    row = first // (WIDTH // VECTOR) + local // (WIDTH // VECTOR)
    column = (local % (WIDTH // VECTOR)).to(tl.int64) * VECTOR
    lane, pair_lane = tl.arange(0, VECTOR)[None, :], tl.arange(0, 2 * VECTOR)[None, :]
    flat = (first + vector) * VECTOR
    present = row < rows

    source = x + row * row_step * ALIGNMENT
    if INTERLEAVED:
        pairs = tl.load(source + (2 * column + pair_lane) * column_stride, present).to(tl.float32)
        raw_gate, raw_up = tl.split(tl.reshape(pairs, (VECTORS, VECTOR, 2)))
    else:
        raw_gate = tl.load(source + (column + lane) * column_stride, present).to(tl.float32)
        raw_up = tl.load(source + (column + WIDTH + lane) * column_stride, present).to(tl.float32)

    # Comparisons rather than tl.minimum, which drops NaN.
    gate = tl.where(raw_gate > limit, limit, raw_gate)
    up = tl.where(raw_up > limit, limit, tl.where(raw_up < -limit, -limit, raw_up)) + up_bias
    sigmoid = 1 / (1 + tl.exp(-alpha * gate))

    if grad_out is None:
        tl.store(result + flat + lane, gate * sigmoid * up, present)
    else:
        grad = tl.load(grad_out + flat + lane, present).to(tl.float32) * sigmoid
        grad_gate = tl.where(raw_gate > limit, 0.0, grad * up * (1 + alpha * gate * (1 - sigmoid)))
        grad_up = tl.where(tl.abs(raw_up) > limit, 0.0, grad * gate)
        if INTERLEAVED:
            grad_pairs = tl.reshape(tl.join(grad_gate, grad_up), (VECTORS, 2 * VECTOR))
            tl.store(result + 2 * flat + pair_lane, grad_pairs, present)
        else:
            tl.store(result + flat + row * WIDTH + lane, grad_gate, present)
            tl.store(result + flat + (row + 1) * WIDTH + lane, grad_up, present)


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
    vector = math.gcd(width, (8 if interleaved else 16) // x.element_size())  # 16 bytes a load
    launch(
        _swiglu_kernel, ceil_div(rows * width, BLOCK), x.device,
        x, grad_out, result, rows, row_stride // alignment, column_stride,
        alpha, math.inf if limit is None else limit, up_bias,
        width, alignment, interleaved, BLOCK // vector, vector, num_warps=WARPS,
    )  # fmt: skip
