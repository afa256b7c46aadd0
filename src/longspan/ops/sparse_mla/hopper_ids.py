"""Passes over the ids that run ahead of the Hopper kernels, so that all roles agree on each row's tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch
from longspan.device.visits import load_ids, used_slots
from longspan.ops.sparse_mla.triton_tasks import COUNTS, Indices, ids_of_row

RUN = 2048  # slots that are sorted together
_LAST = tl.constexpr(2**31 - 1)  # padding that sorts behind every key


@triton.jit(do_not_specialize=COUNTS)
def _extent_kernel(
    extents: tl.tensor, id_base: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    slots: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    indices = Indices(id_base, token_stride, group_stride, id_stride, slots, key_tokens)
    end, used = used_slots(ids_of_row(indices, row // groups, row % groups), 0)
    tl.store(extents + 2 * row, end)
    tl.store(extents + 2 * row + 1, tl.where(used == end, end, 0))


@triton.jit(do_not_specialize=COUNTS)
def _sort_kernel(
    ordered: tl.tensor, ends: tl.tensor,
    id_base: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    slots: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, RUN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    indices = Indices(id_base, token_stride, group_stride, id_stride, slots, key_tokens)
    listed = ids_of_row(indices, row // groups, row % groups)
    end = 0
    for first in range(0, slots, RUN):
        ids, present = load_ids(listed, first, RUN)
        next_ids, next_present = load_ids(listed, first + 1, RUN)
        ids = tl.where(present, ids.to(tl.int32), _LAST)
        if tl.max((ids > tl.where(next_present, next_ids.to(tl.int32), _LAST)).to(tl.int32)) > 0:  # out of order
            ids = tl.sort(ids)
        slot, used = first + tl.arange(0, RUN), tl.sum(present.to(tl.int32))
        tl.store(ordered + row * slots + slot, ids, slot < slots)
        end = tl.where(used > 0, first + used, end)
    tl.store(ends + row, end)


def _arguments(indices: Tensor, key_tokens: int) -> tuple[object, ...]:
    return indices, *indices.stride(), indices.shape[2], key_tokens, indices.shape[1]


def extents(indices: Tensor, key_tokens: int) -> Tensor:
    """int32 [S, G, 2]: one past the last slot that names a key; then the same again, or 0 if padding comes before."""
    result = indices.new_empty((*indices.shape[:2], 2), dtype=torch.int32)
    launch(_extent_kernel, ceil_div(result.numel(), 2), indices.device, result, *_arguments(indices, key_tokens))
    return result


def in_order(indices: Tensor, key_tokens: int) -> tuple[Tensor, Tensor]:
    """The ids with each RUN ascending and its padding last, and one past each row's last used slot."""
    ordered = indices.new_empty(indices.shape, dtype=torch.int32)
    ends = ordered.new_empty(indices.shape[:2])
    launch(
        _sort_kernel, ends.numel(), indices.device, ordered, ends, *_arguments(indices, key_tokens), RUN, num_warps=8
    )
    return ordered, ends
