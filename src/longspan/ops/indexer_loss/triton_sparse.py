"""The sparse stage. The forward saves the [S, K] target; the backward recomputes the scores beside it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded, target_of
from longspan.device.maths import INFINITY, dot
from longspan.device.scatter import new_accumulator, scatter_add, to_gradient
from longspan.device.tiles import load_tile, store_tile
from longspan.ops.indexer_loss import configs
from longspan.ops.indexer_loss.problem import Gradients, Problem, Results
from longspan.ops.indexer_loss.triton_divergence import LIFT, cross_terms, finish, relu, score_gradient, shift_for
from longspan.ops.indexer_loss.triton_keys import ids_at, load_rows, used_slots
from longspan.ops.indexer_loss.triton_target import fill_target, with_lse

COUNTS = ["slots", "keys"]


@triton.jit
def _load_heads(
    q: tl.tensor, q_strides: tl.tuple, weights: tl.tensor, weight_strides: tl.tuple, row: tl.tensor, first: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    head = (first + tl.arange(0, HEAD_TILE)).to(tl.int64)
    query = load_tile(q + row * q_strides[0], q_strides[1], q_strides[2], first, HEADS, HEAD_TILE, DIM, WIDTH)
    weight = tl.load(weights + row * weight_strides[0] + head * weight_strides[1], head < HEADS, 0.0)
    return query, weight.to(tl.float32)


@triton.jit
def _streamed_scores(
    key_rows: tl.tensor, present: tl.tensor, key_stride: tl.tensor,
    q: tl.tensor, q_strides: tl.tuple, weights: tl.tensor, weight_strides: tl.tuple, row: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Unscaled scores, for more heads than one tile holds. Both operands come in narrow steps."""
    STEP: tl.constexpr = 32
    scores = tl.zeros(present.shape, tl.float32)
    for first_head in range(0, HEADS, HEAD_TILE):
        head = (first_head + tl.arange(0, HEAD_TILE)).to(tl.int64)
        query_rows = q + row * q_strides[0] + head * q_strides[1]
        dots = tl.zeros((present.shape[0], HEAD_TILE), tl.float32)
        for first in range(0, DIM, STEP):
            query = load_rows(query_rows, head < HEADS, q_strides[2], first, DIM, STEP)
            dots = dot(load_rows(key_rows, present, key_stride, first, DIM, STEP), query.T, dots)
        weight = tl.load(weights + row * weight_strides[0] + head * weight_strides[1], head < HEADS, 0.0)
        scores += tl.sum(relu(dots) * weight.to(tl.float32)[None, :], 1)
    return scores


@triton.jit(do_not_specialize=COUNTS)
def _sparse_score_kernel(
    q: tl.tensor, k: tl.tensor, weights: tl.tensor, q_strides: tl.tuple, k_strides: tl.tuple, weight_strides: tl.tuple,
    scale: tl.tensor, indices: tl.tensor, index_strides: tl.tuple, slots: tl.tensor, keys: tl.tensor,
    targets: tl.tensor, statistics: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One row's statistics. Each lane keeps its own until the end, so the loop sums nothing across warps."""
    row = tl.program_id(0).to(tl.int64)
    row_ids = indices + row * index_strides[0]
    end = used_slots(row_ids, index_strides[2], slots, keys)
    query, weight = _load_heads(q, q_strides, weights, weight_strides, row, 0, HEADS, DIM, WIDTH, HEAD_TILE)
    maxima, sums = tl.full((KEYS,), -INFINITY, tl.float32), tl.zeros((KEYS,), tl.float32)
    masses, crosses = tl.zeros((KEYS,), tl.float32), tl.zeros((KEYS,), tl.float32)
    for first in range(0, end, KEYS):
        slot = first + tl.arange(0, KEYS)
        ids, present = ids_at(row_ids, index_strides[2], slot, end, keys)
        key_rows = k + ids * k_strides[0]
        target = tl.load(targets + row * slots + slot, slot < end, 0.0)  # 0 at padding
        if HEADS > HEAD_TILE:
            scores = _streamed_scores(
                key_rows, present, k_strides[1], q, q_strides, weights, weight_strides, row, HEADS, DIM, HEAD_TILE
            )
        else:
            key_tile = load_rows(key_rows, present, k_strides[1], 0, DIM, WIDTH)
            scores = tl.sum(relu(dot(key_tile, query.T)) * weight[None, :], 1)
        scores = tl.where(present, scores * scale, -INFINITY)
        new_maxima = tl.maximum(maxima, scores)
        shift = shift_for(new_maxima)
        sums = sums * tl.exp(maxima - shift) + tl.exp(scores - shift)
        maxima = new_maxima
        masses += target
        crosses += cross_terms(target, scores)

    own, top = statistics + row * 4, tl.max(maxima)
    tl.store(own, top)
    tl.store(own + 1, tl.sum(sums * tl.exp(maxima - shift_for(top))))
    tl.store(own + 2, tl.sum(masses))
    tl.store(own + 3, tl.sum(crosses))


@triton.jit(do_not_specialize=COUNTS)
def _sparse_gradient_kernel(
    q: tl.tensor, k: tl.tensor, weights: tl.tensor, q_strides: tl.tuple, k_strides: tl.tuple, weight_strides: tl.tuple,
    scale: tl.tensor, indices: tl.tensor, index_strides: tl.tuple, slots: tl.tensor, keys: tl.tensor,
    targets: tl.tensor, upstream: tl.tensor, score_lse: tl.tensor, mass: tl.tensor,
    grad_q: tl.tensor, grad_weights: tl.tensor, key_sums: tl.tensor, key_steps: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one row's heads. The row's factors are applied after the products, where nothing underflows."""
    HEAD_TILES: tl.constexpr = (HEADS + HEAD_TILE - 1) // HEAD_TILE
    row, first_head = (tl.program_id(0) // HEAD_TILES).to(tl.int64), tl.program_id(0) % HEAD_TILES * HEAD_TILE
    row_ids = indices + row * index_strides[0]
    row_lse, row_mass, factor = tl.load(score_lse + row), tl.load(mass + row), tl.load(upstream + row) / LIFT
    end = tl.where(row_mass == 0, 0, used_slots(row_ids, index_strides[2], slots, keys))
    query, weight = _load_heads(q, q_strides, weights, weight_strides, row, first_head, HEADS, DIM, WIDTH, HEAD_TILE)
    peak = tl.max(tl.abs(weight))
    unit_weight = weight / tl.where(peak == 0, 1.0, peak)

    query_total, weight_total = tl.zeros((WIDTH, HEAD_TILE), tl.float32), tl.zeros((KEYS, HEAD_TILE), tl.float32)
    for first in range(0, end, KEYS):
        slot = first + tl.arange(0, KEYS)
        ids, present = ids_at(row_ids, index_strides[2], slot, end, keys)
        key_rows = k + ids * k_strides[0]
        if HEADS > HEAD_TILE:
            scores = _streamed_scores(
                key_rows, present, k_strides[1], q, q_strides, weights, weight_strides, row, HEADS, DIM, HEAD_TILE
            )
        key_tile = load_rows(key_rows, present, k_strides[1], 0, DIM, WIDTH)
        target = tl.load(targets + row * slots + slot, slot < end, 0.0)
        if query.dtype == tl.float32:  # without tensor cores, a query that stays put takes a register per feature
            query, _ = _load_heads(q, q_strides, weights, weight_strides, row, first_head, HEADS, DIM, WIDTH, HEAD_TILE)
        dots = relu(dot(key_tile, query.T))
        if HEADS <= HEAD_TILE:
            scores = tl.sum(dots * weight[None, :], 1)
        gradient = score_gradient(tl.exp(scores * scale - row_lse), target, row_mass, present)[:, None]
        weight_total += gradient * dots
        gated = tl.where(dots > 0, gradient, 0.0)
        query_total = dot(key_tile.T, gated.to(key_tile.dtype), query_total)
        key_terms = dot((gated * unit_weight[None, :]).to(query.dtype), query) * (factor * peak)
        scatter_add(key_sums, key_steps, DIM, ids, present, 0, key_terms, DIM)

    query_total *= tl.where(end > 0, weight * factor, 0.0)[None, :]
    store_tile(grad_q + row * HEADS * DIM, DIM, first_head, HEADS, query_total.T, DIM)
    head = first_head + tl.arange(0, HEAD_TILE)
    tl.store(grad_weights + row * HEADS + head, tl.sum(weight_total, 0) * factor, head < HEADS)


def _run(kernel: triton.JITFunction, problem: Problem, *own: Tensor | None) -> None:
    q, k, weights, indices = problem.index_q, problem.index_k, problem.weights, problem.indices
    assert indices is not None
    rows, heads, dim = q.shape
    config = configs.config_for(target_of(q.device).architecture, q.element_size(), dim)
    tiles = config.sparse_scores if kernel is _sparse_score_kernel else config.sparse_gradient
    head_tile = min(padded(heads), tiles.rows)
    launch(
        kernel, rows if kernel is _sparse_score_kernel else rows * ceil_div(heads, head_tile), q.device,
        q, k, weights, q.stride(), k.stride(), weights.stride(), problem.index_scale,
        indices, indices.stride(), indices.shape[2], len(k), *own,
        heads, dim, padded(dim), head_tile, tiles.keys, **tiles.options,
    )  # fmt: skip


def forward(problem: Problem, results: Results) -> None:
    fill_target(with_lse(problem, results.lse), results.target)
    statistics = results.loss.new_empty((len(problem.q), 1, 4))
    _run(_sparse_score_kernel, problem, results.target, statistics)
    finish(statistics, results)


def _key_gradient_bounds(problem: Problem, upstream: Tensor) -> Tensor:
    """[S, 1]. A row's `softmax - p` has magnitudes that sum to at most 2. Non-finite rows are flagged apart."""
    sizes = torch.linalg.vector_norm(problem.index_q, torch.inf, 2).float().mul_(problem.weights)
    return 2 * sizes.mul_(upstream[:, None]).abs_().nan_to_num_(0, 0).sum(1, keepdim=True)


def backward(problem: Problem, upstream: Tensor, score_lse: Tensor, mass: Tensor, target: Tensor) -> Gradients:
    """`upstream` includes `index_scale`."""
    index_q, index_k, weights = problem.index_q, problem.index_k, problem.weights
    grad_q, grad_weights = index_q.new_empty(index_q.shape), weights.new_empty(weights.shape)
    assert problem.indices is not None
    bounds = _key_gradient_bounds(problem, upstream) if problem.deterministic else None
    accumulator = new_accumulator(index_k.shape, problem.indices, bounds)
    _run(_sparse_gradient_kernel, problem, target, upstream, score_lse, mass, grad_q, grad_weights, *accumulator)
    return grad_q, to_gradient(accumulator, index_k.dtype), grad_weights
