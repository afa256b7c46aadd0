"""`triton_score.py`'s kernel with its pipeline and layouts spelled out. It gives the same bits.

One warpgroup keeps a tile of keys in shared memory, while the heads of 64 queries pass through a ring, over and over.
Scores are stored straight from the registers that summed them. Several programs share a processor, so that one's sums
run during another's product.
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
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from longspan.device.hopper import barrier, opaque_zero, pinned, tma_load
from longspan.device.hopper_ring import Ring, acquire_filled, new_barriers
from longspan.device.maths import INFINITY, relu
from longspan.device.tiles import row_addresses
from longspan.ops.select.triton_score import Factors, Operands, any_needs_groups, find_task, key_scales, overlaps
from longspan.ops.select.triton_tasks import (
    COUNTS,
    GROUP,
    STEP,
    Chunk,
    Ranges,
    Window,
    keys_in_any,
    mark_absent,
    window_of,
)

SWIZZLE_BYTES = gl.constexpr(128)  # the narrowest head that this kernel takes


def describe(tensor: Tensor, block: list[int]) -> TensorDescriptor:
    """A block of pages lies within one page."""
    layout = gl.NVMMASharedLayout(SWIZZLE_BYTES.value, 8 * tensor.element_size(), tensor.dim())
    return TensorDescriptor.from_tensor(tensor, [1] * (tensor.dim() - 2) + block, layout)


@gluon.jit
def lanes(SIZE: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    return gl.arange(0, SIZE, gl.BlockedLayout([RUN], [32], [4], [0]))


@gluon.jit
def fetch(descriptor: gl.tensor, row: gl.tensor, column: gl.tensor, ring: Ring, stage: gl.tensor) -> None:
    mbarrier.expect(ring.filled.index(stage), descriptor.block_type.nbytes)
    tma_load(descriptor, [row, column], ring.filled.index(stage), ring.buffers.index(stage))


@gluon.jit
def new_tiles(descriptor: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [STAGES, descriptor.block_shape[-2], descriptor.block_shape[-1]]
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE_BYTES, descriptor.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(descriptor.dtype, shape, layout)


@gluon.constexpr_function
def _by_rows(run: int, runs: int) -> gl.DistributedLinearLayout:
    """[64, runs * run], with a product's rows in each thread. Its four threads hold a run each, or all the only one."""
    registers = [[0, 1 << bit] for bit in range(run.bit_length() - 1)] + [[8, 0]]
    lanes = [[0, run], [0, 2 * run]] if runs == 4 else [[0, 0], [0, 0]]
    return gl.DistributedLinearLayout(
        registers, [*lanes, [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, runs * run]
    )


@gluon.jit
def _across(values: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """A value for each row, as a column in `layout`."""
    return gl.convert_layout(values, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]


@gluon.jit
def _column(tile: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    """Of a float32 tile whose rows are each within a thread. It takes no instruction."""
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    return gl.sum(gl.where(column == INDEX, tile.to(gl.int32, bitcast=True), 0), 1).to(gl.float32, bitcast=True)


@gluon.jit
def _next_key(window: Window, key: gl.tensor, end: gl.tensor, stride: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """The first of the tiles at `key`, `key + stride`, ... that some row needs, or one past `end`."""
    while (key < end) & ~overlaps(window, key, KEYS):
        key += stride
    return key


@gluon.jit
def _store_scores(
    scores: gl.tensor, first_key: gl.tensor, window: Window, inner: gl.tensor, grouped: gl.tensor
) -> None:
    """`inner` says that all these keys are in every row's range."""
    ROWS: gl.constexpr = scores.shape[0]
    KEYS: gl.constexpr = scores.shape[1]
    lane = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
    step, steps = (first_key - window.origin) // STEP, gl.cdiv(window.high, STEP)
    scores = gl.maximum(scores, -INFINITY)  # drops NaN
    if not inner:
        low, high = window.low - step * STEP, window.high - step * STEP
        scores = mark_absent(scores, (lane >= low[:, None]) & (lane < high[:, None]))
    lane_step = step[:, None] + lane // STEP
    gl.store((window.scores + step * STEP)[:, None] + lane, scores, (lane_step >= 0) & (lane_step < steps[:, None]))
    if grouped:
        layout: gl.constexpr = _by_rows(KEYS // GROUP // 4, 4)
        maxima = gl.convert_layout(gl.max(scores.reshape(ROWS, KEYS // GROUP, GROUP), 2), layout)
        group = gl.arange(0, KEYS // GROUP, gl.SliceLayout(0, layout))[None, :]
        first_group = _across(window.scores + window.room + step * (STEP // GROUP), layout)
        group_step = _across(step, layout) + group // (STEP // GROUP)
        gl.store(first_group + group, maxima, (group_step >= 0) & (group_step < _across(steps, layout)))


@gluon.jit(do_not_specialize=COUNTS)
def score_kernel(
    workspace: gl.tensor, ranges: Ranges, keys: gl.tensor, topk: gl.tensor, score_all: gl.tensor, first: gl.tensor,
    rows: gl.tensor, row_words: gl.tensor, room: gl.tensor, planned: gl.tensor, turn: gl.tensor,
    operands: Operands, factors: Factors,
    HEADS: gl.constexpr, DIM: gl.constexpr, WIDTH: gl.constexpr, LIST: gl.constexpr, KEYS: gl.constexpr,
    QUERIES: gl.constexpr, q_descriptor: gl.tensor, k_descriptor: gl.tensor, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """STAGES divides HEADS, so that each stage's address is a constant."""
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    tile, split, splits = find_task(chunk, QUERIES, lanes)
    if tile * QUERIES >= rows:
        return
    # Each warp holds all the rows' windows, and so finds the next keys without meeting the others.
    windows = window_of(chunk, tile * QUERIES + lanes(QUERIES, QUERIES // 32), turn)
    begin, end = keys_in_any(windows)
    first_key = _next_key(windows, begin + split * KEYS, end, splits * KEYS, KEYS)
    if first_key >= end:
        return

    # TMA alone arrives on a stage. The warps meet before they have it filled again.
    query_ring = Ring(new_tiles(q_descriptor, STAGES), new_barriers(STAGES, 1), None)
    key_ring = Ring(new_tiles(k_descriptor, 1), new_barriers(1, 1), None)
    fence_async_shared()
    first_row = first + tile * QUERIES
    fetch(k_descriptor, first_key, 0, key_ring, 0)
    for stage in gl.static_range(STAGES - 1):
        fetch(q_descriptor, first_row, stage * DIM, query_ring, stage)
    barrier()

    DEPTH: gl.constexpr = 256 // q_descriptor.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, DEPTH])
    local = tile * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, layout))
    window, grouped = window_of(chunk, local, turn), any_needs_groups(windows, LIST)
    inner_begin, inner_end = gl.max(windows.origin + windows.low), gl.min(windows.origin + windows.high)
    by_lap: gl.constexpr = _by_rows(STAGES, 1)
    head_stride = gl.cast(operands.weights.feature_stride, gl.int64)
    row_weights = _across(row_addresses(operands.weights, first + gl.minimum(local, rows - 1)), by_lap)
    row_weights += (
        gl.arange(0, STAGES, gl.SliceLayout(0, by_lap))[None, :].to(gl.int64) * operands.weights.feature_stride
    )

    zeros = gl.zeros((QUERIES, KEYS), gl.float32, layout)
    key_turn, lap = 0, 0
    while first_key < end:
        if factors.k_scale is not None:
            scales = key_scales(factors, first_key + lanes(KEYS, 1), keys)
        key_tile = key_ring.buffers.index(acquire_filled(key_ring, key_turn)).permute((1, 0))
        sums = zeros
        for first_head in range(0, HEADS, STAGES):
            weights = gl.load(row_weights + first_head * head_stride).to(gl.float32)
            for stage in gl.static_range(STAGES):
                mbarrier.wait(query_ring.filled.index(stage), lap & 1)
                query_tile = query_ring.buffers.index(stage + opaque_zero(first_head))
                product = warpgroup_mma(query_tile, key_tile, zeros, use_acc=False, is_async=True)
                barrier()  # every warp is done with the previous head, whose stage is filled next
                head = first_head + (stage + STAGES - 1)
                column = gl.where(head < HEADS, head, head - HEADS) * DIM
                fetch(q_descriptor, first_row, column, query_ring, (stage + STAGES - 1) % STAGES)
                terms = relu(warpgroup_mma_wait(0, [product]))
                sums = pinned(gl.fma(_across(_column(weights, stage), layout), terms, sums))  # or it sinks, and spills
            lap += 1
        next_key = _next_key(windows, first_key + splits * KEYS, end, splits * KEYS, KEYS)
        barrier()  # and with the keys
        if next_key < end:
            fetch(k_descriptor, next_key, 0, key_ring, 0)
        sums *= factors.scale
        if factors.k_scale is not None:
            sums *= gl.convert_layout(scales, gl.SliceLayout(0, layout))[None, :]
        _store_scores(sums, first_key, window, (first_key >= inner_begin) & (first_key + KEYS <= inner_end), grouped)
        first_key, key_turn = next_key, key_turn + 1
    for stage in gl.static_range(STAGES - 1):  # no copy may outlive the program
        mbarrier.wait(query_ring.filled.index(stage), lap & 1)
