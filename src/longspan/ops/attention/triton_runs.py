"""Turning the runs of keys that each query names into a mask of bits, for the Hopper kernels.

A *word* has a bit for each of 64 columns of one row. Words lie [tiles of columns, rows], so a tile's are neighbours.
Columns are counted from the start of the row's sequence, and all sequences are equally long.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch
from longspan.ops.attention.problem import Problem

BITS = tl.constexpr(64)
RUNS = 256  # read at a time


class Mask(NamedTuple):
    words: tl.tensor
    stride: tl.tensor  # between tiles of columns


@triton.jit
def words_of(mask: Mask, tile: tl.tensor, first_row: tl.tensor, lanes: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Those of `rows` rows from `first_row`, and zeros after them."""
    return tl.load(mask.words + (tile.to(tl.int64) * mask.stride + first_row) + lanes, lanes < rows, 0)


@triton.jit(do_not_specialize=["row_stride", "run_stride", "end_stride", "count", "run_length", "queries", "keys"])
def _mark_kernel(
    mask: Mask, runs: tl.tensor, row_stride: tl.tensor, run_stride: tl.tensor, ends: tl.tensor, end_stride: tl.tensor,
    count: tl.tensor, run_length: tl.tensor, queries: tl.tensor, keys: tl.tensor, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program sets one query's bits. `queries` and `keys` are a sequence's."""
    row = tl.program_id(0).to(tl.int64)
    origin = row // queries * keys
    end = tl.minimum(tl.maximum(tl.load(ends + row * end_stride), 0) - origin, row % queries + keys - queries + 1)
    for start in range(0, count, RUNS):
        slot = start + tl.arange(0, RUNS)
        first = tl.load(runs + row * row_stride + slot * run_stride, slot < count, -1)
        first = tl.maximum(first, -1) - origin
        length = tl.where(first >= 0, tl.maximum(tl.minimum(end - first, run_length), 0), 0)
        ones, shift = (tl.full((RUNS,), 1, tl.int64) << length) - 1, first & (BITS - 1)
        word = mask.words + first // BITS * mask.stride + row
        tl.atomic_or(word, ones << shift, length > 0, sem="relaxed")
        tl.atomic_or(word + mask.stride, ones >> (-shift & (BITS - 1)), shift + length > BITS, sem="relaxed")


@triton.jit(do_not_specialize=["queries", "keys"])
def _transpose_kernel(by_key: Mask, by_query: Mask, queries: tl.tensor, keys: tl.tensor) -> None:
    key_tiles, query_tiles = tl.cdiv(keys, BITS), tl.cdiv(queries, BITS)
    key_tile, number = tl.program_id(0) % key_tiles, tl.program_id(0) // key_tiles
    query_tile, sequence = number % query_tiles, (number // query_tiles).to(tl.int64)
    lane = tl.arange(0, BITS)
    words = words_of(by_query, key_tile, sequence * queries + query_tile * BITS, lane, queries - query_tile * BITS)
    turned = tl.sum((words[None, :] >> lane[:, None] & 1) << lane[None, :], 1)
    first = by_key.words + query_tile.to(tl.int64) * by_key.stride + sequence * keys
    tl.store(first + key_tile * BITS + lane, turned, key_tile * BITS + lane < keys)


def _blank(like: Tensor, columns: int, rows: int) -> Mask:
    stride = ceil_div(rows, 16) * 16  # so that every length has the same compiled variant
    return Mask(like.new_zeros(ceil_div(columns, BITS.value), stride, dtype=torch.int64), stride)


def _lengths(problem: Problem) -> tuple[int, int]:
    return problem.q.shape[0] // problem.sequences, problem.k.shape[0] // problem.sequences


def mask_by_query(problem: Problem) -> Mask:
    runs, ends, (queries, keys) = problem.runs, problem.run_ends, _lengths(problem)
    assert runs is not None and ends is not None
    mask = _blank(runs, keys, runs.shape[0])
    launch(
        _mark_kernel, runs.shape[0], runs.device, mask, runs, *runs.stride(), ends, ends.stride(0),
        runs.shape[1], problem.run_length, queries, keys, RUNS,
    )  # fmt: skip
    return mask


def mask_by_key(problem: Problem) -> Mask:
    queries, keys = _lengths(problem)
    mask = _blank(problem.k, queries, problem.k.shape[0])
    programs = problem.sequences * ceil_div(queries, BITS.value) * ceil_div(keys, BITS.value)
    launch(_transpose_kernel, programs, problem.device, mask, mask_by_query(problem), queries, keys, num_warps=2)
    return mask
