"""`triton_teams.py`'s kernel, with its pipeline and layouts spelled out. For teams of four it gives the same bits.

One warpgroup keeps a team's heads in shared memory, while TMA brings its keys through a ring. Teams of one need no
plan: every program reads all the rows' ranges, and takes an equal share of their tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from longspan.device.hopper import barrier, prefetch, tma_load
from longspan.device.hopper_ring import Ring, acquire_filled, new_barriers, stage_of
from longspan.device.maths import INFINITY, relu
from longspan.device.storage import pair_addresses
from longspan.device.tiles import is_paged
from longspan.ops.select import configs
from longspan.ops.select.hopper_score import fetch, lanes, new_tiles
from longspan.ops.select.triton_score import Factors, Operands, key_scales, locate_scales
from longspan.ops.select.triton_tasks import (
    COUNTS,
    GROUP,
    STEP,
    Chunk,
    Ranges,
    Window,
    mark_absent,
    needs_groups,
    window_of,
)
from longspan.ops.select.triton_teams import (
    Task,
    add_in_order,
    by_query,
    next_task,
    own_share,
    query_of,
    share_of,
    weight_of,
)

LONE_ROWS = gl.constexpr(configs.LONE_ROWS)

# [rows, keys] as the product leaves their sums, and the same for groups of keys.
SUMS = gl.constexpr(
    gl.DistributedLinearLayout([[0, 8]], [[1, 0], [2, 0], [0, 1], [0, 2], [0, 4]], [[0, 16], [0, 32]], [], [4, 64])
)
MAXIMA = gl.constexpr(
    gl.DistributedLinearLayout([[0, 1]], [[1, 0], [2, 0], [0, 0], [0, 0], [0, 0]], [[0, 2], [0, 4]], [], [4, 8])
)


@gluon.jit
def _load_heads(
    chunk: Chunk, operands: Operands, leader: gl.tensor, size: gl.tensor, heads: gl.shared_memory_descriptor,
    HEADS: gl.constexpr, TEAM: gl.constexpr,
) -> None:  # fmt: skip
    layout: gl.constexpr = gl.BlockedLayout([1, 128 // heads.dtype.primitive_bitwidth], [4, 8], [4, 1], [1, 0])
    column = gl.arange(0, heads.shape[0], gl.SliceLayout(1, layout))
    row, head, present = query_of(chunk, leader, size, column, HEADS, TEAM)
    feature = gl.arange(0, heads.shape[1], gl.SliceLayout(0, layout))[None, :]
    heads.store(gl.load(pair_addresses(operands.q, row, head)[:, None] + feature, present[:, None], 0.0))
    fence_async_shared()
    barrier()


@gluon.jit
def _prefetch_scales(factors: Factors, key: gl.tensor, keys: gl.tensor) -> None:
    addresses, present = locate_scales(factors, key, keys)
    prefetch(gl.where(present, addresses, factors.k_scale))


@gluon.jit
def _fetch_keys(descriptor: gl.tensor, k: gl.tensor, first_key: gl.tensor, ring: Ring, turn: gl.tensor) -> None:
    """Page -1 is outside the descriptor, and so arrives as zeros."""
    stage = stage_of(ring, turn)
    if is_paged(k):
        place = [gl.load(k.table + (first_key >> k.page_bits)), first_key & ((1 << k.page_bits) - 1), 0]
        tile = ring.buffers.index(stage)
        mbarrier.expect(ring.filled.index(stage), descriptor.block_type.nbytes)
        tma_load(descriptor, place, ring.filled.index(stage), tile.reshape([1, tile.shape[0], tile.shape[1]]))
    else:
        fetch(descriptor, first_key, 0, ring, stage)


@gluon.jit
def _store_scores(scores: gl.tensor, first_key: gl.tensor, window: Window, LIST: gl.constexpr) -> None:
    """A tile of keys is one step, so it lies wholly inside or outside a window."""
    offset = first_key - window.origin
    stored = (offset >= 0) & (offset < window.high)
    column = offset[:, None] + gl.arange(0, 64, gl.SliceLayout(0, SUMS))[None, :]
    scores = gl.maximum(scores, -INFINITY)  # drops NaN
    scores = mark_absent(scores, (column >= window.low[:, None]) & (column < window.high[:, None]))
    gl.store(window.scores[:, None] + column, scores, stored[:, None])

    by_row: gl.constexpr = gl.SliceLayout(1, MAXIMA)
    maxima = gl.convert_layout(gl.max(scores.reshape(4, 64 // GROUP, GROUP), 2), MAXIMA, assert_trivial=True)
    first_group = gl.convert_layout(window.scores + window.room + offset // GROUP, by_row, assert_trivial=True)
    stored = gl.convert_layout(stored & needs_groups(window.low, window.high, LIST), by_row, assert_trivial=True)
    group = gl.arange(0, 64 // GROUP, gl.SliceLayout(0, MAXIMA))
    gl.store(first_group[:, None] + group[None, :], maxima, stored[:, None])


@gluon.jit
def _store_lone_scores(scores: gl.tensor, first_key: gl.tensor, window: Window, LIST: gl.constexpr) -> None:
    """The same for one row, and a tile inside its window."""
    offset = first_key - window.origin
    column = offset + gl.arange(0, 64, scores.type.layout)
    scores = mark_absent(gl.maximum(scores, -INFINITY), (column >= window.low) & (column < window.high))
    gl.store(window.scores + column, scores)
    maxima = gl.max(scores.reshape(64 // GROUP, GROUP), 1)
    group = offset // GROUP + gl.arange(0, 64 // GROUP, maxima.type.layout)
    gl.store(window.scores + window.room + group, maxima, needs_groups(window.low, window.high, LIST))


@gluon.jit
def _tiles_through_each_row(chunk: Chunk, turn: gl.tensor) -> gl.tensor:
    return gl.associative_scan(gl.cdiv(window_of(chunk, lanes(LONE_ROWS, 2), turn).high, STEP), 0, _plus)


@gluon.jit
def _plus(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@gluon.jit
def _next_lone_task(chunk: Chunk, turn: gl.tensor, done: gl.tensor, stop: gl.tensor, through: gl.tensor) -> Task:
    """The first row's tiles in `done..stop`."""
    row, before = gl.sum((through <= done).to(gl.int32), 0), gl.max(gl.where(through <= done, through, 0), 0)
    window = window_of(chunk, row, turn)
    reached = before + gl.cdiv(window.high, STEP)
    return Task(row, 1, window, window.origin + (done - before) * STEP, gl.minimum(reached, stop) - done, reached)


@gluon.jit(do_not_specialize=COUNTS)
def teams_kernel(
    workspace: gl.tensor, ranges: Ranges, keys: gl.tensor, topk: gl.tensor, score_all: gl.tensor, first: gl.tensor,
    rows: gl.tensor, row_words: gl.tensor, room: gl.tensor, planned: gl.tensor, turn: gl.tensor,
    operands: Operands, factors: Factors,
    HEADS: gl.constexpr, DIM: gl.constexpr, WIDTH: gl.constexpr, LIST: gl.constexpr, KEYS: gl.constexpr,
    TEAM: gl.constexpr, HEAD_TILE: gl.constexpr, STAGES: gl.constexpr, k_descriptor: gl.tensor,
) -> None:  # fmt: skip
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    if TEAM == 1:
        through = _tiles_through_each_row(chunk, turn)
        done, stop = share_of(gl.max(through, 0), gl.program_id(0), gl.num_programs(0))
    else:
        done, stop = own_share(chunk)
    COLUMNS: gl.constexpr = TEAM * HEAD_TILE
    DEPTH: gl.constexpr = 256 // k_descriptor.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, DEPTH])
    zeros = gl.zeros((KEYS, COLUMNS), gl.float32, layout)
    lane = gl.arange(0, KEYS, gl.SliceLayout(1, layout) if TEAM == 1 else gl.SliceLayout(0, SUMS))
    # TMA alone arrives on a stage. The warps meet before they have it filled again.
    ring = Ring(new_tiles(k_descriptor, STAGES), new_barriers(STAGES, 1), None)
    heads = gl.allocate_shared_memory(k_descriptor.dtype, [COLUMNS, WIDTH], ring.buffers.layout)
    fence_async_shared()
    ring_turn = 0
    while done < stop:
        if TEAM == 1:
            task = _next_lone_task(chunk, turn, done, stop, through)
        else:
            task = next_task(chunk, turn, done, stop, gl.arange(0, TEAM, gl.SliceLayout(1, SUMS)), KEYS, lanes)
        barrier()  # every warp is done with the last task
        for ahead in range(gl.minimum(task.tiles, STAGES - 1)):
            _fetch_keys(k_descriptor, operands.k, task.first_key + ahead * KEYS, ring, ring_turn + ahead)
        if task.tiles > 0:
            if factors.k_scale is not None:
                _prefetch_scales(factors, task.first_key + lanes(128, 1) * (STAGES * KEYS // 128), keys)
            column = gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
            row, head, present = query_of(chunk, task.leader, task.size, column, HEADS, TEAM)
            weights = weight_of(operands.weights, row, head, present)[None, :].broadcast_to(zeros.shape)
            _load_heads(chunk, operands, task.leader, task.size, heads, HEADS, TEAM)
            for tile in range(task.tiles):
                first_key = task.first_key + tile * KEYS
                if factors.k_scale is not None:
                    scales = key_scales(factors, first_key + lane, keys)
                key_tile = ring.buffers.index(acquire_filled(ring, ring_turn))
                product = warpgroup_mma(key_tile, heads.permute((1, 0)), zeros, use_acc=False, is_async=True)
                barrier()  # every warp is done with the previous tile, whose stage is filled next
                if tile + STAGES - 1 < task.tiles:
                    _fetch_keys(k_descriptor, operands.k, first_key + (STAGES - 1) * KEYS, ring, ring_turn + STAGES - 1)
                if factors.k_scale is not None:
                    _prefetch_scales(factors, first_key + STAGES * KEYS + lanes(128, 1) // (128 // KEYS), keys)
                terms = relu(warpgroup_mma_wait(0, [product]))
                if TEAM == 1:  # a padding head's zeros times an infinite key are NaN
                    terms = terms if HEADS == COLUMNS else gl.where(head[None, :] < HEADS, terms, 0.0)
                    sums = gl.sum(weights * terms, 1)
                else:
                    sums = add_in_order(0.0, by_query(weights, TEAM), by_query(terms, TEAM), HEADS)
                    sums = gl.convert_layout(sums, SUMS, assert_trivial=True)
                scores = sums * factors.scale
                if factors.k_scale is not None:
                    scores *= scales if TEAM == 1 else scales[None, :]
                if TEAM == 1:
                    _store_lone_scores(scores, first_key, task.window, LIST)
                else:
                    _store_scores(scores, first_key, task.window, LIST)
                ring_turn += 1
        done = task.reached
