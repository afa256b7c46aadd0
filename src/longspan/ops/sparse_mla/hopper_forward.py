"""Sparse MLA forward on Hopper: four warpgroups in a pipeline. See docs/hopper.md.

One gathers key tiles, one scores them and runs the softmax, and two hold half of the output each.
Programs are persistent, so one task's output is stored while the next task's keys are scored.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from longspan.core.sinks import merged_sink
from longspan.device.cache import far_outgrows_cache
from longspan.device.hopper import (
    FLAT,
    OPERAND,
    aligned,
    barrier,
    copies_landed,
    copy_layout,
    copy_rows,
    new_barriers,
    prefetch,
    product_layout,
    signal,
    store_rows,
)
from longspan.device.launch import target_of
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.softmax import advance_softmax, finish_softmax
from longspan.ops.sparse_mla import hopper_ids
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

HALF = gl.constexpr(VALUES // 2)
SLACK = gl.constexpr(4)  # lets the accumulators skip nearly every rescaling
ONE = gl.constexpr(0x3F800000)  # the bits of 1.0, which order as the factors do
ROUNDS = 32  # tasks for each program in one launch, when the keys far outgrow L2


@gluon.jit
def _task(task: gl.tensor, schedule: gl.tuple) -> gl.tuple:
    """`locate`, the end of the task's ids, and its tile count. An empty task takes one tile of padding."""
    _, extents, groups, group_heads = schedule
    token, group, first_head, heads = locate(task, groups, group_heads)
    end = gl.load(extents + 2 * (token * groups + group))
    return token, group, first_head, heads, end, gl.maximum(gl.cdiv(end, TILE), 1)


@gluon.jit
def _gather(
    schedule: gl.tuple, id_source: gl.tuple, kv: gl.tensor, kv_strides: gl.tuple, keys: gl.tuple, DIM: gl.constexpr
) -> None:
    indices, token_stride, group_stride, key_tokens = id_source
    halves, tails, filled, emptied = keys
    layout: gl.constexpr = gl.SliceLayout(1, copy_layout(4))
    step = 0
    for task in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        token, group, _first_head, _heads, end, tiles = _task(task, schedule)
        id_row = indices + token * token_stride + group * group_stride
        ids = load_ids(id_row, 0, end, layout)
        for tile in range(tiles):
            present = names_a_key(ids, key_tokens)
            rows = kv + group * kv_strides[1] + ids.to(gl.int64) * kv_strides[0]
            ids = load_ids(id_row, (tile + 1) * TILE, end, layout)
            for half in gl.static_range(2):
                slot = (step & 1) * 2 + half
                mbarrier.wait(emptied.index(slot), (step >> 1 & 1) ^ 1)
                copy_rows(halves.index(slot), rows + half * HALF, present)
                if half == 0 and DIM > VALUES:
                    copy_rows(tails.index(step & 1), rows + VALUES, present)
                async_copy.mbarrier_arrive(filled.index(slot), increment_count=False)
            step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _fetch_queries(
    task: gl.tensor, schedule: gl.tuple, q: gl.tensor, q_strides: gl.tuple, queries: gl.tuple, DIM: gl.constexpr
) -> None:
    token, _, first_head, heads = locate(task, schedule[2], schedule[3])
    head = gl.arange(0, TILE, gl.SliceLayout(1, copy_layout(4)))
    barrier()  # every warp has finished its products with the previous queries
    rows = q + token * q_strides[0] + (first_head + head) * q_strides[1]
    copy_with_tail(queries[0], queries[1], rows, (head < heads) & (task < schedule[0]), DIM)


@gluon.jit
def _prefetch_task(task: gl.tensor, schedule: gl.tuple, q: gl.tensor, q_strides: gl.tuple, DIM: gl.constexpr) -> None:
    """There is no room for the next queries until the last tile is scored, so they wait in L2."""
    token, _, first_head, heads = locate(task, schedule[2], schedule[3])
    lane = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
    rows = q + token * q_strides[0] + (first_head + gl.minimum(lane // 2, heads - 1)) * q_strides[1]
    for first in gl.static_range(0, DIM, 128):
        prefetch(rows + gl.minimum(first + lane % 2 * 64, DIM - 64))


@gluon.jit
def _score(
    schedule: gl.tuple, id_source: gl.tuple, q: gl.tensor, q_strides: gl.tuple, queries: gl.tuple, keys: gl.tuple,
    mailbox: gl.tuple, lse: gl.tensor, sink: gl.tensor, scale: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    indices, token_stride, group_stride, key_tokens = id_source
    halves, tails, filled = keys[0], keys[1], keys[2]
    shared_weights, shared_factors, posted, taken = mailbox
    layout: gl.constexpr = product_layout(TILE)
    by_head: gl.constexpr = gl.SliceLayout(1, layout)
    head = gl.arange(0, TILE, by_head)
    step, message = 0, 0
    _fetch_queries(gl.program_id(0), schedule, q, q_strides, queries, DIM)
    for task in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        token, group, first_head, heads, end, tiles = _task(task, schedule)
        id_row = indices + token * token_stride + group * group_stride
        solid = gl.load(schedule[1] + 2 * (token * schedule[2] + group) + 1)  # slots that need no mask
        running_max = gl.full([TILE], -INFINITY, gl.float32, by_head)
        running_sum = gl.zeros([TILE], gl.float32, by_head)
        copies_landed()
        for tile in range(tiles):
            if tile == tiles - 3:
                _prefetch_task(gl.minimum(task + gl.num_programs(0), schedule[0] - 1), schedule, q, q_strides, DIM)
            scores = gl.zeros([TILE, TILE], gl.float32, layout)
            for half in gl.static_range(2):
                mbarrier.wait(filled.index((step & 1) * 2 + half), step >> 1 & 1)
            fence_async_shared()  # the copies are ordinary stores, and the tensor cores read them
            for half in gl.static_range(2):
                slot = (step & 1) * 2 + half
                query_half, key_half = queries[0].slice(half * HALF, HALF, 1), halves.index(slot).permute((1, 0))
                scores = warpgroup_mma(query_half, key_half, scores, use_acc=half > 0, is_async=True)
                if half == 0 and DIM > VALUES:
                    scores = warpgroup_mma(queries[1], tails.index(step & 1).permute((1, 0)), scores, is_async=True)
            scores = warpgroup_mma_wait(0, [scores])
            if tile == tiles - 1:
                _fetch_queries(task + gl.num_programs(0), schedule, q, q_strides, queries, DIM)

            logits = scores * (scale * LOG2_E)
            if (tile + 1) * TILE > solid:
                ids = load_ids(id_row, tile * TILE, end, gl.SliceLayout(0, layout))
                logits = gl.where(names_a_key(ids, key_tokens)[None, :], logits, -INFINITY)
            weights, rescale, running_max, running_sum = advance_softmax(logits, 1.0, running_max, running_sum, SLACK)
            mbarrier.wait(taken, (message & 1) ^ 1)
            shared_weights.store(weights.to(shared_weights.dtype))
            shared_factors.store(rescale)
            fence_async_shared()  # the tensor cores read the weights
            signal(posted)
            step, message = step + 1, message + 1

        place = token * schedule[2] * schedule[3] + first_head + head
        sink_logit = -INFINITY if sink is None else gl.load(sink + first_head + head, head < heads, 0.0)
        normaliser, row_lse = finish_softmax(running_max, running_sum, sink_logit)
        gl.store(lse + place, row_lse, head < heads)
        mbarrier.wait(taken, (message & 1) ^ 1)
        shared_factors.store(normaliser)
        signal(posted)
        message += 1
    copies_landed()


@gluon.jit
def _accumulate(schedule: gl.tuple, keys: gl.tuple, mailbox: gl.tuple, out: gl.tensor, SIDE: gl.constexpr) -> None:
    halves, emptied = keys[0], keys[3]
    shared_weights, shared_factors, posted, taken = mailbox
    layout: gl.constexpr = product_layout(128)
    step, message = 0, 0
    for task in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        token, _group, first_head, heads, _end, tiles = _task(task, schedule)
        output = gl.zeros([TILE, HALF], gl.float32, layout)
        for _tile in range(tiles):
            mbarrier.wait(posted, message & 1)  # which also says that this step's keys have landed
            factors = shared_factors.load(gl.BlockedLayout([2], [32], [4], [0]))  # all of them in every warp
            if gl.min(factors.to(gl.int32, bitcast=True), 0) != ONE:
                output *= shared_factors.load(gl.SliceLayout(1, layout))[:, None]
            slot = (step & 1) * 2 + SIDE
            # The weights stay in shared memory. In registers ptxas 13 copies them, runs out, and serialises.
            output = warpgroup_mma(shared_weights, halves.index(slot), output)
            signal(emptied.index(slot))
            mbarrier.arrive(taken)
            step, message = step + 1, message + 1

        mbarrier.wait(posted, message & 1)
        output *= shared_factors.load(gl.SliceLayout(1, layout))[:, None]
        signal(taken)
        message += 1
        store_rows(out + (token * schedule[2] * schedule[3] + first_head) * VALUES + SIDE * HALF, VALUES, heads, output)


@gluon.jit(do_not_specialize=COUNTS)
def _forward_kernel(
    out: gl.tensor, lse: gl.tensor, sink: gl.tensor, tasks: gl.tensor, extents: gl.tensor,
    q: gl.tensor, q_strides: gl.tuple, kv: gl.tensor, kv_strides: gl.tuple,
    indices: gl.tensor, token_stride: gl.tensor, group_stride: gl.tensor,
    key_tokens: gl.tensor, groups: gl.tensor, group_heads: gl.tensor, scale: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = q.dtype.element_ty
    queries = (
        gl.allocate_shared_memory(dtype, [TILE, VALUES], OPERAND),
        gl.allocate_shared_memory(dtype, [TILE, TAIL], OPERAND),
    )
    keys = (
        gl.allocate_shared_memory(dtype, [4, TILE, HALF], OPERAND),  # two tiles of two halves
        gl.allocate_shared_memory(dtype, [2, TILE, TAIL], OPERAND),  # each travels with its first half
        new_barriers(4, 128),  # filled: by each gathering thread's copies
        new_barriers(4, 1),  # emptied: by that half's accumulator
    )
    mailbox = (
        gl.allocate_shared_memory(dtype, [TILE, TILE], OPERAND),
        gl.allocate_shared_memory(gl.float32, [TILE], FLAT),
        new_barriers(1, 1).index(0),  # posted: by the scorer
        new_barriers(1, 2).index(0),  # taken: by both accumulators
    )
    schedule = (tasks, extents, groups, group_heads)
    id_source = (indices, token_stride, group_stride, key_tokens)
    gl.warp_specialize(
        [
            (_score, (schedule, id_source, q, q_strides, queries, keys, mailbox, lse, sink, scale, DIM)),
            (_accumulate, (schedule, keys, mailbox, out, gl.constexpr(0))),
            (_accumulate, (schedule, keys, mailbox, out, gl.constexpr(1))),
            (_gather, (schedule, id_source, kv, kv_strides, keys, DIM)),
        ],
        [4, 4, 4],
        [176, 176, 40],
    )


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    kv, processors = aligned(problem.kv), target_of(out.device).processors
    extents, sink = hopper_ids.extents(problem.indices, len(kv)), merged_sink(problem.sink, torch.float32)
    # Programs that start together read the same band of keys together, and each launch undoes their drift.
    size = len(out) * ROUNDS * processors // max(task_count(problem), 1) if far_outgrows_cache(kv) else len(out)
    for rows in token_chunks(problem, size):
        chunk = problem._replace(q=problem.q[rows], kv=kv, indices=problem.indices[rows])
        tasks = task_count(chunk)
        leading = (out[rows], lse[rows], sink, tasks, extents[rows])
        launch_on(_forward_kernel, min(tasks, processors), chunk, *leading, warps=4)
