"""Attention forward on Hopper: one warp loads, and warpgroups take 64 queries each. See docs/hopper.md.

A consumer starts two products at once: the scores of the next tile, and the previous tile's weights times its values.
It then runs the softmax of the first, while the tensor cores work for the other consumers.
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
from longspan.device.folds import fold, thread_sums, total_of_threads
from longspan.device.hopper import (
    FLAT,
    advance_sums,
    fast_tanh,
    hide_outside,
    hide_unmarked,
    opaque_zero,
    pinned,
    product_layout,
    rescaled,
    store_product,
)
from longspan.device.hopper_ring import Ring, acquire_empty, acquire_filled, new_barriers, publish, release, stage_of
from longspan.device.hopper_storage import Source, describe, fetch, new_tiles, readable, start_matching, tile_at
from longspan.device.launch import launch, target_of
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.softmax import finish_softmax, softmax_weights
from longspan.device.storage import Span
from longspan.device.visits import Band, Plan, TileRange, in_tiles, is_edge, tile_columns, visible_lanes
from longspan.ops.attention import hopper_configs
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_runs import Mask, mask_by_query, words_of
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
LANES = gl.constexpr(32)  # room for a note: one integer in each lane of a warp
NOTE_NUMBERS = gl.constexpr(11)  # of which a `Note` uses this many
LOADER_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
CONSUMER_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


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

    tiles: gl.tuple  # one for each consumer
    notes: gl.shared_memory_descriptor


class Rings(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    order: gl.shared_memory_descriptor  # a barrier for each of three consumers: its turn to start its products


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
    lane = gl.arange(0, LANES, LOADER_LANES)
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
        number = gl.sum(gl.where(gl.arange(0, LANES, CONSUMER_LANES) == index, lanes, 0), 0)
        numbers = numbers + (number,)  # type: ignore[assignment]
    head, token, remaining, begin, whole_begin, whole_end, end, first, keys, low, high = numbers  # type: ignore[misc]
    return Note(head, token, remaining, TileRange(begin, whole_begin, whole_end, end), first, keys, Band(low, high))


@gluon.jit
def _send_note(query_ring: Ring, turn: gl.tensor, lanes: gl.tensor) -> gl.tensor:
    """Returns the stage, which is complete once its queries have arrived too."""
    stage = acquire_empty(query_ring, turn)
    query_ring.buffers.notes.index(stage).store(lanes)
    publish(query_ring, stage)
    return stage


@gluon.jit
def _receive_note(query_ring: Ring, turn: gl.tensor) -> gl.tensor:
    return query_ring.buffers.notes.index(acquire_filled(query_ring, turn)).load(CONSUMER_LANES)


@gluon.jit
def _head_and_slot(
    ticket: gl.tensor, slots: gl.tensor, together: gl.tensor, plan: Plan
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """The order in which tasks are claimed. A plan lists the longest first; otherwise those are the last queries."""
    head, slot = ticket // (slots * together) * together + ticket % together, ticket // together % slots
    return head, slots - 1 - slot if plan is None else slot


@gluon.jit
def _send_tile(
    source: Source, ring: Ring, turn: gl.tensor, keys: Span, key_head: gl.tensor, tile: gl.tensor, plan: Plan
) -> None:
    start, stop = tile_columns(tile, plan, keys.length, ring.buffers[0].shape[1])
    stage = acquire_empty(ring, turn)
    target = tile_at(ring.buffers, stage)
    fetch(source, keys.sequence, key_head, keys.start + start, stop - start, target, ring.filled.index(stage))


@gluon.jit
def _load_tasks(
    claimed: gl.tensor, slots: gl.tensor, together: gl.tensor, plan: Plan,
    operands: Operands, counts: Counts, sources: Sources, rings: Rings,
) -> None:  # fmt: skip
    """The loader. It claims tasks until none is left, and fills the rings."""
    CONSUMERS: gl.constexpr = len(rings.q.buffers.tiles)
    KEYS: gl.constexpr = rings.k.buffers[0].shape[1]
    ticket, step, served = gl.program_id(0), 0, 0
    while ticket < slots * counts.heads:
        head, slot = _head_and_slot(ticket, slots, together, plan)
        task = locate_task(operands, counts, plan, slot, CONSUMERS * ROWS)
        keys, band, entries = locate_walk(operands, counts, plan, task, CONSUMERS * ROWS, KEYS)
        queries, first, tiles = task.rows, task.first, in_tiles(entries, plan, KEYS)
        note = Note(head, queries.start.to(gl.int32) + first, queries.length - first, tiles, first, keys.length, band)
        if note.remaining > 0:
            key_head = head // counts.group
            if tiles.end > tiles.begin:  # these keys need not wait for the last task's queries to make room
                _send_tile(sources.k, rings.k, step, keys, key_head, tiles.begin, plan)
            stage = _send_note(rings.q, served, _pack_note(note))
            for side in gl.static_range(CONSUMERS):
                target, filled = tile_at(rings.q.buffers.tiles[side], stage), rings.q.filled.index(stage)
                fetch(sources.q, 0, head, note.token + side * ROWS, note.remaining - side * ROWS, target, filled)
            served += 1
            for tile in range(tiles.begin, tiles.end):  # keys are used one step ahead of their values
                if tile + 1 < tiles.end:
                    _send_tile(sources.k, rings.k, step + 1, keys, key_head, tile + 1, plan)
                _send_tile(sources.v, rings.v, step, keys, key_head, tile, plan)
                step += 1
        ticket = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
    # A note of zeros ends the consumers' work. No queries come with it, so arrive in their place.
    stage = _send_note(rings.q, served, gl.zeros([LANES], gl.int32, LOADER_LANES))
    mbarrier.arrive(rings.q.filled.index(stage), count=CONSUMERS)


@gluon.jit
def _words_for(mask: Mask, note: Note, tile: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    lanes = gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(64)))
    return words_of(mask, tile, note.token + SIDE * ROWS, lanes, note.remaining - SIDE * ROWS)


@gluon.jit
def _weigh(
    scores: gl.tensor, running_max: gl.tensor, running_sum: gl.tensor, tile: gl.tensor, words: gl.tensor,
    note: Note, plan: Plan, scoring: Scoring, dtype: gl.constexpr, SIDE: gl.constexpr, SLACK: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Cap and mask a tile's scores, then take one step of the online softmax. Returns what `advance_softmax` does."""
    KEYS: gl.constexpr = scores.shape[1]
    to_base2 = scoring.scale * LOG2_E
    if scoring.softcap is not None:
        scores = fast_tanh(scores * (scoring.scale / scoring.softcap), dtype)
        to_base2 = scoring.softcap * LOG2_E
    if words is not None:
        scores = hide_unmarked(scores, words)
    elif is_edge(tile, note.tiles):
        rows = note.first + SIDE * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))
        start, stop = tile_columns(tile, plan, note.keys, KEYS)
        low, high = visible_lanes(note.band, rows, start, stop)
        scores = hide_outside(scores, low, high)
    row_max = gl.convert_layout(gl.max(fold(scores, False), 1), running_max.type.layout)
    weights, rescale, running_max = softmax_weights(scores, row_max, to_base2, running_max, SLACK)
    return weights, rescale, running_max, advance_sums(running_sum, rescale, weights)


@gluon.jit
def _attend_tasks(
    results: Results, plan: Plan, mask: Mask, scoring: Scoring, heads: gl.tensor, rings: Rings,
    VALUE_DIM: gl.constexpr, SLACK: gl.constexpr, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """A consumer. It takes the SIDE-th 64 queries of every task that the loader sends."""
    value_tiles = rings.v.buffers[0]
    KEYS: gl.constexpr = value_tiles.shape[1]
    VALUE_WIDTH: gl.constexpr = value_tiles.shape[2]
    WIDE: gl.constexpr = VALUE_WIDTH > 128
    THREE: gl.constexpr = len(rings.q.buffers.tiles) == 3  # consumers, which take turns at the tensor cores
    dtype: gl.constexpr = value_tiles.dtype
    score_layout: gl.constexpr = product_layout(KEYS)
    output_layout: gl.constexpr = product_layout(VALUE_WIDTH)
    by_row: gl.constexpr = gl.SliceLayout(1, output_layout)
    as_operand: gl.constexpr = gl.DotOperandLayout(0, output_layout, 2)
    step, served, lap = 0, 0, 0
    lanes = _receive_note(rings.q, served)
    while _unpack_note(lanes).remaining > 0:
        note = _unpack_note(lanes)
        token, count, tiles = note.token.to(gl.int64) + SIDE * ROWS, note.remaining - SIDE * ROWS, note.tiles
        sink_logit = -INFINITY if results.sink is None else gl.load(results.sink + note.head)
        query_stage = stage_of(rings.q, served)
        output = gl.zeros([ROWS, VALUE_WIDTH], gl.float32, output_layout)
        running_max = gl.full([ROWS], -INFINITY, gl.float32, gl.SliceLayout(1, score_layout))
        running_sum = thread_sums(gl.zeros([ROWS, KEYS], gl.float32, score_layout))
        if tiles.end == tiles.begin:
            release(rings.q, query_stage)
        else:
            # The first step has only keys.
            query_tiles = rings.q.buffers.tiles[SIDE]
            first_words = None if mask is None else _words_for(mask, note, tiles.begin, SIDE)
            stage = acquire_filled(rings.k, step)
            matching = start_matching(tile_at(query_tiles, query_stage), tile_at(rings.k.buffers, stage))
            scores = warpgroup_mma_wait(0, [matching])
            release(rings.k, stage)
            exact, rescale, running_max, running_sum = _weigh(
                scores, running_max, running_sum, tiles.begin, first_words, note, plan, scoring, dtype, SIDE, SLACK
            )
            weights = gl.convert_layout(exact.to(dtype), as_operand)

            for tile in range(tiles.begin + 1, tiles.end):
                words = None if mask is None else _words_for(mask, note, tile, SIDE)
                stage = acquire_filled(rings.k, step + 1)
                query_tile = tile_at(query_tiles, query_stage + opaque_zero(tile) if WIDE else query_stage)
                if THREE:
                    mbarrier.wait(rings.order.index(SIDE), (lap + (SIDE == 0)) & 1)
                matching = start_matching(query_tile, tile_at(rings.k.buffers, stage))
                if THREE:  # either way while the scores' product runs
                    output = rescaled(output, rescale)
                else:
                    output *= gl.convert_layout(pinned(rescale), by_row)[:, None]
                value_stage = acquire_filled(rings.v, step)
                mixing = warpgroup_mma(weights, value_tiles.index(value_stage), output, is_async=True)
                if THREE:
                    mbarrier.arrive(rings.order.index((SIDE + 1) % 3))
                    lap += 1
                scores = warpgroup_mma_wait(1, [matching])
                if WIDE:
                    release(rings.k, stage)
                exact, rescale, running_max, running_sum = _weigh(
                    scores, running_max, running_sum, tile, words, note, plan, scoring, dtype, SIDE, SLACK
                )
                output = warpgroup_mma_wait(0, [mixing])
                weights = gl.convert_layout(exact.to(dtype), as_operand)
                release(rings.v, value_stage)
                if not WIDE:
                    release(rings.k, stage, JOINED=True)
                step += 1

            # The last step has only values, so the loader may already bring the next queries.
            release(rings.q, query_stage)
            output *= gl.convert_layout(rescale, by_row)[:, None]
            stage = acquire_filled(rings.v, step)
            output = warpgroup_mma(weights, value_tiles.index(stage), output)
            release(rings.v, stage)
            step += 1

        if count > 0:
            place = token * heads + note.head
            total = gl.convert_layout(total_of_threads(running_sum), running_max.type.layout)
            normaliser, row_lse = finish_softmax(running_max, total, sink_logit)
            local = gl.arange(0, ROWS, gl.SliceLayout(1, score_layout))
            gl.store(results.lse + place + local * heads, row_lse, local < count)
            normaliser = gl.convert_layout(normaliser, by_row)[:, None]
            output = gl.where(normaliser == 0, 0.0, output * normaliser)
            store_product(results.out + place * VALUE_DIM, heads * VALUE_DIM, count, output, VALUE_DIM)
        served += 1
        lanes = _receive_note(rings.q, served)


@gluon.jit(do_not_specialize=[*COUNTS, "together"])
def _forward_kernel(
    results: Results, claimed: gl.tensor, slots: gl.tensor, together: gl.tensor, plan: Plan, mask: Mask,
    q_descriptor: gl.tensor, k_descriptor: gl.tensor, v_descriptor: gl.tensor,
    operands: Operands, sequences: gl.tensor, query_tokens: gl.tensor, key_tokens: gl.tensor,
    heads: gl.tensor, group: gl.tensor, scoring: Scoring, left: gl.tensor, right: gl.tensor,
    VALUE_DIM: gl.constexpr, WIDTH: gl.constexpr, VALUE_WIDTH: gl.constexpr, CONSUMERS: gl.constexpr,
    QUERY_STAGES: gl.constexpr, KEY_STAGES: gl.constexpr, VALUE_STAGES: gl.constexpr, SLACK: gl.constexpr,
) -> None:  # fmt: skip
    """`claimed` starts at 0, and counts the tasks that programs have claimed after their first."""
    query_tiles = ()
    for _ in gl.static_range(CONSUMERS):
        query_tiles = query_tiles + (new_tiles(q_descriptor, QUERY_STAGES, WIDTH),)  # type: ignore[assignment]
    rings = Rings(
        q=Ring(
            buffers=QueryBuffers(query_tiles, gl.allocate_shared_memory(gl.int32, [QUERY_STAGES, LANES], FLAT)),
            filled=new_barriers(QUERY_STAGES, 1 + CONSUMERS),  # by the note, and each consumer's queries
            emptied=new_barriers(QUERY_STAGES, CONSUMERS),
        ),
        k=Ring(
            buffers=new_tiles(k_descriptor, KEY_STAGES, WIDTH),
            filled=new_barriers(KEY_STAGES, 1),
            emptied=new_barriers(KEY_STAGES, CONSUMERS),
        ),
        v=Ring(
            buffers=new_tiles(v_descriptor, VALUE_STAGES, VALUE_WIDTH),
            filled=new_barriers(VALUE_STAGES, 1),
            emptied=new_barriers(VALUE_STAGES, CONSUMERS),
        ),
        order=new_barriers(3, 1) if CONSUMERS == 3 else None,  # by the consumer before
    )
    fence_async_shared()  # TMA reaches the barriers through another path than the stores that set them up
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    q, k, v = Source(q_descriptor, operands.q), Source(k_descriptor, operands.k), Source(v_descriptor, operands.v)
    sources = Sources(q, k, v)
    # After the roles come the warps of each but the first, and their registers.
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_attend_tasks, (results, plan, mask, scoring, heads, rings, VALUE_DIM, SLACK, gl.constexpr(0))),
                (_attend_tasks, (results, plan, mask, scoring, heads, rings, VALUE_DIM, SLACK, gl.constexpr(1))),
                (_load_tasks, (claimed, slots, together, plan, operands, counts, sources, rings)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_attend_tasks, (results, plan, mask, scoring, heads, rings, VALUE_DIM, SLACK, gl.constexpr(0))),
                (_attend_tasks, (results, plan, mask, scoring, heads, rings, VALUE_DIM, SLACK, gl.constexpr(1))),
                (_attend_tasks, (results, plan, mask, scoring, heads, rings, VALUE_DIM, SLACK, gl.constexpr(2))),
                (_load_tasks, (claimed, slots, together, plan, operands, counts, sources, rings)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    _, heads, value_dim = out.shape
    width, value_width = hopper_configs.widths_for(problem)
    config = hopper_configs.FORWARD[width, value_width]
    consumers = hopper_configs.consumers_for(problem)
    slots, plan = query_work(problem, consumers * ROWS.value)
    results = Results(out, lse, merged_sink(problem.sink, torch.float32))
    claimed = out.new_zeros(1, dtype=torch.int32)
    q, k, v = readable(problem.q), readable(problem.k), readable(problem.v)
    programs = min(slots * heads, target_of(out.device).processors)
    launch(
        _forward_kernel, programs, out.device, results, claimed, slots, hopper_configs.heads_together(problem),
        plan, None if problem.runs is None else mask_by_query(problem),
        describe(q, ROWS.value, width), describe(k, config.keys, width), describe(v, config.keys, value_width),
        *shared_arguments(problem, q, k, v), value_dim, width, value_width, consumers, *config[1:],
        num_warps=4, enable_fp_fusion=not problem.batch_invariant,
    )  # fmt: skip
