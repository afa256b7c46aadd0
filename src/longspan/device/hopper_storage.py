"""Fetching tiles of a packed or padded tensor into shared memory by TMA, without crossing a sequence's end.

Past that end lie the next sequence's values, and a NaN among them would survive a weight of zero. TMA writes zeros in
place of whatever is outside its descriptor's shape, so the descriptor has these axes:

1. A fixed step that cancels FAR rows, once addresses have wrapped around at 64 bits.
2. *Places*: offsets into the tensor in units of 16 bytes. A tile's place is where its last real row ends.
3. FAR rows, which therefore end at that place. A tile with `count` real rows starts `count` before their end.
4. Features.

Moving the base back would save the first axis, but the base must be a real address.

Gluon's shapes are powers of two, so a tile is a tuple of *parts*: one, or for example three of 64 for 192 features.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longspan.device.hopper import OPERAND, product_layout, tma_load
from longspan.device.storage import Strided

UNIT = gl.constexpr(8)  # 16-bit elements in a place
FAR = gl.constexpr(2**30)
_PLACES = 2**31 - 1
_BOX = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)


class Source(NamedTuple):
    """Built inside a kernel: Triton 3.6 cannot launch with a descriptor in a tuple."""

    descriptor: gl.tensor
    tensor: Strided


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if TMA could not read it."""
    *outer, inner = tensor.stride()
    reach = outer[-2] + sum((size - 1) * stride for size, stride in zip(tensor.shape, outer, strict=False))
    misaligned = tensor.data_ptr() % 16 or any(stride % UNIT.value for stride in outer)
    if inner != 1 or misaligned or outer[-2] == 0 or reach >= _PLACES * UNIT.value:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def describe(tensor: Tensor, rows: int, width: int, widest_part: int = 256) -> TensorDescriptor:
    """For tiles of `rows` x `width` from a `readable` tensor."""
    token_stride, part = tensor.stride(-3), min(width & -width, widest_part)
    shape = [FAR.value + 1, _PLACES, FAR.value, tensor.shape[-1]]
    strides = [2**64 // FAR.value - token_stride, UNIT.value, token_stride, 1]
    return TensorDescriptor(tensor, shape, strides, [1, 1, rows, part], _BOX)


@gluon.jit
def new_tiles(descriptor: gl.tensor, STAGES: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """Room for one of the descriptor's tiles in each stage of a ring."""
    dtype: gl.constexpr = descriptor.dtype
    ROWS: gl.constexpr = descriptor.block_type.shape[2]
    PART: gl.constexpr = descriptor.block_type.shape[3]
    parts = ()
    for _ in gl.static_range(WIDTH // PART):
        parts = parts + (gl.allocate_shared_memory(dtype, [STAGES, ROWS, PART], OPERAND),)  # type: ignore[assignment]
    return parts


@gluon.jit
def tile_at(tiles: gl.tuple, stage: gl.tensor) -> gl.tuple:
    return [part.index(stage) for part in tiles]


@gluon.jit
def rows_of(tile: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    """The 64 rows that one warpgroup multiplies."""
    return [part.slice(FIRST, 64) for part in tile]


@gluon.jit
def fetch(
    source: Source, sequence: gl.tensor, head: gl.tensor, first: gl.tensor, count: gl.tensor,
    tile: gl.tuple, filled: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """Fill the tile from token `first`, with zeros after `count` rows, and arrive once on the barrier `filled`."""
    ROWS: gl.constexpr = tile[0].shape[0]
    PART: gl.constexpr = tile[0].shape[1]
    tensor, count = source.tensor, gl.minimum(gl.maximum(count, 0), ROWS)
    # Places fit 32 bits, so they come out right even where a stride or a term does not.
    place = sequence * _in_units(tensor.sequence_stride) + head * _in_units(tensor.head_stride)
    place += (first.to(gl.int32) + count) * _in_units(tensor.token_stride)
    mbarrier.expect(filled, len(tile) * source.descriptor.block_type.nbytes)
    for index in gl.static_range(len(tile)):
        box = tile[index].reshape([1, 1, ROWS, PART])
        tma_load(source.descriptor, [FAR, place, FAR - count, index * PART], filled, box)


@gluon.jit
def _in_units(stride: gl.tensor) -> gl.tensor:
    return gl.to_tensor(stride >> 3).to(gl.int32)


@gluon.jit
def start_matching(rows: gl.tuple, columns: gl.tuple) -> gl.tensor:
    """Start the product of 64 `rows` with the transposed `columns`. It is one group for each part."""
    COLUMNS: gl.constexpr = columns[0].shape[0]
    product = gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS))
    for index in gl.static_range(len(rows)):
        product = warpgroup_mma(rows[index], columns[index].permute((1, 0)), product, use_acc=index > 0, is_async=True)
    return product
