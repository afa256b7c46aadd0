"""Rotation and fp8 quantisation in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded
from longspan.device.maths import INFINITY, dot
from longspan.device.tiles import store_tile
from longspan.ops.quantize import reference

FP8_MAX, LEAST_RANGE = tl.constexpr(reference.FP8_MAX), tl.constexpr(reference.LEAST_RANGE)
STEP = tl.constexpr(16)  # features per product with the Hadamard matrix


@triton.jit
def _hadamard_rows(first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Entry (i, j) is -1 where i & j has an odd number of bits."""
    bits = (first + tl.arange(0, STEP))[:, None] & tl.arange(0, WIDTH)[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    return tl.where(bits & 1 == 1, -1.0, 1.0)


@triton.jit(do_not_specialize=["vectors", "heads"])
def _quantize_kernel(
    x: tl.tensor, strides: tl.tuple, values: tl.tensor, scales: tl.tensor, vectors: tl.tensor, heads: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, ROTATE: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * ROWS
    vector = first + tl.arange(0, ROWS)
    source = x + (vector // heads * strides[0] + vector % heads * strides[1])[:, None]
    present = vector[:, None] < vectors
    feature = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    if ROTATE:
        tile = tl.zeros((ROWS, WIDTH), tl.float32)
        for start in range(0, DIM, STEP):
            part = start + tl.arange(0, STEP).to(tl.int64)[None, :]
            piece = tl.load(source + part * strides[2], present & (part < DIM), 0.0)
            tile = dot(piece, _hadamard_rows(start, WIDTH).to(piece.dtype), tile)
        tile = (tile * DIM**-0.5).to(x.dtype.element_ty).to(tl.float32)
    else:
        tile = tl.load(source + feature * strides[2], present & (feature < DIM), 0.0).to(tl.float32)

    size = tl.max(tl.where(tile == tile, tl.abs(tile), INFINITY), 1)
    needed = tl.maximum(size, LEAST_RANGE) * (1 / FP8_MAX)
    exponent = (needed.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000  # up to a power of two
    scale = tl.where(size < INFINITY, exponent.to(tl.float32, bitcast=True), float("nan"))
    inverse = tl.where(size < INFINITY, (0x7F000000 - exponent).to(tl.float32, bitcast=True), float("nan"))
    tl.store(scales + vector, scale, vector < vectors)
    store_tile(values, DIM, first, vectors, tile * inverse[:, None], DIM)


def quantize(x: Tensor, rotate: bool, values: Tensor, scales: Tensor) -> None:
    dim, strides = x.shape[-1], x.stride()
    heads, strides = (1, (strides[0], 0, strides[1])) if x.dim() == 2 else (x.shape[1], strides)
    vectors, rows = scales.numel(), 128 // x.element_size() if dim <= 128 else 16
    launch(
        _quantize_kernel, ceil_div(vectors, rows), x.device,
        x, strides, values, scales, vectors, heads, dim, padded(dim), rows, rotate, num_warps=4,
    )  # fmt: skip
