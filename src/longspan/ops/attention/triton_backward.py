"""The attention backward kernels: one owns tiles of queries, the other tiles of keys.

Both recompute the probabilities. That costs two extra matrix products and needs no atomics, so
gradients are bitwise repeatable.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, target_of
from longspan.device.maths import LOG2_E, tanh
from longspan.device.products import fast_dot
from longspan.device.softmax import base2_lse
from longspan.device.storage import Strided, flat_start, new_gradient, strided, tokens_in_span
from longspan.device.tiles import Rows, load_tile, store_tile, width_for
from longspan.device.visits import Plan, part_of, step_columns, step_count, visible
from longspan.ops.attention import configs
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_bounds import score_bounds, sequence_lift
from longspan.ops.attention.triton_slices import all_dots, paired_dots, slice_of, tile_at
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

PROGRAMS_PER_PROCESSOR = 2  # under a causal mask the longest takes twice the mean
LEAST_STEPS = 16  # tiles of queries in a part; fewer would not pay for adding the parts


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
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, SLICE: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `statistics.by_row`, which the key kernel reads."""
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    SLICES: tl.constexpr = (DIM + SLICE - 1) // SLICE
    head, slot = locate_program(plan, slots, heads * SLICES, LAST_FIRST=True)
    head, feature = head // SLICES, head % SLICES * SLICE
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
    query_tile = tile_at(q, first, queries.length, QUERIES, DIM)
    grad_tile = tile_at(upstream, first, queries.length, QUERIES, VALUE_DIM)
    out = outputs.out + (queries.start * heads + head) * VALUE_DIM
    output = tile_at(Rows(out, heads * VALUE_DIM, 1), first, queries.length, QUERIES, VALUE_DIM)

    # The rows' statistics. A row that sees no key must not pass on a NaN in its upstream gradients.
    by_token = (queries.start + rows) * heads + head
    by_head = head.to(tl.int64) * query_tokens + queries.start + rows
    lse2 = base2_lse(tl.load(outputs.lse + by_token, rows < queries.length, 0.0))
    delta = tl.where(sees_keys, paired_dots(output, grad_tile, VALUE_DIM, SLICE), 0.0)
    delta -= tl.load(outputs.grad_lse + by_token, rows < queries.length, 0.0)
    pairs = statistics.by_row + 2 * by_head[:, None] + tl.arange(0, 2)
    tl.store(pairs, tl.join(lse2, delta), rows[:, None] < queries.length)
    delta = tl.where(sees_keys, delta, 0.0)
    lift = 1.0 if statistics.bounds is None else sequence_lift(statistics.bounds, counts, keys.sequence, head // group)

    gradient = tl.zeros((QUERIES, min(width_for(DIM), SLICE)), tl.float32)
    for edge in tl.static_range(2):
        for step in range(step_count(tiles, plan, edge, KEYS)):
            start, stop = step_columns(step, tiles, plan, keys.length, edge, KEYS)
            key_tile = tile_at(k, start, stop, KEYS, DIM, edge)
            value_tile = tile_at(v, start, stop, KEYS, VALUE_DIM, edge)
            probabilities, slope = _probabilities(all_dots(query_tile, key_tile, DIM, SLICE), lse2[:, None], scoring)
            grad_weights = all_dots(grad_tile, value_tile, VALUE_DIM, SLICE)
            grad_scores = probabilities * slope * (grad_weights * lift - delta[:, None] * lift)
            if edge:
                grad_scores = tl.where(visible(band, rows, start, stop, tl.arange(0, KEYS)), grad_scores, 0.0)
            key_slice = slice_of(key_tile, feature, DIM, SLICE)
            gradient = fast_dot(grad_scores.to(key_slice.dtype), key_slice, gradient)

    scale = scoring.scale if statistics.bounds is None else scoring.scale / lift
    grad_q += (queries.start * heads + head) * DIM
    gradient = tl.where(sees_keys[:, None], gradient * scale, 0.0)
    store_tile(grad_q, heads * DIM, first, queries.length, gradient, DIM, feature)


@triton.jit(do_not_specialize=[*COUNTS, "head_parts", "query_parts"])
def _key_gradient_kernel(
    grad_k: tl.tensor, grad_v: tl.tensor, head_parts: tl.tensor, query_parts: tl.tensor,
    statistics: Statistics, grad_out: Strided, slots: tl.tensor, plan: Plan,
    operands: Operands, sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, scoring: Scoring, left: tl.tensor, right: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, SLICE: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposed [keys, queries] tiles, and sums over one part of its key head's query heads and queries.

    The gradients are [..., key heads, parts, features].
    """
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    parts = head_parts * query_parts
    sums = heads // group * parts  # for each key
    SLICES: tl.constexpr = (max(DIM, VALUE_DIM) + SLICE - 1) // SLICE
    own_sum, slot = locate_program(plan, slots, sums * SLICES, LAST_FIRST=False)
    own_sum, feature = own_sum // SLICES, own_sum % SLICES * SLICE
    key_head, head_part, query_part = own_sum // parts, own_sum % parts // query_parts, own_sum % query_parts
    task = locate_task(operands, counts, plan, slot, KEYS, BY_KEY=True)
    keys, first = task.rows, task.first
    if first >= keys.length:
        return
    queries, band, tiles = locate_walk(operands, counts, plan, task, KEYS, QUERIES, BY_KEY=True)
    tiles = part_of(tiles, query_part, query_parts)
    rows = first + tl.arange(0, KEYS)
    k, v = tokens_in_span(operands.k, keys, key_head), tokens_in_span(operands.v, keys, key_head)
    key_tile = tile_at(k, first, keys.length, KEYS, DIM)
    value_tile = tile_at(v, first, keys.length, KEYS, VALUE_DIM)
    lift = 1.0 if statistics.bounds is None else sequence_lift(statistics.bounds, counts, keys.sequence, key_head)

    key_gradient = tl.zeros((KEYS, min(width_for(DIM), SLICE)), tl.float32)
    value_gradient = tl.zeros((KEYS, min(width_for(VALUE_DIM), SLICE)), tl.float32)
    for edge in tl.static_range(2):
        for head in range(key_head * group + head_part, key_head * group + group, head_parts):
            q, upstream = tokens_in_span(operands.q, queries, head), tokens_in_span(grad_out, queries, head)
            pairs = statistics.by_row + 2 * (tl.cast(head, tl.int64) * query_tokens + queries.start)
            for step in range(step_count(tiles, plan, edge, QUERIES)):
                start, stop = step_columns(step, tiles, plan, queries.length, edge, QUERIES)
                query_tile = tile_at(q, start, stop, QUERIES, DIM, edge)
                grad_tile = tile_at(upstream, start, stop, QUERIES, VALUE_DIM, edge)
                lse2, delta = tl.split(load_tile(Rows(pairs, 2, 1), start, stop, QUERIES, 2, 2, edge))

                scores = all_dots(key_tile, query_tile, DIM, SLICE)
                probabilities, slope = _probabilities(scores, lse2[None, :], scoring)
                grad_weights = all_dots(value_tile, grad_tile, VALUE_DIM, SLICE)
                grad_scores = probabilities * slope * (grad_weights * lift - delta[None, :] * lift)
                if edge:
                    shown = visible(band, rows, start, stop, tl.arange(0, QUERIES))
                    probabilities = tl.where(shown, probabilities, 0.0)
                    grad_scores = tl.where(shown, grad_scores, 0.0)
                query_slice = slice_of(query_tile, feature, DIM, SLICE)
                key_gradient = fast_dot(grad_scores.to(query_slice.dtype), query_slice, key_gradient)
                grad_slice = slice_of(grad_tile, feature, VALUE_DIM, SLICE)
                value_gradient = fast_dot(probabilities.to(grad_slice.dtype), grad_slice, value_gradient)

    place = flat_start(operands.keys, keys, key_tokens) * sums + own_sum
    scale = scoring.scale if statistics.bounds is None else scoring.scale / lift
    store_tile(grad_k + place * DIM, sums * DIM, first, keys.length, key_gradient * scale, DIM, feature)
    store_tile(grad_v + place * VALUE_DIM, sums * VALUE_DIM, first, keys.length, value_gradient, VALUE_DIM, feature)


def _parts_for(problem: Problem, tiles: configs.Tiles, programs: int) -> tuple[int, int]:
    """Into how many parts a group's heads, and the queries, must be cut for this many programs to fill the GPU."""
    tokens, heads, _ = problem.q.shape
    group = heads // problem.k.shape[-2]
    queries = min(tokens // max(problem.sequences, 1), problem.left + problem.right + tiles.keys)
    wanted = ceil_div(PROGRAMS_PER_PROCESSOR * target_of(problem.device).processors, max(programs, 1))
    parts = min(wanted, group * ceil_div(queries, tiles.queries) // LEAST_STEPS)
    return (group, ceil_div(parts, group)) if parts > group > 0 else (max(parts, 1), 1)


def _key_gradients(problem: Problem, tiles: configs.Tiles, statistics: Statistics, upstream: Strided) -> list[Tensor]:
    """Few keys or key heads make few programs. Then several share a tile of keys, and their sums are added here."""
    k, v = problem.k, problem.v
    slots, plan = key_work(problem, tiles.keys)
    programs = slots * k.shape[-2] * ceil_div(max(k.shape[-1], v.shape[-1]), tiles.features)
    head_parts, query_parts = _parts_for(problem, tiles, programs)
    parts = head_parts * query_parts
    if parts == 1:
        sums = [new_gradient(x) for x in (k, v)]
    else:
        new = k.new_zeros if problem.padded else k.new_empty
        sums = [new((*x.shape[:-1], parts, x.shape[-1]), dtype=torch.float32) for x in (k, v)]
    launch_on(
        _key_gradient_kernel, programs * parts, problem, tiles,
        *sums, head_parts, query_parts, statistics, upstream, slots, plan, SLICE=tiles.features,
    )  # fmt: skip
    return sums if parts == 1 else [x.sum(-2).to(k.dtype) for x in sums]


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of q, k and v, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    q = problem.q
    tokens, heads, dim = q.shape
    config = config_of(problem)
    statistics = Statistics(lse.new_empty(heads, tokens, 2), score_bounds(problem, grad_out, grad_lse))
    upstream = strided(grad_out)

    grad_q = q.new_empty(q.shape)
    tiles = config.query_gradient
    slots, plan = query_work(problem, tiles.queries)
    launch_on(
        _query_gradient_kernel, slots * heads * ceil_div(dim, tiles.features), problem, tiles,
        grad_q, Outputs(out.contiguous(), lse.contiguous(), grad_lse.contiguous()), statistics, upstream, slots, plan,
        SLICE=tiles.features,
    )  # fmt: skip

    grad_k, grad_v = _key_gradients(problem, config.key_gradient, statistics, upstream)
    return grad_q, grad_k, grad_v, statistics.by_row[..., 1].T
