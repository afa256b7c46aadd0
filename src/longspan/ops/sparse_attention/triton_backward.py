"""The first half of the sparse attention backward, and the loop over chunks of queries.

For one chunk at a time, a kernel shaped like the forward forms q's gradient, and leaves the probabilities and the
scores' gradient in a workspace. The gradients of k and v are then the same kind of sum: of `weight * source` over the
(query, head) pairs that see a key. `triton_by_key.py` and `triton_by_query.py` are two ways to take it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.lift import lift_for, needs_lift
from longspan.device.maths import INFINITY, LOG2_E, inverse_of_power
from longspan.device.products import fast_dot
from longspan.device.softmax import base2_lse
from longspan.device.storage import Strided, heads_of_token, strided, tokens_of_head
from longspan.device.tiles import Rows, gather_rows, store_rows, width_for
from longspan.device.visits import keys_at, list_of_row
from longspan.ops.sparse_attention import configs
from longspan.ops.sparse_attention.problem import Problem
from longspan.ops.sparse_attention.triton_order import with_ordered_ids
from longspan.ops.sparse_attention.triton_tasks import (
    ID_COUNTS,
    Operands,
    config_of,
    divide,
    launch_tasks,
    products_in_steps,
    survey,
)

WORKSPACE_BYTES = 320 * 2**20
BYTES_PER_ID = 40  # for its ordered copy, and for sorting that


class Terms(NamedTuple):
    """What a chunk adds to the gradient of k or of v. Rows lie group after group."""

    weights: Tensor  # [rows, places, heads per group]: the scores' gradient, or the probabilities; 0 at unseen keys
    sources: Tensor  # [rows, heads per group, dim]: the queries, or their upstream gradient; all finite


class Statistics(NamedTuple):
    """Each is a contiguous [S, H]."""

    lse: Tensor
    grad_lse: Tensor
    delta: Tensor


AddChunk = Callable[[Problem, Sequence[tuple[Terms, Tensor]]], None]  # each of the terms, into its float32 sums


@triton.jit
def add_product(total: tl.tensor, weights: tl.tensor, sources: tl.tensor) -> tl.tensor:
    """`total + weights @ sources`. On its way to float16, each row of weights gets a lift of its own."""
    if sources.dtype == tl.float16:
        lift = lift_for(tl.max(tl.abs(weights), 1))[:, None]
        total += fast_dot((weights * lift).to(tl.float16), sources) * inverse_of_power(lift)
    else:
        total = fast_dot(weights.to(sources.dtype), sources, total)
    return total


@triton.jit
def _keep_sources(terms: Terms, rows: tl.tensor, real: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Store a tile without its infinities and NaNs, which zero weights would carry to keys that the row does not see.

    Returns what to add to each head's weights in their place: NaN or 0.
    """
    finite = tl.abs(tile.to(tl.float32)) < INFINITY
    store_rows(terms.sources, rows, real, 0, tl.where(finite, tile.to(tl.float32), 0.0), DIM)
    return tl.where(tl.min(finite.to(tl.int32), 1) == 0, float("nan"), 0.0)


@triton.jit(do_not_specialize=[*ID_COUNTS, "groups"])
def _query_gradient_kernel(
    grad_q: tl.tensor, of_k: Terms, of_v: Terms, statistics: Statistics, out: tl.tensor, grad_out: Strided,
    operands: Operands,
    id_base: tl.tensor, token_stride: tl.tensor, list_stride: tl.tensor, id_stride: tl.tensor,
    ends: tl.tensor, end_stride: tl.tensor, slots: tl.tensor, key_tokens: tl.tensor, tokens: tl.tensor,
    groups: tl.tensor, scale: tl.tensor,
    GROUP_HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes q's gradient, `delta`, and the terms of each run that holds a key."""
    WIDTH: tl.constexpr = width_for(DIM)
    VALUE_WIDTH: tl.constexpr = width_for(VALUE_DIM)
    row, head_tile = divide(tl.program_id(0), tl.cdiv(GROUP_HEADS, HEADS))
    row = row.to(tl.int64)
    group, token = divide(row, tokens)
    listed = list_of_row(
        id_base, token_stride, list_stride, id_stride, ends, end_stride, slots, key_tokens, token, group
    )
    query_rows = heads_of_token(operands.q, token, group * GROUP_HEADS)
    upstream_rows = heads_of_token(grad_out, token, group * GROUP_HEADS)
    key_rows, value_rows = tokens_of_head(operands.k, group), tokens_of_head(operands.v, group)
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real, targets = heads < GROUP_HEADS, (token * groups + group) * GROUP_HEADS + heads
    first_gap, end = survey(listed, BLOCK)

    live = heads < tl.where(end > 0, GROUP_HEADS, 0)  # a row without keys ignores its upstream gradient
    queries = gather_rows(query_rows, heads, live, 0, DIM, WIDTH)
    upstream = gather_rows(upstream_rows, heads, live, 0, VALUE_DIM, VALUE_WIDTH)
    output = gather_rows(Rows(out, VALUE_DIM, 1), targets, live, 0, VALUE_DIM, VALUE_WIDTH)
    delta = tl.sum(upstream.to(tl.float32) * output.to(tl.float32), 1) - tl.load(
        statistics.grad_lse + targets, real, 0.0
    )
    tl.store(statistics.delta + targets, delta, real)
    shift = base2_lse(tl.load(statistics.lse + targets, real, -INFINITY))
    shift += _keep_sources(of_k, row * GROUP_HEADS + heads, real, queries, DIM)
    shift += _keep_sources(of_v, row * GROUP_HEADS + heads, real, upstream, VALUE_DIM)

    first_weight = row * slots * (BLOCK * GROUP_HEADS)
    gradient = tl.zeros((HEADS, WIDTH), tl.float32)
    for start in range(0, end, KEYS):
        keys, present = keys_at(listed, start, KEYS, BLOCK)
        key_tile = gather_rows(key_rows, keys, present, 0, DIM, WIDTH)
        if FEATURES == 0:
            scores = fast_dot(queries, key_tile.T)
            grad_weights = fast_dot(upstream, gather_rows(value_rows, keys, present, 0, VALUE_DIM, VALUE_WIDTH).T)
        else:
            scores = products_in_steps(query_rows, heads, real, key_rows, keys, present, DIM, FEATURES)
            grad_weights = products_in_steps(upstream_rows, heads, real, value_rows, keys, present, VALUE_DIM, FEATURES)
        seen = tl.full((KEYS,), True, tl.int1)
        if start + KEYS > first_gap:
            seen = keys_at(listed, start, KEYS, BLOCK)[1]
        weights = tl.where(seen[None, :], tl.exp2(scores * scale * LOG2_E - shift[:, None]), 0.0)
        grad_scores = tl.where(seen[None, :], weights * (grad_weights - delta[:, None]) * scale, 0.0)
        gradient = add_product(gradient, grad_scores, key_tile)

        places = start + tl.arange(0, KEYS)
        store_rows(of_k.weights + first_weight, places, places < end, head_tile * HEADS, grad_scores.T, GROUP_HEADS)
        store_rows(of_v.weights + first_weight, places, places < end, head_tile * HEADS, weights.T, GROUP_HEADS)
    store_rows(grad_q, targets, real, 0, gradient, DIM)


def _weight_dtype(problem: Problem) -> torch.dtype:
    return torch.float32 if needs_lift(problem.q.dtype) else problem.q.dtype


def _tokens_per_chunk(problem: Problem) -> int:
    q, (tokens, lists, slots) = problem.q, problem.indices.shape
    weights = 2 * problem.places * _weight_dtype(problem).itemsize
    sources = (q.shape[2] + problem.v.shape[2]) * q.element_size()
    fitting = WORKSPACE_BYTES // (q.shape[1] * (weights + sources) + lists * slots * BYTES_PER_ID)
    if fitting > 16:
        fitting -= fitting % 16  # so that all chunks are aligned alike, and share one compiled variant
    return max(min(fitting, tokens), 1)


def backward_in_chunks(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, add_chunk: AddChunk
) -> tuple[Tensor, ...]:
    """Gradients of q, k and v, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    q, step, heads = problem.q, _tokens_per_chunk(problem), problem.group_heads
    tiles, rows = configs.tiles_for(config_of(problem).backward, heads), step * problem.groups
    grad_q, out = q.new_empty(q.shape), out.contiguous()
    statistics = Statistics(lse.contiguous(), grad_lse.contiguous(), lse.new_empty(lse.shape))
    sums = [lse.new_zeros(x.shape) for x in (problem.k, problem.v)]
    terms = [
        Terms(
            q.new_empty(rows, problem.places, heads, dtype=_weight_dtype(problem)), q.new_empty(rows, heads, x.shape[2])
        )
        for x in sums
    ]
    for first in range(0, q.shape[0], step):
        part = slice(first, first + step)
        chunk = with_ordered_ids(problem.of_tokens(part))
        launch_tasks(
            _query_gradient_kernel, chunk, tiles,
            grad_q[part], *terms, Statistics(*(x[part] for x in statistics)), out[part], strided(grad_out[part]),
        )  # fmt: skip
        add_chunk(chunk, list(zip(terms, sums, strict=True)))
    del terms  # before the gradients take their room
    return grad_q, sums[0].to(q.dtype), sums[1].to(q.dtype), statistics.delta
