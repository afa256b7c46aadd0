"""The sparse stage's backward on Hopper: `triton_sparse.py`'s arithmetic, with the next tile of keys on its way.

A program is one warpgroup and takes one row. L2's atomics set the pace, and two programs share a processor to keep them
busy.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from longspan.device.hopper import OPERAND, aligned, barrier, copies_landed, copy_layout, copy_rows, product_layout
from longspan.device.hopper_sums import LINES, add_rows, finish_sums
from longspan.device.launch import launch, padded
from longspan.device.maths import relu
from longspan.device.storage import heads_of_token, tokens_of_head
from longspan.device.tiles import Rows, row_addresses
from longspan.device.visits import IdList, ids_at, names_a_key
from longspan.ops.indexer_loss.hopper_target import end_of
from longspan.ops.indexer_loss.problem import Gradients, Problem
from longspan.ops.indexer_loss.triton_divergence import LIFT, score_gradient
from longspan.ops.indexer_loss.triton_tasks import COUNTS, Indexer, id_rows, indexer_of, row_ids

TILE = gl.constexpr(64)  # keys
DIM, HALF = gl.constexpr(128), gl.constexpr(64)


@gluon.jit
def _tile_ids(listed: IdList, first: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return ids_at(listed, first + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT)))


@gluon.jit
def _copy_keys(room: gl.shared_memory_descriptor, indexer: Indexer, listed: IdList, ids: gl.tensor) -> None:
    copy_rows(room, row_addresses(tokens_of_head(indexer.k, 0), ids), names_a_key(listed, ids))


@gluon.jit(do_not_specialize=[*COUNTS, "heads"])
def _gradient_kernel(
    indexer: Indexer, scale: gl.tensor, indices: Rows, slots: gl.tensor, keys: gl.tensor, heads: gl.tensor,
    targets: gl.tensor, upstream: gl.tensor, score_lse: gl.tensor, mass: gl.tensor,
    grad_q: gl.tensor, grad_weights: gl.tensor, sums: gl.tensor, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = indexer.q.base.dtype.element_ty
    layout: gl.constexpr = product_layout(HEADS)
    copies: gl.constexpr = copy_layout(4)
    query = gl.allocate_shared_memory(dtype, [HEADS, DIM], OPERAND)
    key_tiles = gl.allocate_shared_memory(dtype, [2, TILE, DIM], OPERAND)
    shared_gated = gl.allocate_shared_memory(dtype, [TILE, HEADS], gl.NVMMASharedLayout(2 * HEADS, 16, 2))

    # Start the first copies. Ids are read a tile before their keys are.
    row = (gl.num_programs(0) - 1 - gl.program_id(0)).to(gl.int64)
    copied = gl.arange(0, HEADS, gl.SliceLayout(1, copies))
    copy_rows(query, row_addresses(heads_of_token(indexer.q, row, 0), copied), copied < heads)
    listed = row_ids(indices, row, slots, keys)
    _copy_keys(key_tiles.index(0), indexer, listed, _tile_ids(listed, 0, copies))
    next_ids = _tile_ids(listed, TILE, copies)
    head = gl.arange(0, HEADS, gl.SliceLayout(0, layout))
    places = row_addresses(indexer.weights, row) + head.to(gl.int64) * indexer.weights.feature_stride
    weight = gl.load(places, head < heads, 0.0).to(gl.float32)
    row_lse, row_mass, factor = gl.load(score_lse + row), gl.load(mass + row), gl.load(upstream + row) / LIFT
    end, peak = gl.where(row_mass == 0, 0, end_of(listed)), gl.maximum(gl.max(gl.abs(weight), 0), 2.0**-100)
    shrink = 1 / peak

    query_total, weight_total = gl.zeros([DIM, HEADS], gl.float32, layout), gl.zeros([TILE, HEADS], gl.float32, layout)
    for tile in range(gl.cdiv(end, TILE)):
        # Score the tile, while the next one's keys set out.
        copies_landed()
        key_tile, first = key_tiles.index(tile & 1), tile * TILE
        dots = gl.zeros([TILE, HEADS], gl.float32, layout)
        dots = warpgroup_mma(key_tile, query.permute((1, 0)), dots, use_acc=False, is_async=True)
        slot = first + gl.arange(0, TILE, gl.SliceLayout(1, layout))
        present = names_a_key(listed, ids_at(listed, slot))
        target = gl.load(targets + row * slots + slot, slot < end, 0.0)
        _copy_keys(key_tiles.index(~tile & 1), indexer, listed, next_ids)
        next_ids, ids = _tile_ids(listed, first + 2 * TILE, copies), _tile_ids(listed, first, LINES)
        dots = relu(warpgroup_mma_wait(0, [dots]))

        # As in the portable kernel, `factor` and `peak` are applied in float32, after the products.
        scores = gl.sum(dots * weight[None, :], 1)
        gradient = score_gradient(gl.exp(scores * scale - row_lse), target, row_mass, present)[:, None]
        weight_total += gradient * dots
        gated = gl.where(dots > 0, gradient, 0.0)
        shared_gated.store(gated.to(dtype))
        fence_async_shared()  # the tensor cores read it
        barrier()
        query_total = warpgroup_mma(key_tile.permute((1, 0)), shared_gated, query_total, is_async=True)
        weighted = (gated * (weight * shrink)[None, :]).to(dtype)
        weighted = gl.convert_layout(weighted, gl.DotOperandLayout(0, product_layout(HALF), 2))
        rows, named = (sums + ids.to(gl.int64) * DIM)[:, None], names_a_key(listed, ids)[:, None]
        for part in gl.static_range(0, DIM, HALF):  # in halves, to save registers
            terms = gl.zeros([TILE, HALF], gl.float32, product_layout(HALF))
            terms = warpgroup_mma(weighted, query.slice(part, HALF, 1), terms, use_acc=False, is_async=True)
            terms, query_total = warpgroup_mma_wait(0, [terms, query_total])
            add_rows(rows + part, named, terms * (factor * peak))
    async_copy.commit_group()
    async_copy.wait_group(0)

    query_total *= gl.where(end > 0, weight * factor, 0.0)[None, :]
    feature = gl.arange(0, DIM, gl.SliceLayout(1, layout))[:, None]
    gl.store(grad_q + (row * heads + head[None, :]) * DIM + feature, query_total.to(dtype), head[None, :] < heads)
    gl.store(grad_weights + row * heads + head, gl.sum(weight_total, 0) * factor, head < heads)


def backward(problem: Problem, upstream: Tensor, score_lse: Tensor, mass: Tensor, target: Tensor) -> Gradients:
    """`upstream` includes `index_scale`."""
    problem = problem._replace(index_q=aligned(problem.index_q), index_k=aligned(problem.index_k))
    index_q, index_k, weights, indices = problem.index_q, problem.index_k, problem.weights, problem.indices
    assert indices is not None
    grad_q, grad_weights = index_q.new_empty(index_q.shape), weights.new_empty(weights.shape)
    sums, (rows, heads, _) = index_k.new_zeros(1, *index_k.shape, dtype=torch.float32), index_q.shape
    launch(
        _gradient_kernel, rows, index_q.device,
        indexer_of(problem), problem.index_scale,
        id_rows(indices), indices.shape[2], len(index_k), heads, target, upstream, score_lse, mass,
        grad_q, grad_weights, sums, padded(heads), num_warps=4,
    )  # fmt: skip
    return grad_q, finish_sums(sums, index_k), grad_weights
