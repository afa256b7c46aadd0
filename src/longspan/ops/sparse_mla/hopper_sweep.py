"""Keeping the Hopper backward's atomic adds in L2, when the sums are far larger. See docs/hopper.md.

Programs share a clock, which ticks whenever one of them takes a tile, and a stamp for each row of the
sums: the time of its last use. Both only steer the order of tiles and the prefetches, so any values are safe.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longspan.device.hopper import prefetch_run
from longspan.device.launch import target_of
from longspan.ops.sparse_mla.hopper_tiles import TILE, names_a_key

STAMPS = gl.constexpr(32)  # their place after the clock, which has a line to itself
WARM_ROUNDS = gl.constexpr(2)  # a row counts as cached while every program takes this many tiles


def new_sweep(kv: Tensor) -> tuple[Tensor, int]:
    """The clock followed by the stamps, and the ticks in a round."""
    return kv.new_zeros(STAMPS.value + kv.shape[:2].numel(), dtype=torch.int32), target_of(kv.device).processors


@gluon.jit
def join(clock: gl.tensor, round_ticks: gl.tensor, tiles: gl.tensor) -> gl.tensor:
    """The tile that the average program is at. The read is an atomic so that every thread gets the same value."""
    return (gl.atomic_add(clock, 0, sem="relaxed") & 0x7FFFFFFF) // round_ticks % gl.maximum(tiles, 1)


@gluon.jit
def spread_ids(id_row: gl.tensor, first: gl.tensor, end: gl.tensor) -> gl.tensor:
    """A tile's ids, one to a thread and as many in every warp. The other threads hold padding."""
    SPACING: gl.constexpr = 32 * gl.num_warps() // TILE
    thread = gl.arange(0, TILE * SPACING, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    slots = first + thread // SPACING
    return gl.load(id_row + slots, (slots < end) & (thread % SPACING == 0), -1)


@gluon.jit
def stamp(sweep: gl.tuple, ids: gl.tensor, key_tokens: gl.tensor) -> gl.tuple:
    """Tick, and mark the keys as used. Returns the time and their former stamps."""
    clock, _, group, groups = sweep
    now = gl.atomic_add(clock, 1, sem="relaxed")
    stamps = clock + STAMPS + group + ids.to(gl.int64) * groups
    return now, gl.atomic_xchg(stamps, gl.zeros_like(ids) + now, names_a_key(ids, key_tokens), sem="relaxed")


@gluon.jit
def cold_ids(sweep: gl.tuple, ids: gl.tensor, key_tokens: gl.tensor, times: gl.tuple) -> gl.tensor:
    """The ids that no program has used lately, and -1 for the rest. Apart from `stamp`, to hide its latency."""
    return gl.where(names_a_key(ids, key_tokens) & (times[0] - times[1] > WARM_ROUNDS * sweep[1]), ids, -1)


@gluon.jit
def fetch_sums(sums: gl.tensor, stride: gl.tensor, cold: gl.tensor, FIRST: gl.constexpr, END: gl.constexpr) -> None:
    prefetch_run(sums + cold.to(gl.int64) * stride + FIRST, cold >= 0, 4 * (END - FIRST))
