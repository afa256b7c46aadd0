"""Sparse MLA backward on Hopper: one program per task, in two roles. See docs/hopper.md.

The atomic adds into kv's gradient are the bottleneck, so one warpgroup does nothing but form and add
those terms, while two others prepare its next tile and accumulate q's gradient. The order of
the adds varies, so deterministic calls add integers.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from longspan.device.hopper import (
    OPERAND,
    aligned,
    barrier,
    copies_landed,
    copy_layout,
    copy_rows,
    opaque_zero,
    product_layout,
    store_product,
)
from longspan.device.hopper_ring import Ring, acquire_empty, acquire_filled, new_barriers, publish, release
from longspan.device.hopper_sums import LINES, WIDE_LINES, add_rows, finish_sums
from longspan.device.launch import target_of
from longspan.device.lift import lift_for
from longspan.device.maths import INFINITY, LOG2_E, inverse_of_power
from longspan.device.scatter import NAN_BITS
from longspan.device.softmax import base2_lse
from longspan.device.storage import Strided, heads_of_token, strided, tokens_of_head
from longspan.device.tiles import Rows, row_addresses
from longspan.device.visits import IdList, ids_at, names_a_key
from longspan.ops.sparse_mla import hopper_ids
from longspan.ops.sparse_mla.hopper_sweep import (
    Sweep,
    average_tile,
    cold_ids,
    new_sweep,
    prefetch_sums,
    stamp,
)
from longspan.ops.sparse_mla.hopper_tasks import (
    TAIL,
    TILE,
    copy_with_tail,
    launch_on,
    locate_heads,
    spread_ids,
    task_count,
    tile_ids,
    token_chunks,
    values_in,
)
from longspan.ops.sparse_mla.problem import Problem
from longspan.ops.sparse_mla.triton_backward import Statistics, start_backward
from longspan.ops.sparse_mla.triton_tasks import COUNTS, Indices, Operands, ids_of_row

ROUNDS = 32  # tasks for each processor in one deterministic launch
SORTED_BYTES = 128 * 2**20  # for one chunk of queries' ids
EARLY = gl.constexpr(128)  # features whose sums are prefetched before the key side is ready for the tile


class Work(NamedTuple):
    """What both roles know of the task."""

    listed: IdList
    first_tile: gl.tensor  # the walk through the ids starts here, and wraps around
    sums: Rows  # of the group's keys
    scale: gl.tensor
    lift: gl.tensor  # of the scores' gradient; None if it needs none


class Heads(NamedTuple):
    """Addresses of the task's first head, and how many heads it has."""

    grad_q: gl.tensor
    lse: gl.tensor
    delta: gl.tensor
    head_count: gl.tensor


class Buffers(NamedTuple):
    """Each is an array of one tile, so that it can be indexed by `opaque_zero`. Only the query side writes them."""

    queries: gl.shared_memory_descriptor
    keys: gl.shared_memory_descriptor
    upstream: gl.shared_memory_descriptor  # `grad_out`
    query_tail: gl.shared_memory_descriptor
    key_tail: gl.shared_memory_descriptor


class Handover(NamedTuple):
    """The one stage of the ring from the query side to the key side. Both are [heads, keys]."""

    weights: gl.shared_memory_descriptor
    grad_scores: gl.shared_memory_descriptor  # times `lift` if there is one, and otherwise times `scale`


@gluon.jit
def _query_side(
    work: Work, kv: Rows, buffers: Buffers, ring: Ring, sweep: Sweep, own: Heads, DIM: gl.constexpr
) -> None:
    """Two warpgroups, which divide every product by columns."""
    VALUES: gl.constexpr = values_in(DIM)
    listed, first_tile, sums, scale, lift = work
    layout: gl.constexpr = product_layout(TILE // 2, 2)
    by_row: gl.constexpr = gl.SliceLayout(1, copy_layout(8))

    head = gl.arange(0, TILE, gl.SliceLayout(1, layout))
    lse2 = base2_lse(gl.load(own.lse + head, head < own.head_count, -INFINITY))
    delta = gl.load(own.delta + head, head < own.head_count, 0.0)
    gradient = gl.zeros([TILE, VALUES], gl.float32, product_layout(VALUES // 2, 2))
    tail_gradient = gl.zeros([TILE, TAIL], gl.float32, layout)
    ids = tile_ids(listed, first_tile, by_row)
    tiles = gl.cdiv(listed.end, TILE)
    for step in range(tiles):
        zero = opaque_zero(step)
        queries, keys, upstream = buffers.queries.index(zero), buffers.keys.index(zero), buffers.upstream.index(zero)
        query_tail, key_tail = buffers.query_tail.index(zero), buffers.key_tail.index(zero)
        shared_weights, shared_grads = ring.buffers.weights.index(zero), ring.buffers.grad_scores.index(zero)

        # Gather the tile's keys. Meanwhile stamp them, and read the next tile's ids.
        copy_with_tail(keys, key_tail, row_addresses(kv, ids), names_a_key(listed, ids), DIM)
        used = spread_ids(listed, (first_tile + step) % tiles)
        ids = tile_ids(listed, (first_tile + step + 1) % tiles, by_row)
        times = stamp(sweep, listed, used)
        copies_landed()

        # Form the weights and the scores' gradient. Each product with the keys takes its own `opaque_zero`: matrix
        # descriptors that two products shared would stay in registers, and spill.
        zeros = gl.zeros([TILE, TILE], gl.float32, layout)
        scores = warpgroup_mma(queries, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
        if DIM > VALUES:
            scores = warpgroup_mma(query_tail, key_tail.permute((1, 0)), scores, is_async=True)
        keys = buffers.keys.index(opaque_zero(step + 1))
        grad_weights = warpgroup_mma(upstream, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
        scores, grad_weights = warpgroup_mma_wait(0, [scores, grad_weights])
        # Padding needs no mask. Its keys are zeros, so it adds nothing to q's gradient as long as its weights are
        # finite, and capping them at 1 sees to that.
        exponent = scores * (scale * LOG2_E) - lse2[:, None]
        weights = gl.exp2(gl.where(exponent > 0, 0.0, exponent))
        grad_scores = weights * (grad_weights - delta[:, None]) * (scale if lift is None else lift)

        # Hand both to the key side, and prefetch the sums that it is about to add to.
        cold = cold_ids(sweep, listed, used, times)
        prefetch_sums(sums, cold, 0, EARLY)
        stage = acquire_empty(ring, step)
        shared_weights.store(weights.to(keys.dtype))
        shared_grads.store(grad_scores.to(keys.dtype))
        fence_async_shared()
        publish(ring, stage)  # this also joins the two warpgroups, so each may read the other's half below
        prefetch_sums(sums, cold, EARLY, DIM)

        # Add the tile's part of q's gradient.
        keys = buffers.keys.index(opaque_zero(step + 2))
        product = warpgroup_mma(shared_grads, keys, gradient, is_async=True)
        if DIM > VALUES:
            tail_gradient = warpgroup_mma(shared_grads, key_tail, tail_gradient)
        gradient = warpgroup_mma_wait(0, [product])
        barrier()  # both warpgroups are done with the keys before either copies over them

    copies_landed()  # a row without ids has not yet waited for the copy of its queries
    if lift is not None:
        gradient *= scale / lift
        tail_gradient *= scale / lift
    store_product(own.grad_q, DIM, own.head_count, gradient)
    if DIM > VALUES:
        store_product(own.grad_q + VALUES, DIM, own.head_count, tail_gradient, DIM - VALUES)


@gluon.jit
def _key_terms(
    work: Work, buffers: Buffers, handed: Handover, zero: gl.tensor, FIRST: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tensor:
    """WIDTH features of a tile's gradient."""
    VALUES: gl.constexpr = buffers.queries.shape[2]
    zeros = gl.zeros([TILE, WIDTH], gl.float32, product_layout(WIDTH))
    queries = buffers.queries if FIRST < VALUES else buffers.query_tail
    queries = queries.index(zero).slice(FIRST % VALUES, WIDTH, 1)
    terms = warpgroup_mma(handed.grad_scores.index(zero).permute((1, 0)), queries, zeros, use_acc=False, is_async=True)
    if work.lift is not None:  # take the lift out before the second term, which has none, is added
        terms = warpgroup_mma_wait(0, [terms]) * (work.scale / work.lift)
    if FIRST < VALUES:  # these features are both key and value, so they have a term as each
        upstream = buffers.upstream.index(zero).slice(FIRST, WIDTH, 1)
        terms = warpgroup_mma(handed.weights.index(zero).permute((1, 0)), upstream, terms, is_async=True)
    if FIRST < VALUES or work.lift is None:
        terms = warpgroup_mma_wait(0, [terms])
    return terms


@gluon.jit
def _key_side(work: Work, buffers: Buffers, ring: Ring, DIM: gl.constexpr) -> None:
    """One warpgroup. It forms each tile's gradient TILE features at a time, and adds it to float32 sums."""
    listed, tiles = work.listed, gl.cdiv(work.listed.end, TILE)
    for step in range(tiles):
        ids = tile_ids(listed, (work.first_tile + step) % tiles, gl.SliceLayout(1, LINES))[:, None]
        stage = acquire_filled(ring, step)  # the queries and `grad_out` have landed too, by the query side's wait
        zero, rows, present = opaque_zero(step), row_addresses(work.sums, ids), names_a_key(listed, ids)
        for first in gl.static_range(0, DIM, TILE):
            terms = _key_terms(work, buffers, ring.buffers, zero, first, TILE)
            if first + TILE >= DIM:
                release(ring, stage)
            add_rows(rows + first, present, terms, DIM - first)


@gluon.jit
def _repeatable_key_side(work: Work, steps: gl.tensor, buffers: Buffers, ring: Ring, DIM: gl.constexpr) -> None:
    """The same for sums in fixed point, whose terms take twice the registers and four times the atomics."""
    WIDTH: gl.constexpr = TILE // 2
    listed = work.listed
    for tile in range(gl.cdiv(listed.end, TILE)):
        ids = tile_ids(listed, tile, gl.SliceLayout(1, WIDE_LINES))[:, None]
        full = names_a_key(listed, ids_at(listed, tile * TILE + TILE - 1))  # a tile's padding comes last
        keys = tile_ids(listed, tile, gl.SliceLayout(1, product_layout(WIDTH)))
        units = inverse_of_power(gl.load(steps + keys, names_a_key(listed, keys), 0))
        stage = acquire_filled(ring, tile)
        rows, total = row_addresses(work.sums, ids), gl.zeros_like(units)
        for first in gl.static_range(0, DIM, WIDTH):
            terms = _key_terms(work, buffers, ring.buffers, opaque_zero(tile + first), first, WIDTH) * units[:, None]
            if first == DIM - WIDTH:
                release(ring, stage)
            total += gl.sum(terms, 1)
            if full:  # masked atomics cost a branch each
                add_rows(rows + first, None, terms)
            else:
                add_rows(rows + first, names_a_key(listed, ids), terms)
        # Integers cannot hold a term that is not finite, so the key's step does.
        spoiled = names_a_key(listed, keys) & ~(gl.abs(total) < INFINITY)
        gl.atomic_max(steps + keys, gl.full_like(keys, NAN_BITS), spoiled, sem="relaxed")


@gluon.jit(do_not_specialize=[*COUNTS, "round_ticks"])
def _backward_kernel(
    grad_q: gl.tensor, sums: gl.tensor, steps: gl.tensor, clock: gl.tensor, round_ticks: gl.tensor,
    lse: gl.tensor, statistics: Statistics, grad_out: Strided,
    operands: Operands, id_base: gl.tensor, token_stride: gl.tensor, group_stride: gl.tensor,
    key_tokens: gl.tensor, groups: gl.tensor, group_heads: gl.tensor, scale: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = operands.q.base.dtype.element_ty
    VALUES: gl.constexpr = values_in(DIM)
    token, group, first_head, heads = locate_heads(gl.num_programs(0) - 1 - gl.program_id(0), groups, group_heads)
    buffers = Buffers(
        queries=gl.allocate_shared_memory(dtype, [1, TILE, VALUES], OPERAND),
        keys=gl.allocate_shared_memory(dtype, [1, TILE, VALUES], OPERAND),
        upstream=gl.allocate_shared_memory(dtype, [1, TILE, VALUES], OPERAND),
        query_tail=gl.allocate_shared_memory(dtype, [1, TILE, TAIL], OPERAND),
        key_tail=gl.allocate_shared_memory(dtype, [1, TILE, TAIL], OPERAND),
    )
    ring = Ring(
        buffers=Handover(
            weights=gl.allocate_shared_memory(dtype, [1, TILE, TILE], OPERAND),
            grad_scores=gl.allocate_shared_memory(dtype, [1, TILE, TILE], OPERAND),
        ),
        filled=new_barriers(1, 1),  # by the query side
        emptied=new_barriers(1, 1),  # by the key side
    )
    head = gl.arange(0, TILE, gl.SliceLayout(1, copy_layout(8)))
    query_rows = row_addresses(heads_of_token(operands.q, token, 0), first_head + head)
    copy_with_tail(buffers.queries.index(0), buffers.query_tail.index(0), query_rows, head < heads, DIM)
    grad_rows = row_addresses(heads_of_token(grad_out, token, 0), first_head + head)
    copy_rows(buffers.upstream.index(0), grad_rows, head < heads)

    end = gl.load(statistics.ends + token * groups + group)
    bounds = statistics.score_bounds
    lift = None if bounds is None else lift_for(gl.load(bounds + token * groups + group))
    sweep = Sweep(clock, round_ticks, group, groups)
    if steps is None:
        first_tile = average_tile(sweep, gl.cdiv(end, TILE))
        barrier()  # that value reaches the threads through scratch memory, which `warp_specialize` will overwrite
    else:  # the order of the tiles is that of the sum in q's gradient
        first_tile = gl.to_tensor(0)
        steps += group * key_tokens
    listed = ids_of_row(Indices(id_base, token_stride, group_stride, 1, end, key_tokens), token, group)
    place = token * groups * group_heads + first_head
    work = Work(listed, first_tile, Rows(sums + group * DIM, groups * DIM, 1), scale, lift)
    own = Heads(grad_q + place * DIM, lse + place, statistics.delta + place, heads)
    kv = tokens_of_head(operands.kv, group)
    # After the roles come the key side's warps and registers.
    if steps is None:
        gl.warp_specialize(
            [(_query_side, (work, kv, buffers, ring, sweep, own, DIM)), (_key_side, (work, buffers, ring, DIM))],
            [4],
            [72],
        )
    else:
        gl.warp_specialize(
            [
                (_query_side, (work, kv, buffers, ring, sweep, own, DIM)),
                (_repeatable_key_side, (work, steps, buffers, ring, DIM)),
            ],
            [4],
            [88],
        )


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of q and kv, and each row's `delta = sum(out * grad_out) - grad_lse`."""
    (delta, _, score_bounds), (sums, steps) = start_backward(problem, out, grad_out, grad_lse)
    q, kv, indices, grad_out = aligned(problem.q), aligned(problem.kv), problem.indices, aligned(grad_out)
    grad_q, sweep, lse = q.new_empty(q.shape), new_sweep(kv), lse.contiguous()
    size = SORTED_BYTES // max(4 * indices.shape[1:].numel(), 1)
    if steps is not None:  # these programs cannot join the sweep where it is, so each launch lines them up again
        size = min(size, len(q) * ROUNDS * target_of(q.device).processors // max(task_count(problem), 1))
    for rows in token_chunks(problem, size):
        ordered, ends = hopper_ids.in_order(indices[rows], len(kv))
        chunk = problem._replace(q=q[rows], kv=kv, indices=ordered)
        statistics = Statistics(delta[rows], ends, None if score_bounds is None else score_bounds[rows])
        launch_on(
            _backward_kernel, task_count(chunk), chunk,
            grad_q[rows], sums, steps, *sweep, lse[rows], statistics, strided(grad_out[rows]), warps=8,
        )  # fmt: skip
        del ordered, chunk  # before the next chunk's ids are allocated
    steps = None if steps is None else steps.T.contiguous()
    return grad_q, finish_sums(sums.view(1, -1, sums.shape[2]), kv, steps=steps), delta
