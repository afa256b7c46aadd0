"""The sparse stage. The forward saves the [S, K] target; the backward recomputes the scores beside it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded, target_of
from longspan.device.maths import INFINITY, dot, relu
from longspan.device.scatter import Accumulator, new_accumulator, scatter_add, to_gradient
from longspan.device.softmax import shift_for
from longspan.device.storage import heads_of_token, tokens_of_head
from longspan.device.tiles import Rows, gather_rows, load_tile, row_addresses, store_tile
from longspan.device.visits import cut_at, load_ids, used_slots
from longspan.ops.indexer_loss import configs
from longspan.ops.indexer_loss.problem import Gradients, Problem, Results
from longspan.ops.indexer_loss.triton_divergence import LIFT, RowResults, cross_terms, score_gradient, store_loss
from longspan.ops.indexer_loss.triton_target import fill_target, with_lse
from longspan.ops.indexer_loss.triton_tasks import COUNTS, Indexer, id_rows, indexer_of, row_ids


@triton.jit
def _head_weights(weights: Rows, row: tl.tensor, head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    addresses = row_addresses(weights, row) + head.to(tl.int64) * weights.feature_stride
    return tl.load(addresses, head < HEADS, 0.0).to(tl.float32)


@triton.jit
def _load_heads(
    indexer: Indexer, row: tl.tensor, first: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile of the row's heads from `first`, and their weights."""
    query = load_tile(heads_of_token(indexer.q, row, 0), first, HEADS, HEAD_TILE, DIM, WIDTH)
    return query, _head_weights(indexer.weights, row, first + tl.arange(0, HEAD_TILE), HEADS)


@triton.jit
def _load_keys(
    indexer: Indexer, ids: tl.tensor, present: tl.tensor, first: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """WIDTH features from `first`, which is a multiple of WIDTH."""
    return gather_rows(tokens_of_head(indexer.k, 0), ids, present, first, DIM, WIDTH, DIM % WIDTH != 0)


@triton.jit
def _streamed_scores(
    indexer: Indexer, row: tl.tensor, ids: tl.tensor, present: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Unscaled scores, for more heads than one tile holds. Queries and keys are loaded STEP features at a time."""
    STEP: tl.constexpr = 32
    heads = heads_of_token(indexer.q, row, 0)
    scores = tl.zeros(present.shape, tl.float32)
    for first_head in range(0, HEADS, HEAD_TILE):
        head = first_head + tl.arange(0, HEAD_TILE)
        dots = tl.zeros((present.shape[0], HEAD_TILE), tl.float32)
        for first in range(0, DIM, STEP):
            query = gather_rows(heads, head, head < HEADS, first, DIM, STEP, DIM % STEP != 0)
            dots = dot(_load_keys(indexer, ids, present, first, DIM, STEP), query.T, dots)
        weight = _head_weights(indexer.weights, row, head, HEADS)
        scores += tl.sum(relu(dots) * weight[None, :], 1)
    return scores


@triton.jit(do_not_specialize=COUNTS)
def _sparse_score_kernel(
    indexer: Indexer, scale: tl.tensor, indices: Rows, slots: tl.tensor, keys: tl.tensor,
    targets: tl.tensor, results: RowResults,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One row's loss. Statistics are kept for each of a tile's KEYS places, so the loop sums nothing across warps."""
    row = tl.program_id(0).to(tl.int64)
    listed = row_ids(indices, row, slots, keys)
    end, _used = used_slots(listed, 0)
    query, weight = _load_heads(indexer, row, 0, HEADS, DIM, WIDTH, HEAD_TILE)
    maxima, sums = tl.full((KEYS,), -INFINITY, tl.float32), tl.zeros((KEYS,), tl.float32)
    masses, crosses = tl.zeros((KEYS,), tl.float32), tl.zeros((KEYS,), tl.float32)
    for first in range(0, end, KEYS):
        slot = first + tl.arange(0, KEYS)
        ids, present = load_ids(cut_at(listed, end), first, KEYS)
        target = tl.load(targets + row * slots + slot, slot < end, 0.0)  # 0 at padding
        if HEADS > HEAD_TILE:
            scores = _streamed_scores(indexer, row, ids, present, HEADS, DIM, HEAD_TILE)
        else:
            key_tile = _load_keys(indexer, ids, present, 0, DIM, WIDTH)
            scores = tl.sum(relu(dot(key_tile, query.T)) * weight[None, :], 1)
        scores = tl.where(present, scores * scale, -INFINITY)
        new_maxima = tl.maximum(maxima, scores)
        shift = shift_for(new_maxima)
        sums = sums * tl.exp(maxima - shift) + tl.exp(scores - shift)
        maxima = new_maxima
        masses += target
        crosses += cross_terms(target, scores)

    top = tl.max(maxima)
    total = tl.sum(sums * tl.exp(maxima - shift_for(top)))
    store_loss(results, row, None, top, total, tl.sum(masses), tl.sum(crosses))


@triton.jit(do_not_specialize=COUNTS)
def _sparse_gradient_kernel(
    indexer: Indexer, scale: tl.tensor, indices: Rows, slots: tl.tensor, keys: tl.tensor,
    targets: tl.tensor, upstream: tl.tensor, score_lse: tl.tensor, mass: tl.tensor,
    grad_q: tl.tensor, grad_weights: tl.tensor, accumulator: Accumulator,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of a row's heads through its ids.

    The upstream gradient and the weights' magnitude are applied after the products, in float32, so that the rounded
    operands do not underflow.
    """
    HEAD_TILES: tl.constexpr = (HEADS + HEAD_TILE - 1) // HEAD_TILE
    row, first_head = (tl.program_id(0) // HEAD_TILES).to(tl.int64), tl.program_id(0) % HEAD_TILES * HEAD_TILE
    listed = row_ids(indices, row, slots, keys)
    row_lse, row_mass, factor = tl.load(score_lse + row), tl.load(mass + row), tl.load(upstream + row) / LIFT
    end, _used = used_slots(listed, 0)
    end = tl.where(row_mass == 0, 0, end)
    query, weight = _load_heads(indexer, row, first_head, HEADS, DIM, WIDTH, HEAD_TILE)
    peak = tl.max(tl.abs(weight))
    unit_weight = weight / tl.where(peak == 0, 1.0, peak)

    query_total, weight_total = tl.zeros((WIDTH, HEAD_TILE), tl.float32), tl.zeros((KEYS, HEAD_TILE), tl.float32)
    for first in range(0, end, KEYS):
        slot = first + tl.arange(0, KEYS)
        ids, present = load_ids(cut_at(listed, end), first, KEYS)
        if HEADS > HEAD_TILE:
            scores = _streamed_scores(indexer, row, ids, present, HEADS, DIM, HEAD_TILE)
        key_tile = _load_keys(indexer, ids, present, 0, DIM, WIDTH)
        target = tl.load(targets + row * slots + slot, slot < end, 0.0)
        if query.dtype == tl.float32:  # no tensor cores: keeping the query would take a register for each feature
            query, _ = _load_heads(indexer, row, first_head, HEADS, DIM, WIDTH, HEAD_TILE)
        dots = relu(dot(key_tile, query.T))
        if HEADS <= HEAD_TILE:
            scores = tl.sum(dots * weight[None, :], 1)
        gradient = score_gradient(tl.exp(scores * scale - row_lse), target, row_mass, present)[:, None]
        weight_total += gradient * dots
        gated = tl.where(dots > 0, gradient, 0.0)
        query_total = dot(key_tile.T, gated.to(key_tile.dtype), query_total)
        key_terms = dot((gated * unit_weight[None, :]).to(query.dtype), query) * (factor * peak)
        scatter_add(accumulator.sums, accumulator.steps, DIM, ids, present, 0, key_terms, DIM)

    query_total *= tl.where(end > 0, weight * factor, 0.0)[None, :]
    store_tile(grad_q + row * HEADS * DIM, DIM, first_head, HEADS, query_total.T, DIM)
    head = first_head + tl.arange(0, HEAD_TILE)
    tl.store(grad_weights + row * HEADS + head, tl.sum(weight_total, 0) * factor, head < HEADS)


def _launch_on(kernel: triton.JITFunction, problem: Problem, *own: object) -> None:
    """Launch either kernel. Its `own` arguments follow those that both share."""
    q, indices = problem.index_q, problem.indices
    assert indices is not None
    rows, heads, dim = q.shape
    config = configs.config_for(target_of(q.device).architecture, q.element_size(), dim)
    tiles = config.sparse_scores if kernel is _sparse_score_kernel else config.sparse_gradient
    head_tile = min(padded(heads), tiles.rows)
    launch(
        kernel, rows if kernel is _sparse_score_kernel else rows * ceil_div(heads, head_tile), q.device,
        indexer_of(problem), problem.index_scale, id_rows(indices), indices.shape[2], len(problem.index_k), *own,
        heads, dim, padded(dim), head_tile, tiles.keys, **tiles.options,
    )  # fmt: skip


def compare_with_target(problem: Problem, results: Results) -> None:
    """Writes the loss and its statistics, once `results.target` is complete."""
    _launch_on(_sparse_score_kernel, problem, results.target, RowResults(*results[:3]))


def forward(problem: Problem, results: Results) -> None:
    fill_target(with_lse(problem, results.lse), results.target)
    compare_with_target(problem, results)


def _key_gradient_bounds(problem: Problem, upstream: Tensor) -> Tensor:
    """[S, 1] bounds for `new_accumulator`. The magnitudes of a row's scores' gradient sum to at most 2.

    Only finite terms need a bound, so a head with inf or NaN counts as 0.
    """
    sizes = torch.linalg.vector_norm(problem.index_q, torch.inf, 2).float().mul_(problem.weights)
    return 2 * sizes.mul_(upstream[:, None]).abs_().nan_to_num_(0, 0).sum(1, keepdim=True)


def backward(problem: Problem, upstream: Tensor, score_lse: Tensor, mass: Tensor, target: Tensor) -> Gradients:
    """`upstream` includes `index_scale`."""
    index_q, index_k, weights = problem.index_q, problem.index_k, problem.weights
    grad_q, grad_weights = index_q.new_empty(index_q.shape), weights.new_empty(weights.shape)
    assert problem.indices is not None
    bounds = _key_gradient_bounds(problem, upstream) if problem.deterministic else None
    accumulator = new_accumulator(index_k.shape, problem.indices, bounds)
    _launch_on(_sparse_gradient_kernel, problem, target, upstream, score_lse, mass, grad_q, grad_weights, accumulator)
    return grad_q, to_gradient(accumulator, index_k.dtype), grad_weights
