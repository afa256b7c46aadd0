"""Attention backward on Hopper: a program owns 128 keys and streams the queries. See docs/hopper.md.

It forms each tile of probabilities once, five matrix products in place of the portable kernels' seven,
and adds q's gradient with float32 atomics. So it does not serve deterministic calls.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from longspan.device.hopper import FLAT, OPERAND, barrier, new_barriers, opaque_zero, product_layout, signal, store_rows
from longspan.device.hopper_sums import LINES, add_rows, finish
from longspan.device.launch import ceil_div, launch
from longspan.device.maths import INFINITY, LOG2_E, inverse_of_power
from longspan.device.softmax import base2_lse
from longspan.ops.attention.hopper_tiles import column_tile, fetch, source_of, squash
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_backward import key_work, new_key_gradients
from longspan.ops.attention.triton_bounds import score_bounds, sequence_lift
from longspan.ops.attention.triton_forward import COUNTS
from longspan.ops.attention.triton_layout import (
    band,
    band_tiles,
    cache_strides,
    locate_program,
    locate_slot,
    locate_task,
    reachable,
    sequence_span,
    visible,
)

TILE = gl.constexpr(64)  # queries per step, and keys per consumer
KEYS = gl.constexpr(128)
STAGES = gl.constexpr(3)
BLOCK = 32  # rows per program of the preparing pass


@gluon.jit
def _load(
    work: gl.tuple, q: gl.tuple, grad_out: gl.tuple, statistics: gl.tensor, query_tokens: gl.tensor, ring: gl.tuple,
    lift: gl.tensor,
) -> None:  # fmt: skip
    sequence, first_head, head_count, query_start, queries, tiles, entries = work
    query_tiles, upstream_tiles, shared_statistics, filled, emptied = ring
    lane = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
    step = 0
    for head in range(first_head, first_head + head_count):
        for tile in range(tiles[0], tiles[3]):
            start, stop = column_tile(tile, entries, queries, TILE)
            stage, first, count = step % STAGES, query_start + start, stop - start
            # 64 values of lse2, then 64 of delta. An infinite lse2 gives a missing query no weight.
            place = 2 * (gl.cast(head, gl.int64) * query_tokens + first + lane % TILE) + lane // TILE
            row_values = gl.load(statistics + place, lane % TILE < count, gl.where(lane < TILE, INFINITY, 0.0))
            mbarrier.wait(emptied.index(stage), (step // STAGES & 1) ^ 1)
            fetch(q, sequence, head, first, count, query_tiles.index(stage), filled.index(stage), entries is not None)
            fetch(
                grad_out,
                sequence,
                head,
                first,
                count,
                upstream_tiles.index(stage),
                filled.index(stage),
                entries is not None,
            )
            if lift is not None:
                row_values *= gl.where(lane < TILE, 1.0, lift)
            shared_statistics.index(stage).store(row_values)
            signal(filled.index(stage))
            step += 1


@gluon.jit
def _add_tile(base: gl.tensor, stride: gl.tensor, count: gl.tensor, tile: gl.tensor) -> None:
    line = gl.arange(0, TILE, gl.SliceLayout(1, LINES))[:, None]
    if count >= TILE:  # masked atomics cost a branch each
        add_rows(base + line * stride, None, tile)
    else:
        add_rows(base + line * stride, line < count, tile)


@gluon.jit
def _deliver(base: gl.tensor, stride: gl.tensor, count: gl.tensor, tile: gl.tensor) -> None:
    """Store a key's gradient or, where several programs have a part of it, add to its float32 sums."""
    if base.dtype.element_ty == gl.float32:
        if tile.shape[1] == TILE:
            _add_tile(base, stride, count, tile)
        else:
            left, right = gl.split(tile.reshape(TILE, 2, TILE).permute(0, 2, 1))
            _add_tile(base, stride, count, left)
            _add_tile(base + TILE, stride, count, right)
    else:
        store_rows(base, stride, count, tile)


@gluon.jit
def _consume(
    work: gl.tuple, mask: gl.tuple, owned: gl.tuple, ring: gl.tuple, exchange: gl.tuple, results: gl.tuple,
    scale: gl.tensor, softcap: gl.tensor, lift: gl.tensor, SIDE: gl.constexpr,
) -> None:  # fmt: skip
    """Works on transposed [keys, queries] tiles."""
    _sequence, first_head, head_count, query_start, queries, tiles, entries = work
    first_key, keys, lowest, highest = mask
    key_and_value, owned_filled = owned
    query_tiles, upstream_tiles, shared_statistics, filled, emptied = ring
    shared_grads, posted = exchange
    sums, grad_k, grad_v, heads, key_heads = results
    DIM: gl.constexpr = key_and_value.shape[2]
    dtype: gl.constexpr = key_and_value.dtype
    layout: gl.constexpr = product_layout(TILE)
    by_query: gl.constexpr = gl.SliceLayout(0, layout)
    as_operand: gl.constexpr = gl.DotOperandLayout(0, product_layout(DIM), 2)

    zeros = gl.zeros([TILE, TILE], gl.float32, layout)
    key_gradient = gl.zeros([TILE, DIM], gl.float32, product_layout(DIM))
    value_gradient = key_gradient
    mbarrier.wait(owned_filled, 0)
    step = 0
    for head in range(first_head, first_head + head_count):
        for tile in range(tiles[0], tiles[3]):
            start, stop = column_tile(tile, entries, queries, TILE)
            stage, zero = step % STAGES, opaque_zero(step)
            all_keys = key_and_value.index(zero)
            own_keys, own_values = (
                all_keys.slice(SIDE * TILE, TILE),
                key_and_value.index(zero + 1).slice(SIDE * TILE, TILE),
            )
            query_tile, upstream = query_tiles.index(stage), upstream_tiles.index(stage)
            mbarrier.wait(filled.index(stage), step // STAGES & 1)
            scoring = warpgroup_mma(own_keys, query_tile.permute((1, 0)), zeros, use_acc=False, is_async=True)
            weighing = warpgroup_mma(own_values, upstream.permute((1, 0)), zeros, use_acc=False, is_async=True)

            lse2 = shared_statistics.index(stage).slice(0, TILE).load(by_query)[None, :]
            scores = warpgroup_mma_wait(1, [scoring])
            if softcap is None:
                weights = gl.exp2(scores * (scale * LOG2_E) - lse2)
            else:
                scores = squash(scores * (scale / softcap), dtype)
                weights = gl.exp2(scores * (softcap * LOG2_E) - lse2)
            if (tile < tiles[1]) | (tile >= tiles[2]) | (first_key + KEYS > keys):
                rows = first_key + SIDE * TILE + gl.arange(0, TILE, gl.SliceLayout(1, layout))
                shown = visible(rows, start, stop, -highest, -lowest, zero + gl.arange(0, TILE, by_query))
                weights = gl.where(shown & (rows < keys)[:, None], weights, 0.0)
            rounded = gl.convert_layout(weights.to(dtype), as_operand)
            if softcap is not None:
                weights *= 1 - scores * scores

            delta = shared_statistics.index(stage).slice(TILE, TILE).load(by_query)[None, :]
            grad_weights = warpgroup_mma_wait(0, [weighing])
            if lift is not None:  # the loader has lifted `delta`
                grad_weights *= lift
            grad_scores = (weights * (grad_weights - delta)).to(dtype)
            if DIM > TILE:
                value_sum = warpgroup_mma(rounded, upstream, value_gradient, is_async=True)
            both_grads = shared_grads.index(step & 1)
            both_grads.slice(SIDE * TILE, TILE).store(grad_scores)
            fence_async_shared()
            signal(posted.index(step & 1))

            # The consumers halve q's gradient: by features if there are 128, and otherwise by taking turns.
            own_grads = gl.convert_layout(grad_scores, as_operand)
            if DIM > TILE or step & 1 == SIDE:
                FEATURE: gl.constexpr = SIDE * (DIM - TILE)
                if DIM == TILE:
                    value_sum = warpgroup_mma(rounded, upstream, value_gradient, is_async=True)
                mbarrier.wait(posted.index(step & 1), step >> 1 & 1)
                key_part = all_keys.slice(FEATURE, TILE, 1)
                query_sum = warpgroup_mma(both_grads.permute((1, 0)), key_part, zeros, use_acc=False, is_async=True)
                key_sum = warpgroup_mma(own_grads, query_tile, key_gradient, is_async=True)
                value_gradient, query_gradient = warpgroup_mma_wait(1, [value_sum, query_sum])
                if lift is not None:
                    query_gradient *= inverse_of_power(lift)
                first_row = sums + (((query_start + start) * heads + head) * DIM + FEATURE)
                _add_tile(first_row, heads * DIM, stop - start, query_gradient)
                key_gradient = warpgroup_mma_wait(0, [key_sum])
            else:
                value_gradient = warpgroup_mma(rounded, upstream, value_gradient)
                key_gradient = warpgroup_mma(own_grads, query_tile, key_gradient)
            signal(emptied.index(stage))
            step += 1

    stride, count = key_heads * DIM, keys - first_key - SIDE * TILE
    if lift is not None:
        scale /= lift
    _deliver(grad_k + SIDE * TILE * stride, stride, count, key_gradient * scale)
    _deliver(grad_v + SIDE * TILE * stride, stride, count, value_gradient)


@gluon.jit(do_not_specialize=COUNTS)
def _backward_kernel(
    sums: gl.tensor, grad_k: gl.tensor, grad_v: gl.tensor, statistics: gl.tensor, bounds: gl.tensor,
    slots: gl.tensor, tasks: gl.tensor, entries: gl.tensor,
    grad_descriptor: gl.tensor, grad_base: gl.tensor, grad_strides: gl.tuple,
    q_descriptor: gl.tensor, q_base: gl.tensor, q_strides: gl.tuple,
    k_descriptor: gl.tensor, k_base: gl.tensor, k_strides: gl.tuple,
    v_descriptor: gl.tensor, v_base: gl.tensor, v_strides: gl.tuple,
    query_offsets: gl.tensor, key_bounds: gl.tensor,
    sequences: gl.tensor, query_tokens: gl.tensor, key_tokens: gl.tensor, heads: gl.tensor, group: gl.tensor,
    scale: gl.tensor, softcap: gl.tensor, left: gl.tensor, right: gl.tensor, PADDED: gl.constexpr, DIM: gl.constexpr,
) -> None:  # fmt: skip
    head_count = group * 0 + 1 if grad_k.dtype.element_ty == gl.float32 else group
    part, slot = locate_program(tasks, slots, heads // head_count, False)
    first_head, key_head = part * head_count, part * head_count // group
    if PADDED:
        sequence, first = slot % sequences, slot // sequences * KEYS
    else:
        sequence, first = locate_slot(key_bounds, sequences, slot, KEYS)
    key_start, keys = sequence_span(key_bounds, sequence, sequences, key_tokens, PADDED)
    query_start, queries = sequence_span(query_offsets, sequence, sequences, query_tokens, False)
    queries = reachable(queries, sequence, sequences)
    lowest, highest = band(queries, keys, left, right)
    if tasks is None:
        tiles = band_tiles(first, keys, queries, -highest, -lowest, KEYS, TILE)
    else:
        first, keys, listed = locate_task(tasks, slot, KEYS)
        tiles = (2 * listed[0], 2 * listed[1], 2 * listed[2], 2 * listed[3])  # two steps to an entry

    if first >= keys:
        return

    dtype: gl.constexpr = k_base.dtype.element_ty
    owned = (gl.allocate_shared_memory(dtype, [2, KEYS, DIM], OPERAND), new_barriers(1, 2).index(0))
    ring = (
        gl.allocate_shared_memory(dtype, [STAGES, TILE, DIM], OPERAND),
        gl.allocate_shared_memory(dtype, [STAGES, TILE, DIM], OPERAND),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * TILE], FLAT),
        new_barriers(STAGES, 3),  # filled: with the queries, their gradient and their statistics
        new_barriers(STAGES, 2),  # emptied: by both consumers
    )
    exchange = (gl.allocate_shared_memory(dtype, [2, KEYS, TILE], OPERAND), new_barriers(2, 2))
    fence_async_shared()  # TMA reaches the barriers through another path than the stores that set them up
    barrier()
    k, v = (k_descriptor, k_base, k_strides), (v_descriptor, v_base, v_strides)
    fetch(k, sequence, key_head, key_start + first, keys - first, owned[0].index(0), owned[1], False)
    fetch(v, sequence, key_head, key_start + first, keys - first, owned[0].index(1), owned[1], False)

    if PADDED:
        key_start += sequence.to(gl.int64) * key_tokens
    place = ((key_start + first) * (heads // group) + key_head) * DIM
    work = (sequence, first_head, head_count, query_start, queries, tiles, entries)
    mask, results = (first, keys, lowest, highest), (sums, grad_k + place, grad_v + place, heads, heads // group)
    q, grad_out = (q_descriptor, q_base, q_strides), (grad_descriptor, grad_base, grad_strides)
    if bounds is None:
        lift: gl.constexpr = None
    else:
        lift = sequence_lift(bounds, sequence, sequences, key_head, heads // group)
    gl.warp_specialize(
        [
            (_consume, (work, mask, owned, ring, exchange, results, scale, softcap, lift, gl.constexpr(0))),
            (_consume, (work, mask, owned, ring, exchange, results, scale, softcap, lift, gl.constexpr(1))),
            (_load, (work, q, grad_out, statistics, query_tokens, ring, lift)),
        ],
        [4, 4],
        [240, 24],
    )


@triton.jit(do_not_specialize=COUNTS)
def _prepare_kernel(
    statistics: tl.tensor, sums: tl.tensor, out: tl.tensor, lse: tl.tensor, grad_lse: tl.tensor,
    grad_out: tl.tensor, grad_strides: tl.tuple, query_tokens: tl.tensor, heads: tl.tensor,
    DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the rows' statistics, [heads, tokens, (lse2, delta)], and zeroes the sums for q's gradient."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token, head, feature = row // heads, row % heads, tl.arange(0, DIM)[None, :]
    present = token < query_tokens
    output = tl.load(out + row[:, None] * DIM + feature, present[:, None], 0.0).to(tl.float32)
    upstream = tl.load(
        grad_out + (token * grad_strides[1] + head * grad_strides[2])[:, None] + feature, present[:, None], 0.0
    )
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
    upstream = source_of(grad_out, TILE.value)
    statistics, sums = lse.new_empty(heads, tokens, 2), lse.new_empty(q.shape)
    launch(
        _prepare_kernel, ceil_div(tokens * heads, BLOCK), q.device,
        statistics, sums, out.contiguous(), lse.contiguous(), grad_lse.contiguous(),
        upstream[1], cache_strides(upstream[1]), tokens, heads, dim, BLOCK,
    )  # fmt: skip

    # A plan may have keys that every query sees. A program for each query head keeps those from finishing last.
    by_head = problem.by_key is not None and heads > k.shape[-2]
    grad_k, grad_v = (lse.new_zeros(k.shape), lse.new_zeros(v.shape)) if by_head else new_key_gradients(problem)
    slots, *schedule = key_work(problem, KEYS.value)
    launch(
        _backward_kernel, slots * (heads if by_head else k.shape[-2]), q.device,
        sums, grad_k, grad_v, statistics, score_bounds(problem, grad_out, grad_lse), slots, *schedule,
        *upstream, *source_of(q, TILE.value), *source_of(k, KEYS.value), *source_of(v, KEYS.value),
        problem.query_offsets, problem.key_bounds,
        problem.sequences, tokens, k.shape[-3], heads, heads // k.shape[-2],
        problem.scale, problem.softcap or None, problem.left, problem.right, problem.padded, dim, num_warps=4,
    )  # fmt: skip

    if by_head:
        grad_k, grad_v = finish(grad_k, k.dtype), finish(grad_v, v.dtype)
    return finish(sums, q.dtype, problem.scale), grad_k, grad_v, statistics[..., 1].T
