"""The batch-invariant forward kernel: every row takes the same steps, whatever else is in the call.

It has the decoding kernel's rows, and no splits. A row's tiles of keys have one size, and begin at its first visible
key. A tile that is hidden from a row leaves its state as it was, so it does not matter which rows share a program.

Rows can share a tile of keys only if their tiles begin alike. *Leading* rows all see their sequence's first key, and a
*pass* takes neighbours among them. Later rows have a window that slides, and a pass takes every KEYS-th.

On sm_90 it takes the Hopper forward's steps where it can, to the bit. That kernel may then run a training pass.
"""

import dataclasses

import triton
import triton.language as tl
from torch import Tensor

from longspan.core.sinks import sink_for_kernel
from longspan.device.launch import target_of
from longspan.device.maths import INFINITY
from longspan.device.storage import tokens_in_span
from longspan.device.tiles import store_rows
from longspan.ops.attention.hopper_configs import matched_forward
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_decode import divide_tile, load_pairs, pairs_of, tile_choices
from longspan.ops.attention.triton_forward import attend_tile, empty_state, finish_rows
from longspan.ops.attention.triton_tasks import (
    COUNTS,
    Counts,
    Operands,
    Scoring,
    launch_on,
    locate_task,
    locate_walk,
    query_work,
)

WARPGROUP_ROWS = 64  # a row takes the same steps in one warpgroup as in two, and takes them sooner


@triton.jit
def _pass_count(leading: tl.tensor, rows: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Each QUERIES x KEYS later rows take KEYS passes."""
    blocks, rest = (rows - leading) // (QUERIES * KEYS), (rows - leading) % (QUERIES * KEYS)
    return tl.cdiv(leading, QUERIES) + blocks * KEYS + tl.minimum(rest, KEYS)


@triton.jit
def _rows_of_pass(
    number: tl.tensor, leading: tl.tensor, rows: tl.tensor, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first row, the step between its rows, and its last row."""
    later = number - tl.cdiv(leading, QUERIES)
    first = tl.where(later < 0, number * QUERIES, leading + later // KEYS * (QUERIES * KEYS) + later % KEYS)
    step, end = tl.where(later < 0, 1, KEYS), tl.where(later < 0, leading, rows)
    return first, step, first + tl.minimum((end - 1 - first) // step, QUERIES - 1) * step


@triton.jit(do_not_specialize=COUNTS)
def _invariant_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, slots: tl.tensor,
    operands: Operands, sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, scoring: Scoring, left: tl.tensor, right: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    HEADS: tl.constexpr, POSITIVE_SCALE: tl.constexpr, BY_THREAD: tl.constexpr, SLACK: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence's slots share its passes. Without a window, each has one. The last slots have most keys, and lead."""
    head_tiles = tl.num_programs(0) // slots
    head_tile, slot = tl.program_id(0) % head_tiles, slots - 1 - tl.program_id(0) // head_tiles
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    task = locate_task(operands, counts, None, slot, QUERIES)
    queries = task.rows
    if task.first >= queries.length:
        return
    keys, band, _ = locate_walk(operands, counts, None, task, QUERIES, KEYS)
    key_head = head_tile // tl.cdiv(group, HEADS)
    k, v = tokens_in_span(operands.k, keys, key_head), tokens_in_span(operands.v, keys, key_head)
    leading = tl.minimum(tl.maximum(1 - band.lowest, 0), queries.length)

    passes = _pass_count(leading, queries.length, QUERIES, KEYS)
    for number in range(task.first // QUERIES, passes, tl.cdiv(queries.length, QUERIES)):
        first, step, last = _rows_of_pass(number, leading, queries.length, QUERIES, KEYS)
        rows = first + tl.arange(0, QUERIES * HEADS) // HEADS * step
        pairs = pairs_of(queries, rows, last + 1, head_tile, group, HEADS)
        query_tile = load_pairs(operands.q, pairs, DIM)

        begin, end = tl.maximum(first + band.lowest, 0), tl.minimum(last + band.highest + 1, keys.length)
        shared_begin, shared_end = last + band.lowest, tl.minimum(first + band.highest + 1, end)  # seen by every row
        state = empty_state(QUERIES * HEADS, VALUE_DIM, BY_THREAD)
        for walked in range(0, end - begin, KEYS):
            start = begin + walked
            state = attend_tile(
                state, scoring, query_tile, k, v, band, rows, start, end, DIM, VALUE_DIM, KEYS, POSITIVE_SCALE,
                EDGE=True, hides_any=(start < shared_begin) | (start + KEYS > shared_end), SLACK=SLACK,
            )  # fmt: skip

        sink_logit = -INFINITY if sink is None else tl.load(sink + pairs.head, pairs.real, 0.0).to(tl.float32)
        output, row_lse = finish_rows(state, sink_logit)
        places = pairs.token * heads + pairs.head
        store_rows(out, places, pairs.real, 0, output, VALUE_DIM)
        tl.store(lse + places, row_lse, pairs.real)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    """Packed, padded and paged keys compile to different variants, which must not fuse different multiply-adds."""
    config = tile_choices(problem)[-1]
    matched = matched_forward(problem) if target_of(out.device).architecture == "sm_90" else None
    if matched:
        config = dataclasses.replace(config, keys=matched.keys)
        if matched.keys == 128 and out.shape[:2].numel() <= WARPGROUP_ROWS * problem.sequences * problem.k.shape[-2]:
            config = dataclasses.replace(config, rows=WARPGROUP_ROWS, warps=4)
    tiles, tile_heads, head_tiles = divide_tile(problem, config)
    slots, _ = query_work(problem, tiles.queries)
    launch_on(
        _invariant_kernel, slots * head_tiles, problem, tiles, out, lse, sink_for_kernel(problem.sink), slots,
        HEADS=tile_heads, POSITIVE_SCALE=problem.scale > 0, BY_THREAD=bool(matched),
        SLACK=matched.slack if matched else 0, enable_fp_fusion=False,
    )  # fmt: skip
