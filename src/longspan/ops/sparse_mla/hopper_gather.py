"""Filling the Hopper forward's ring with one task's tiles of keys, from 16-bit keys or from a quantised cache."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from longspan.core import pages
from longspan.device.hopper import barrier, copy_layout, copy_rows, prefetch_run
from longspan.device.hopper_ring import Ring, acquire_empty, publish
from longspan.device.tiles import Rows, row_addresses
from longspan.device.visits import IdList, names_a_key
from longspan.ops.sparse_mla.hopper_tasks import copy_tail, spread_ids, tile_ids, values_in
from longspan.ops.sparse_mla.triton_latents import CODES, SCALED, TAIL_BYTE

LATENT_BYTES = gl.constexpr(pages.LATENT_BYTES)
AHEAD = gl.constexpr(1)  # how many tiles before their copy keys are brought into L2
# Neighbouring threads take neighbouring rows, which the swizzle puts in different banks.
PAIR_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [0, 1]))
SCALE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [0, 1]))  # a thread has the same rows
WIDEN_PAIRS = gl.constexpr(
    "{ .reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd; mov.b32 {low, high}, $4; "
    "cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high; mov.b32 {a, b}, ab; mov.b32 {c, d}, cd; "
    "cvt.f32.f16 $0, a; cvt.f32.f16 $1, c; cvt.f32.f16 $2, b; cvt.f32.f16 $3, d; }"
)


class KeyBuffers(NamedTuple):
    """A turn is one tile, in two parts: a stage holds half of its features, so each accumulator releases its own."""

    halves: gl.shared_memory_descriptor
    tails: gl.shared_memory_descriptor  # one for every two stages, filled and released with the first half


@gluon.jit
def copy_tiles(
    keys: Rows, listed: IdList, tiles: gl.tensor, ring: Ring, turn: gl.tensor, DIM: gl.constexpr
) -> gl.tensor:
    """Returns the ring's next turn. The next tile's ids are read during a tile's copies."""
    layout: gl.constexpr = gl.SliceLayout(1, copy_layout(4))
    ids = tile_ids(listed, 0, layout)
    for tile in range(tiles):
        present = names_a_key(listed, ids)
        rows = row_addresses(keys, ids)
        ids = tile_ids(listed, tile + 1, layout)
        for half in gl.static_range(2):
            stage = acquire_empty(ring, turn, half, PARTS=2)
            copy_rows(ring.buffers.halves.index(stage), rows + half * (values_in(DIM) // 2), present)
            if half == 0:
                copy_tail(ring.buffers.tails.index(stage >> 1), rows, present, DIM)
            async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)  # when they have landed
        turn += 1
    return turn


@gluon.jit
def _load_scales(keys: Rows, listed: IdList, ids: gl.tensor) -> gl.tuple:
    """One for each *run* of SCALED codes."""
    starts = (row_addresses(keys, ids) + CODES).to(gl.pointer_type(gl.float32))[:, None]
    scales = gl.load(
        starts + gl.arange(0, 4, gl.SliceLayout(0, SCALE_LAYOUT))[None, :], names_a_key(listed, ids)[:, None], 0.0
    )
    even, odd = scales.reshape(ids.shape[0], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@gluon.jit
def _store_run(half: gl.shared_memory_descriptor, pairs: gl.tensor, scales: gl.tuple, RUN: gl.constexpr) -> None:
    """Each 16-bit element of `pairs` holds two codes."""
    even, odd = gl.inline_asm_elementwise(WIDEN_PAIRS, "=f,=f,=f,=f,r", [pairs], (gl.float32,) * 2, True, 2)
    factors = gl.convert_layout(scales[RUN], gl.SliceLayout(1, PAIR_LAYOUT), assert_trivial=True)[:, None]
    values = gl.join(even * factors, odd * factors).reshape(half.shape[0], SCALED)
    half.slice(RUN % 2 * SCALED, SCALED, 1).store(values.to(half.dtype))


@gluon.jit
def _fetch_tail(tail: gl.shared_memory_descriptor, rows: gl.tensor, present: gl.tensor) -> None:
    starts = (rows + TAIL_BYTE).to(gl.pointer_type(gl.bfloat16))
    if tail.dtype == gl.bfloat16:
        copy_rows(tail, starts, present)
    else:
        features = gl.arange(0, tail.shape[1], gl.SliceLayout(0, copy_layout(4)))[None, :]
        tail.store(gl.load(starts[:, None] + features, present[:, None], 0.0).to(gl.float32).to(tail.dtype))


@gluon.jit
def _prefetch_keys(keys: Rows, listed: IdList, ids: gl.tensor) -> None:
    prefetch_run(row_addresses(keys, ids), names_a_key(listed, ids), LATENT_BYTES)


@gluon.jit
def dequantise_tiles(keys: Rows, listed: IdList, tiles: gl.tensor, ring: Ring, turn: gl.tensor) -> gl.tensor:
    """`copy_tiles` for a quantised cache. A tile's codes land in its second half, and are widened from there."""
    for_copies: gl.constexpr = gl.SliceLayout(1, copy_layout(4))
    for_scales: gl.constexpr = gl.SliceLayout(1, SCALE_LAYOUT)
    ids, scale_ids, far_ids = (
        tile_ids(listed, 0, for_copies),
        tile_ids(listed, 0, for_scales),
        spread_ids(listed, AHEAD),
    )
    for tile in range(tiles):
        rows, present = row_addresses(keys, ids), names_a_key(listed, ids)
        stages = acquire_empty(ring, turn, 0, PARTS=2), acquire_empty(ring, turn, 1, PARTS=2)
        front, back = ring.buffers.halves.index(stages[0]), ring.buffers.halves.index(stages[1])
        copy_rows(back, rows.to(gl.pointer_type(back.dtype)), present)
        _fetch_tail(ring.buffers.tails.index(stages[0] >> 1), rows, present)
        async_copy.commit_group()
        # ptxas waits for all of a warp's loads at once. So they all start here, while the copies are on their way.
        scales, prefetched = _load_scales(keys, listed, scale_ids), far_ids
        ids, scale_ids = tile_ids(listed, tile + 1, for_copies), tile_ids(listed, tile + 1, for_scales)
        far_ids = spread_ids(listed, tile + 1 + AHEAD)
        _prefetch_keys(keys, listed, prefetched)
        async_copy.wait_group(0)
        barrier()
        for run in gl.static_range(4):
            pairs = back.slice(run * SCALED // 2, SCALED // 2, 1).load(PAIR_LAYOUT)
            if run >= 2:
                barrier()  # every warp has read the codes that this run's values overwrite
            _store_run(front if run < 2 else back, pairs, scales, run)
        publish(ring, stages[0])
        publish(ring, stages[1])
        turn += 1
    return turn
