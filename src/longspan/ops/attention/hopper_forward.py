"""Attention forward on Hopper: one warpgroup loads, and two take 64 queries each. See docs/hopper.md.

A consumer starts two products at once: the scores of the next tile, and the previous tile's weights times its values.
The softmax of the first then runs while the tensor cores work on the second, and on the other consumer's.
"""

from typing import NamedTuple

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
    fast_tanh,
    opaque_zero,
    pinned,
    product_layout,
    store_product,
)
from longspan.device.hopper_ring import Ring, acquire_empty, acquire_filled, new_barriers, publish, release, stage_of
from longspan.device.hopper_storage import Source, describe, fetch
from longspan.device.launch import launch, target_of
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.softmax import finish_softmax, softmax_weights
from longspan.device.visits import Band, Plan, TileRange, in_tiles, is_edge, tile_columns, visible
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_tasks import (
    COUNTS,
    Counts,
    Operands,
    Scoring,
    locate_task,
    locate_walk,
    query_work,
    shared_arguments,
)

ROWS = gl.constexpr(64)  # queries per consumer
KEYS = gl.constexpr(128)
CONSUMERS = gl.constexpr(2)
LANES = gl.constexpr(32)  # room for a note: one integer in each lane of a warp
NOTE_NUMBERS = gl.constexpr(11)  # of which a `Note` uses this many
BY_LANE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Note(NamedTuple):
    """What the loader tells the consumers about a task, in int32."""

    head: gl.tensor
    token: gl.tensor  # of the first query
    remaining: gl.tensor  # queries from that one to the sequence's end; 0 says that no task is left
    tiles: TileRange
    first: gl.tensor  # the first query's place in its sequence
    keys: gl.tensor  # in the sequence
    band: Band


class QueryBuffers(NamedTuple):
    """A stage holds one task."""

    tiles: gl.shared_memory_descriptor
    notes: gl.shared_memory_descriptor


class KeyBuffers(NamedTuple):
    """A stage holds one step's operands: a tile's keys, and the values of the tile before it."""

    key_tiles: gl.shared_memory_descriptor
    value_tiles: gl.shared_memory_descriptor


class Sources(NamedTuple):
    q: Source
    k: Source
    v: Source


class Results(NamedTuple):
    out: gl.tensor
    lse: gl.tensor
    sink: gl.tensor  # joins both at the end; None if there is none


@gluon.jit
def _pack_note(note: Note) -> gl.tensor:
    numbers = (note.head, note.token, note.remaining) + note.tiles + (note.first, note.keys) + note.band
    lane = gl.arange(0, LANES, BY_LANE)
    lanes = lane * 0
    for index in gl.static_range(len(numbers)):
        lanes = gl.where(lane == index, numbers[index], lanes)
    return lanes


@gluon.jit
def _unpack_note(lanes: gl.tensor) -> Note:
    """Each number comes from a sum over the lanes, which the compiler knows to be the same in all of a warp's threads.

    It can then keep the loop counters in uniform registers.
    """
    numbers = ()
    for index in gl.static_range(NOTE_NUMBERS):
        number = gl.sum(gl.where(gl.arange(0, LANES, BY_LANE) == index, lanes, 0), 0)
        numbers = numbers + (number,)  # type: ignore[assignment]
    head, token, remaining, begin, whole_begin, whole_end, end, first, keys, low, high = numbers  # type: ignore[misc]
    return Note(head, token, remaining, TileRange(begin, whole_begin, whole_end, end), first, keys, Band(low, high))


@gluon.jit
def _send_note(query_ring: Ring, turn: gl.tensor, lanes: gl.tensor) -> gl.tensor:
    """Returns the stage, which is complete after one more arrival, that of its queries."""
    stage = acquire_empty(query_ring, turn)
    query_ring.buffers.notes.index(stage).store(lanes)
    publish(query_ring, stage)
    return stage


@gluon.jit
def _receive_note(query_ring: Ring, turn: gl.tensor) -> gl.tensor:
    return query_ring.buffers.notes.index(acquire_filled(query_ring, turn)).load(BY_LANE)


@gluon.jit
def _head_and_slot(ticket: gl.tensor, slots: gl.tensor, plan: Plan, counts: Counts) -> tuple[gl.tensor, gl.tensor]:
    """The order in which tasks are claimed."""
    if plan is None:  # one key head at a time, so that its keys stay in L2; the last queries first, which see the most
        group = counts.group
        head, slot = ticket // (slots * group) * group + ticket % group, slots - 1 - ticket // group % slots
    else:
        head, slot = ticket % counts.heads, ticket // counts.heads
    return head, slot


@gluon.jit
def _load_tasks(
    claimed: gl.tensor, slots: gl.tensor, plan: Plan, operands: Operands, counts: Counts, sources: Sources,
    query_ring: Ring, key_ring: Ring,
) -> None:  # fmt: skip
    """The loader. It claims tasks until none is left, and fills both rings."""
    FINITE: gl.constexpr = plan is not None  # `range_attention` requires finite inputs
    ticket, step, served = gl.program_id(0), 0, 0
    while ticket < slots * counts.heads:
        head, slot = _head_and_slot(ticket, slots, plan, counts)
        task = locate_task(operands, counts, plan, slot, CONSUMERS * ROWS)
        keys, band, entries = locate_walk(operands, counts, plan, task, CONSUMERS * ROWS, KEYS)
        queries, first, sequence, tiles = task.rows, task.first, keys.sequence, in_tiles(entries, plan, KEYS)
        note = Note(head, queries.start.to(gl.int32) + first, queries.length - first, tiles, first, keys.length, band)
        if note.remaining > 0:
            place = _send_note(query_ring, served, _pack_note(note))
            target, filled = query_ring.buffers.tiles.index(place), query_ring.filled.index(place)
            fetch(sources.q, sequence, head, note.token, note.remaining, target, filled, FINITE)
            served += 1

            # Values trail their keys by one step, so a task has one step more than it has tiles.
            for tile in range(tiles.begin, gl.where(tiles.end > tiles.begin, tiles.end + 1, tiles.begin)):
                key_start, key_stop = tile_columns(gl.minimum(tile, tiles.end - 1), plan, keys.length, KEYS)
                value_start, value_stop = tile_columns(gl.maximum(tile - 1, tiles.begin), plan, keys.length, KEYS)
                stage = acquire_empty(key_ring, step)
                barrier()  # a wait knows only its lap's parity, so keep all the loader's warps in the same lap
                filled = key_ring.filled.index(stage)
                if tile < tiles.end:
                    token, count = keys.start + key_start, key_stop - key_start
                    key_tile = key_ring.buffers.key_tiles.index(stage)
                    fetch(sources.k, sequence, head // counts.group, token, count, key_tile, filled, FINITE)
                if tile > tiles.begin:
                    token, count = keys.start + value_start, value_stop - value_start
                    value_tile = key_ring.buffers.value_tiles.index(stage)
                    fetch(sources.v, sequence, head // counts.group, token, count, value_tile, filled, FINITE)
                # The first step has no values and the last no keys, so arrive in their place.
                mbarrier.arrive(filled, pred=(tile == tiles.begin) | (tile == tiles.end))
                step += 1
        ticket = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
    # A note of zeros ends the consumers' work. No queries come with it, so arrive in their place.
    publish(query_ring, _send_note(query_ring, served, gl.zeros([LANES], gl.int32, BY_LANE)))


@gluon.jit
def _fold(tile: gl.tensor, SUM: gl.constexpr) -> gl.tensor:
    """[ROWS, 8]: the sum or maximum of columns c, c + 8, c + 16, ..., all of which lie in one thread.

    They are combined one after another. Triton 3.9's own reduction is a tree, which ptxas does not overlap with the
    exponentials.
    """
    parts = (tile.reshape(ROWS, KEYS // 8, 8).permute(0, 2, 1),)
    for _ in gl.static_range(4):  # split the 16 columns in halves, until each part is one column
        halves = ()
        for index in gl.static_range(len(parts)):
            pairs = parts[index].reshape(ROWS, 8, 2, parts[index].shape[2] // 2).permute(0, 1, 3, 2)
            halves = halves + gl.split(pairs)
        parts = halves  # type: ignore[assignment]
    total = parts[0]
    for index in gl.static_range(1, len(parts)):
        total = total + parts[index] if SUM else gl.maximum(total, parts[index])
    return total.reshape(ROWS, 8)


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """[ROWS, 4]: a sum for each of the four threads that hold a row. These are added up after the last tile."""
    return gl.sum(_fold(weights, True).reshape(ROWS, 4, 2), 2)


@gluon.jit
def _weigh(
    scores: gl.tensor, running_max: gl.tensor, running_sum: gl.tensor, tile: gl.tensor,
    note: Note, plan: Plan, scoring: Scoring, dtype: gl.constexpr, SIDE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Cap and mask a tile's scores, then take one step of the online softmax. Returns what `advance_softmax` does."""
    to_base2 = scoring.scale * LOG2_E
    if scoring.softcap is not None:
        scores = fast_tanh(scores * (scoring.scale / scoring.softcap), dtype)
        to_base2 = scoring.softcap * LOG2_E
    if is_edge(tile, note.tiles):
        rows = note.first + SIDE * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))
        lanes = opaque_zero(tile) + gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
        start, stop = tile_columns(tile, plan, note.keys, KEYS)
        scores = gl.where(visible(note.band, rows, start, stop, lanes), scores, -INFINITY)
    row_max = gl.convert_layout(gl.max(_fold(scores, False), 1), running_max.type.layout)
    weights, rescale, running_max = softmax_weights(scores, row_max, to_base2, running_max)
    own_sums = _thread_sums(weights)
    running_sum = running_sum * gl.convert_layout(rescale, gl.SliceLayout(1, own_sums.type.layout))[:, None] + own_sums
    return weights, rescale, running_max, running_sum


@gluon.jit
def _attend_tasks(
    results: Results, plan: Plan, scoring: Scoring, heads: gl.tensor, query_ring: Ring, key_ring: Ring,
    SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """A consumer. It takes the SIDE-th 64 queries of every task that the loader sends."""
    key_tiles, value_tiles = key_ring.buffers
    DIM: gl.constexpr = key_tiles.shape[2]
    dtype: gl.constexpr = key_tiles.dtype
    score_layout: gl.constexpr = product_layout(KEYS)
    output_layout: gl.constexpr = product_layout(DIM)
    by_row: gl.constexpr = gl.SliceLayout(1, output_layout)
    as_operand: gl.constexpr = gl.DotOperandLayout(0, output_layout, 2)
    zeros = gl.zeros([ROWS, KEYS], gl.float32, score_layout)
    step, served = 0, 0
    lanes = _receive_note(query_ring, served)
    while _unpack_note(lanes).remaining > 0:
        note = _unpack_note(lanes)
        token, count, tiles = note.token.to(gl.int64) + SIDE * ROWS, note.remaining - SIDE * ROWS, note.tiles
        sink_logit = -INFINITY if results.sink is None else gl.load(results.sink + note.head)
        query_stage = stage_of(query_ring, served)
        output = gl.zeros([ROWS, DIM], gl.float32, output_layout)
        running_max = gl.full([ROWS], -INFINITY, gl.float32, gl.SliceLayout(1, score_layout))
        running_sum = _thread_sums(zeros)
        if tiles.end == tiles.begin:
            release(query_ring, query_stage)
        else:
            # The first step has only keys.
            query_tile = query_ring.buffers.tiles.index(query_stage).slice(SIDE * ROWS, ROWS)
            stage = acquire_filled(key_ring, step)
            scores = warpgroup_mma(query_tile, key_tiles.index(stage).permute((1, 0)), zeros, use_acc=False)
            release(key_ring, stage)
            step += 1
            exact, rescale, running_max, running_sum = _weigh(
                scores, running_max, running_sum, tiles.begin, note, plan, scoring, dtype, SIDE
            )
            weights = gl.convert_layout(exact.to(dtype), as_operand)

            for tile in range(tiles.begin + 1, tiles.end):
                stage = acquire_filled(key_ring, step)
                key_tile, value_tile = key_tiles.index(stage).permute((1, 0)), value_tiles.index(stage)
                matching = warpgroup_mma(query_tile, key_tile, zeros, use_acc=False, is_async=True)
                output *= gl.convert_layout(pinned(rescale), by_row)[:, None]  # while the scores' product runs
                mixing = warpgroup_mma(weights, value_tile, output, is_async=True)
                exact, rescale, running_max, running_sum = _weigh(
                    warpgroup_mma_wait(1, [matching]), running_max, running_sum, tile, note, plan, scoring, dtype, SIDE
                )
                output = warpgroup_mma_wait(0, [mixing])
                weights = gl.convert_layout(exact.to(dtype), as_operand)
                release(key_ring, stage)
                step += 1

            # The last step has only values, so the loader may already bring the next queries.
            release(query_ring, query_stage)
            output *= gl.convert_layout(rescale, by_row)[:, None]
            stage = acquire_filled(key_ring, step)
            output = warpgroup_mma(weights, value_tiles.index(stage), output)
            release(key_ring, stage)
            step += 1

        if count > 0:
            place = token * heads + note.head
            total = gl.convert_layout(gl.sum(running_sum, 1), running_max.type.layout)
            normaliser, row_lse = finish_softmax(running_max, total, sink_logit)
            local = gl.arange(0, ROWS, gl.SliceLayout(1, score_layout))
            gl.store(results.lse + place + local * heads, row_lse, local < count)
            normaliser = gl.convert_layout(normaliser, by_row)[:, None]
            out = results.out + place * DIM
            store_product(out, heads * DIM, count, gl.where(normaliser == 0, 0.0, output * normaliser))
        served += 1
        lanes = _receive_note(query_ring, served)


@gluon.jit(do_not_specialize=COUNTS)
def _forward_kernel(
    results: Results, claimed: gl.tensor, slots: gl.tensor, plan: Plan,
    q_descriptor: gl.tensor, k_descriptor: gl.tensor, v_descriptor: gl.tensor,
    operands: Operands, sequences: gl.tensor, query_tokens: gl.tensor, key_tokens: gl.tensor,
    heads: gl.tensor, group: gl.tensor, scoring: Scoring, left: gl.tensor, right: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    """`claimed` starts at 0, and counts the tasks that programs have claimed after their first."""
    dtype: gl.constexpr = results.out.dtype.element_ty
    QUERY_STAGES: gl.constexpr = 2 if DIM == 64 else 1
    KEY_STAGES: gl.constexpr = 4 if DIM == 64 else 3
    query_ring = Ring(
        buffers=QueryBuffers(
            tiles=gl.allocate_shared_memory(dtype, [QUERY_STAGES, CONSUMERS * ROWS, DIM], OPERAND),
            notes=gl.allocate_shared_memory(gl.int32, [QUERY_STAGES, LANES], FLAT),
        ),
        filled=new_barriers(QUERY_STAGES, 2),  # by the note and the queries
        emptied=new_barriers(QUERY_STAGES, CONSUMERS),
    )
    key_ring = Ring(
        buffers=KeyBuffers(
            key_tiles=gl.allocate_shared_memory(dtype, [KEY_STAGES, KEYS, DIM], OPERAND),
            value_tiles=gl.allocate_shared_memory(dtype, [KEY_STAGES, KEYS, DIM], OPERAND),
        ),
        filled=new_barriers(KEY_STAGES, 2),  # by the keys and the values
        emptied=new_barriers(KEY_STAGES, CONSUMERS),
    )
    fence_async_shared()  # TMA reaches the barriers through another path than the stores that set them up
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    q, k, v = Source(q_descriptor, operands.q), Source(k_descriptor, operands.k), Source(v_descriptor, operands.v)
    sources = Sources(q, k, v)
    gl.warp_specialize(
        [
            (_attend_tasks, (results, plan, scoring, heads, query_ring, key_ring, gl.constexpr(0))),
            (_attend_tasks, (results, plan, scoring, heads, query_ring, key_ring, gl.constexpr(1))),
            (_load_tasks, (claimed, slots, plan, operands, counts, sources, query_ring, key_ring)),
        ],
        [4, 4],  # warps of each role after the first
        [232, 40],  # their registers
    )


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    _, heads, dim = problem.q.shape
    rows = CONSUMERS.value * ROWS.value
    slots, plan = query_work(problem, rows)
    results = Results(out, lse, merged_sink(problem.sink, torch.float32))
    claimed = out.new_zeros(1, dtype=torch.int32)
    q, k, v = describe(problem.q, rows), describe(problem.k, KEYS.value), describe(problem.v, KEYS.value)
    launch(
        _forward_kernel, min(slots * heads, target_of(out.device).processors), out.device,
        results, claimed, slots, plan, q, k, v, *shared_arguments(problem, q.base, k.base, v.base), dim, num_warps=4,
    )  # fmt: skip
