"""The sparse MLA backward kernels.

A fused kernel would hold a query's heads, their upstream gradient and two accumulators, all over 500
features wide. Instead, for one chunk of queries at a time, the probabilities and the scores' gradient go
to a workspace, and two plain matrix products turn them into the gradients of q and kv.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.cache import band_width
from longspan.device.launch import ceil_div
from longspan.device.lift import lift_for, needs_lift
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.products import fast_dot
from longspan.device.scatter import Accumulator, new_accumulator, scatter_add, to_gradient
from longspan.device.softmax import base2_lse
from longspan.device.storage import Strided, heads_of_token, strided
from longspan.device.tiles import Rows, gather_rows, store_rows
from longspan.device.visits import SCAN, cut_at, load_ids, used_slots
from longspan.ops.sparse_mla import configs
from longspan.ops.sparse_mla.problem import Problem
from longspan.ops.sparse_mla.triton_tasks import (
    COUNTS,
    Indices,
    Operands,
    config_of,
    divide,
    head_tiles,
    heads_per_tile,
    launch_on,
    locate_row,
)

WORKSPACE_BYTES = 200 * 2**20
STATISTICS_TILES = configs.Tiles(heads=16, keys=0, features=128, warps=4, stages=1)


class Statistics(NamedTuple):
    delta: Tensor  # [S, H]
    ends: Tensor  # int32 [S, G], one past each row's last used slot
    score_bounds: Tensor | None  # [S, G], on the scores' gradient, where it needs a lift


class HeadBounds(NamedTuple):
    """Each is None unless it is needed."""

    score_bounds: tl.tensor  # [S, H], for the lift
    key_bounds: tl.tensor  # [S, H], for sums in fixed point
    value_sizes: tl.tensor  # [Sk, G], each value's largest magnitude, from which both follow


class Workspace(NamedTuple):
    """Two [rows, slots, head_room] arrays for a chunk of rows. Only the slots that name a key are written and read."""

    probabilities: tl.tensor
    grad_scores: tl.tensor  # without the factor `scale`, and lifted if it needs to be
    score_bounds: tl.tensor  # as in `Statistics`
    head_room: tl.tensor


@triton.jit(do_not_specialize=COUNTS)
def _statistics_kernel(
    delta: tl.tensor, ends: tl.tensor, bounds: HeadBounds, out: tl.tensor, grad_lse: tl.tensor, grad_out: Strided,
    operands: Operands, id_base: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    slots: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Each head's `delta`, the end of each row's used slots and, if asked for, each head's bounds.

    A score's gradient is its probability times at most `score_bound = sum|grad_out| * max|value| + |delta|`.
    A head's probabilities sum to at most 1, so all that it adds to one element of kv's gradient is at
    most `key_bound = max|grad_out| + |scale| * max|q| * score_bound`.
    """
    indices = Indices(id_base, token_stride, group_stride, id_stride, slots, key_tokens)
    number, head_tile = divide(tl.program_id(0).to(tl.int64), tl.cdiv(group_heads, HEADS))
    row = locate_row(operands, indices, number, groups, group_heads)
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real, places = heads < group_heads, number * group_heads + heads
    grad_rows = heads_of_token(grad_out, row.token, row.group * group_heads)
    end = used_slots(row.listed, 0)[0]
    tl.store(ends + number, end, head_tile == 0)

    # This is `real & (end > 0)`, which the interpreter of Triton 3.9 would turn into integers.
    live = heads < tl.where(end > 0, group_heads, 0)
    products = tl.zeros((HEADS,), tl.float32)
    upstream_sum, upstream_max = products, products
    for feature in range(0, VALUE_DIM, FEATURES):
        upstream = gather_rows(grad_rows, heads, live, feature, VALUE_DIM, FEATURES).to(tl.float32)
        output = gather_rows(Rows(out, VALUE_DIM, 1), places, live, feature, VALUE_DIM, FEATURES)
        products += tl.sum(upstream * output, 1)
        upstream_sum += tl.sum(tl.abs(upstream), 1)
        upstream_max = tl.maximum(upstream_max, tl.max(tl.abs(upstream), 1))
    row_delta = products - tl.load(grad_lse + places, real, 0.0)
    tl.store(delta + places, row_delta, real)

    if bounds.value_sizes is not None:
        value_max = tl.zeros((SCAN,), tl.float32)
        for start in range(0, end, SCAN):
            ids, present = load_ids(cut_at(row.listed, end), start, SCAN)
            sizes = tl.load(bounds.value_sizes + ids.to(tl.int64) * groups + row.group, present, 0.0)
            value_max = tl.maximum(value_max, sizes.to(tl.float32))
        score_bound = upstream_sum * tl.max(value_max) + tl.abs(row_delta)
        # A head with inf or NaN in an operand adds no finite term, so its bounds are 0. Infinite ones would spoil the
        # terms of other heads and rows. Such a number among its values or upstream gradient makes `delta` non-finite.
        finite = tl.abs(row_delta) < INFINITY
    if bounds.score_bounds is not None:
        tl.store(bounds.score_bounds + places, tl.where(finite, score_bound, 0.0), real)
    if bounds.key_bounds is not None:
        query_max = tl.zeros((HEADS,), tl.float32)
        for feature in range(0, DIM, FEATURES):
            query_part = gather_rows(row.queries, heads, live, feature, DIM, FEATURES)
            query_max = tl.maximum(query_max, tl.max(tl.abs(query_part.to(tl.float32)), 1))
        key_bound = upstream_max + tl.abs(scale) * query_max * score_bound
        tl.store(bounds.key_bounds + places, tl.where(finite & (query_max < INFINITY), key_bound, 0.0), real)


@triton.jit(do_not_specialize=[*COUNTS, "first_row"])
def _score_gradient_kernel(
    workspace: Workspace, first_row: tl.tensor, lse: tl.tensor, delta: tl.tensor, grad_out: Strided,
    operands: Operands, id_base: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    slots: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """A program fills one [keys, heads] tile of the workspace."""
    indices = Indices(id_base, token_stride, group_stride, id_stride, slots, key_tokens)
    chunk_row, head_tile = divide(tl.program_id(0), tl.cdiv(group_heads, HEADS))
    chunk_row, key_tile = divide(chunk_row, tl.cdiv(slots, KEYS))
    number = chunk_row.to(tl.int64) + first_row
    row = locate_row(operands, indices, number, groups, group_heads)
    ids, present = load_ids(row.listed, key_tile * KEYS, KEYS)
    if tl.max(present.to(tl.int32)) == 0:
        return
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real = heads < group_heads
    grad_rows = heads_of_token(grad_out, row.token, row.group * group_heads)

    scores = tl.zeros((KEYS, HEADS), tl.float32)
    grad_weights = tl.zeros((KEYS, HEADS), tl.float32)
    for feature in range(0, VALUE_DIM, FEATURES):
        key_part = gather_rows(row.keys, ids, present, feature, VALUE_DIM, FEATURES)
        query_part = gather_rows(row.queries, heads, real, feature, VALUE_DIM, FEATURES)
        upstream = gather_rows(grad_rows, heads, real, feature, VALUE_DIM, FEATURES)
        scores = fast_dot(key_part, query_part.T, scores)
        grad_weights = fast_dot(key_part, upstream.T, grad_weights)
    for feature in range(VALUE_DIM, DIM, FEATURES):
        key_part = gather_rows(row.keys, ids, present, feature, DIM, FEATURES)
        query_part = gather_rows(row.queries, heads, real, feature, DIM, FEATURES)
        scores = fast_dot(key_part, query_part.T, scores)

    lse2 = base2_lse(tl.load(lse + number * group_heads + heads, real, -INFINITY))
    row_delta = tl.load(delta + number * group_heads + heads, real, 0.0)
    weights = tl.exp2(scores * scale * LOG2_E - lse2[None, :])
    places = chunk_row.to(tl.int64) * slots + key_tile * KEYS + tl.arange(0, KEYS)
    store_rows(workspace.probabilities, places, present, head_tile * HEADS, weights, workspace.head_room)
    gradient = weights * (grad_weights - row_delta[None, :])
    if workspace.score_bounds is not None:
        gradient *= lift_for(tl.load(workspace.score_bounds + number))
    store_rows(workspace.grad_scores, places, present, head_tile * HEADS, gradient, workspace.head_room)


@triton.jit(do_not_specialize=[*COUNTS, "first_row"])
def _query_gradient_kernel(
    grad_q: tl.tensor, workspace: Workspace, first_row: tl.tensor, ends: tl.tensor,
    operands: Operands, id_base: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    slots: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one [heads, features] tile of q's gradient through the row's ids."""
    indices = Indices(id_base, token_stride, group_stride, id_stride, slots, key_tokens)
    chunk_row, part = divide(tl.program_id(0), tl.cdiv(DIM, FEATURES))
    chunk_row, head_tile = divide(chunk_row, tl.cdiv(group_heads, HEADS))
    number = chunk_row.to(tl.int64) + first_row
    row = locate_row(operands, indices, number, groups, group_heads)
    head_room = workspace.head_room
    grad_scores = Rows(workspace.grad_scores + chunk_row.to(tl.int64) * slots * head_room, head_room, 1)

    listed = cut_at(row.listed, tl.load(ends + number))
    gradient = tl.zeros((HEADS, FEATURES), tl.float32)
    for start in range(0, listed.end, KEYS):
        ids, present = load_ids(listed, start, KEYS)
        key_part = gather_rows(row.keys, ids, present, part * FEATURES, DIM, FEATURES)
        score_part = gather_rows(grad_scores, start + tl.arange(0, KEYS), present, head_tile * HEADS, head_room, HEADS)
        gradient = fast_dot(score_part.T, key_part, gradient)
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    if workspace.score_bounds is not None:
        scale /= lift_for(tl.load(workspace.score_bounds + number))
    store_rows(grad_q, number * group_heads + heads, heads < group_heads, part * FEATURES, gradient * scale, DIM)


@triton.jit(do_not_specialize=[*COUNTS, "first_row", "rows", "band_tiles"])
def _key_gradient_kernel(
    accumulator: Accumulator, workspace: Workspace, first_row: tl.tensor, rows: tl.tensor, band_tiles: tl.tensor,
    grad_out: Strided,
    operands: Operands, id_base: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    slots: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """A program turns one [keys, heads] tile of the workspace into terms of those keys' gradients, and adds them.

    All of the chunk's rows take one band of slots before the next, so that its sums stay in L2.
    """
    indices = Indices(id_base, token_stride, group_stride, id_stride, slots, key_tokens)
    chunk_row, head_tile = divide(tl.program_id(0), tl.cdiv(group_heads, HEADS))
    chunk_row, key_tile = divide(chunk_row, band_tiles)
    band, chunk_row = divide(chunk_row, rows)
    key_tile += band * band_tiles
    row = locate_row(operands, indices, chunk_row.to(tl.int64) + first_row, groups, group_heads)
    ids, present = load_ids(row.listed, key_tile * KEYS, KEYS)
    if tl.max(present.to(tl.int32)) == 0:
        return
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real = heads < group_heads
    grad_rows = heads_of_token(grad_out, row.token, row.group * group_heads)
    sums = accumulator.sums + row.group * DIM
    steps = None if accumulator.steps is None else accumulator.steps + row.group * key_tokens
    if workspace.score_bounds is not None:
        scale /= lift_for(tl.load(workspace.score_bounds + row.token * groups + row.group))

    places, room = chunk_row.to(tl.int64) * slots + key_tile * KEYS + tl.arange(0, KEYS), workspace.head_room
    weights = gather_rows(Rows(workspace.probabilities, room, 1), places, present, head_tile * HEADS, room, HEADS)
    score_part = gather_rows(Rows(workspace.grad_scores, room, 1), places, present, head_tile * HEADS, room, HEADS)
    for feature in range(0, DIM, FEATURES):
        query_part = gather_rows(row.queries, heads, real, feature, DIM, FEATURES)
        upstream = gather_rows(grad_rows, heads, real, feature, VALUE_DIM, FEATURES)
        gradient = fast_dot(weights, upstream, fast_dot(score_part, query_part) * scale)
        scatter_add(sums, steps, groups * DIM, ids, present, feature, gradient, DIM)


def start_backward(problem: Problem, out: Tensor, grad_out: Tensor, grad_lse: Tensor) -> tuple[Statistics, Accumulator]:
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
        delta, ends, HeadBounds(score_bounds, key_bounds, value_sizes),
        out.contiguous(), grad_lse.contiguous(), strided(grad_out),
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
    workspace, upstream = Workspace(probabilities, grad_scores, score_bounds, head_room), strided(grad_out)

    def launch_parts(kernel: triton.JITFunction, tiles: configs.Tiles, parts: int, *own: object) -> None:
        """Each part has a program for every tile of a group's heads."""
        launch_on(kernel, parts * ceil_div(problem.group_heads, heads_per_tile(problem, tiles)), problem, tiles, *own)

    for first in range(0, rows, step):
        size = min(step, rows - first)
        tiles = config.score_gradient
        parts = size * ceil_div(count, tiles.keys)
        launch_parts(_score_gradient_kernel, tiles, parts, workspace, first, lse, delta, upstream)
        tiles = config.query_gradient
        parts = size * ceil_div(q.shape[2], tiles.features)
        launch_parts(_query_gradient_kernel, tiles, parts, grad_q, workspace, first, ends)
        tiles = config.key_gradient
        band_tiles = ceil_div(band_width(count, accumulator.sums), tiles.keys)
        parts = size * ceil_div(count, band_tiles * tiles.keys) * band_tiles
        launch_parts(_key_gradient_kernel, tiles, parts, accumulator, workspace, first, size, band_tiles, upstream)


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of q and kv, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    statistics, accumulator = start_backward(problem, out, grad_out, grad_lse)
    grad_q = problem.q.new_empty(problem.q.shape)
    _add_chunks(problem, grad_q, accumulator, lse.contiguous(), statistics, grad_out)
    return grad_q, to_gradient(accumulator, problem.kv.dtype), statistics.delta
