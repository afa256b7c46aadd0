"""The attention backward kernels: one owns tiles of queries, the other tiles of keys.

Both recompute the probabilities. That costs two extra matrix products and needs no atomics, so
gradients are bitwise repeatable.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.maths import LOG2_E, dot, tanh
from longspan.device.softmax import base2_lse
from longspan.device.storage import Strided, flat_start, new_gradient, strided, tokens_in_span
from longspan.device.tiles import Rows, load_tile, store_tile, width_for
from longspan.device.visits import Plan, step_columns, step_count, visible
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_bounds import score_bounds, sequence_lift
from longspan.ops.attention.triton_tasks import (
    COUNTS,
    Counts,
    Operands,
    Scoring,
    config_of,
    key_work,
    launch_on,
    locate_program,
    locate_task,
    locate_walk,
    query_work,
)


class Outputs(NamedTuple):
    """The forward's results and the gradient of `lse`, all contiguous."""

    out: tl.tensor
    lse: tl.tensor
    grad_lse: tl.tensor


class Statistics(NamedTuple):
    by_row: tl.tensor  # [heads, tokens, 2]: `lse` in base 2, and `delta`
    bounds: tl.tensor  # from `score_bounds`; None if the scores' gradient needs no lift


@triton.jit
def _probabilities(scores: tl.tensor, lse2: tl.tensor, scoring: Scoring) -> tuple[tl.tensor, tl.tensor]:
    """The probabilities, and the softcap's derivative."""
    if scoring.softcap is None:
        logits, slope = scores * (scoring.scale * LOG2_E), 1.0
    else:
        squashed = tanh(scores * (scoring.scale / scoring.softcap))
        logits, slope = squashed * (scoring.softcap * LOG2_E), 1 - squashed * squashed
    return tl.exp2(logits - lse2), slope


@triton.jit(do_not_specialize=COUNTS)
def _query_gradient_kernel(
    grad_q: tl.tensor, outputs: Outputs, statistics: Statistics, grad_out: Strided, slots: tl.tensor, plan: Plan,
    operands: Operands, sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, scoring: Scoring, left: tl.tensor, right: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `statistics.by_row`, which the key kernel reads."""
    WIDTH: tl.constexpr = width_for(DIM)
    VALUE_WIDTH: tl.constexpr = width_for(VALUE_DIM)
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    head, slot = locate_program(plan, slots, heads, LAST_FIRST=True)
    task = locate_task(operands, counts, plan, slot, QUERIES)
    queries, first = task.rows, task.first
    if first >= queries.length:
        return
    keys, band, tiles = locate_walk(operands, counts, plan, task, QUERIES, KEYS)
    rows = first + tl.arange(0, QUERIES)
    sees_keys = (tiles.begin < tiles.end) & (keys.length > 0) & (rows + band.highest >= 0)

    q = tokens_in_span(operands.q, queries, head)
    k, v = tokens_in_span(operands.k, keys, head // group), tokens_in_span(operands.v, keys, head // group)
    upstream = tokens_in_span(grad_out, queries, head)
    query_tile = load_tile(q, first, queries.length, QUERIES, DIM, WIDTH)
    grad_tile = load_tile(upstream, first, queries.length, QUERIES, VALUE_DIM, VALUE_WIDTH)
    out = outputs.out + (queries.start * heads + head) * VALUE_DIM
    output = load_tile(Rows(out, heads * VALUE_DIM, 1), first, queries.length, QUERIES, VALUE_DIM, VALUE_WIDTH)

    # The rows' statistics. A row that sees no key must not pass on a NaN in its upstream gradients.
    by_token = (queries.start + rows) * heads + head
    by_head = head.to(tl.int64) * query_tokens + queries.start + rows
    lse2 = base2_lse(tl.load(outputs.lse + by_token, rows < queries.length, 0.0))
    delta = tl.where(sees_keys, tl.sum(output.to(tl.float32) * grad_tile.to(tl.float32), 1), 0.0)
    delta -= tl.load(outputs.grad_lse + by_token, rows < queries.length, 0.0)
    pairs = statistics.by_row + 2 * by_head[:, None] + tl.arange(0, 2)
    tl.store(pairs, tl.join(lse2, delta), rows[:, None] < queries.length)
    delta = tl.where(sees_keys, delta, 0.0)
    lift = 1.0 if statistics.bounds is None else sequence_lift(statistics.bounds, counts, keys.sequence, head // group)

    gradient = tl.zeros((QUERIES, WIDTH), tl.float32)
    for edge in tl.static_range(2):
        for step in range(step_count(tiles, plan, edge, KEYS)):
            start, stop = step_columns(step, tiles, plan, keys.length, edge, KEYS)
            key_tile = load_tile(k, start, stop, KEYS, DIM, WIDTH, edge)
            value_tile = load_tile(v, start, stop, KEYS, VALUE_DIM, VALUE_WIDTH, edge)
            probabilities, slope = _probabilities(dot(query_tile, key_tile.T), lse2[:, None], scoring)
            grad_scores = probabilities * slope * (dot(grad_tile, value_tile.T) * lift - delta[:, None] * lift)
            if edge:
                grad_scores = tl.where(visible(band, rows, start, stop, tl.arange(0, KEYS)), grad_scores, 0.0)
            gradient = dot(grad_scores.to(key_tile.dtype), key_tile, gradient)

    scale = scoring.scale if statistics.bounds is None else scoring.scale / lift
    grad_q += (queries.start * heads + head) * DIM
    store_tile(grad_q, heads * DIM, first, queries.length, tl.where(sees_keys[:, None], gradient * scale, 0.0), DIM)


@triton.jit(do_not_specialize=COUNTS)
def _key_gradient_kernel(
    grad_k: tl.tensor, grad_v: tl.tensor, statistics: Statistics, grad_out: Strided, slots: tl.tensor, plan: Plan,
    operands: Operands, sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, scoring: Scoring, left: tl.tensor, right: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposed [keys, queries] tiles, and sums over the query heads of its key head."""
    WIDTH: tl.constexpr = width_for(DIM)
    VALUE_WIDTH: tl.constexpr = width_for(VALUE_DIM)
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    key_head, slot = locate_program(plan, slots, heads // group, LAST_FIRST=False)
    task = locate_task(operands, counts, plan, slot, KEYS, BY_KEY=True)
    keys, first = task.rows, task.first
    if first >= keys.length:
        return
    queries, band, tiles = locate_walk(operands, counts, plan, task, KEYS, QUERIES, BY_KEY=True)
    rows = first + tl.arange(0, KEYS)
    k, v = tokens_in_span(operands.k, keys, key_head), tokens_in_span(operands.v, keys, key_head)
    key_tile = load_tile(k, first, keys.length, KEYS, DIM, WIDTH)
    value_tile = load_tile(v, first, keys.length, KEYS, VALUE_DIM, VALUE_WIDTH)
    lift = 1.0 if statistics.bounds is None else sequence_lift(statistics.bounds, counts, keys.sequence, key_head)

    key_gradient = tl.zeros((KEYS, WIDTH), tl.float32)
    value_gradient = tl.zeros((KEYS, VALUE_WIDTH), tl.float32)
    for edge in tl.static_range(2):
        for head in range(key_head * group, key_head * group + group):
            q, upstream = tokens_in_span(operands.q, queries, head), tokens_in_span(grad_out, queries, head)
            pairs = statistics.by_row + 2 * (tl.cast(head, tl.int64) * query_tokens + queries.start)
            for step in range(step_count(tiles, plan, edge, QUERIES)):
                start, stop = step_columns(step, tiles, plan, queries.length, edge, QUERIES)
                query_tile = load_tile(q, start, stop, QUERIES, DIM, WIDTH, edge)
                grad_tile = load_tile(upstream, start, stop, QUERIES, VALUE_DIM, VALUE_WIDTH, edge)
                lse2, delta = tl.split(load_tile(Rows(pairs, 2, 1), start, stop, QUERIES, 2, 2, edge))

                probabilities, slope = _probabilities(dot(key_tile, query_tile.T), lse2[None, :], scoring)
                grad_scores = probabilities * slope * (dot(value_tile, grad_tile.T) * lift - delta[None, :] * lift)
                if edge:
                    shown = visible(band, rows, start, stop, tl.arange(0, QUERIES))
                    probabilities = tl.where(shown, probabilities, 0.0)
                    grad_scores = tl.where(shown, grad_scores, 0.0)
                value_gradient = dot(probabilities.to(grad_tile.dtype), grad_tile, value_gradient)
                key_gradient = dot(grad_scores.to(query_tile.dtype), query_tile, key_gradient)

    key_heads = heads // group
    place = flat_start(operands.keys, keys, key_tokens) * key_heads + key_head
    scale = scoring.scale if statistics.bounds is None else scoring.scale / lift
    store_tile(grad_k + place * DIM, key_heads * DIM, first, keys.length, key_gradient * scale, DIM)
    store_tile(grad_v + place * VALUE_DIM, key_heads * VALUE_DIM, first, keys.length, value_gradient, VALUE_DIM)


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of q, k and v, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    q, k = problem.q, problem.k
    tokens, heads, _ = q.shape
    config = config_of(problem)
    statistics = Statistics(lse.new_empty(heads, tokens, 2), score_bounds(problem, grad_out, grad_lse))
    upstream = strided(grad_out)

    grad_q = q.new_empty(q.shape)
    slots, plan = query_work(problem, config.query_gradient.queries)
    launch_on(
        _query_gradient_kernel, slots * heads, problem, config.query_gradient,
        grad_q, Outputs(out.contiguous(), lse.contiguous(), grad_lse.contiguous()), statistics, upstream, slots, plan,
    )  # fmt: skip

    grad_k, grad_v = new_gradient(k), new_gradient(problem.v)
    slots, plan = key_work(problem, config.key_gradient.keys)
    launch_on(
        _key_gradient_kernel, slots * k.shape[-2], problem, config.key_gradient,
        grad_k, grad_v, statistics, upstream, slots, plan,
    )  # fmt: skip
    return grad_q, grad_k, grad_v, statistics.by_row[..., 1].T
