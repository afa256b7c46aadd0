"""What the Hopper attention kernels share: fetching tiles by TMA without crossing a sequence's end."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longspan.device.hopper import OPERAND, aligned, copies_landed, copy_layout, copy_rows, opaque_zero, tma_load
from longspan.device.maths import tanh
from longspan.ops.attention.triton_layout import cache_strides, tile_span


def source_of(tensor: Tensor, tile_rows: int) -> tuple[TensorDescriptor, Tensor, tuple[int, ...]]:
    """A descriptor, the tensor, and its (sequence, token, head) strides.

    The descriptor's rows are tokens. Its columns span all else, so one column offset picks cache and head.
    """
    tensor = aligned(tensor)
    if tensor.stride(-3) == 0 or column_span(tensor) >= 2**31:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    strides = cache_strides(tensor)[:3]
    shape = [tensor.shape[-3], column_span(tensor)]
    block = [tile_rows, tensor.shape[-1]]
    return TensorDescriptor(tensor, shape, [strides[1], 1], block, OPERAND.value), tensor, strides


def column_span(tensor: Tensor) -> int:
    sequence_stride, _, head_stride, _ = cache_strides(tensor)
    return (tensor.shape[0] - 1) * sequence_stride + (tensor.shape[-2] - 1) * head_stride + tensor.shape[-1]


@gluon.jit
def fetch(
    source: gl.tuple, sequence: gl.tensor, head: gl.tensor, first: gl.tensor, count: gl.tensor,
    target: gl.shared_memory_descriptor, filled: gl.shared_memory_descriptor, FINITE: gl.constexpr,
) -> None:  # fmt: skip
    """Fill `target` from token `first`, with zeros after `count` rows, and arrive once on `filled`.

    TMA would bring the next sequence's values, whose NaN survives a weight of zero. A tile that crosses
    the end is therefore copied by the threads, unless the values are FINITE, as under a plan.
    """
    descriptor, base, strides = source
    ROWS: gl.constexpr = target.shape[0]
    column = (sequence * strides[0] + head * strides[2]).to(gl.int32)
    if FINITE or count >= ROWS:
        mbarrier.expect(filled, descriptor.block_type.nbytes)
        tma_load(descriptor, [first.to(gl.int32), column], filled, target)
    else:
        row = opaque_zero(count + ROWS * 4) + gl.arange(0, ROWS, gl.SliceLayout(1, copy_layout(4)))
        copy_rows(target, base + column + (first.to(gl.int64) + row) * strides[1], row < count)
        copies_landed()
        mbarrier.arrive(filled)


@gluon.jit
def column_tile(tile: gl.tensor, entries: gl.tensor, columns: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """A tile's first column, and the column that it must stop before. Under a plan, tiles cut up its entries."""
    if entries is None:
        start, stop = tile * TILE, columns
    else:
        start, stop = tile_span((0, 0, 0, 0), entries, tile, columns, False, TILE)
    return start, stop


@gluon.jit
def squash(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """tanh. The hardware's is good to 11 bits, which is finer than bfloat16 logits but not than float16."""
    if dtype == gl.bfloat16:
        result = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)
    else:
        result = tanh(x)
    return result
