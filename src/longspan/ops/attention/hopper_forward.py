"""Attention forward on Hopper: one warpgroup loads, and two take 64 queries each. See docs/hopper.md.

A consumer scores its next tile while its previous weights meet the values, so its softmax runs under its own
products and the other consumer's.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from longspan.core.sinks import merged_sink
from longspan.device.hopper import OPERAND, new_barriers, opaque_zero, product_layout, signal, store_rows
from longspan.device.launch import launch, target_of
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.softmax import advance_softmax, finish_softmax
from longspan.ops.attention.hopper_tiles import column_tile, fetch, source_of, squash
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_forward import COUNTS, query_work
from longspan.ops.attention.triton_layout import (
    band,
    band_tiles,
    locate_slot,
    locate_task,
    reachable,
    sequence_span,
    visible,
)

ROWS = gl.constexpr(64)  # queries per consumer
KEYS = gl.constexpr(128)
CONSUMERS = gl.constexpr(2)
# By head dim: (stages, whether the consumers take turns). At 64 the softmax takes as long as the products.
PERSIST = True
OPTIONS = {64: (4, True), 128: (3, False)}


@gluon.jit
def _task(turn: gl.tensor, schedule: gl.tuple, PADDED: gl.constexpr) -> gl.tuple:
    """This program's task in a round. Rounds alternate in direction, which evens out falling costs."""
    slots, heads, group, tasks, _entries, packing = schedule
    query_offsets, key_bounds, sequences, query_tokens, key_tokens, left, right = packing
    programs, program = gl.num_programs(0), gl.program_id(0)
    task = turn * programs + gl.where(turn & 1 == 0, program, programs - 1 - program)
    if tasks is None:  # one key head at a time keeps its keys in L2
        head, slot = task // (slots * group) * group + task % group, slots - 1 - task // group % slots
    else:
        head, slot = task % heads, task // heads
    sequence, first = locate_slot(query_offsets, sequences, slot, CONSUMERS * ROWS)
    query_start, queries = sequence_span(query_offsets, sequence, sequences, query_tokens, False)
    key_start, keys = sequence_span(key_bounds, sequence, sequences, key_tokens, PADDED)
    keys = reachable(keys, sequence, sequences)
    lowest, highest = band(queries, keys, left, right)
    if tasks is None:
        tiles = band_tiles(first, queries, keys, lowest, highest, CONSUMERS * ROWS, KEYS)
    else:
        first, queries, tiles = locate_task(tasks, slot, CONSUMERS * ROWS)
    remaining = gl.where(head < heads, queries - first, 0)
    return sequence, head, query_start + first, remaining, key_start, tiles, (first, keys, lowest, highest)


@gluon.jit
def _rounds(schedule: gl.tuple) -> gl.tensor:
    return gl.cdiv(schedule[0] * schedule[1], gl.num_programs(0))


@gluon.jit
def _load(
    schedule: gl.tuple, q: gl.tuple, k: gl.tuple, v: gl.tuple, queries: gl.tuple, ring: gl.tuple, PADDED: gl.constexpr
) -> None:
    """A stage holds what one step multiplies: a tile's keys, and the values of the tile before."""
    key_tiles, value_tiles, filled, emptied = ring
    STAGES: gl.constexpr = key_tiles.shape[0]
    FINITE: gl.constexpr = schedule[3] is not None
    step, served = 0, 0
    for turn in range(_rounds(schedule)):
        sequence, head, row, remaining, key_start, tiles, mask = _task(turn, schedule, PADDED)
        if (remaining > 0) & (tiles[3] > tiles[0]):
            for side in range(CONSUMERS):
                mbarrier.wait(queries[2].index(side), (served & 1) ^ 1)
                fetch(
                    q, sequence, head, row + side * ROWS, remaining - side * ROWS,
                    queries[0].index(side), queries[1].index(side), FINITE,
                )  # fmt: skip
            served += 1
            key_head = head // schedule[2]
            for tile in range(tiles[0], tiles[3] + 1):
                stage = step % STAGES
                key_span = column_tile(gl.minimum(tile, tiles[3] - 1), schedule[4], mask[1], KEYS)
                value_span = column_tile(gl.maximum(tile - 1, tiles[0]), schedule[4], mask[1], KEYS)
                mbarrier.wait(emptied.index(stage), (step // STAGES & 1) ^ 1)
                if tile < tiles[3]:
                    first, count = key_start + key_span[0], key_span[1] - key_span[0]
                    fetch(k, sequence, key_head, first, count, key_tiles.index(stage), filled.index(stage), FINITE)
                if tile > tiles[0]:
                    first, count = key_start + value_span[0], value_span[1] - value_span[0]
                    fetch(v, sequence, key_head, first, count, value_tiles.index(stage), filled.index(stage), FINITE)
                mbarrier.arrive(filled.index(stage), pred=(tile == tiles[0]) | (tile == tiles[3]))
                step += 1


@gluon.jit
def _filled_stage(ring: gl.tuple, step: gl.tensor) -> gl.tuple:
    """The step's keys, transposed, and its values."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(step % STAGES), step // STAGES & 1)
    return ring[0].index(step % STAGES).permute((1, 0)), ring[1].index(step % STAGES)


@gluon.jit
def _release(ring: gl.tuple, step: gl.tensor) -> gl.tensor:
    signal(ring[3].index(step % ring[0].shape[0]))
    return step + 1


@gluon.jit
def _weigh(
    scores: gl.tensor, running_max: gl.tensor, running_sum: gl.tensor, tile: gl.tensor, tiles: gl.tuple,
    entries: gl.tensor, mask: gl.tuple, scale: gl.tensor, softcap: gl.tensor, dtype: gl.constexpr, SIDE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    to_base2 = scale * LOG2_E
    if softcap is not None:
        scores, to_base2 = squash(scores * (scale / softcap), dtype), softcap * LOG2_E
    if (tile < tiles[1]) | (tile >= tiles[2]):
        first, keys, lowest, highest = mask
        rows = first + SIDE * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))
        lanes = opaque_zero(tile) + gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
        start, stop = column_tile(tile, entries, keys, KEYS)
        scores = gl.where(visible(rows, start, stop, lowest, highest, lanes), scores, -INFINITY)
    return advance_softmax(scores, to_base2, running_max, running_sum)


@gluon.jit
def _consume(
    schedule: gl.tuple, results: gl.tuple, queries: gl.tuple, ring: gl.tuple,
    turns: gl.shared_memory_descriptor, scale: gl.tensor, softcap: gl.tensor,
    PADDED: gl.constexpr, SIDE: gl.constexpr, TAKE_TURNS: gl.constexpr,
) -> None:  # fmt: skip
    out, lse, sink = results
    DIM: gl.constexpr = queries[0].shape[2]
    dtype: gl.constexpr = queries[0].dtype
    score_layout: gl.constexpr = product_layout(KEYS)
    output_layout: gl.constexpr = product_layout(DIM)
    by_row: gl.constexpr = gl.SliceLayout(1, output_layout)
    as_operand: gl.constexpr = gl.DotOperandLayout(0, output_layout, 2)
    zeros = gl.zeros([ROWS, KEYS], gl.float32, score_layout)
    step, served, passes = 0, 0, 0
    for turn in range(_rounds(schedule)):
        _sequence, head, row, remaining, _key_start, tiles, mask = _task(turn, schedule, PADDED)
        output = gl.zeros([ROWS, DIM], gl.float32, output_layout)
        running_max = gl.full([ROWS], -INFINITY, gl.float32, gl.SliceLayout(1, score_layout))
        running_sum = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, score_layout))
        if (remaining > 0) & (tiles[3] > tiles[0]):
            mbarrier.wait(queries[1].index(SIDE), served & 1)
            served += 1
            query_tile = queries[0].index(SIDE)
            scores = warpgroup_mma(query_tile, _filled_stage(ring, step)[0], zeros, use_acc=False)
            step = _release(ring, step)
            exact, rescale, running_max, running_sum = _weigh(
                scores, running_max, running_sum, tiles[0], tiles, schedule[4], mask, scale, softcap, dtype, SIDE
            )
            weights = gl.convert_layout(exact.to(dtype), as_operand)

            for tile in range(tiles[0] + 1, tiles[3]):
                key_tile, value_tile = _filled_stage(ring, step)
                if TAKE_TURNS:
                    mbarrier.wait(turns.index(SIDE), (passes & 1) ^ (SIDE == 0))
                scoring = warpgroup_mma(query_tile, key_tile, zeros, use_acc=False, is_async=True)
                output *= gl.convert_layout(rescale, by_row)[:, None]
                mixing = warpgroup_mma(weights, value_tile, output, is_async=True)
                if TAKE_TURNS:
                    mbarrier.arrive(turns.index(1 - SIDE))
                exact, rescale, running_max, running_sum = _weigh(
                    warpgroup_mma_wait(1, [scoring]), running_max, running_sum, tile, tiles, schedule[4], mask,
                    scale, softcap, dtype, SIDE,
                )  # fmt: skip
                _filled_stage(ring, step)  # long true, but its branch stops ptxas from hoisting the next wait
                output = warpgroup_mma_wait(0, [mixing])
                weights = gl.convert_layout(exact.to(dtype), as_operand)
                step, passes = _release(ring, step), passes + 1

            signal(queries[2].index(SIDE))
            output *= gl.convert_layout(rescale, by_row)[:, None]
            output = warpgroup_mma(weights, _filled_stage(ring, step)[1], output)
            step = _release(ring, step)

        count = remaining - SIDE * ROWS
        if count > 0:
            heads = schedule[1]
            place = (row + SIDE * ROWS) * heads + head
            sink_logit = -INFINITY if sink is None else gl.load(sink + head)
            normaliser, row_lse = finish_softmax(running_max, running_sum, sink_logit)
            local = gl.arange(0, ROWS, gl.SliceLayout(1, score_layout))
            gl.store(lse + place + local * heads, row_lse, local < count)
            normaliser = gl.convert_layout(normaliser, by_row)[:, None]
            store_rows(out + place * DIM, heads * DIM, count, gl.where(normaliser == 0, 0.0, output * normaliser))


@gluon.jit(do_not_specialize=COUNTS)
def _forward_kernel(
    out: gl.tensor, lse: gl.tensor, sink: gl.tensor, slots: gl.tensor, tasks: gl.tensor, entries: gl.tensor,
    q_descriptor: gl.tensor, q_base: gl.tensor, q_strides: gl.tuple,
    k_descriptor: gl.tensor, k_base: gl.tensor, k_strides: gl.tuple,
    v_descriptor: gl.tensor, v_base: gl.tensor, v_strides: gl.tuple,
    query_offsets: gl.tensor, key_bounds: gl.tensor,
    sequences: gl.tensor, query_tokens: gl.tensor, key_tokens: gl.tensor, heads: gl.tensor, group: gl.tensor,
    scale: gl.tensor, softcap: gl.tensor, left: gl.tensor, right: gl.tensor,
    PADDED: gl.constexpr, DIM: gl.constexpr,
    STAGES: gl.constexpr, TAKE_TURNS: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = out.dtype.element_ty
    query_tiles = gl.allocate_shared_memory(dtype, [CONSUMERS, ROWS, DIM], OPERAND)
    queries = (query_tiles, new_barriers(CONSUMERS, 1), new_barriers(CONSUMERS, 1))  # filled, emptied
    ring = (
        gl.allocate_shared_memory(dtype, [STAGES, KEYS, DIM], OPERAND),
        gl.allocate_shared_memory(dtype, [STAGES, KEYS, DIM], OPERAND),
        new_barriers(STAGES, 2),  # filled: with keys and with values
        new_barriers(STAGES, CONSUMERS),  # emptied
    )
    turns = new_barriers(CONSUMERS, 1)
    q, k, v = (q_descriptor, q_base, q_strides), (k_descriptor, k_base, k_strides), (v_descriptor, v_base, v_strides)
    packing = (query_offsets, key_bounds, sequences, query_tokens, key_tokens, left, right)
    schedule = (slots, heads, group, tasks, entries, packing)
    results = (out, lse, sink)
    gl.warp_specialize(
        [
            (_consume, (schedule, results, queries, ring, turns, scale, softcap, PADDED, gl.constexpr(0), TAKE_TURNS)),
            (_consume, (schedule, results, queries, ring, turns, scale, softcap, PADDED, gl.constexpr(1), TAKE_TURNS)),
            (_load, (schedule, q, k, v, queries, ring, PADDED)),
        ],
        [4, 4],
        [232, 40],
    )


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    q, k, v = problem.q, problem.k, problem.v
    tokens, heads, dim = q.shape
    options = OPTIONS[dim]
    slots, *schedule = query_work(problem, CONSUMERS.value * ROWS.value)
    programs = slots * heads
    if problem.by_query is None and PERSIST:  # a plan's tasks differ too much in length to be dealt in advance
        programs = min(programs, target_of(q.device).processors)
    launch(
        _forward_kernel, programs, q.device,
        out, lse, merged_sink(problem.sink, torch.float32), slots, *schedule,
        *source_of(q, ROWS.value), *source_of(k, KEYS.value), *source_of(v, KEYS.value),
        problem.query_offsets, problem.key_bounds,
        problem.sequences, tokens, k.shape[-3], heads, heads // k.shape[-2],
        problem.scale, problem.softcap or None, problem.left, problem.right,
        problem.padded, dim, *options, num_warps=4,
    )  # fmt: skip
