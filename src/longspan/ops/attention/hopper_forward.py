"""Attention forward on Hopper: one warpgroup loads, and two take 64 queries each. See docs/hopper.md.

A consumer scores its next tile while its previous weights meet the values, and the two take turns at
the tensor cores, so that each one's softmax runs under the other's products.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from longspan.core.sinks import merged_sink
from longspan.device.hopper import OPERAND, new_barriers, product_layout, signal, store_rows
from longspan.device.launch import launch, target_of
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.softmax import advance_softmax, finish_softmax
from longspan.ops.attention.hopper_tiles import fetch, source_of, squash
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_forward import COUNTS
from longspan.ops.attention.triton_layout import (
    band,
    band_tiles,
    locate_slot,
    reachable,
    sequence_span,
    slot_count,
    visible,
)

ROWS = gl.constexpr(64)  # queries per consumer
KEYS = gl.constexpr(128)
OPTIONS = {64: (2, 4, True, True), 128: (2, 3, True, False)}


@gluon.jit
def _task(turn: gl.tensor, schedule: gl.tuple, PADDED: gl.constexpr, CONSUMERS: gl.constexpr) -> gl.tuple:
    """This program's task in a round. Rounds alternate in direction, which evens out falling costs."""
    slots, query_offsets, key_bounds, sequences, query_tokens, key_tokens, heads, group, left, right = schedule
    programs, program = gl.num_programs(0), gl.program_id(0)
    task = turn * programs + gl.where(turn & 1 == 0, program, programs - 1 - program)
    head = task // (slots * group) * group + task % group  # one key head at a time keeps its keys in L2
    sequence, first = locate_slot(query_offsets, sequences, slots - 1 - task // group % slots, CONSUMERS * ROWS)
    query_start, queries = sequence_span(query_offsets, sequence, sequences, query_tokens, False)
    key_start, keys = sequence_span(key_bounds, sequence, sequences, key_tokens, PADDED)
    keys = reachable(keys, sequence, sequences)
    lowest, highest = band(queries, keys, left, right)
    tiles = band_tiles(first, queries, keys, lowest, highest, CONSUMERS * ROWS, KEYS)
    remaining = gl.where(head < heads, queries - first, 0)
    return sequence, head, query_start + first, remaining, key_start, tiles, (first, keys, lowest, highest)


@gluon.jit
def _rounds(schedule: gl.tuple) -> gl.tensor:
    return gl.cdiv(schedule[0] * schedule[6], gl.num_programs(0))


@gluon.jit
def _load(
    schedule: gl.tuple, q: gl.tuple, k: gl.tuple, v: gl.tuple, queries: gl.tuple, keys: gl.tuple, values: gl.tuple,
    PADDED: gl.constexpr,
) -> None:  # fmt: skip
    CONSUMERS: gl.constexpr = queries[0].shape[0]
    STAGES: gl.constexpr = keys[0].shape[0]
    step, served = 0, 0
    for turn in range(_rounds(schedule)):
        sequence, head, row, remaining, key_start, tiles, mask = _task(turn, schedule, PADDED, CONSUMERS)
        if (remaining > 0) & (tiles[3] > tiles[0]):
            for side in gl.static_range(CONSUMERS):
                mbarrier.wait(queries[2].index(side), (served & 1) ^ 1)
                fetch(
                    q, sequence, head, row + side * ROWS, remaining - side * ROWS,
                    queries[0].index(side), queries[1].index(side),
                )  # fmt: skip
            served += 1
            key_head = head // schedule[7]
            for tile in range(tiles[0], tiles[3]):
                stage, phase = step % STAGES, (step // STAGES & 1) ^ 1
                first, count = key_start + tile * KEYS, mask[1] - tile * KEYS
                mbarrier.wait(keys[2].index(stage), phase)
                fetch(k, sequence, key_head, first, count, keys[0].index(stage), keys[1].index(stage))
                mbarrier.wait(values[2].index(stage), phase)
                fetch(v, sequence, key_head, first, count, values[0].index(stage), values[1].index(stage))
                step += 1


@gluon.jit
def _next_tile(ring: gl.tuple, step: gl.tensor) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(step % STAGES), step // STAGES & 1)
    return ring[0].index(step % STAGES)


@gluon.jit
def _release(ring: gl.tuple, step: gl.tensor) -> None:
    signal(ring[2].index(step % ring[0].shape[0]))


@gluon.jit
def _weigh(
    scores: gl.tensor, running_max: gl.tensor, running_sum: gl.tensor, tile: gl.tensor, tiles: gl.tuple,
    mask: gl.tuple, scale: gl.tensor, softcap: gl.tensor, dtype: gl.constexpr, SIDE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    to_base2 = scale * LOG2_E
    if softcap is not None:
        scores, to_base2 = squash(scores * (scale / softcap), dtype), softcap * LOG2_E
    if (tile < tiles[1]) | (tile >= tiles[2]):
        first, keys, lowest, highest = mask
        rows = first + SIDE * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))
        lanes = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(visible(rows, tile * KEYS, keys, lowest, highest, lanes), scores, -INFINITY)
    return advance_softmax(scores, to_base2, running_max, running_sum)


@gluon.jit
def _consume(
    schedule: gl.tuple, results: gl.tuple, queries: gl.tuple, keys: gl.tuple, values: gl.tuple,
    turns: gl.shared_memory_descriptor, scale: gl.tensor, softcap: gl.tensor,
    PADDED: gl.constexpr, SIDE: gl.constexpr, TAKE_TURNS: gl.constexpr, HELD: gl.constexpr,
) -> None:  # fmt: skip
    out, lse, sink = results
    CONSUMERS: gl.constexpr = queries[0].shape[0]
    DIM: gl.constexpr = queries[0].shape[2]
    dtype: gl.constexpr = queries[0].dtype
    score_layout: gl.constexpr = product_layout(KEYS)
    output_layout: gl.constexpr = product_layout(DIM)
    by_row: gl.constexpr = gl.SliceLayout(1, output_layout)
    as_operand: gl.constexpr = gl.DotOperandLayout(0, output_layout, 2)
    zeros = gl.zeros([ROWS, KEYS], gl.float32, score_layout)
    step, served, passes = 0, 0, 0
    for turn in range(_rounds(schedule)):
        _sequence, head, row, remaining, _key_start, tiles, mask = _task(turn, schedule, PADDED, CONSUMERS)
        output = gl.zeros([ROWS, DIM], gl.float32, output_layout)
        running_max = gl.full([ROWS], -INFINITY, gl.float32, gl.SliceLayout(1, score_layout))
        running_sum = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, score_layout))
        if (remaining > 0) & (tiles[3] > tiles[0]):
            mbarrier.wait(queries[1].index(SIDE), served & 1)
            served += 1
            if HELD:
                query_tile = queries[0].index(SIDE).load(gl.DotOperandLayout(0, score_layout, 2))
                signal(queries[2].index(SIDE))
            else:
                query_tile = queries[0].index(SIDE)
            scores = warpgroup_mma(query_tile, _next_tile(keys, step).permute((1, 0)), zeros, use_acc=False)
            _release(keys, step)
            exact, rescale, running_max, running_sum = _weigh(
                scores, running_max, running_sum, tiles[0], tiles, mask, scale, softcap, dtype, SIDE
            )
            weights = gl.convert_layout(exact.to(dtype), as_operand)

            for tile in range(tiles[0] + 1, tiles[3]):
                key_tile, value_tile = _next_tile(keys, step + 1), _next_tile(values, step)
                if TAKE_TURNS:
                    mbarrier.wait(turns.index(SIDE), (passes & 1) ^ (SIDE == 0))
                scoring = warpgroup_mma(query_tile, key_tile.permute((1, 0)), zeros, use_acc=False, is_async=True)
                mixing = warpgroup_mma(weights, value_tile, output, is_async=True)
                if TAKE_TURNS:
                    mbarrier.arrive(turns.index((SIDE + 1) % CONSUMERS))
                scores = warpgroup_mma_wait(1, [scoring])
                _release(keys, step + 1)
                exact, rescale, running_max, running_sum = _weigh(
                    scores, running_max, running_sum, tile, tiles, mask, scale, softcap, dtype, SIDE
                )
                _next_tile(values, step)  # long there, but its branch stops ptxas from hoisting the next wait
                output = warpgroup_mma_wait(0, [mixing])
                _release(values, step)
                weights = gl.convert_layout(exact.to(dtype), as_operand)
                output *= gl.convert_layout(rescale, by_row)[:, None]
                step, passes = step + 1, passes + 1

            if not HELD:
                signal(queries[2].index(SIDE))
            output = warpgroup_mma(weights, _next_tile(values, step), output)
            _release(values, step)
            step += 1

        count = remaining - SIDE * ROWS
        if count > 0:
            heads = schedule[6]
            place = (row + SIDE * ROWS) * heads + head
            sink_logit = -INFINITY if sink is None else gl.load(sink + head)
            normaliser, row_lse = finish_softmax(running_max, running_sum, sink_logit)
            local = gl.arange(0, ROWS, gl.SliceLayout(1, score_layout))
            gl.store(lse + place + local * heads, row_lse, local < count)
            normaliser = gl.convert_layout(normaliser, by_row)[:, None]
            store_rows(out + place * DIM, heads * DIM, count, gl.where(normaliser == 0, 0.0, output * normaliser))


@gluon.jit
def _ring(
    dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, DIM: gl.constexpr, READERS: gl.constexpr
) -> gl.tuple:
    """(tiles, filled, emptied)"""
    tiles = gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, DIM], OPERAND)
    return tiles, new_barriers(COUNT, 1), new_barriers(COUNT, READERS)


@gluon.jit(do_not_specialize=COUNTS)
def _forward_kernel(
    out: gl.tensor, lse: gl.tensor, sink: gl.tensor, slots: gl.tensor,
    q_descriptor: gl.tensor, q_base: gl.tensor, q_strides: gl.tuple,
    k_descriptor: gl.tensor, k_base: gl.tensor, k_strides: gl.tuple,
    v_descriptor: gl.tensor, v_base: gl.tensor, v_strides: gl.tuple,
    query_offsets: gl.tensor, key_bounds: gl.tensor,
    sequences: gl.tensor, query_tokens: gl.tensor, key_tokens: gl.tensor, heads: gl.tensor, group: gl.tensor,
    scale: gl.tensor, softcap: gl.tensor, left: gl.tensor, right: gl.tensor,
    PADDED: gl.constexpr, DIM: gl.constexpr,
    CONSUMERS: gl.constexpr, STAGES: gl.constexpr, TAKE_TURNS: gl.constexpr, HELD: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = out.dtype.element_ty
    queries = _ring(dtype, CONSUMERS, ROWS, DIM, 1)
    keys, values = _ring(dtype, STAGES, KEYS, DIM, CONSUMERS), _ring(dtype, STAGES, KEYS, DIM, CONSUMERS)
    turns = new_barriers(CONSUMERS, 1)
    q, k, v = (q_descriptor, q_base, q_strides), (k_descriptor, k_base, k_strides), (v_descriptor, v_base, v_strides)
    schedule = (slots, query_offsets, key_bounds, sequences, query_tokens, key_tokens, heads, group, left, right)
    results = (out, lse, sink)
    gl.warp_specialize(
        [
            (
                _consume,
                (
                    schedule,
                    results,
                    queries,
                    keys,
                    values,
                    turns,
                    scale,
                    softcap,
                    PADDED,
                    gl.constexpr(0),
                    TAKE_TURNS,
                    HELD,
                ),
            ),
            (
                _consume,
                (
                    schedule,
                    results,
                    queries,
                    keys,
                    values,
                    turns,
                    scale,
                    softcap,
                    PADDED,
                    gl.constexpr(1),
                    TAKE_TURNS,
                    HELD,
                ),
            ),
            (_load, (schedule, q, k, v, queries, keys, values, PADDED)),
        ],
        [4, 4],
        [232, 40],
    )


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    q, k, v = problem.q, problem.k, problem.v
    tokens, heads, dim = q.shape
    options = OPTIONS[dim]
    slots = slot_count(problem.query_offsets, tokens, options[0] * ROWS.value)
    launch(
        _forward_kernel, min(slots * heads, target_of(q.device).processors), q.device,
        out, lse, merged_sink(problem.sink, torch.float32), slots,
        *source_of(q, ROWS.value), *source_of(k, KEYS.value), *source_of(v, KEYS.value),
        problem.query_offsets, problem.key_bounds,
        problem.sequences, tokens, k.shape[-3], heads, heads // k.shape[-2],
        problem.scale, problem.softcap or None, problem.left, problem.right,
        problem.padded, dim, *options, num_warps=4,
    )  # fmt: skip
