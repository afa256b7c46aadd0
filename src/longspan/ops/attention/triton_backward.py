"""The attention backward kernels: one owns tiles of queries, the other tiles of keys.

Both recompute the probabilities. That costs two extra matrix products and needs no atomics, so
gradients are bitwise repeatable.
"""

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div
from longspan.device.maths import LOG2_E, dot, tanh
from longspan.device.softmax import base2_lse
from longspan.device.tiles import load_tile, store_tile
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_bounds import score_bounds, sequence_lift
from longspan.ops.attention.triton_forward import COUNTS, config_of, launch_on, query_work
from longspan.ops.attention.triton_layout import (
    band,
    band_tiles,
    cache_strides,
    head_base,
    locate_program,
    locate_slot,
    locate_task,
    planned_slots,
    reachable,
    sequence_span,
    slot_count,
    tile_count,
    tile_span,
    visible,
)


@triton.jit
def _probabilities(
    scores: tl.tensor, lse2: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The probabilities, and the softcap's derivative."""
    if softcap is None:
        logits, slope = scores * (scale * LOG2_E), 1.0
    else:
        squashed = tanh(scores * (scale / softcap))
        logits, slope = squashed * (softcap * LOG2_E), 1 - squashed * squashed
    return tl.exp2(logits - lse2), slope


@triton.jit(do_not_specialize=COUNTS)
def _query_gradient_kernel(
    grad_q: tl.tensor, out: tl.tensor, lse: tl.tensor, grad_lse: tl.tensor,
    statistics: tl.tensor, bounds: tl.tensor,
    grad_out: tl.tensor, grad_strides: tl.tuple, slots: tl.tensor, tasks: tl.tensor, entries: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    query_offsets: tl.tensor, key_bounds: tl.tensor,
    sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor, heads: tl.tensor, group: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, left: tl.tensor, right: tl.tensor,
    PADDED: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes the rows' statistics, [heads, tokens, (lse2, delta)], for the key kernel."""
    head, slot = locate_program(tasks, slots, heads, True)
    sequence, first = locate_slot(query_offsets, sequences, slot, QUERIES)
    query_start, queries = sequence_span(query_offsets, sequence, sequences, query_tokens, False)
    if tasks is not None:
        first, queries, tiles = locate_task(tasks, slot, QUERIES)
    if first >= queries:
        return
    key_start, keys = sequence_span(key_bounds, sequence, sequences, key_tokens, PADDED)
    keys = reachable(keys, sequence, sequences)
    lowest, highest = band(queries, keys, left, right)
    if tasks is None:
        tiles = band_tiles(first, queries, keys, lowest, highest, QUERIES, KEYS)
    rows = first + tl.arange(0, QUERIES)
    sees_keys = (tiles[0] < tiles[3]) & (keys > 0) & (rows + highest >= 0)

    q = head_base(q, q_strides, sequence, query_start, head)
    k = head_base(k, k_strides, sequence, key_start, head // group)
    v = head_base(v, v_strides, sequence, key_start, head // group)
    grad_out = head_base(grad_out, grad_strides, sequence, query_start, head)
    query_tile = load_tile(q, q_strides[1], q_strides[3], first, queries, QUERIES, DIM, WIDTH)
    upstream = load_tile(grad_out, grad_strides[1], grad_strides[3], first, queries, QUERIES, VALUE_DIM, VALUE_WIDTH)
    out += (query_start * heads + head) * VALUE_DIM
    output = load_tile(out, heads * VALUE_DIM, 1, first, queries, QUERIES, VALUE_DIM, VALUE_WIDTH)

    by_token = (query_start + rows) * heads + head
    by_head = head.to(tl.int64) * query_tokens + query_start + rows
    lse2 = base2_lse(tl.load(lse + by_token, rows < queries, 0.0))
    delta = tl.where(sees_keys, tl.sum(output.to(tl.float32) * upstream.to(tl.float32), 1), 0.0)
    delta -= tl.load(grad_lse + by_token, rows < queries, 0.0)
    tl.store(statistics + 2 * by_head[:, None] + tl.arange(0, 2), tl.join(lse2, delta), rows[:, None] < queries)
    delta = tl.where(sees_keys, delta, 0.0)
    lift = 1.0 if bounds is None else sequence_lift(bounds, sequence, sequences, head // group, heads // group)

    gradient = tl.zeros((QUERIES, WIDTH), tl.float32)
    for edge in tl.static_range(2):
        for step in range(tile_count(tiles, entries, edge, KEYS)):
            start, stop = tile_span(tiles, entries, step, keys, edge, KEYS)
            key_tile = load_tile(k, k_strides[1], k_strides[3], start, stop, KEYS, DIM, WIDTH, edge)
            value_tile = load_tile(v, v_strides[1], v_strides[3], start, stop, KEYS, VALUE_DIM, VALUE_WIDTH, edge)
            probabilities, slope = _probabilities(dot(query_tile, key_tile.T), lse2[:, None], scale, softcap)
            grad_scores = probabilities * slope * (dot(upstream, value_tile.T) * lift - delta[:, None] * lift)
            if edge:
                grad_scores = tl.where(
                    visible(rows, start, stop, lowest, highest, tl.arange(0, KEYS)), grad_scores, 0.0
                )
            gradient = dot(grad_scores.to(key_tile.dtype), key_tile, gradient)

    if bounds is not None:
        scale /= lift
    grad_q += (query_start * heads + head) * DIM
    store_tile(grad_q, heads * DIM, first, queries, tl.where(sees_keys[:, None], gradient * scale, 0.0), DIM)


@triton.jit(do_not_specialize=COUNTS)
def _key_gradient_kernel(
    grad_k: tl.tensor, grad_v: tl.tensor, statistics: tl.tensor, bounds: tl.tensor,
    grad_out: tl.tensor, grad_strides: tl.tuple, slots: tl.tensor, tasks: tl.tensor, entries: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    query_offsets: tl.tensor, key_bounds: tl.tensor,
    sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor, heads: tl.tensor, group: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, left: tl.tensor, right: tl.tensor,
    PADDED: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposed [keys, queries] tiles, and sums over the query heads of its key head."""
    key_head, slot = locate_program(tasks, slots, heads // group, False)
    if PADDED:
        sequence, first = slot % sequences, slot // sequences * KEYS
    else:
        sequence, first = locate_slot(key_bounds, sequences, slot, KEYS)
    key_start, keys = sequence_span(key_bounds, sequence, sequences, key_tokens, PADDED)
    if tasks is not None:
        first, keys, tiles = locate_task(tasks, slot, KEYS)
    if first >= keys:
        return
    query_start, queries = sequence_span(query_offsets, sequence, sequences, query_tokens, False)
    queries = reachable(queries, sequence, sequences)
    lowest, highest = band(queries, keys, left, right)
    if tasks is None:
        tiles = band_tiles(first, keys, queries, -highest, -lowest, KEYS, QUERIES)
    rows = first + tl.arange(0, KEYS)

    k = head_base(k, k_strides, sequence, key_start, key_head)
    v = head_base(v, v_strides, sequence, key_start, key_head)
    key_tile = load_tile(k, k_strides[1], k_strides[3], first, keys, KEYS, DIM, WIDTH)
    value_tile = load_tile(v, v_strides[1], v_strides[3], first, keys, KEYS, VALUE_DIM, VALUE_WIDTH)
    lift = 1.0 if bounds is None else sequence_lift(bounds, sequence, sequences, key_head, heads // group)

    key_gradient = tl.zeros((KEYS, WIDTH), tl.float32)
    value_gradient = tl.zeros((KEYS, VALUE_WIDTH), tl.float32)
    for edge in tl.static_range(2):
        for head in range(key_head * group, key_head * group + group):
            head_q = head_base(q, q_strides, sequence, query_start, head)
            head_grad = head_base(grad_out, grad_strides, sequence, query_start, head)
            head_statistics = statistics + 2 * (tl.cast(head, tl.int64) * query_tokens + query_start)
            for step in range(tile_count(tiles, entries, edge, QUERIES)):
                start, stop = tile_span(tiles, entries, step, queries, edge, QUERIES)
                query_tile = load_tile(head_q, q_strides[1], q_strides[3], start, stop, QUERIES, DIM, WIDTH, edge)
                upstream = load_tile(
                    head_grad, grad_strides[1], grad_strides[3], start, stop,
                    QUERIES, VALUE_DIM, VALUE_WIDTH, edge,
                )  # fmt: skip
                lse2, delta = tl.split(load_tile(head_statistics, 2, 1, start, stop, QUERIES, 2, 2, edge))

                scores = dot(key_tile, query_tile.T)
                probabilities, slope = _probabilities(scores, lse2[None, :], scale, softcap)
                grad_scores = probabilities * slope * (dot(value_tile, upstream.T) * lift - delta[None, :] * lift)
                if edge:
                    shown = visible(rows, start, stop, -highest, -lowest, tl.arange(0, QUERIES))
                    probabilities = tl.where(shown, probabilities, 0.0)
                    grad_scores = tl.where(shown, grad_scores, 0.0)
                value_gradient = dot(probabilities.to(upstream.dtype), upstream, value_gradient)
                key_gradient = dot(grad_scores.to(query_tile.dtype), query_tile, key_gradient)

    key_heads = heads // group
    if PADDED:
        key_start += sequence.to(tl.int64) * key_tokens
    place = key_start * key_heads + key_head
    if bounds is not None:
        scale /= lift
    store_tile(grad_k + place * DIM, key_heads * DIM, first, keys, key_gradient * scale, DIM)
    store_tile(grad_v + place * VALUE_DIM, key_heads * VALUE_DIM, first, keys, value_gradient, VALUE_DIM)


def key_work(problem: Problem, tile: int) -> tuple[int, Tensor | None, Tensor | None]:
    """The slots, tasks and entries of the kernel that owns tiles of keys."""
    if problem.by_key is not None:
        return planned_slots(problem.by_key, tile), *problem.by_key
    if problem.padded:
        return problem.k.shape[0] * ceil_div(problem.k.shape[1], tile), None, None
    return slot_count(problem.key_bounds, problem.k.shape[0], tile), None, None


def new_key_gradients(problem: Problem) -> tuple[Tensor, Tensor]:
    """Room for the gradients of k and v. No program visits a padded cache's slots outside its span."""
    k, v = problem.k, problem.v
    return (
        (k.new_zeros(k.shape), v.new_zeros(v.shape)) if problem.padded else (k.new_empty(k.shape), v.new_empty(v.shape))
    )


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of q, k and v, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    q, k = problem.q, problem.k
    tokens, heads, _ = q.shape
    config = config_of(problem)
    statistics = lse.new_empty(heads, tokens, 2)
    shared = (statistics, score_bounds(problem, grad_out, grad_lse), grad_out, cache_strides(grad_out))

    grad_q = q.new_empty(q.shape)
    slots, *schedule = query_work(problem, config.query_gradient.queries)
    launch_on(
        _query_gradient_kernel, slots * heads, problem, config.query_gradient,
        grad_q, out.contiguous(), lse.contiguous(), grad_lse.contiguous(), *shared, slots, *schedule,
    )  # fmt: skip

    grad_k, grad_v = new_key_gradients(problem)
    slots, *schedule = key_work(problem, config.key_gradient.keys)
    launch_on(
        _key_gradient_kernel, slots * k.shape[-2], problem, config.key_gradient,
        grad_k, grad_v, *shared, slots, *schedule,
    )  # fmt: skip
    return grad_q, grad_k, grad_v, statistics[..., 1].T
