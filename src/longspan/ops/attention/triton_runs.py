"""Turning the runs of keys that each query names into a mask of bits, for the Hopper kernels.

A *word* has a bit for each of 64 columns of one row. Words lie [tiles of columns, rows], so a tile's are neighbours.
Columns are counted from the start of the row's sequence.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch
from longspan.device.storage import Packing, locate_slot, packing_of, slot_count, span_of, within_offsets
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_tasks import COUNTS

BITS = tl.constexpr(64)
RUNS = 128  # read at a time


class Mask(NamedTuple):
    words: tl.tensor
    stride: tl.tensor  # between tiles of columns


@triton.jit
def words_of(mask: Mask, tile: tl.tensor, first_row: tl.tensor, lanes: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Those of `rows` rows from `first_row`, and zeros after them."""
    return tl.load(mask.words + (tile.to(tl.int64) * mask.stride + first_row) + lanes, lanes < rows, 0)


@triton.jit
def _join_bits(left_tile: tl.tensor, left: tl.tensor, tile: tl.tensor, right: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tile, tl.where(left_tile == tile, left | right, right)


@triton.jit
def _firsts(runs: tl.tensor, stride: tl.tensor, slot: tl.tensor, count: tl.tensor, end: tl.tensor) -> tl.tensor:
    """-BITS for a run without a key."""
    first = tl.load(runs + slot.to(tl.int64) * stride, slot < count, -1)
    return tl.where((first >= 0) & (first < end), first, -BITS).to(tl.int32)


@triton.jit(do_not_specialize=["row_stride", "run_stride", "end_stride", "count", "run_length", "longest"])
def _mark_kernel(
    mask: Mask, runs: tl.tensor, row_stride: tl.tensor, run_stride: tl.tensor, ends: tl.tensor, end_stride: tl.tensor,
    count: tl.tensor, run_length: tl.tensor, longest: tl.tensor, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program sets one query's bits. Atomics on one word queue up, so neighbouring runs in it are joined first."""
    row = tl.program_id(0).to(tl.int64)
    end = tl.minimum(tl.maximum(tl.load(ends + row * end_stride), 0), longest).to(tl.int32)
    runs += row * row_stride
    for start in range(0, count, RUNS):
        slot, stop = start + tl.arange(0, RUNS), tl.minimum(start + RUNS, count)
        first = _firsts(runs, run_stride, slot, stop, end)
        tile, shift, length = first // BITS, first & (BITS - 1), tl.minimum(end - first, run_length)
        ones, word = (tl.full((RUNS,), 1, tl.int64) << length) - 1, mask.words + tile.to(tl.int64) * mask.stride + row
        _, joined = tl.associative_scan((tile, ones << shift), 0, _join_bits)
        is_last = _firsts(runs, run_stride, slot + 1, stop, end) // BITS != tile
        tl.atomic_or(word, joined, (first >= 0) & is_last, sem="relaxed")
        tl.atomic_or(word + mask.stride, ones >> (-shift & (BITS - 1)), shift + length > BITS, sem="relaxed")


@triton.jit(do_not_specialize=[*COUNTS, "tiles"])
def _transpose_kernel(
    by_key: Mask, by_query: Mask, query_packing: Packing, key_packing: Packing,
    sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor, tiles: tl.tensor,
) -> None:  # fmt: skip
    """A program takes one slot of keys, and one of the `tiles` of queries that its sequence may have."""
    sequence, first_key = locate_slot(key_packing, sequences, tl.program_id(0) // tiles, BITS)
    keys = span_of(key_packing, sequence, sequences, key_tokens)
    queries = span_of(query_packing, sequence, sequences, query_tokens)
    query_tile, lane = (tl.program_id(0) % tiles).to(tl.int64), tl.arange(0, BITS)
    first_query = query_tile * BITS
    if within_offsets(sequence, sequences) & (first_key < keys.length) & (first_query < queries.length):
        words = words_of(by_query, first_key // BITS, queries.start + first_query, lane, queries.length - first_query)
        turned = tl.sum((words[None, :] >> lane[:, None] & 1) << lane[None, :], 1)
        places = by_key.words + query_tile * by_key.stride + keys.start + first_key + lane
        tl.store(places, turned, first_key + lane < keys.length)


def _blank(problem: Problem, rows: Tensor) -> Mask:
    stride = ceil_div(len(rows), 16) * 16  # so that every length has the same compiled variant
    return Mask(rows.new_zeros(ceil_div(problem.longest, BITS.value), stride, dtype=torch.int64), stride)


def mask_by_query(problem: Problem) -> Mask:
    runs, ends, mask = problem.runs, problem.run_ends, _blank(problem, problem.q)
    assert runs is not None and ends is not None
    launch(
        _mark_kernel, runs.shape[0], runs.device, mask, runs, *runs.stride(), ends, ends.stride(0),
        runs.shape[1], problem.run_length, problem.longest, RUNS, num_warps=1,
    )  # fmt: skip
    return mask


def mask_by_key(problem: Problem) -> Mask:
    q, k, mask = problem.q, problem.k, _blank(problem, problem.k)
    launch(
        _transpose_kernel, slot_count(k, problem.key_bounds, BITS.value) * len(mask.words), q.device,
        mask, mask_by_query(problem), packing_of(q, problem.query_offsets), packing_of(k, problem.key_bounds),
        problem.sequences, len(q), len(k), len(mask.words), num_warps=2,
    )  # fmt: skip
    return mask
