"""Attention forward on Hopper: one warpgroup loads, and two take 64 queries each. See docs/hopper.md.

A consumer scores its next tile while its previous weights meet the values, so its softmax runs under its own
products and the other consumer's.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from longspan.core.sinks import merged_sink
from longspan.device.hopper import (
    FLAT,
    OPERAND,
    barrier,
    new_barriers,
    opaque_zero,
    pinned,
    product_layout,
    signal,
    store_rows,
)
from longspan.device.launch import launch, target_of
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.softmax import finish_softmax, softmax_weights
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
NOTE = gl.constexpr(32)  # integers that describe a task to the consumers, one to a lane
RING_STAGES = {64: (4, 2), 128: (3, 1)}  # by head dim: of keys, and of queries


@gluon.jit
def _locate(task: gl.tensor, schedule: gl.tuple, PADDED: gl.constexpr) -> gl.tuple:
    """The task's sequence and first key, and its note: head, first row, rows left, four tile bounds, mask."""
    slots, heads, group, tasks, _entries, packing = schedule
    query_offsets, key_bounds, sequences, query_tokens, key_tokens, left, right = packing
    if tasks is None:  # one key head at a time keeps its keys in L2; a causal mask's longest tasks go first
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
    row = query_start.to(gl.int32) + first
    return (
        sequence,
        key_start,
        (head, row, queries - first, tiles[0], tiles[1], tiles[2], tiles[3], first, keys, lowest, highest),
    )


@gluon.jit
def _post(note: gl.tuple, served: gl.tensor, queries: gl.tuple) -> gl.tensor:
    """Leave a note in the next query stage, once it is free. Returns that stage."""
    _query_tiles, notes, filled, emptied = queries
    stage = served % notes.shape[0]
    lane = gl.arange(0, NOTE, gl.BlockedLayout([1], [32], [4], [0]))
    fields = lane * 0
    for index in gl.static_range(len(note)):
        fields = gl.where(lane == index, note[index], fields)
    mbarrier.wait(emptied.index(stage), (served // notes.shape[0] & 1) ^ 1)
    notes.index(stage).store(fields)
    signal(filled.index(stage))
    return stage


@gluon.jit
def _field(fields: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    """A sum over lanes, which the compiler knows to be uniform: loop counters then stay in uniform registers."""
    return gl.sum(gl.where(gl.arange(0, NOTE, fields.type.layout) == INDEX, fields, 0), 0)


@gluon.jit
def _next_note(served: gl.tensor, queries: gl.tuple) -> gl.tensor:
    notes, filled = queries[1], queries[2]
    mbarrier.wait(filled.index(served % notes.shape[0]), served // notes.shape[0] & 1)
    return notes.index(served % notes.shape[0]).load(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def _load(
    claimed: gl.tensor, schedule: gl.tuple, q: gl.tuple, k: gl.tuple, v: gl.tuple, queries: gl.tuple, ring: gl.tuple,
    PADDED: gl.constexpr,
) -> None:  # fmt: skip
    """Claims tasks until none is left. A stage holds one step's operands: keys, and the values of the tile before."""
    slots, heads, group, tasks, entries, _packing = schedule
    key_tiles, value_tiles, filled, emptied = ring
    STAGES: gl.constexpr = key_tiles.shape[0]
    FINITE: gl.constexpr = tasks is not None
    task, step, served = gl.program_id(0), 0, 0
    while task < slots * heads:
        sequence, key_start, note = _locate(task, schedule, PADDED)
        head, row, remaining, begin, end, keys = note[0], note[1], note[2], note[3], note[6], note[8]
        if remaining > 0:
            place = _post(note, served, queries)
            fetch(q, sequence, head, row, remaining, queries[0].index(place), queries[2].index(place), FINITE)
            served += 1
            for tile in range(begin, gl.where(end > begin, end + 1, begin)):
                stage = step % STAGES
                key_span = column_tile(gl.minimum(tile, end - 1), entries, keys, KEYS)
                value_span = column_tile(gl.maximum(tile - 1, begin), entries, keys, KEYS)
                mbarrier.wait(emptied.index(stage), (step // STAGES & 1) ^ 1)
                barrier()  # no warp may miss a phase
                if tile < end:
                    first, count = key_start + key_span[0], key_span[1] - key_span[0]
                    fetch(k, sequence, head // group, first, count, key_tiles.index(stage), filled.index(stage), FINITE)
                if tile > begin:
                    first, count = key_start + value_span[0], value_span[1] - value_span[0]
                    fetch(
                        v, sequence, head // group, first, count, value_tiles.index(stage), filled.index(stage), FINITE
                    )
                mbarrier.arrive(filled.index(stage), pred=(tile == begin) | (tile == end))
                step += 1
        task = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
    signal(queries[2].index(_post((task,), served, queries)))  # a note with no rows ends the consumers' work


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
def _fold(tile: gl.tensor, SUM: gl.constexpr) -> gl.tensor:
    """[ROWS, 8]: the sums or maxima of every eighth column, which lie in one thread, taken one after another.

    Triton 3.9 reduces by a tree, which ptxas does not overlap with the exponentials.
    """
    parts = (tile.reshape(ROWS, KEYS // 8, 8).permute(0, 2, 1),)
    for _ in gl.static_range(4):  # halved down to single columns
        halves = ()
        for index in gl.static_range(len(parts)):
            pairs = parts[index].reshape(ROWS, 8, 2, parts[index].shape[2] // 2).permute(0, 1, 3, 2)
            halves = halves + gl.split(pairs)
        parts = halves
    total = parts[0]
    for index in gl.static_range(1, len(parts)):
        total = total + parts[index] if SUM else gl.maximum(total, parts[index])
    return total.reshape(ROWS, 8)


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """[rows, 4]: what each of a row's four threads holds. They need to meet only once, after the last tile."""
    return gl.sum(_fold(weights, True).reshape(ROWS, 4, 2), 2)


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
    row_max = gl.convert_layout(gl.max(_fold(scores, False), 1), running_max.type.layout)
    weights, rescale, running_max = softmax_weights(scores, row_max, to_base2, running_max)
    own_sums = _thread_sums(weights)
    running_sum = running_sum * gl.convert_layout(rescale, gl.SliceLayout(1, own_sums.type.layout))[:, None] + own_sums
    return weights, rescale, running_max, running_sum


@gluon.jit
def _consume(
    entries: gl.tensor, results: gl.tuple, queries: gl.tuple, ring: gl.tuple,
    scale: gl.tensor, softcap: gl.tensor,
    SIDE: gl.constexpr,
) -> None:  # fmt: skip
    out, lse, sink, heads = results
    DIM: gl.constexpr = queries[0].shape[2]
    dtype: gl.constexpr = queries[0].dtype
    score_layout: gl.constexpr = product_layout(KEYS)
    output_layout: gl.constexpr = product_layout(DIM)
    by_row: gl.constexpr = gl.SliceLayout(1, output_layout)
    as_operand: gl.constexpr = gl.DotOperandLayout(0, output_layout, 2)
    zeros = gl.zeros([ROWS, KEYS], gl.float32, score_layout)
    step, served = 0, 0
    note = _next_note(served, queries)
    while _field(note, 2) > 0:
        head, row, count = _field(note, 0), _field(note, 1).to(gl.int64) + SIDE * ROWS, _field(note, 2) - SIDE * ROWS
        tiles = (_field(note, 3), _field(note, 4), _field(note, 5), _field(note, 6))
        mask = (_field(note, 7), _field(note, 8), _field(note, 9), _field(note, 10))
        sink_logit = -INFINITY if sink is None else gl.load(sink + head)
        query_stage = served % queries[0].shape[0]
        output = gl.zeros([ROWS, DIM], gl.float32, output_layout)
        running_max = gl.full([ROWS], -INFINITY, gl.float32, gl.SliceLayout(1, score_layout))
        running_sum = _thread_sums(zeros)
        if tiles[3] == tiles[0]:
            signal(queries[3].index(query_stage))
        else:
            query_tile = queries[0].index(query_stage).slice(SIDE * ROWS, ROWS)
            scores = warpgroup_mma(query_tile, _filled_stage(ring, step)[0], zeros, use_acc=False)
            step = _release(ring, step)
            exact, rescale, running_max, running_sum = _weigh(
                scores, running_max, running_sum, tiles[0], tiles, entries, mask, scale, softcap, dtype, SIDE
            )
            weights = gl.convert_layout(exact.to(dtype), as_operand)

            for tile in range(tiles[0] + 1, tiles[3]):
                key_tile, value_tile = _filled_stage(ring, step)
                scoring = warpgroup_mma(query_tile, key_tile, zeros, use_acc=False, is_async=True)
                output *= gl.convert_layout(pinned(rescale), by_row)[:, None]  # under the scores' product
                mixing = warpgroup_mma(weights, value_tile, output, is_async=True)
                exact, rescale, running_max, running_sum = _weigh(
                    warpgroup_mma_wait(1, [scoring]), running_max, running_sum, tile, tiles, entries, mask,
                    scale, softcap, dtype, SIDE,
                )  # fmt: skip
                output = warpgroup_mma_wait(0, [mixing])
                weights = gl.convert_layout(exact.to(dtype), as_operand)
                step = _release(ring, step)

            signal(queries[3].index(query_stage))
            output *= gl.convert_layout(rescale, by_row)[:, None]
            output = warpgroup_mma(weights, _filled_stage(ring, step)[1], output)
            step = _release(ring, step)

        if count > 0:
            place = row * heads + head
            total = gl.convert_layout(gl.sum(running_sum, 1), running_max.type.layout)
            normaliser, row_lse = finish_softmax(running_max, total, sink_logit)
            local = gl.arange(0, ROWS, gl.SliceLayout(1, score_layout))
            gl.store(lse + place + local * heads, row_lse, local < count)
            normaliser = gl.convert_layout(normaliser, by_row)[:, None]
            store_rows(out + place * DIM, heads * DIM, count, gl.where(normaliser == 0, 0.0, output * normaliser))
        served += 1
        note = _next_note(served, queries)


@gluon.jit(do_not_specialize=COUNTS)
def _forward_kernel(
    out: gl.tensor, lse: gl.tensor, sink: gl.tensor,
    claimed: gl.tensor, slots: gl.tensor, tasks: gl.tensor, entries: gl.tensor,
    q_descriptor: gl.tensor, q_base: gl.tensor, q_strides: gl.tuple,
    k_descriptor: gl.tensor, k_base: gl.tensor, k_strides: gl.tuple,
    v_descriptor: gl.tensor, v_base: gl.tensor, v_strides: gl.tuple,
    query_offsets: gl.tensor, key_bounds: gl.tensor,
    sequences: gl.tensor, query_tokens: gl.tensor, key_tokens: gl.tensor, heads: gl.tensor, group: gl.tensor,
    scale: gl.tensor, softcap: gl.tensor, left: gl.tensor, right: gl.tensor,
    PADDED: gl.constexpr, DIM: gl.constexpr,
    STAGES: gl.constexpr, QUERY_STAGES: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = out.dtype.element_ty
    queries = (
        gl.allocate_shared_memory(dtype, [QUERY_STAGES, CONSUMERS * ROWS, DIM], OPERAND),
        gl.allocate_shared_memory(gl.int32, [QUERY_STAGES, NOTE], FLAT),
        new_barriers(QUERY_STAGES, 2),  # filled: with a note and with queries
        new_barriers(QUERY_STAGES, CONSUMERS),  # emptied
    )
    ring = (
        gl.allocate_shared_memory(dtype, [STAGES, KEYS, DIM], OPERAND),
        gl.allocate_shared_memory(dtype, [STAGES, KEYS, DIM], OPERAND),
        new_barriers(STAGES, 2),  # filled: with keys and with values
        new_barriers(STAGES, CONSUMERS),  # emptied
    )
    fence_async_shared()  # TMA reaches the barriers through another path than the stores that set them up
    q, k, v = (q_descriptor, q_base, q_strides), (k_descriptor, k_base, k_strides), (v_descriptor, v_base, v_strides)
    packing = (query_offsets, key_bounds, sequences, query_tokens, key_tokens, left, right)
    schedule = (slots, heads, group, tasks, entries, packing)
    results = (out, lse, sink, heads)
    gl.warp_specialize(
        [
            (_consume, (entries, results, queries, ring, scale, softcap, gl.constexpr(0))),
            (_consume, (entries, results, queries, ring, scale, softcap, gl.constexpr(1))),
            (_load, (claimed, schedule, q, k, v, queries, ring, PADDED)),
        ],
        [4, 4],
        [232, 40],
    )


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    q, k, v = problem.q, problem.k, problem.v
    tokens, heads, dim = q.shape
    slots, *schedule = query_work(problem, CONSUMERS.value * ROWS.value)
    launch(
        _forward_kernel, min(slots * heads, target_of(q.device).processors), q.device,
        out, lse, merged_sink(problem.sink, torch.float32), q.new_zeros(1, dtype=torch.int32), slots, *schedule,
        *source_of(q, CONSUMERS.value * ROWS.value), *source_of(k, KEYS.value), *source_of(v, KEYS.value),
        problem.query_offsets, problem.key_bounds,
        problem.sequences, tokens, k.shape[-3], heads, heads // k.shape[-2],
        problem.scale, problem.softcap or None, problem.left, problem.right,
        problem.padded, dim, *RING_STAGES[dim], num_warps=4,
    )  # fmt: skip
