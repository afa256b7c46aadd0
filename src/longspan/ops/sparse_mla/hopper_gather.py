"""Filling the Hopper forward's ring with one task's tiles of keys, from 16-bit keys or from a quantised cache."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from longspan.core import pages
from longspan.device.hopper import copy_layout, copy_rows, prefetch_run
from longspan.device.hopper_ring import Ring, acquire_empty, publish
from longspan.device.tiles import Rows, row_addresses
from longspan.device.visits import IdList, names_a_key
from longspan.ops.sparse_mla.hopper_tasks import copy_tail, spread_ids, tile_ids, values_in
from longspan.ops.sparse_mla.triton_latents import CODES, SCALED, TAIL_BYTE

LATENT_BYTES = gl.constexpr(pages.LATENT_BYTES)
AHEAD = gl.constexpr(2)  # tiles that are on their way into L2
# Four threads read 64 codes of a row. With eight, their stores would meet in the same banks.
WORD_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
TAIL_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))  # a thread has the same rows
WIDEN_WORD = gl.constexpr(
    "{ .reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd; mov.b32 {low, high}, $4; "
    "cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high; mov.b32 {a, b}, ab; mov.b32 {c, d}, cd; "
    "cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }"
)


class KeyBuffers(NamedTuple):
    """A turn is one tile, in two parts: a stage holds half of its features, so each accumulator releases its own."""

    halves: gl.shared_memory_descriptor
    tails: gl.shared_memory_descriptor  # one for every two stages, filled and released with the first half


class Run(NamedTuple):
    """The codes that share a scale, for each key of a tile."""

    words: gl.tensor  # of four codes each. Held as bytes, every code would take a register
    scales: gl.tensor


@gluon.jit
def _arrive_with_the_copies(ring: Ring, stage: gl.tensor) -> None:
    """Each thread arrives by itself, when its copies have landed."""
    async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)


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
            _arrive_with_the_copies(ring, stage)
        turn += 1
    return turn


@gluon.jit
def _load_run(rows: gl.tensor, present: gl.tensor, RUN: gl.constexpr) -> Run:
    starts = (rows + RUN * SCALED).to(gl.pointer_type(gl.int32))[:, None]
    word = gl.arange(0, SCALED // 4, gl.SliceLayout(0, WORD_LAYOUT))[None, :]
    return Run(
        gl.load(starts + word, present[:, None], 0, cache_modifier=".cg"),
        gl.load((rows + CODES).to(gl.pointer_type(gl.float32)) + RUN, present, 0.0),
    )


@gluon.jit
def _store_run(half: gl.shared_memory_descriptor, run: Run, FIRST: gl.constexpr) -> None:
    a, b, c, d = gl.inline_asm_elementwise(WIDEN_WORD, "=f,=f,=f,=f,r", [run.words], (gl.float32,) * 4, True, 1)
    scales = run.scales[:, None]
    values = gl.join(gl.join(a * scales, c * scales), gl.join(b * scales, d * scales))
    half.slice(FIRST, SCALED, 1).store(values.reshape(half.shape[0], SCALED).to(half.dtype))


@gluon.jit
def _fetch_tail(tail: gl.shared_memory_descriptor, rows: gl.tensor, present: gl.tensor) -> None:
    layout: gl.constexpr = gl.SliceLayout(1, TAIL_LAYOUT)
    starts = gl.convert_layout((rows + TAIL_BYTE).to(gl.pointer_type(gl.bfloat16)), layout, assert_trivial=True)
    present = gl.convert_layout(present, layout, assert_trivial=True)
    if tail.dtype == gl.bfloat16:
        copy_rows(tail, starts, present)
    else:
        features = gl.arange(0, tail.shape[1], gl.SliceLayout(0, TAIL_LAYOUT))[None, :]
        tail.store(gl.load(starts[:, None] + features, present[:, None], 0.0).to(gl.float32).to(tail.dtype))


@gluon.jit
def _prefetch_keys(keys: Rows, listed: IdList, ids: gl.tensor) -> None:
    prefetch_run(row_addresses(keys, ids), names_a_key(listed, ids), LATENT_BYTES)


@gluon.jit
def dequantise_tiles(keys: Rows, listed: IdList, tiles: gl.tensor, ring: Ring, turn: gl.tensor) -> gl.tensor:
    """`copy_tiles` for a quantised cache. The codes pass through registers, half a tile ahead."""
    layout: gl.constexpr = gl.SliceLayout(1, WORD_LAYOUT)
    ids = tile_ids(listed, 0, layout)
    for tile in gl.static_range(AHEAD):
        _prefetch_keys(keys, listed, spread_ids(listed, tile))
    rows, present = row_addresses(keys, ids), names_a_key(listed, ids)
    first, second = _load_run(rows, present, 0), _load_run(rows, present, 1)
    for tile in range(tiles):
        ids, far_ids = tile_ids(listed, tile + 1, layout), spread_ids(listed, tile + AHEAD)
        for half in gl.static_range(2):
            stage = acquire_empty(ring, turn, half, PARTS=2)
            if half == 0:
                _fetch_tail(ring.buffers.tails.index(stage >> 1), rows, present)
            else:
                _prefetch_keys(keys, listed, far_ids)
                rows, present = row_addresses(keys, ids), names_a_key(listed, ids)
            _arrive_with_the_copies(ring, stage)
            _store_run(ring.buffers.halves.index(stage), first, 0)
            first = _load_run(rows, present, 2 - 2 * half)
            _store_run(ring.buffers.halves.index(stage), second, SCALED)
            second = _load_run(rows, present, 3 - 2 * half)
            publish(ring, stage)
        turn += 1
    return turn
