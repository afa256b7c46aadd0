"""Passes over the ids that run ahead of the Hopper kernels, so that all roles agree on each row's tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch
from longspan.ops.sparse_mla.triton_layout import load_ids, used_slots

RUN = 2048  # slots that are sorted together
_COUNTS = ["token_stride", "group_stride", "count", "key_tokens", "groups"]
_LAST = tl.constexpr(2**31 - 1)  # padding that sorts behind every key


@triton.jit(do_not_specialize=_COUNTS)
def _extent_kernel(
    extents: tl.tensor, indices: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    count: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    ids = indices + row // groups * token_stride + row % groups * group_stride
    end, used = used_slots(ids, id_stride, 0, count, key_tokens)
    tl.store(extents + 2 * row, end)
    tl.store(extents + 2 * row + 1, tl.where(used == end, end, 0))


@triton.jit(do_not_specialize=_COUNTS)
def _sort_kernel(
    ordered: tl.tensor, ends: tl.tensor,
    indices: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    count: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, RUN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    source = indices + row // groups * token_stride + row % groups * group_stride
    end = 0
    for first in range(0, count, RUN):
        ids, valid = load_ids(source, id_stride, first, count, key_tokens, RUN)
        next_ids, next_valid = load_ids(source, id_stride, first + 1, count, key_tokens, RUN)
        ids = tl.where(valid, ids.to(tl.int32), _LAST)
        if tl.max((ids > tl.where(next_valid, next_ids.to(tl.int32), _LAST)).to(tl.int32)) > 0:
            ids = tl.sort(ids)
        slots, used = first + tl.arange(0, RUN), tl.sum(valid.to(tl.int32))
        tl.store(ordered + row * count + slots, ids, slots < count)
        end = tl.where(used > 0, first + used, end)
    tl.store(ends + row, end)


def _shape(indices: Tensor, key_tokens: int) -> tuple[object, ...]:
    return indices, *indices.stride(), indices.shape[2], key_tokens, indices.shape[1]


def extents(indices: Tensor, key_tokens: int) -> Tensor:
    """int32 [S, G, 2]: one past the last slot that names a key, and a count of leading slots that all do."""
    result = indices.new_empty((*indices.shape[:2], 2), dtype=torch.int32)
    launch(_extent_kernel, ceil_div(result.numel(), 2), indices.device, result, *_shape(indices, key_tokens))
    return result


def in_order(indices: Tensor, key_tokens: int) -> tuple[Tensor, Tensor]:
    """The ids with each RUN ascending and its padding last, and one past each row's last used slot."""
    ordered = indices.new_empty(indices.shape, dtype=torch.int32)
    ends = ordered.new_empty(indices.shape[:2])
    launch(_sort_kernel, ends.numel(), indices.device, ordered, ends, *_shape(indices, key_tokens), RUN, num_warps=8)
    return ordered, ends
