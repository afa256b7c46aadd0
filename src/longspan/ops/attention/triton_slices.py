"""Products of tiles that may be too wide to hold, as float32's three parts of 256 features are.

A tile wider than SLICE is never used whole, so the compiler drops its load. Its features are loaded as they are needed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from longspan.device.products import fast_dot
from longspan.device.tiles import Rows, gather_rows, load_tile, width_for

STEP = tl.constexpr(64)  # features of a wide tile at a time


class Tile(NamedTuple):
    whole: tl.tensor
    rows: Rows
    start: tl.tensor
    stop: tl.tensor


@triton.jit
def tile_at(
    rows: Rows, start: tl.tensor, stop: tl.tensor,
    ROWS: tl.constexpr, FEATURES: tl.constexpr, CHECK_ROWS: tl.constexpr = True,
) -> Tile:  # fmt: skip
    return Tile(load_tile(rows, start, stop, ROWS, FEATURES, width_for(FEATURES), CHECK_ROWS), rows, start, stop)


@triton.jit
def slice_of(tile: Tile, feature: tl.tensor, FEATURES: tl.constexpr, SLICE: tl.constexpr) -> tl.tensor:
    """SLICE features from `feature`, or all of a tile that has no more."""
    if FEATURES > SLICE:
        ids = tile.start + tl.arange(0, tile.whole.shape[0])
        part = gather_rows(tile.rows, ids, ids < tile.stop, feature, FEATURES, SLICE)
    else:
        part = tile.whole
    return part


@triton.jit
def all_dots(left: Tile, right: Tile, FEATURES: tl.constexpr, SLICE: tl.constexpr) -> tl.tensor:
    """Of each row of `left` with each row of `right`."""
    if FEATURES > SLICE:
        dots = tl.zeros((left.whole.shape[0], right.whole.shape[0]), tl.float32)
        for feature in range(0, FEATURES, STEP):
            dots = fast_dot(slice_of(left, feature, FEATURES, STEP), slice_of(right, feature, FEATURES, STEP).T, dots)
    else:
        dots = fast_dot(left.whole, right.whole.T)
    return dots


@triton.jit
def paired_dots(left: Tile, right: Tile, FEATURES: tl.constexpr, SLICE: tl.constexpr) -> tl.tensor:
    """Of each row of `left` with the same row of `right`."""
    if FEATURES > SLICE:
        dots = tl.zeros((left.whole.shape[0],), tl.float32)
        for feature in range(0, FEATURES, STEP):
            part = slice_of(left, feature, FEATURES, STEP).to(tl.float32)
            dots += tl.sum(part * slice_of(right, feature, FEATURES, STEP), 1)
    else:
        dots = tl.sum(left.whole.to(tl.float32) * right.whole.to(tl.float32), 1)
    return dots
