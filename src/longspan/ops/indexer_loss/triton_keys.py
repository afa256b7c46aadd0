"""Finding and loading a row's keys. A *slot* is a place in a list of ids, or a key of a panel."""

import triton
import triton.language as tl

_SCAN = tl.constexpr(1024)


@triton.jit
def ids_at(
    indices: tl.tensor, stride: tl.tensor, slot: tl.tensor, end: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The ids in one row's slots, and which of them name a key."""
    ids = tl.load(indices + slot.to(tl.int64) * stride, slot < end, -1)
    return ids.to(tl.int64), (ids >= 0) & (ids < keys)


@triton.jit
def used_slots(indices: tl.tensor, stride: tl.tensor, slots: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Where one row's trailing padding begins."""
    end = tl.zeros((), tl.int32)
    for first in range(0, slots, _SCAN):
        slot = first + tl.arange(0, _SCAN)
        _, present = ids_at(indices, stride, slot, slots, keys)
        end = tl.maximum(end, tl.max(tl.where(present, slot + 1, 0)))
    return end


@triton.jit
def panel_ranges(
    starts: tl.tensor, ends: tl.tensor, row: tl.tensor, rows: tl.tensor, first_key: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's slots among the `keys` keys from `first_key`. An empty range widens no minimum or maximum."""
    low = tl.maximum(tl.load(starts + row, row < rows, 0) - first_key, 0)
    high = tl.minimum(tl.load(ends + row, row < rows, 0) - first_key, keys)
    return tl.where(low < high, low, keys), tl.where(low < high, high, 0)


@triton.jit
def load_rows(
    rows: tl.tensor, present: tl.tensor, stride: tl.tensor, first: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Features `first..first + WIDTH` behind each of the pointers `rows`; 0 where absent or past DIM."""
    feature = first + tl.arange(0, WIDTH)[None, :]
    mask = present[:, None]
    if DIM % WIDTH != 0:
        mask &= feature < DIM
    return tl.load(rows[:, None] + feature.to(tl.int64) * stride, mask, 0.0)
