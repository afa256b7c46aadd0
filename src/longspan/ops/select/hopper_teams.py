"""`triton_teams.py`'s kernel for teams of four, with its pipeline and layouts spelled out. It gives the same bits.

One warpgroup keeps a team's heads in shared memory, while TMA brings its keys through a ring.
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
from longspan.ops.select.hopper_score import fetch, lanes, new_tiles
from longspan.ops.select.triton_score import Factors, Operands, key_scales, locate_scales
from longspan.ops.select.triton_tasks import COUNTS, GROUP, Chunk, Ranges, Window, mark_absent, needs_groups
from longspan.ops.select.triton_teams import add_in_order, by_query, next_task, own_share, query_of, weight_of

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


@gluon.jit(do_not_specialize=COUNTS)
def teams_kernel(
    workspace: gl.tensor, ranges: Ranges, keys: gl.tensor, topk: gl.tensor, score_all: gl.tensor, first: gl.tensor,
    rows: gl.tensor, row_words: gl.tensor, room: gl.tensor, planned: gl.tensor, turn: gl.tensor,
    operands: Operands, factors: Factors,
    HEADS: gl.constexpr, DIM: gl.constexpr, WIDTH: gl.constexpr, LIST: gl.constexpr, KEYS: gl.constexpr,
    TEAM: gl.constexpr, HEAD_TILE: gl.constexpr, STAGES: gl.constexpr, k_descriptor: gl.tensor,
) -> None:  # fmt: skip
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    done, stop = own_share(chunk)
    COLUMNS: gl.constexpr = TEAM * HEAD_TILE
    DEPTH: gl.constexpr = 256 // k_descriptor.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, DEPTH])
    zeros = gl.zeros((KEYS, COLUMNS), gl.float32, layout)
    lane = gl.arange(0, KEYS, gl.SliceLayout(0, SUMS))
    # TMA alone arrives on a stage. The warps meet before they have it filled again.
    ring = Ring(new_tiles(k_descriptor, STAGES), new_barriers(STAGES, 1), None)
    heads = gl.allocate_shared_memory(k_descriptor.dtype, [COLUMNS, WIDTH], ring.buffers.layout)
    fence_async_shared()
    ring_turn = 0
    while done < stop:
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
                sums = add_in_order(0.0, by_query(weights, TEAM), by_query(terms, TEAM), HEADS)
                scores = gl.convert_layout(sums, SUMS, assert_trivial=True) * factors.scale
                if factors.k_scale is not None:
                    scores *= scales[None, :]
                _store_scores(scores, first_key, task.window, LIST)
                ring_turn += 1
        done = task.reached
