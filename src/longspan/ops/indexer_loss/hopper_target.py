"""The sparse stage's target on Hopper. See docs/hopper.md.

A program takes one row. Its heads stay in registers, 64 to a warpgroup, so that only keys pass through L2 and shared
memory. A tile of keys is held in *parts* of 64 features, and a *run* of parts is refilled as soon as it is multiplied.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from longspan.device.hopper import OPERAND, aligned, barrier, copy_layout, copy_rows
from longspan.device.launch import ceil_div, launch
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.softmax import base2_lse
from longspan.device.storage import Strided, heads_of_token, strided, tokens_of_head
from longspan.device.tiles import Rows, row_addresses
from longspan.device.visits import IdList, ids_at, names_a_key
from longspan.ops.indexer_loss.problem import Problem, Results
from longspan.ops.indexer_loss.triton_sparse import compare_with_target
from longspan.ops.indexer_loss.triton_target import bands, with_lse
from longspan.ops.indexer_loss.triton_tasks import COUNTS, id_rows, row_ids

PART = gl.constexpr(64)
RUN, RUNS = gl.constexpr(3), gl.constexpr(3)  # parts in a run, and runs in a tile
SCAN = gl.constexpr(2048)  # ids that `end_of` reads at a time


@gluon.jit
def end_of(listed: IdList) -> gl.tensor:
    """One past the last slot that names a key."""
    lane = gl.arange(0, SCAN, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    ends = lane * 0
    for first in range(0, listed.end, SCAN):
        ends = gl.where(names_a_key(listed, ids_at(listed, first + lane)), first + 1 + lane, ends)
    return gl.max(ends, 0)


@gluon.jit
def _new_parts(dtype: gl.constexpr, ROWS: gl.constexpr, PARTS: gl.constexpr) -> gl.tuple:
    parts = ()
    for _ in gl.static_range(PARTS):
        parts = parts + (gl.allocate_shared_memory(dtype, [ROWS, PART], OPERAND),)  # type: ignore[assignment]
    return parts


@gluon.jit
def _copy_run(parts: gl.tuple, rows: gl.tensor, present: gl.tensor, NUMBER: gl.constexpr, DIM: gl.constexpr) -> None:
    """One group of copies. It is empty if the parts end before this run."""
    for index in gl.static_range(NUMBER * RUN, min(NUMBER * RUN + RUN, len(parts))):
        copy_rows(parts[index], rows + index * PART, present, DIM - index * PART)
    async_copy.commit_group()


@gluon.jit(do_not_specialize=[*COUNTS, "heads"])
def _target_kernel(
    q: Strided, kv: Strided, scale: gl.tensor, indices: Rows, slots: gl.tensor, keys: gl.tensor, heads: gl.tensor,
    lse: gl.tensor, target: gl.tensor, target_stride: gl.tensor, DIM: gl.constexpr,
) -> None:  # fmt: skip
    TILE: gl.constexpr = 16 * gl.num_warps()  # heads, and keys
    PARTS: gl.constexpr = (DIM + PART - 1) // PART
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, TILE, 16])
    lane = gl.arange(0, TILE, gl.SliceLayout(1, copy_layout(gl.num_warps())))
    column = gl.arange(0, TILE, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    head = gl.arange(0, TILE, gl.SliceLayout(1, layout))
    parts = _new_parts(q.base.dtype.element_ty, TILE, PARTS)

    # The heads pass through the keys' room.
    row = (gl.num_programs(0) - 1 - gl.program_id(0)).to(gl.int64)
    for run in gl.static_range(RUNS):
        _copy_run(parts, row_addresses(heads_of_token(q, row, 0), lane), lane < heads, run, DIM)
    listed = row_ids(indices, row, slots, keys)
    ids, shift = ids_at(listed, lane), base2_lse(gl.load(lse + row * heads + head, head < heads, INFINITY))
    end = end_of(listed)
    async_copy.wait_group(0)
    barrier()
    query = [part.load(gl.DotOperandLayout(0, layout, 2)) for part in parts]
    barrier()

    rows, present = row_addresses(tokens_of_head(kv, 0), ids), names_a_key(listed, ids)
    for run in gl.static_range(RUNS - 1):
        _copy_run(parts, rows, present, run, DIM)
    for first in range(0, end, TILE):
        ids = ids_at(listed, first + TILE + lane)
        named = names_a_key(listed, ids_at(listed, first + column))
        dots = gl.zeros([TILE, TILE], gl.float32, layout)
        for run in gl.static_range(RUNS):
            async_copy.wait_group(RUNS - 2)
            fence_async_shared()  # the copies are ordinary stores, and the tensor cores read them
            barrier()  # this run has landed, and every warp has multiplied the one before
            for index in gl.static_range(run * RUN, min(run * RUN + RUN, PARTS)):
                dots = warpgroup_mma(query[index], parts[index].permute((1, 0)), dots, use_acc=index > 0, is_async=True)
            _copy_run(parts, rows, present, (run + RUNS - 1) % RUNS, DIM)  # into the room of the run before
            if run * RUN < PARTS:
                dots = warpgroup_mma_wait(0, [dots])
            if run == 0:  # that was this tile's last copy
                rows, present = row_addresses(tokens_of_head(kv, 0), ids), names_a_key(listed, ids)
        sums = gl.convert_layout(gl.sum(gl.exp2(dots * (scale * LOG2_E) - shift[:, None]), 0), column.type.layout)
        gl.store(target + row * target_stride + first + column, sums, named)
    async_copy.wait_group(0)


def _write_target(problem: Problem, target: Tensor) -> None:
    """Leaves padding's slots as they are."""
    q, kv, indices = problem.q, problem.kv, problem.indices
    assert indices is not None
    rows, heads, dim = q.shape
    launch(
        _target_kernel, rows, q.device,
        strided(q), strided(kv), problem.scale, id_rows(indices), indices.shape[2], len(kv), heads,
        problem.lse, target, target.stride(0), dim, num_warps=4 * ceil_div(heads, 64),
    )  # fmt: skip


def forward(problem: Problem, results: Results) -> None:
    problem = with_lse(problem._replace(q=aligned(problem.q), kv=aligned(problem.kv)), results.lse)
    for band, slots in bands(problem):
        _write_target(band, results.target[:, slots])
    problem.sum_over_ranks(results.target)
    compare_with_target(problem, results)
