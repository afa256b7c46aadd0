"""Putting each list of ids roughly in ascending order, with its padding last.

Programs that start together then walk through the same part of the keys together, and share it in L2.
"""

import torch
import triton
import triton.language as tl

from longspan.device import cache
from longspan.device.launch import launch
from longspan.device.visits import list_of_row, load_ids
from longspan.ops.sparse_attention.problem import Problem
from longspan.ops.sparse_attention.triton_tasks import ID_COUNTS, divide, id_arguments

BANDS = 16
IDS = 256  # read at a time


@triton.jit(do_not_specialize=[*ID_COUNTS, "bands"])
def _order_kernel(
    ordered: tl.tensor, bands: tl.tensor,
    id_base: tl.tensor, token_stride: tl.tensor, list_stride: tl.tensor, id_stride: tl.tensor,
    ends: tl.tensor, end_stride: tl.tensor, slots: tl.tensor, key_tokens: tl.tensor, tokens: tl.tensor,
    IDS: tl.constexpr,
) -> None:  # fmt: skip
    """A program cuts the span of one list's ids into equal bands, and writes the ids band after band."""
    number = tl.program_id(0).to(tl.int64)
    group, token = divide(number, tokens)
    listed = list_of_row(
        id_base, token_stride, list_stride, id_stride, ends, end_stride, slots, key_tokens, token, group
    )
    ordered += number * slots

    descents = tl.zeros((IDS,), tl.int32)
    lowest, highest = descents + key_tokens, descents
    for start in range(0, slots, IDS):
        ids, present = load_ids(listed, start, IDS)
        following, also_present = load_ids(listed, start + 1, IDS)
        descents += (present & also_present & (following < ids)).to(tl.int32)
        lowest = tl.where(present, tl.minimum(lowest, ids.to(tl.int32)), lowest)
        highest = tl.where(present, tl.maximum(highest, ids.to(tl.int32)), highest)
    bands = tl.where(tl.sum(descents) < bands, 1, bands)  # nearly in order as it is
    low = tl.min(lowest)
    width = tl.maximum(tl.max(highest) - low, 0) // bands + 1

    written = 0
    for band in range(bands):
        for start in range(0, slots, IDS):
            ids, present = load_ids(listed, start, IDS)
            inside = present & (ids >= low + band * width) & (ids < low + (band + 1) * width)
            tl.store(ordered + written + tl.cumsum(inside.to(tl.int32), 0) - 1, ids.to(tl.int32), inside)
            written += tl.sum(inside.to(tl.int32))
    for start in range(written, slots, IDS):
        rest = start + tl.arange(0, IDS)
        tl.store(ordered + rest, -1, rest < slots)


def outgrows_cache(problem: Problem) -> bool:
    """Programs take one group after another, so only one group's keys and values need to fit."""
    return problem.k.nbytes + problem.v.nbytes > cache.CACHED_BYTES * problem.groups


def with_ordered_ids(problem: Problem) -> Problem:
    """The same call. Its ids are int32, lie [lists, tokens, slots] in memory, and are -1 unless they name a key."""
    tokens, lists, slots = problem.indices.shape
    ordered = problem.indices.new_empty((lists, tokens, slots), dtype=torch.int32)
    bands = BANDS if outgrows_cache(problem) else 1
    launch(_order_kernel, lists * tokens, problem.device, ordered, bands, *id_arguments(problem), IDS, num_warps=1)
    return problem._replace(indices=ordered.transpose(0, 1))
