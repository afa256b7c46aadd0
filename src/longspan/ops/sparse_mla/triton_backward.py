"""The sparse MLA backward kernels.

A fused kernel would hold a query's heads, their upstream gradient and two accumulators, all over 500
features wide. Instead, for one chunk of queries at a time, the probabilities and the scores' gradient go
to a workspace, and two plain matrix products turn them into the gradients of q and kv.

A row here is a (token, group) pair. The workspace is [rows, K, head_room], written and read only at
the slots that name a key.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.cache import band_width
from longspan.device.launch import ceil_div
from longspan.device.lift import lift_for, needs_lift
from longspan.device.maths import INFINITY, LOG2_E, dot
from longspan.device.scatter import Accumulator, new_accumulator, scatter_add, to_gradient
from longspan.device.softmax import base2_lse
from longspan.ops.sparse_mla import configs
from longspan.ops.sparse_mla.problem import Problem
from longspan.ops.sparse_mla.triton_layout import (
    COUNTS,
    SCAN,
    config_of,
    divide,
    gather,
    head_tile,
    head_tiles,
    launch_on,
    load_ids,
    store_rows,
    used_slots,
)

WORKSPACE_BYTES = 200 * 2**20
STATISTICS_TILES = configs.Tiles(heads=16, keys=0, features=128, warps=4, stages=1)


class Statistics(NamedTuple):
    delta: Tensor  # [S, H]
    ends: Tensor  # int32 [S, G], one past each row's last used slot
    score_bounds: Tensor | None  # [S, G], on the scores' gradient, where it needs a lift


@triton.jit(do_not_specialize=COUNTS)
def _statistics_kernel(
    delta: tl.tensor, ends: tl.tensor, score_bounds: tl.tensor, key_bounds: tl.tensor, value_sizes: tl.tensor,
    out: tl.tensor, grad_lse: tl.tensor, grad_out: tl.tensor, grad_strides: tl.tuple,
    q: tl.tensor, kv: tl.tensor, indices: tl.tensor, q_strides: tl.tuple, kv_strides: tl.tuple,
    token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    count: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Each head's `delta`, the end of each row's used slots and, if asked for, each head's bounds.

    A score's gradient is its probability times at most `score_bound = sum|grad_out| * max|value| + |delta|`.
    A head's probabilities sum to at most 1, so all that it adds to one element of kv's gradient is at
    most `key_bound = max|grad_out| + |scale| * max|q| * score_bound`.
    """
    row, head_tile = divide(tl.program_id(0).to(tl.int64), tl.cdiv(group_heads, HEADS))
    token, group = divide(row, groups)
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real, places = heads < group_heads, row * group_heads + heads
    indices += token * token_stride + group * group_stride
    grad_out += token * grad_strides[0] + group * group_heads * grad_strides[1]
    end = used_slots(indices, id_stride, 0, count, key_tokens)[0]
    tl.store(ends + row, end, head_tile == 0)

    live = heads < tl.where(end > 0, group_heads, 0)  # the interpreter of Triton 3.9 makes `real & (end > 0)` integers
    products = tl.zeros((HEADS,), tl.float32)
    upstream_sum, upstream_max = products, products
    for feature in range(0, VALUE_DIM, FEATURES):
        upstream = gather(grad_out, grad_strides[1], grad_strides[2], heads, live, feature, VALUE_DIM, FEATURES)
        upstream = upstream.to(tl.float32)
        products += tl.sum(upstream * gather(out, VALUE_DIM, 1, places, live, feature, VALUE_DIM, FEATURES), 1)
        upstream_sum += tl.sum(tl.abs(upstream), 1)
        upstream_max = tl.maximum(upstream_max, tl.max(tl.abs(upstream), 1))
    row_delta = products - tl.load(grad_lse + places, real, 0.0)
    tl.store(delta + places, row_delta, real)

    if value_sizes is not None:
        value_max = tl.zeros((SCAN,), tl.float32)
        for start in range(0, end, SCAN):
            ids, valid = load_ids(indices, id_stride, start, end, key_tokens, SCAN)
            sizes = tl.load(value_sizes + ids.to(tl.int64) * groups + group, valid, 0.0)
            value_max = tl.maximum(value_max, sizes.to(tl.float32))
        score_bound = upstream_sum * tl.max(value_max) + tl.abs(row_delta)
        # A head with a non-finite operand has no finite term, and must not spoil those of other heads and rows.
        # Such a value or upstream gradient shows in `delta`.
        finite = tl.abs(row_delta) < INFINITY
    if score_bounds is not None:
        tl.store(score_bounds + places, tl.where(finite, score_bound, 0.0), real)
    if key_bounds is not None:
        q += token * q_strides[0] + group * group_heads * q_strides[1]
        query_max = tl.zeros((HEADS,), tl.float32)
        for feature in range(0, DIM, FEATURES):
            query_part = gather(q, q_strides[1], q_strides[2], heads, live, feature, DIM, FEATURES)
            query_max = tl.maximum(query_max, tl.max(tl.abs(query_part.to(tl.float32)), 1))
        key_bound = upstream_max + tl.abs(scale) * query_max * score_bound
        tl.store(key_bounds + places, tl.where(finite & (query_max < INFINITY), key_bound, 0.0), real)


@triton.jit(do_not_specialize=[*COUNTS, "first_row"])
def _score_gradient_kernel(
    probabilities: tl.tensor, grad_scores: tl.tensor, score_bounds: tl.tensor,
    head_room: tl.tensor, first_row: tl.tensor,
    lse: tl.tensor, delta: tl.tensor, grad_out: tl.tensor, grad_strides: tl.tuple,
    q: tl.tensor, kv: tl.tensor, indices: tl.tensor, q_strides: tl.tuple, kv_strides: tl.tuple,
    token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    count: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """A program fills one [keys, heads] tile of the workspace. `grad_scores` leaves out `scale`, and may be lifted."""
    chunk_row, head_tile = divide(tl.program_id(0), tl.cdiv(group_heads, HEADS))
    chunk_row, key_tile = divide(chunk_row, tl.cdiv(count, KEYS))
    row = chunk_row.to(tl.int64) + first_row
    token, group = divide(row, groups)
    indices += token * token_stride + group * group_stride
    ids, valid = load_ids(indices, id_stride, key_tile * KEYS, count, key_tokens, KEYS)
    if tl.max(valid.to(tl.int32)) == 0:
        return
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real = heads < group_heads
    q += token * q_strides[0] + group * group_heads * q_strides[1]
    grad_out += token * grad_strides[0] + group * group_heads * grad_strides[1]
    kv += group * kv_strides[1]

    scores = tl.zeros((KEYS, HEADS), tl.float32)
    grad_weights = tl.zeros((KEYS, HEADS), tl.float32)
    for feature in range(0, VALUE_DIM, FEATURES):
        key_part = gather(kv, kv_strides[0], kv_strides[2], ids, valid, feature, VALUE_DIM, FEATURES)
        query_part = gather(q, q_strides[1], q_strides[2], heads, real, feature, VALUE_DIM, FEATURES)
        upstream = gather(grad_out, grad_strides[1], grad_strides[2], heads, real, feature, VALUE_DIM, FEATURES)
        scores = dot(key_part, query_part.T, scores)
        grad_weights = dot(key_part, upstream.T, grad_weights)
    for feature in range(VALUE_DIM, DIM, FEATURES):
        key_part = gather(kv, kv_strides[0], kv_strides[2], ids, valid, feature, DIM, FEATURES)
        query_part = gather(q, q_strides[1], q_strides[2], heads, real, feature, DIM, FEATURES)
        scores = dot(key_part, query_part.T, scores)

    lse2 = base2_lse(tl.load(lse + row * group_heads + heads, real, -INFINITY))
    row_delta = tl.load(delta + row * group_heads + heads, real, 0.0)
    weights = tl.exp2(scores * scale * LOG2_E - lse2[None, :])
    slots = chunk_row.to(tl.int64) * count + key_tile * KEYS + tl.arange(0, KEYS)
    store_rows(probabilities, slots, valid, head_tile * HEADS, weights, head_room)
    gradient = weights * (grad_weights - row_delta[None, :])
    if score_bounds is not None:
        gradient *= lift_for(tl.load(score_bounds + row))
    store_rows(grad_scores, slots, valid, head_tile * HEADS, gradient, head_room)


@triton.jit(do_not_specialize=[*COUNTS, "first_row"])
def _query_gradient_kernel(
    grad_q: tl.tensor, grad_scores: tl.tensor, score_bounds: tl.tensor,
    head_room: tl.tensor, first_row: tl.tensor, ends: tl.tensor,
    q: tl.tensor, kv: tl.tensor, indices: tl.tensor, q_strides: tl.tuple, kv_strides: tl.tuple,
    token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    count: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one [heads, features] tile of q's gradient through the row's ids."""
    chunk_row, part = divide(tl.program_id(0), tl.cdiv(DIM, FEATURES))
    chunk_row, head_tile = divide(chunk_row, tl.cdiv(group_heads, HEADS))
    row = chunk_row.to(tl.int64) + first_row
    token, group = divide(row, groups)
    indices += token * token_stride + group * group_stride
    kv += group * kv_strides[1]
    grad_scores += chunk_row.to(tl.int64) * count * head_room

    end = tl.load(ends + row)
    gradient = tl.zeros((HEADS, FEATURES), tl.float32)
    for start in range(0, end, KEYS):
        ids, valid = load_ids(indices, id_stride, start, end, key_tokens, KEYS)
        key_part = gather(kv, kv_strides[0], kv_strides[2], ids, valid, part * FEATURES, DIM, FEATURES)
        slots = start + tl.arange(0, KEYS)
        score_part = gather(grad_scores, head_room, 1, slots, valid, head_tile * HEADS, head_room, HEADS)
        gradient = dot(score_part.T, key_part, gradient)
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    if score_bounds is not None:
        scale /= lift_for(tl.load(score_bounds + row))
    store_rows(grad_q, row * group_heads + heads, heads < group_heads, part * FEATURES, gradient * scale, DIM)


@triton.jit(do_not_specialize=[*COUNTS, "first_row", "rows", "band_tiles"])
def _key_gradient_kernel(
    sums: tl.tensor, steps: tl.tensor, probabilities: tl.tensor, grad_scores: tl.tensor, score_bounds: tl.tensor,
    head_room: tl.tensor, first_row: tl.tensor, rows: tl.tensor, band_tiles: tl.tensor,
    grad_out: tl.tensor, grad_strides: tl.tuple,
    q: tl.tensor, kv: tl.tensor, indices: tl.tensor, q_strides: tl.tuple, kv_strides: tl.tuple,
    token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    count: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """A program adds what one [keys, heads] tile of the workspace owes to those keys' gradients.

    All of the chunk's rows take one band of slots before the next, so that its sums stay in L2.
    """
    chunk_row, head_tile = divide(tl.program_id(0), tl.cdiv(group_heads, HEADS))
    chunk_row, key_tile = divide(chunk_row, band_tiles)
    band, chunk_row = divide(chunk_row, rows)
    key_tile += band * band_tiles
    token, group = divide(chunk_row.to(tl.int64) + first_row, groups)
    indices += token * token_stride + group * group_stride
    ids, valid = load_ids(indices, id_stride, key_tile * KEYS, count, key_tokens, KEYS)
    if tl.max(valid.to(tl.int32)) == 0:
        return
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real = heads < group_heads
    q += token * q_strides[0] + group * group_heads * q_strides[1]
    grad_out += token * grad_strides[0] + group * group_heads * grad_strides[1]
    sums += group * DIM
    if steps is not None:
        steps += group * key_tokens
    if score_bounds is not None:
        scale /= lift_for(tl.load(score_bounds + token * groups + group))

    slots = chunk_row.to(tl.int64) * count + key_tile * KEYS + tl.arange(0, KEYS)
    weights = gather(probabilities, head_room, 1, slots, valid, head_tile * HEADS, head_room, HEADS)
    score_part = gather(grad_scores, head_room, 1, slots, valid, head_tile * HEADS, head_room, HEADS)
    for feature in range(0, DIM, FEATURES):
        query_part = gather(q, q_strides[1], q_strides[2], heads, real, feature, DIM, FEATURES)
        upstream = gather(grad_out, grad_strides[1], grad_strides[2], heads, real, feature, VALUE_DIM, FEATURES)
        gradient = dot(weights, upstream, dot(score_part, query_part) * scale)
        scatter_add(sums, steps, groups * DIM, ids, valid, feature, gradient, DIM)


def prepare(problem: Problem, out: Tensor, grad_out: Tensor, grad_lse: Tensor) -> tuple[Statistics, Accumulator]:
    """The rows' statistics, and zeroed sums for kv's gradient."""
    q, kv = problem.q, problem.kv
    delta = q.new_empty(q.shape[:2], dtype=torch.float32)
    ends = q.new_empty(problem.indices.shape[:2], dtype=torch.int32)
    by_group = (*ends.shape, problem.group_heads)
    score_bounds = delta.new_empty(by_group) if needs_lift(q.dtype) else None
    key_bounds = delta.new_empty(by_group) if problem.deterministic else None
    value_sizes = None
    if score_bounds is not None or key_bounds is not None:
        value_sizes = torch.linalg.vector_norm(kv[..., : problem.value_dim], torch.inf, -1).contiguous()
    launch_on(
        _statistics_kernel, len(q) * head_tiles(problem, STATISTICS_TILES), problem, STATISTICS_TILES,
        delta, ends, score_bounds, key_bounds, value_sizes,
        out.contiguous(), grad_lse.contiguous(), grad_out, grad_out.stride(),
    )  # fmt: skip
    statistics = Statistics(delta, ends, None if score_bounds is None else score_bounds.amax(2))
    return statistics, new_accumulator(kv.shape, problem.indices, None if key_bounds is None else key_bounds.sum(2))


def _add_chunks(
    problem: Problem, grad_q: Tensor, accumulator: Accumulator, lse: Tensor, statistics: Statistics, grad_out: Tensor
) -> None:
    delta, ends, score_bounds = statistics
    q, config = problem.q, config_of(problem)
    rows, count = ends.numel(), problem.indices.shape[2]
    head_room = ceil_div(problem.group_heads, 16) * 16  # keeps every slot aligned
    step = max(WORKSPACE_BYTES // max(2 * count * head_room * q.element_size(), 1), 1)
    probabilities, grad_scores = (q.new_empty(min(step, rows), count, head_room) for _ in range(2))
    upstream = (grad_out, grad_out.stride())

    def run(kernel: triton.JITFunction, tiles: configs.Tiles, parts: int, *leading: object) -> None:
        launch_on(kernel, parts * ceil_div(problem.group_heads, head_tile(problem, tiles)), problem, tiles, *leading)

    for first in range(0, rows, step):
        size, chunk = min(step, rows - first), (grad_scores, score_bounds, head_room, first)
        tiles = config.score_gradient
        parts = size * ceil_div(count, tiles.keys)
        run(_score_gradient_kernel, tiles, parts, probabilities, *chunk, lse, delta, *upstream)
        tiles = config.query_gradient
        run(_query_gradient_kernel, tiles, size * ceil_div(q.shape[2], tiles.features), grad_q, *chunk, ends)
        tiles = config.key_gradient
        band_tiles = ceil_div(band_width(count, accumulator.sums), tiles.keys)
        parts = size * ceil_div(count, band_tiles * tiles.keys) * band_tiles
        run(_key_gradient_kernel, tiles, parts, *accumulator, probabilities, *chunk, size, band_tiles, *upstream)


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of q and kv, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    statistics, accumulator = prepare(problem, out, grad_out, grad_lse)
    grad_q = problem.q.new_empty(problem.q.shape)
    _add_chunks(problem, grad_q, accumulator, lse.contiguous(), statistics, grad_out)
    return grad_q, to_gradient(accumulator, problem.kv.dtype), statistics.delta
