"""Sparse MLA forward on Hopper: four warpgroups in a pipeline. See docs/hopper.md.

One gathers key tiles, one scores them and runs the softmax, and two hold half of the output each.
Programs are persistent, so one task's output is stored while the next task's keys are scored.
With too few queries to fill the GPU, each query's ids are split among several tasks, and a second kernel merges them.
"""

from typing import NamedTuple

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

from longspan.core.sinks import merged_sink
from longspan.device.cache import far_outgrows_cache
from longspan.device.folds import thread_sums, total_of_threads
from longspan.device.hopper import (
    FLAT,
    OPERAND,
    advance_sums,
    aligned,
    await_other_warpgroup,
    barrier,
    copies_landed,
    copy_layout,
    prefetch,
    product_layout,
    signal_other_warpgroup,
    store_product,
)
from longspan.device.hopper_ring import Ring, acquire_empty, acquire_filled, new_barriers, publish, release, stage_of
from longspan.device.launch import ceil_div, target_of
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.merge import merge_splits
from longspan.device.softmax import finish_softmax, softmax_weights
from longspan.device.storage import Strided, heads_of_token, tokens_of_head
from longspan.device.tiles import row_addresses
from longspan.device.visits import IdList, cut_at, names_a_key
from longspan.ops.sparse_mla import hopper_ids
from longspan.ops.sparse_mla.hopper_gather import KeyBuffers, copy_tiles, dequantise_tiles
from longspan.ops.sparse_mla.hopper_tasks import (
    TAIL,
    TILE,
    Task,
    copy_with_tail,
    launch_on,
    locate_heads,
    task_count,
    tile_ids,
    token_chunks,
    values_in,
)
from longspan.ops.sparse_mla.problem import Problem
from longspan.ops.sparse_mla.triton_tasks import COUNTS, Indices, Operands, ids_of_row

SLACK = gl.constexpr(4)  # how far the running maximum may lag, in base 2; the accumulators then rarely rescale
ONE = gl.constexpr(0x3F800000)  # the bits of 1.0. Factors lie in 0..1, where floats order as their bits do
MOST_SPLITS = 16
ROUNDS = 32  # tasks for each program in one launch, when the keys far outgrow L2


class Workload(NamedTuple):
    """Program `p` takes tasks `p`, `p + programs`, and so on. Every role works that out for itself."""

    tasks: gl.tensor
    extents: gl.tensor  # from `hopper_ids.extents`; None if the ids are split
    splits: gl.tensor  # None if they are not
    share: gl.tensor  # slots in a split
    groups: gl.tensor
    group_heads: gl.tensor


class Opened(NamedTuple):
    """A task, with what its roles need to know."""

    task: Task
    listed: IdList
    tiles: gl.tensor  # a task without ids takes one tile of padding
    solid: gl.tensor  # slots that need no mask
    place: gl.tensor  # of its first head's result
    head_step: gl.tensor  # between the places of neighbouring heads


class QueryBuffers(NamedTuple):
    """One task's queries. Only the scorer uses them, so they need no ring."""

    front: gl.shared_memory_descriptor
    tail: gl.shared_memory_descriptor


class WeightBuffers(NamedTuple):
    """One stage. It is filled for every tile, and once more at a task's end with only the normaliser as its factors."""

    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor  # for each head, what to multiply the output so far by


@gluon.jit
def _heads_of(workload: Workload, number: gl.tensor) -> Task:
    unsplit = number if workload.splits is None else number // workload.splits
    return locate_heads(unsplit, workload.groups, workload.group_heads)


@gluon.jit
def _open_task(workload: Workload, indices: Indices, number: gl.tensor) -> Opened:
    task = _heads_of(workload, number)
    listed = ids_of_row(indices, task.token, task.group)
    place = task.token * workload.groups * workload.group_heads + task.first_head
    if workload.splits is None:
        extents = workload.extents + 2 * (task.token * workload.groups + task.group)
        listed, solid, head_step = cut_at(listed, gl.load(extents)), gl.load(extents + 1), 1
    else:
        split, solid, head_step = number % workload.splits, 0, workload.splits
        first, place = split * workload.share, place * workload.splits + split
        listed = IdList(listed.base + first, 1, gl.minimum(listed.end - first, workload.share), listed.key_tokens)
    return Opened(task, listed, gl.maximum(gl.cdiv(listed.end, TILE), 1), solid, place, head_step)


@gluon.jit
def _gather_keys(workload: Workload, indices: Indices, kv: Strided, key_ring: Ring, DIM: gl.constexpr) -> None:
    """The gatherer."""
    step = 0
    for number in range(gl.program_id(0), workload.tasks, gl.num_programs(0)):
        task, listed, tiles, _solid, _place, _head_step = _open_task(workload, indices, number)
        if kv.base.dtype.element_ty == gl.uint8:
            step = dequantise_tiles(tokens_of_head(kv, task.group), listed, tiles, key_ring, step)
        else:
            step = copy_tiles(tokens_of_head(kv, task.group), listed, tiles, key_ring, step, DIM)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _copy_queries(workload: Workload, number: gl.tensor, q: Strided, queries: QueryBuffers, DIM: gl.constexpr) -> None:
    """Start copying a task's queries. Past the last task, nothing is read."""
    task = _heads_of(workload, number)
    head = gl.arange(0, TILE, gl.SliceLayout(1, copy_layout(4)))
    barrier()  # every warp has finished its products with the previous queries
    rows = row_addresses(heads_of_token(q, task.token, 0), task.first_head + head)
    copy_with_tail(queries.front, queries.tail, rows, (head < task.heads) & (number < workload.tasks), DIM)


@gluon.jit
def _prefetch_queries(workload: Workload, number: gl.tensor, q: Strided, DIM: gl.constexpr) -> None:
    """Bring a task's queries into L2. Shared memory has no room for them until the task before is scored."""
    task = _heads_of(workload, number)
    # Two threads for a head. Each asks for 128 bytes.
    lane = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
    rows = row_addresses(heads_of_token(q, task.token, 0), task.first_head + gl.minimum(lane // 2, task.heads - 1))
    for first in gl.static_range(0, DIM, 128):
        prefetch(rows + gl.minimum(first + lane % 2 * 64, DIM - 64))


@gluon.jit
def _score_keys(
    workload: Workload, indices: Indices, q: Strided, queries: QueryBuffers, key_ring: Ring, weight_ring: Ring,
    lse: gl.tensor, sink: gl.tensor, scale: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    """The scorer. It turns each tile of keys into weights for the accumulators, and writes `lse`."""
    HALF: gl.constexpr = values_in(DIM) // 2
    halves, tails = key_ring.buffers
    shared_weights, shared_factors = weight_ring.buffers
    layout: gl.constexpr = product_layout(TILE)
    by_head: gl.constexpr = gl.SliceLayout(1, layout)
    head = gl.arange(0, TILE, by_head)
    step, message = 0, 0  # tiles taken, and turns of the weights' ring
    _copy_queries(workload, gl.program_id(0), q, queries, DIM)
    for number in range(gl.program_id(0), workload.tasks, gl.num_programs(0)):
        task, listed, tiles, solid, place, head_step = _open_task(workload, indices, number)
        running_max = gl.full([TILE], -INFINITY, gl.float32, by_head)
        running_sum = thread_sums(gl.zeros([TILE, TILE], gl.float32, layout))
        copies_landed()
        for tile in range(tiles):
            if tile == tiles - 3:
                _prefetch_queries(workload, gl.minimum(number + gl.num_programs(0), workload.tasks - 1), q, DIM)

            # Multiply the queries by each half of the keys as it lands, and by their tails.
            scores = gl.zeros([TILE, TILE], gl.float32, layout)
            stages = stage_of(key_ring, step, 0, PARTS=2), stage_of(key_ring, step, 1, PARTS=2)
            for half in gl.static_range(2):
                acquire_filled(key_ring, step, half, PARTS=2)
                fence_async_shared()  # the copies are ordinary stores, and the tensor cores read them
                query_half = queries.front.slice(half * HALF, HALF, 1)
                key_half = halves.index(stages[half]).permute((1, 0))
                scores = warpgroup_mma(query_half, key_half, scores, use_acc=half > 0, is_async=True)
                if half == 0 and DIM > 2 * HALF:
                    key_tail = tails.index(stages[0] >> 1).permute((1, 0))
                    scores = warpgroup_mma(queries.tail, key_tail, scores, is_async=True)
            scores = warpgroup_mma_wait(0, [scores])

            # Mask the padding, take a step of the softmax, and hand the weights on.
            logits = scores * (scale * LOG2_E)
            if (tile + 1) * TILE > solid:
                ids = tile_ids(listed, tile, gl.SliceLayout(0, layout))
                logits = gl.where(names_a_key(listed, ids)[None, :], logits, -INFINITY)
            weights, rescale, running_max = softmax_weights(logits, gl.max(logits, 1), 1.0, running_max, SLACK)
            stage = acquire_empty(weight_ring, message)
            shared_weights.store(weights.to(shared_weights.dtype))
            shared_factors.store(rescale)
            fence_async_shared()  # the tensor cores read the weights
            publish(weight_ring, stage)
            running_sum = advance_sums(running_sum, rescale, weights)
            step, message = step + 1, message + 1

        _copy_queries(workload, number + gl.num_programs(0), q, queries, DIM)
        total = gl.convert_layout(total_of_threads(running_sum), by_head)
        sink_logit = -INFINITY if sink is None else gl.load(sink + task.first_head + head, head < task.heads, 0.0)
        normaliser, row_lse = finish_softmax(running_max, total, sink_logit)
        gl.store(lse + place + head * head_step, row_lse, head < task.heads)
        stage = acquire_empty(weight_ring, message)
        shared_factors.store(normaliser)
        publish(weight_ring, stage)
        message += 1
    copies_landed()


@gluon.jit
def _mix_values(
    workload: Workload, indices: Indices, key_ring: Ring, weight_ring: Ring, out: gl.tensor, SIDE: gl.constexpr
) -> None:
    """An accumulator. It sums the weighted values for the SIDE-th half of the output's features, and stores them."""
    HALF: gl.constexpr = key_ring.buffers.halves.shape[2]
    VALUES: gl.constexpr = 2 * HALF
    shared_weights, shared_factors = weight_ring.buffers
    layout: gl.constexpr = product_layout(128)
    step, message = 0, 0
    for number in range(gl.program_id(0), workload.tasks, gl.num_programs(0)):
        task, _listed, tiles, _solid, place, head_step = _open_task(workload, indices, number)
        output = gl.zeros([TILE, HALF], gl.float32, layout)
        for _tile in range(tiles):
            stage = acquire_filled(weight_ring, message)
            factors = shared_factors.load(gl.BlockedLayout([2], [32], [4], [0]))  # every warp reads all 64
            if gl.min(factors.to(gl.int32, bitcast=True), 0) != ONE:
                output *= shared_factors.load(gl.SliceLayout(1, layout))[:, None]
            key_stage = stage_of(key_ring, step, SIDE, PARTS=2)  # no wait: the scorer has waited for these keys
            if SIDE == 1:  # the first half is gathered first, so it should be free first
                await_other_warpgroup()
            # The product reads the weights from shared memory. Given them in registers, ptxas 13 makes a copy, runs
            # out of registers, and then waits after every product.
            mixing = warpgroup_mma(shared_weights, key_ring.buffers.halves.index(key_stage), output, is_async=True)
            if SIDE == 0:
                signal_other_warpgroup()
            output = warpgroup_mma_wait(0, [mixing])
            release(key_ring, key_stage)
            release(weight_ring, stage, JOINED=True)
            step, message = step + 1, message + 1

        stage = acquire_filled(weight_ring, message)
        output *= shared_factors.load(gl.SliceLayout(1, layout))[:, None]  # the normaliser
        release(weight_ring, stage)
        message += 1
        store_product(out + place * VALUES + SIDE * HALF, head_step * VALUES, task.heads, output)


@gluon.jit(do_not_specialize=[*COUNTS, "tasks", "splits", "share"])
def _forward_kernel(
    out: gl.tensor, lse: gl.tensor, sink: gl.tensor, tasks: gl.tensor,
    extents: gl.tensor, splits: gl.tensor, share: gl.tensor, slots: gl.tensor,
    operands: Operands, id_base: gl.tensor, token_stride: gl.tensor, group_stride: gl.tensor,
    key_tokens: gl.tensor, groups: gl.tensor, group_heads: gl.tensor, scale: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = operands.q.base.dtype.element_ty
    VALUES: gl.constexpr = values_in(DIM)
    TILES: gl.constexpr = 1024 // VALUES  # of keys, that fit shared memory
    QUANTISED: gl.constexpr = operands.kv.base.dtype.element_ty == gl.uint8
    queries = QueryBuffers(
        front=gl.allocate_shared_memory(dtype, [TILE, VALUES], OPERAND),
        tail=gl.allocate_shared_memory(dtype, [TILE, TAIL], OPERAND),
    )
    key_ring = Ring(
        buffers=KeyBuffers(
            halves=gl.allocate_shared_memory(dtype, [2 * TILES, TILE, VALUES // 2], OPERAND),
            tails=gl.allocate_shared_memory(dtype, [TILES, TILE, TAIL], OPERAND),
        ),
        filled=new_barriers(2 * TILES, 1 if QUANTISED else 128),  # by the gatherer, or by each of its threads' copies
        emptied=new_barriers(2 * TILES, 1),  # by that half's accumulator
    )
    weight_ring = Ring(
        buffers=WeightBuffers(
            weights=gl.allocate_shared_memory(dtype, [TILE, TILE], OPERAND),
            factors=gl.allocate_shared_memory(gl.float32, [TILE], FLAT),
        ),
        filled=new_barriers(1, 1),  # by the scorer
        emptied=new_barriers(1, 2),  # by both accumulators
    )
    workload = Workload(tasks, extents, splits, share, groups, group_heads)
    indices = Indices(id_base, token_stride, group_stride, 1, slots, key_tokens)
    gl.warp_specialize(
        [
            (_score_keys, (workload, indices, operands.q, queries, key_ring, weight_ring, lse, sink, scale, DIM)),
            (_mix_values, (workload, indices, key_ring, weight_ring, out, gl.constexpr(0))),
            (_mix_values, (workload, indices, key_ring, weight_ring, out, gl.constexpr(1))),
            (_gather_keys, (workload, indices, operands.kv, key_ring, DIM)),
        ],
        [4, 4, 4],  # warps of each role after the first
        [168, 168, 80 if QUANTISED else 56],  # their registers
    )


def _forward_in_splits(problem: Problem, out: Tensor, lse: Tensor, sink: Tensor | None, most_splits: int) -> None:
    slots = problem.indices.shape[2]
    share = ceil_div(slots, most_splits * TILE.value) * TILE.value
    (tokens, heads, value_dim), splits = out.shape, ceil_div(slots, share)
    partial_out, partial_lse = lse.new_empty(tokens, heads, splits, value_dim), lse.new_empty(tokens, heads, splits)
    tasks = task_count(problem) * splits
    launch_on(
        _forward_kernel, tasks, problem, partial_out, partial_lse, None, tasks, None, splits, share, slots, warps=4
    )
    merge_splits(out, lse, sink, partial_out, partial_lse, MOST_SPLITS if splits > 8 else 8)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    processors, sink = target_of(out.device).processors, merged_sink(problem.sink, torch.float32)
    slots = problem.indices.shape[2]
    splits = min(processors // max(task_count(problem), 1), slots // (2 * TILE.value), MOST_SPLITS)
    if splits > 1 and not problem.batch_invariant:
        _forward_in_splits(problem, out, lse, sink, splits)
        return
    kv = aligned(problem.kv)
    extents = hopper_ids.extents(problem.indices, problem.key_tokens)
    # Programs that start together read the same band of keys, and share it in L2. Over time they drift apart, and a
    # new launch lines them up again.
    size = len(out) * ROUNDS * processors // max(task_count(problem), 1) if far_outgrows_cache(kv) else len(out)
    for rows in token_chunks(problem, size):
        chunk = problem._replace(q=problem.q[rows], kv=kv, indices=problem.indices[rows])
        tasks = task_count(chunk)
        own = (out[rows], lse[rows], sink, tasks, extents[rows], None, None, slots)
        launch_on(_forward_kernel, min(tasks, processors), chunk, *own, warps=4)
