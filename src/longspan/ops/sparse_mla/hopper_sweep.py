"""Keeping the Hopper backward's atomic adds in L2, when the sums are far larger. See docs/hopper.md.

Programs share a *clock*, which ticks whenever one of them takes a tile. Each row of the sums has a *stamp*, the time of
its last use. Both only steer the order of tiles and the prefetches, so the results are right whatever they hold.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longspan.device.hopper import prefetch_run
from longspan.device.launch import target_of
from longspan.device.tiles import Rows, row_addresses
from longspan.device.visits import IdList, names_a_key

STAMPS = gl.constexpr(32)  # where they begin, so that the clock has a cache line to itself
WARM_ROUNDS = gl.constexpr(2)  # a row counts as cached for this many rounds after its last use


class Sweep(NamedTuple):
    clock: gl.tensor  # followed by the stamps, [keys, groups]
    round_ticks: gl.tensor  # in a *round*, every running program takes one tile
    group: gl.tensor
    groups: gl.tensor


class Times(NamedTuple):
    now: gl.tensor
    last_used: gl.tensor  # for each id of a tile


def new_sweep(kv: Tensor) -> tuple[Tensor, int]:
    """The clock followed by the stamps, and the ticks in a round."""
    return kv.new_zeros(STAMPS.value + kv.shape[:2].numel(), dtype=torch.int32), target_of(kv.device).processors


@gluon.jit
def average_tile(sweep: Sweep, tiles: gl.tensor) -> gl.tensor:
    """The tile that the average program is at. The read is an atomic so that every thread gets the same value."""
    return (gl.atomic_add(sweep.clock, 0, sem="relaxed") & 0x7FFFFFFF) // sweep.round_ticks % gl.maximum(tiles, 1)


@gluon.jit
def stamp(sweep: Sweep, listed: IdList, ids: gl.tensor) -> Times:
    """Tick the clock, and mark the keys as used now."""
    now = gl.atomic_add(sweep.clock, 1, sem="relaxed")
    stamps = sweep.clock + STAMPS + sweep.group + ids.to(gl.int64) * sweep.groups
    return Times(now, gl.atomic_xchg(stamps, gl.zeros_like(ids) + now, names_a_key(listed, ids), sem="relaxed"))


@gluon.jit
def cold_ids(sweep: Sweep, listed: IdList, ids: gl.tensor, times: Times) -> gl.tensor:
    """The ids that no program has used lately, and -1 for the rest.

    This waits for the atomics of `stamp`, so do other work between the two.
    """
    return gl.where(names_a_key(listed, ids) & (times.now - times.last_used > WARM_ROUNDS * sweep.round_ticks), ids, -1)


@gluon.jit
def prefetch_sums(sums: Rows, cold: gl.tensor, FIRST: gl.constexpr, END: gl.constexpr) -> None:
    """Bring features FIRST..END of the cold keys' sums into L2."""
    prefetch_run(row_addresses(sums, cold) + FIRST, cold >= 0, (END - FIRST) * sums.base.dtype.element_ty.itemsize)
