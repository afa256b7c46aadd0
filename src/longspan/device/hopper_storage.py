"""Fetching tiles of a packed or padded tensor into shared memory by TMA, without crossing a sequence's end."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longspan.device.hopper import OPERAND, aligned, copies_landed, copy_layout, copy_rows, opaque_zero, tma_load
from longspan.device.storage import Strided, strided


class Source(NamedTuple):
    """Built inside a kernel: Triton 3.6 cannot launch with a descriptor in a tuple."""

    descriptor: gl.tensor
    tensor: Strided


def _column_count(tensor: Tensor) -> int:
    strides = strided(tensor)
    last_head = (tensor.shape[0] - 1) * strides.sequence_stride + (tensor.shape[-2] - 1) * strides.head_stride
    return last_head + tensor.shape[-1]


def describe(tensor: Tensor, tile_rows: int) -> TensorDescriptor:
    """A descriptor whose `base` is the tensor, or a copy if TMA could not read it.

    Its rows are tokens. Its columns span everything else, so one column offset picks the cache and the head.
    """
    tensor = aligned(tensor)
    if tensor.stride(-3) == 0 or (columns := _column_count(tensor)) >= 2**31:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        columns = _column_count(tensor)
    block = [tile_rows, tensor.shape[-1]]
    return TensorDescriptor(tensor, [tensor.shape[-3], columns], [tensor.stride(-3), 1], block, OPERAND.value)


@gluon.jit
def fetch(
    source: Source, sequence: gl.tensor, head: gl.tensor, first: gl.tensor, count: gl.tensor,
    target: gl.shared_memory_descriptor, filled: gl.shared_memory_descriptor, FINITE: gl.constexpr,
) -> None:  # fmt: skip
    """Fill `target` from token `first`, with zeros after `count` rows, and arrive once on the barrier `filled`.

    Past `count`, TMA would bring the next sequence's values, and a NaN among them survives a weight of zero. So the
    threads copy such a tile themselves. If all values are FINITE, TMA takes every tile and the extra rows stay.
    """
    ROWS: gl.constexpr = target.shape[0]
    tensor = source.tensor
    column = (sequence * tensor.sequence_stride + head * tensor.head_stride).to(gl.int32)
    if FINITE or count >= ROWS:
        mbarrier.expect(filled, source.descriptor.block_type.nbytes)
        tma_load(source.descriptor, [first.to(gl.int32), column], filled, target)
    else:
        # The zero keeps this rare path's offsets from being hoisted into the loader's few registers.
        row = opaque_zero(count + ROWS * 4) + gl.arange(0, ROWS, gl.SliceLayout(1, copy_layout(4)))
        copy_rows(target, tensor.base + column + (first.to(gl.int64) + row) * tensor.token_stride, row < count)
        copies_landed()
        mbarrier.arrive(filled)
