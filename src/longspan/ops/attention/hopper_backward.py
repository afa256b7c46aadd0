"""Attention backward on Hopper: a program owns 128 keys and streams the queries. See docs/hopper.md.

It forms each tile of probabilities once, so it needs five matrix products where the portable kernels need seven. In
return it adds up q's gradient with float32 atomics, whose order varies, so it does not serve deterministic calls.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from longspan.device.hopper import FLAT, OPERAND, barrier, fast_tanh, opaque_zero, product_layout, store_product
from longspan.device.hopper_ring import Ring, acquire_empty, acquire_filled, new_barriers, publish, release, stage_of
from longspan.device.hopper_storage import Source, describe, fetch
from longspan.device.hopper_sums import LINES, add_rows, finish_sums
from longspan.device.launch import ceil_div, launch
from longspan.device.maths import INFINITY, LOG2_E, inverse_of_power
from longspan.device.softmax import base2_lse
from longspan.device.storage import Strided, flat_start, new_gradient, pair_addresses, strided
from longspan.device.visits import Plan, in_tiles, is_edge, tile_columns, visible
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_backward import Outputs, Statistics
from longspan.ops.attention.triton_bounds import score_bounds, sequence_lift
from longspan.ops.attention.triton_tasks import (
    COUNTS,
    Counts,
    Operands,
    Scoring,
    Task,
    Walk,
    key_work,
    locate_program,
    locate_task,
    locate_walk,
    shared_arguments,
)

TILE = gl.constexpr(64)  # queries per step, and keys per consumer
KEYS = gl.constexpr(128)
STAGES = gl.constexpr(3)
BLOCK = 32  # rows per program of the preparing pass


class Work(NamedTuple):
    """What a program does: for each of its query heads, it walks through the queries that see its task's keys."""

    first_head: gl.tensor
    head_count: gl.tensor
    walk: Walk
    plan: Plan
    task: Task
    lift: gl.tensor  # of the scores' gradient; None if it needs none


class QueryBuffers(NamedTuple):
    """A stage holds one step: TILE queries of one head."""

    query_tiles: gl.shared_memory_descriptor
    grad_tiles: gl.shared_memory_descriptor  # of `grad_out`
    statistics: gl.shared_memory_descriptor  # TILE values of `lse` in base 2, then TILE of `delta`


class Rings(NamedTuple):
    owned: Ring  # the program's keys and then its values, filled once
    queries: Ring
    exchange: Ring  # a step's gradient of the scores: each consumer writes its half, and reads both


class Gradients(NamedTuple):
    query_sums: gl.tensor  # float32, not yet scaled, with the columns in the order of `hopper_sums.py`
    grad_k: gl.tensor  # the gradient itself, or float32 sums like those if several programs share a key
    grad_v: gl.tensor


@gluon.jit
def _load_queries(
    work: Work, q: Source, grad_out: Source, statistics: gl.tensor, query_tokens: gl.tensor, ring: Ring
) -> None:
    """The loader. It fills a stage for each head and tile of the queries that see the program's keys."""
    FINITE: gl.constexpr = work.plan is not None  # `range_attention` requires finite inputs
    queries, tiles, buffers = work.walk.columns, work.walk.tiles, ring.buffers
    lane = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
    step = 0
    for head in range(work.first_head, work.first_head + work.head_count):
        for tile in range(tiles.begin, tiles.end):
            start, stop = tile_columns(tile, work.plan, queries.length, TILE)
            first, count = queries.start + start, stop - start
            # Past the last query, an infinite `lse` makes the weights 0.
            place = 2 * (gl.cast(head, gl.int64) * query_tokens + first + lane % TILE) + lane // TILE
            row_values = gl.load(statistics + place, lane % TILE < count, gl.where(lane < TILE, INFINITY, 0.0))
            stage = acquire_empty(ring, step)
            filled = ring.filled.index(stage)
            fetch(q, queries.sequence, head, first, count, buffers.query_tiles.index(stage), filled, FINITE)
            fetch(grad_out, queries.sequence, head, first, count, buffers.grad_tiles.index(stage), filled, FINITE)
            if work.lift is not None:
                row_values *= gl.where(lane < TILE, 1.0, work.lift)  # only `delta`
            buffers.statistics.index(stage).store(row_values)
            publish(ring, stage)
            step += 1


@gluon.jit
def _add_tile(base: gl.tensor, stride: gl.tensor, count: gl.tensor, tile: gl.tensor) -> None:
    """Add the first `count` rows of a [TILE, TILE] product to float32 sums."""
    line = gl.arange(0, TILE, gl.SliceLayout(1, LINES))[:, None]
    if count >= TILE:  # masked atomics cost a branch each
        add_rows(base + line * stride, None, tile)
    else:
        add_rows(base + line * stride, line < count, tile)


@gluon.jit
def _deliver(base: gl.tensor, stride: gl.tensor, count: gl.tensor, tile: gl.tensor) -> None:
    """Store the gradient of `count` keys or values. If several programs share them, add to their float32 sums."""
    if base.dtype.element_ty == gl.float32:
        if tile.shape[1] == TILE:
            _add_tile(base, stride, count, tile)
        else:
            left, right = gl.split(tile.reshape(TILE, 2, TILE).permute(0, 2, 1))
            _add_tile(base, stride, count, left)
            _add_tile(base + TILE, stride, count, right)
    else:
        store_product(base, stride, count, tile)


@gluon.jit
def _differentiate(
    work: Work, scoring: Scoring, rings: Rings, gradients: Gradients, heads: gl.tensor, key_heads: gl.tensor,
    SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """A consumer. It owns the SIDE-th 64 keys, and works on transposed [keys, queries] tiles."""
    keys, first_key = work.task.rows, work.task.first
    queries, band, tiles = work.walk
    owned, buffers = rings.owned.buffers, rings.queries.buffers
    DIM: gl.constexpr = owned.shape[2]
    dtype: gl.constexpr = owned.dtype
    layout: gl.constexpr = product_layout(TILE)
    by_query: gl.constexpr = gl.SliceLayout(0, layout)
    as_operand: gl.constexpr = gl.DotOperandLayout(0, product_layout(DIM), 2)

    zeros = gl.zeros([TILE, TILE], gl.float32, layout)
    key_gradient = gl.zeros([TILE, DIM], gl.float32, product_layout(DIM))
    value_gradient = key_gradient
    acquire_filled(rings.owned, 0)
    step = 0
    for head in range(work.first_head, work.first_head + work.head_count):
        for tile in range(tiles.begin, tiles.end):
            # Start two products: the scores, and the weights' gradient.
            start, stop = tile_columns(tile, work.plan, queries.length, TILE)
            zero = opaque_zero(step)
            all_keys = owned.index(zero)
            own_keys, own_values = all_keys.slice(SIDE * TILE, TILE), owned.index(zero + 1).slice(SIDE * TILE, TILE)
            stage = acquire_filled(rings.queries, step)
            query_tile, grad_tile = buffers.query_tiles.index(stage), buffers.grad_tiles.index(stage)
            matching = warpgroup_mma(own_keys, query_tile.permute((1, 0)), zeros, use_acc=False, is_async=True)
            weighing = warpgroup_mma(own_values, grad_tile.permute((1, 0)), zeros, use_acc=False, is_async=True)

            # Turn the scores into weights while the second product runs.
            lse2 = buffers.statistics.index(stage).slice(0, TILE).load(by_query)[None, :]
            scores = warpgroup_mma_wait(1, [matching])
            if scoring.softcap is None:
                weights = gl.exp2(scores * (scoring.scale * LOG2_E) - lse2)
            else:
                scores = fast_tanh(scores * (scoring.scale / scoring.softcap), dtype)
                weights = gl.exp2(scores * (scoring.softcap * LOG2_E) - lse2)
            if is_edge(tile, tiles) | (first_key + KEYS > keys.length):
                rows = first_key + SIDE * TILE + gl.arange(0, TILE, gl.SliceLayout(1, layout))
                shown = visible(band, rows, start, stop, zero + gl.arange(0, TILE, by_query))
                weights = gl.where(shown & (rows < keys.length)[:, None], weights, 0.0)
            rounded = gl.convert_layout(weights.to(dtype), as_operand)
            if scoring.softcap is not None:
                weights *= 1 - scores * scores  # the derivative of tanh

            # Form the scores' gradient, and share it with the other consumer.
            delta = buffers.statistics.index(stage).slice(TILE, TILE).load(by_query)[None, :]
            grad_weights = warpgroup_mma_wait(0, [weighing])
            if work.lift is not None:  # the loader has lifted `delta`
                grad_weights *= work.lift
            grad_scores = (weights * (grad_weights - delta)).to(dtype)
            if DIM > TILE:
                value_sum = warpgroup_mma(rounded, grad_tile, value_gradient, is_async=True)
            # This stage is free. The other consumer read it two steps ago at the latest, and this one has since waited
            # for a stage that the other published after that read.
            shared = stage_of(rings.exchange, step)
            both_grads = rings.exchange.buffers.index(shared)
            both_grads.slice(SIDE * TILE, TILE).store(grad_scores)
            fence_async_shared()
            publish(rings.exchange, shared)

            # Add to the three gradients. The consumers divide q's: by features at head dim 128, by turns at 64.
            own_grads = gl.convert_layout(grad_scores, as_operand)
            if DIM > TILE or step & 1 == SIDE:
                FEATURE: gl.constexpr = SIDE * (DIM - TILE)
                if DIM == TILE:
                    value_sum = warpgroup_mma(rounded, grad_tile, value_gradient, is_async=True)
                acquire_filled(rings.exchange, step)
                key_part = all_keys.slice(FEATURE, TILE, 1)
                query_sum = warpgroup_mma(both_grads.permute((1, 0)), key_part, zeros, use_acc=False, is_async=True)
                key_sum = warpgroup_mma(own_grads, query_tile, key_gradient, is_async=True)
                value_gradient, query_gradient = warpgroup_mma_wait(1, [value_sum, query_sum])
                if work.lift is not None:
                    query_gradient *= inverse_of_power(work.lift)
                first_row = gradients.query_sums + (((queries.start + start) * heads + head) * DIM + FEATURE)
                _add_tile(first_row, heads * DIM, stop - start, query_gradient)
                key_gradient = warpgroup_mma_wait(0, [key_sum])
            else:
                value_gradient = warpgroup_mma(rounded, grad_tile, value_gradient)
                key_gradient = warpgroup_mma(own_grads, query_tile, key_gradient)
            release(rings.queries, stage)
            step += 1

    stride, count = key_heads * DIM, keys.length - first_key - SIDE * TILE
    scale = scoring.scale if work.lift is None else scoring.scale / work.lift
    _deliver(gradients.grad_k + SIDE * TILE * stride, stride, count, key_gradient * scale)
    _deliver(gradients.grad_v + SIDE * TILE * stride, stride, count, value_gradient)


@gluon.jit(do_not_specialize=COUNTS)
def _backward_kernel(
    gradients: Gradients, statistics: Statistics, slots: gl.tensor, plan: Plan,
    grad_descriptor: gl.tensor, grad_out: Strided,
    q_descriptor: gl.tensor, k_descriptor: gl.tensor, v_descriptor: gl.tensor,
    operands: Operands, sequences: gl.tensor, query_tokens: gl.tensor, key_tokens: gl.tensor,
    heads: gl.tensor, group: gl.tensor, scoring: Scoring, left: gl.tensor, right: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    # A program takes all query heads of its key head, or just one if the keys' gradients are float32 sums.
    head_count = group * 0 + 1 if gradients.grad_k.dtype.element_ty == gl.float32 else group
    part, slot = locate_program(plan, slots, heads // head_count, LAST_FIRST=False)
    first_head, key_head = part * head_count, part * head_count // group
    task = locate_task(operands, counts, plan, slot, KEYS, BY_KEY=True)
    keys, first = task.rows, task.first
    queries, band, entries = locate_walk(operands, counts, plan, task, KEYS, TILE, BY_KEY=True)
    walk = Walk(queries, band, in_tiles(entries, plan, TILE))
    if first >= keys.length:
        return

    dtype: gl.constexpr = operands.k.base.dtype.element_ty
    owned = Ring(
        buffers=gl.allocate_shared_memory(dtype, [2, KEYS, DIM], OPERAND),
        filled=new_barriers(1, 2),  # by the keys and the values
        emptied=None,
    )
    query_ring = Ring(
        buffers=QueryBuffers(
            query_tiles=gl.allocate_shared_memory(dtype, [STAGES, TILE, DIM], OPERAND),
            grad_tiles=gl.allocate_shared_memory(dtype, [STAGES, TILE, DIM], OPERAND),
            statistics=gl.allocate_shared_memory(gl.float32, [STAGES, 2 * TILE], FLAT),
        ),
        filled=new_barriers(STAGES, 3),  # once for each buffer
        emptied=new_barriers(STAGES, 2),  # by both consumers
    )
    exchange = Ring(
        buffers=gl.allocate_shared_memory(dtype, [2, KEYS, TILE], OPERAND),
        filled=new_barriers(2, 2),  # by both consumers
        emptied=None,
    )
    fence_async_shared()  # TMA reaches the barriers through another path than the stores that set them up
    barrier()
    k, v, filled = Source(k_descriptor, operands.k), Source(v_descriptor, operands.v), owned.filled.index(0)
    fetch(k, keys.sequence, key_head, keys.start + first, keys.length - first, owned.buffers.index(0), filled, False)
    fetch(v, keys.sequence, key_head, keys.start + first, keys.length - first, owned.buffers.index(1), filled, False)

    key_heads = heads // group
    place = ((flat_start(operands.keys, keys, key_tokens) + first) * key_heads + key_head) * DIM
    own_gradients = Gradients(gradients.query_sums, gradients.grad_k + place, gradients.grad_v + place)
    lift = None if statistics.bounds is None else sequence_lift(statistics.bounds, counts, keys.sequence, key_head)
    work, rings = Work(first_head, head_count, walk, plan, task, lift), Rings(owned, query_ring, exchange)
    q, upstream = Source(q_descriptor, operands.q), Source(grad_descriptor, grad_out)
    gl.warp_specialize(
        [
            (_differentiate, (work, scoring, rings, own_gradients, heads, key_heads, gl.constexpr(0))),
            (_differentiate, (work, scoring, rings, own_gradients, heads, key_heads, gl.constexpr(1))),
            (_load_queries, (work, q, upstream, statistics.by_row, query_tokens, query_ring)),
        ],
        [4, 4],  # warps of each role after the first
        [240, 24],  # their registers
    )


@triton.jit(do_not_specialize=COUNTS)
def _prepare_kernel(
    statistics: tl.tensor, sums: tl.tensor, outputs: Outputs, grad_out: Strided,
    query_tokens: tl.tensor, heads: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the rows' `Statistics.by_row`, and zeroes the sums for q's gradient."""
    out, lse, grad_lse = outputs
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token, head, feature = row // heads, row % heads, tl.arange(0, DIM)[None, :]
    present = token < query_tokens
    output = tl.load(out + row[:, None] * DIM + feature, present[:, None], 0.0).to(tl.float32)
    upstream = tl.load(pair_addresses(grad_out, token, head)[:, None] + feature, present[:, None], 0.0)
    # A row with no keys has an output of zeros, and must not pass on a NaN in its upstream gradient.
    delta = tl.sum(tl.where(output == 0, 0.0, output * upstream), 1) - tl.load(grad_lse + row, present, 0.0)
    place = 2 * (head * query_tokens + token)
    tl.store(statistics + place, base2_lse(tl.load(lse + row, present, 0.0)), present)
    tl.store(statistics + place + 1, delta, present)
    tl.store(sums + row[:, None] * DIM + feature, 0.0, present[:, None])


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of q, k and v, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    q, k, v = problem.q, problem.k, problem.v
    tokens, heads, dim = q.shape
    grad_descriptor = describe(grad_out, TILE.value)
    aligned_grad = strided(grad_descriptor.base)
    statistics, sums = lse.new_empty(heads, tokens, 2), lse.new_empty(q.shape)
    launch(
        _prepare_kernel, ceil_div(tokens * heads, BLOCK), q.device,
        statistics, sums, Outputs(out.contiguous(), lse.contiguous(), grad_lse.contiguous()), aligned_grad,
        tokens, heads, dim, BLOCK,
    )  # fmt: skip

    # A plan may have keys that every query sees. A program for each query head keeps those from finishing last.
    by_head = problem.by_key is not None and heads > k.shape[-2]
    grad_k, grad_v = (lse.new_zeros(x.shape) if by_head else new_gradient(x) for x in (k, v))
    slots, plan = key_work(problem, KEYS.value)
    bounds = score_bounds(problem, grad_out, grad_lse)
    descriptors = describe(q, TILE.value), describe(k, KEYS.value), describe(v, KEYS.value)
    launch(
        _backward_kernel, slots * (heads if by_head else k.shape[-2]), q.device,
        Gradients(sums, grad_k, grad_v), Statistics(statistics, bounds), slots, plan,
        grad_descriptor, aligned_grad, *descriptors,
        *shared_arguments(problem, *(descriptor.base for descriptor in descriptors)), dim, num_warps=4,
    )  # fmt: skip
    del descriptors  # they may hold copies of the inputs

    if by_head:
        grad_k, grad_v = finish_sums(grad_k, k.dtype), finish_sums(grad_v, v.dtype)
    return finish_sums(sums, q.dtype, problem.scale), grad_k, grad_v, statistics[..., 1].T
