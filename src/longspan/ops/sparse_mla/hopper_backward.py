"""Sparse MLA backward on Hopper: one program per task, in two roles. See docs/hopper.md.

The atomic adds into kv's gradient are the bottleneck, so one warpgroup does nothing but form and add
those terms, while two others prepare its next tile and accumulate q's gradient. The order of
the sums varies, so deterministic calls use the portable kernels.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from longspan.device.hopper import (
    OPERAND,
    aligned,
    barrier,
    copies_landed,
    copy_layout,
    copy_rows,
    new_barriers,
    opaque_zero,
    product_layout,
    signal,
    store_rows,
)
from longspan.device.hopper_sums import LINES, add_rows, finish
from longspan.device.lift import lift_for
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.softmax import base2_lse
from longspan.ops.sparse_mla import hopper_ids
from longspan.ops.sparse_mla.hopper_sweep import cold_ids, fetch_sums, join, new_sweep, spread_ids, stamp
from longspan.ops.sparse_mla.hopper_tiles import (
    COUNTS,
    TAIL,
    TILE,
    VALUES,
    copy_with_tail,
    launch_on,
    load_ids,
    locate,
    names_a_key,
    task_count,
    token_chunks,
)
from longspan.ops.sparse_mla.problem import Problem
from longspan.ops.sparse_mla.triton_backward import prepare

SORTED_BYTES = 128 * 2**20  # for one chunk of queries' ids
EARLY = gl.constexpr(128)  # features whose sums are fetched before the key side is ready for the tile

# Places in the two arrays of shared tiles. The narrow one holds the tails of the first two.
QUERIES, KEYS, UPSTREAM = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
WEIGHTS, SCORE_GRADS = gl.constexpr(2), gl.constexpr(3)


@gluon.jit
def _query_side(
    id_source: gl.tuple, kv: gl.tensor, kv_stride: gl.tensor, buffers: gl.tuple, barriers: gl.tuple,
    sums: gl.tensor, sum_stride: gl.tensor, sweep: gl.tuple,
    grad_q: gl.tensor, lse: gl.tensor, delta: gl.tensor, heads: gl.tensor, scale: gl.tensor, lift: gl.tensor,
    DIM: gl.constexpr,
) -> None:  # fmt: skip
    """Two warpgroups, which divide every product by columns. The scores' gradient holds `lift`, or else `scale`."""
    id_row, end, key_tokens, first_tile = id_source
    wide, narrow = buffers
    posted, taken = barriers
    layout: gl.constexpr = product_layout(TILE // 2, 2)
    by_row: gl.constexpr = gl.SliceLayout(1, copy_layout(8))

    head = gl.arange(0, TILE, gl.SliceLayout(1, layout))
    lse2 = base2_lse(gl.load(lse + head, head < heads, -INFINITY))
    row_delta = gl.load(delta + head, head < heads, 0.0)
    gradient = gl.zeros([TILE, VALUES], gl.float32, product_layout(VALUES // 2, 2))
    tail_gradient = gl.zeros([TILE, TAIL], gl.float32, layout)
    ids = load_ids(id_row, first_tile * TILE, end, by_row)
    tiles = gl.cdiv(end, TILE)
    for step in range(tiles):
        zero = opaque_zero(step)
        queries, keys, upstream = wide.index(zero + QUERIES), wide.index(zero + KEYS), wide.index(zero + UPSTREAM)
        query_tail, key_tail = narrow.index(zero + QUERIES), narrow.index(zero + KEYS)
        shared_weights, shared_grads = narrow.index(zero + WEIGHTS), narrow.index(zero + SCORE_GRADS)
        copy_with_tail(keys, key_tail, kv + ids.to(gl.int64) * kv_stride, names_a_key(ids, key_tokens), DIM)
        used = spread_ids(id_row, (first_tile + step) % tiles * TILE, end)
        ids = load_ids(id_row, (first_tile + step + 1) % tiles * TILE, end, by_row)
        times = stamp(sweep, used, key_tokens)
        copies_landed()

        zeros = gl.zeros([TILE, TILE], gl.float32, layout)
        scores = warpgroup_mma(queries, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
        if DIM > VALUES:
            scores = warpgroup_mma(query_tail, key_tail.permute((1, 0)), scores, is_async=True)
        keys = wide.index(opaque_zero(step + 1) + KEYS)  # descriptors shared with the last product would be spilled
        grad_weights = warpgroup_mma(upstream, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
        scores, grad_weights = warpgroup_mma_wait(0, [scores, grad_weights])
        # Padding needs no mask here: its keys are zeros, and with weights capped at 1 its gradients are finite.
        exponent = scores * (scale * LOG2_E) - lse2[:, None]
        weights = gl.exp2(gl.where(exponent > 0, 0.0, exponent))
        grad_scores = weights * (grad_weights - row_delta[:, None]) * (scale if lift is None else lift)

        cold = cold_ids(sweep, used, key_tokens, times)
        fetch_sums(sums, sum_stride, cold, 0, EARLY)
        mbarrier.wait(taken, (step & 1) ^ 1)
        shared_weights.store(weights.to(keys.dtype))
        shared_grads.store(grad_scores.to(keys.dtype))
        fence_async_shared()
        signal(posted)  # its barrier also joins the two warpgroups' halves of the tile
        fetch_sums(sums, sum_stride, cold, EARLY, DIM)

        keys = wide.index(opaque_zero(step + 2) + KEYS)
        product = warpgroup_mma(shared_grads, keys, gradient, is_async=True)
        if DIM > VALUES:
            tail_gradient = warpgroup_mma(shared_grads, key_tail, tail_gradient)
        gradient = warpgroup_mma_wait(0, [product])
        barrier()  # both warpgroups are done with the keys before either copies over them

    copies_landed()  # an empty row never waited for its queries
    if lift is not None:
        gradient *= scale / lift
        tail_gradient *= scale / lift
    store_rows(grad_q, DIM, heads, gradient)
    if DIM > VALUES:
        store_rows(grad_q + VALUES, DIM, heads, tail_gradient)


@gluon.jit
def _key_side(
    id_source: gl.tuple, buffers: gl.tuple, barriers: gl.tuple, sums: gl.tensor, sum_stride: gl.tensor,
    scale: gl.tensor, lift: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    id_row, end, key_tokens, first_tile = id_source
    wide, narrow = buffers
    posted, taken = barriers
    zeros = gl.zeros([TILE, TILE], gl.float32, product_layout(TILE))
    tiles = gl.cdiv(end, TILE)
    for step in range(tiles):
        ids = load_ids(id_row, (first_tile + step) % tiles * TILE, end, gl.SliceLayout(1, LINES))[:, None]
        mbarrier.wait(posted, step & 1)  # which also says that the queries and their gradient have landed
        zero = opaque_zero(step)
        queries, upstream = wide.index(zero + QUERIES), wide.index(zero + UPSTREAM)
        weights = narrow.index(zero + WEIGHTS).permute((1, 0))
        grad_scores = narrow.index(zero + SCORE_GRADS).permute((1, 0))
        rows, present = sums + ids.to(gl.int64) * sum_stride, names_a_key(ids, key_tokens)
        for first in gl.static_range(0, DIM, TILE):
            if first < VALUES:
                terms = warpgroup_mma(grad_scores, queries.slice(first, TILE, 1), zeros, use_acc=False, is_async=True)
                if lift is not None:  # the weights' product joins the same sum, and has no lift
                    terms = warpgroup_mma_wait(0, [terms]) * (scale / lift)
                terms = warpgroup_mma(weights, upstream.slice(first, TILE, 1), terms, is_async=True)
            else:
                terms = warpgroup_mma(grad_scores, narrow.index(zero + QUERIES), zeros, use_acc=False, is_async=True)
            terms = warpgroup_mma_wait(0, [terms])
            if lift is not None and first >= VALUES:
                terms *= scale / lift
            if first == DIM - TILE:
                signal(taken)
            add_rows(rows + first, present, terms)


@gluon.jit(do_not_specialize=[*COUNTS, "round_ticks"])
def _backward_kernel(
    grad_q: gl.tensor, sums: gl.tensor, clock: gl.tensor, round_ticks: gl.tensor,
    lse: gl.tensor, delta: gl.tensor, ends: gl.tensor, score_bounds: gl.tensor,
    grad_out: gl.tensor, grad_strides: gl.tuple,
    q: gl.tensor, q_strides: gl.tuple, kv: gl.tensor, kv_strides: gl.tuple,
    indices: gl.tensor, token_stride: gl.tensor, group_stride: gl.tensor,
    key_tokens: gl.tensor, groups: gl.tensor, group_heads: gl.tensor, scale: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = q.dtype.element_ty
    token, group, first_head, heads = locate(gl.num_programs(0) - 1 - gl.program_id(0), groups, group_heads)
    wide = gl.allocate_shared_memory(dtype, [3, TILE, VALUES], OPERAND)
    narrow = gl.allocate_shared_memory(dtype, [4, TILE, TAIL], OPERAND)
    both = new_barriers(2, 1)
    buffers, barriers = (wide, narrow), (both.index(0), both.index(1))  # posted by the query side, taken by the other
    head = gl.arange(0, TILE, gl.SliceLayout(1, copy_layout(8)))
    query_rows = q + token * q_strides[0] + (first_head + head) * q_strides[1]
    copy_with_tail(wide.index(QUERIES), narrow.index(QUERIES), query_rows, head < heads, DIM)
    copy_rows(
        wide.index(UPSTREAM), grad_out + token * grad_strides[0] + (first_head + head) * grad_strides[1], head < heads
    )

    end = gl.load(ends + token * groups + group)
    if score_bounds is None:
        lift: gl.constexpr = None
    else:
        lift = lift_for(gl.load(score_bounds + token * groups + group))
    first_tile = join(clock, round_ticks, gl.cdiv(end, TILE))
    barrier()  # it comes through scratch memory, which `warp_specialize` reuses without waiting for the readers
    id_source = (indices + token * token_stride + group * group_stride, end, key_tokens, first_tile)
    place = token * groups * group_heads + first_head
    sums += group * DIM
    gl.warp_specialize(
        [
            (
                _query_side,
                (
                    id_source, kv + group * kv_strides[1], kv_strides[0], buffers, barriers,
                    sums, groups * DIM, (clock, round_ticks, group, groups),
                    grad_q + place * DIM, lse + place, delta + place, heads, scale, lift, DIM,
                ),
            ),
            (_key_side, (id_source, buffers, barriers, sums, groups * DIM, scale, lift, DIM)),
        ],
        [4],
        [72],
    )  # fmt: skip


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of q and kv, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    (delta, _, score_bounds), (sums, _) = prepare(problem, out, grad_out, grad_lse)
    q, kv, indices, grad_out = aligned(problem.q), aligned(problem.kv), problem.indices, aligned(grad_out)
    grad_q, sweep, lse = q.new_empty(q.shape), new_sweep(kv), lse.contiguous()
    for rows in token_chunks(problem, SORTED_BYTES // max(4 * indices.shape[1:].numel(), 1)):
        ordered, ends = hopper_ids.in_order(indices[rows], len(kv))
        chunk = problem._replace(q=q[rows], kv=kv, indices=ordered)
        launch_on(
            _backward_kernel, task_count(chunk), chunk,
            grad_q[rows], sums, *sweep, lse[rows], delta[rows], ends,
            None if score_bounds is None else score_bounds[rows], grad_out[rows], grad_out.stride()[:2], warps=8,
        )  # fmt: skip
        del ordered, chunk
    return grad_q, finish(sums, kv.dtype), delta
