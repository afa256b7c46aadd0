"""Which tiles a task visits: those in a band, those that a plan lists, or those of a list of ids.

With a band or a plan, a task owns one tile of *rows* and walks through tiles of *columns*. Rows are queries and columns
are keys, or the reverse for the keys' gradients. A *whole* tile is visible to every row. An *edge* tile needs a mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

PLAN_TILE = tl.constexpr(128)  # the most rows in a plan's task, and the most columns in one of its entries
SCAN = tl.constexpr(1024)  # ids per step of a pass that reads only the ids


class Band(NamedTuple):
    """The visible values of `column - row`, both counted from their sequence's start."""

    lowest: tl.tensor
    highest: tl.tensor


class Plan(NamedTuple):
    """A mask as lists of tiles. A kernel with smaller tiles than PLAN_TILE cuts tasks and entries into equal parts."""

    tasks: tl.tensor  # int32 [N, 5]: first row, row count, and its entries' begin, whole end and end
    entries: tl.tensor  # int32 [M, 2]: first column, column count


class TileRange(NamedTuple):
    """A task's tiles of columns, or under a plan its entries. The edges lie before and after the whole ones."""

    begin: tl.tensor
    whole_begin: tl.tensor
    whole_end: tl.tensor
    end: tl.tensor


class IdList(NamedTuple):
    """The keys that one query names. A *slot* is a place in the list. An id that names no key is padding."""

    base: tl.tensor
    stride: tl.tensor
    end: tl.tensor  # slots from here on read as padding
    key_tokens: tl.tensor


@triton.jit
def window_band(queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor) -> Band:
    """With queries as rows. The last query stands at the last key, and sees `left` keys before and `right` after."""
    return Band(tl.maximum(keys - queries - left, -queries), tl.minimum(keys - queries + right, keys))


@triton.jit
def transposed(band: Band) -> Band:
    return Band(-band.highest, -band.lowest)


@triton.jit
def tiles_in_band(
    band: Band, first: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> TileRange:
    """For ROWS rows from `first`, in a sequence of `rows` x `columns`. A tile has COLUMNS columns."""
    last = tl.minimum(first + ROWS, rows) - 1
    begin = tl.maximum(first + band.lowest, 0) // COLUMNS
    end = tl.cdiv(tl.maximum(tl.minimum(last + band.highest + 1, columns), 0), COLUMNS)
    end = tl.maximum(end, begin)
    whole_begin = tl.minimum(tl.cdiv(tl.maximum(last + band.lowest, 0), COLUMNS), end)
    whole_end = tl.maximum(tl.minimum(first + band.highest + 1, columns), 0) // COLUMNS
    return TileRange(begin, whole_begin, tl.maximum(whole_end, whole_begin), end)


@triton.jit
def part_of(tiles: TileRange, part: tl.tensor, parts: tl.tensor) -> TileRange:
    """One of `parts` consecutive shares of the tiles. The last ones may be empty."""
    share = tl.cdiv(tiles.end - tiles.begin, parts)
    begin = tl.minimum(tiles.begin + part * share, tiles.end)
    end = tl.minimum(begin + share, tiles.end)
    whole_begin = tl.minimum(tl.maximum(tiles.whole_begin, begin), end)
    return TileRange(begin, whole_begin, tl.minimum(tl.maximum(tiles.whole_end, begin), end), end)


@triton.jit
def _plan_task(plan: Plan, slot: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return plan.tasks + (slot // (PLAN_TILE // ROWS)).to(tl.int64) * 5


@triton.jit
def rows_in_plan(plan: Plan, slot: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row of the slot-th tile of ROWS rows, and the end of its task's rows."""
    task = _plan_task(plan, slot, ROWS)
    first = tl.load(task)
    return first + slot % (PLAN_TILE // ROWS) * ROWS, first + tl.load(task + 1)


@triton.jit
def entries_in_plan(plan: Plan, slot: tl.tensor, ROWS: tl.constexpr) -> TileRange:
    """The entries that those rows visit. A plan lists the whole ones first."""
    task = _plan_task(plan, slot, ROWS)
    begin = tl.load(task + 2)
    return TileRange(begin, begin, tl.load(task + 3), tl.load(task + 4))


@triton.jit
def _entry_columns(plan: Plan, entry: tl.tensor, step: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`tile_columns` for the step-th tile, counted from `entry`."""
    PARTS: tl.constexpr = PLAN_TILE // COLUMNS
    pair = plan.entries + (entry + step // PARTS).to(tl.int64) * 2
    first = tl.load(pair)
    return first + tl.cast(step, tl.int32) % PARTS * COLUMNS, first + tl.load(pair + 1)


# A kernel walks in one of two ways. It may take all tiles in one loop, and ask of each whether it is an edge.


@triton.jit
def in_tiles(tiles: TileRange, plan: Plan, COLUMNS: tl.constexpr) -> TileRange:
    """The range counted in tiles of COLUMNS, even where it counted a plan's entries."""
    PARTS: tl.constexpr = 1 if plan is None else PLAN_TILE // COLUMNS
    return TileRange(PARTS * tiles.begin, PARTS * tiles.whole_begin, PARTS * tiles.whole_end, PARTS * tiles.end)


@triton.jit
def tile_columns(tile: tl.tensor, plan: Plan, columns: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first column, and the column that it must stop before. The sequence has `columns` of them."""
    if plan is None:
        start, stop = tile * COLUMNS, columns
    else:
        start, stop = _entry_columns(plan, 0, tile, COLUMNS)
    return start, stop


@triton.jit
def is_edge(tile: tl.tensor, tiles: TileRange) -> tl.tensor:
    return (tile < tiles.whole_begin) | (tile >= tiles.whole_end)


# Or it takes the whole tiles in one loop and both edges in another, so that the first loop has no mask in its code.


@triton.jit
def step_count(tiles: TileRange, plan: Plan, EDGE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    whole = tiles.whole_end - tiles.whole_begin
    count = (tiles.end - tiles.begin) - whole if EDGE else whole
    return count if plan is None else count * (PLAN_TILE // COLUMNS)


@triton.jit
def step_columns(
    step: tl.tensor, tiles: TileRange, plan: Plan, columns: tl.tensor, EDGE: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`tile_columns` for the step-th whole or edge tile."""
    if plan is not None:
        start, stop = _entry_columns(plan, tiles.whole_end if EDGE else tiles.begin, step, COLUMNS)
    elif EDGE:
        skipped = tl.where(tiles.begin + step < tiles.whole_begin, 0, tiles.whole_end - tiles.whole_begin)
        start, stop = (tiles.begin + step + skipped) * COLUMNS, columns
    else:
        start, stop = (tiles.whole_begin + step) * COLUMNS, columns
    return start, stop


@triton.jit
def visible_lanes(band: Band, rows: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's first and last visible column of the edge tile `start..stop`, counted from the tile's first."""
    return rows + band.lowest - start, tl.minimum(rows + band.highest, stop - 1) - start


@triton.jit
def visible(band: Band, rows: tl.tensor, start: tl.tensor, stop: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The [rows, lanes] mask of the edge tile `start..stop`. `lanes` counts the tile's columns from 0."""
    column = lanes[None, :]
    low, high = visible_lanes(band, rows, start, stop)
    return (column >= low[:, None]) & (column <= high[:, None])


@triton.jit
def list_of_row(
    id_base: tl.tensor, token_stride: tl.tensor, list_stride: tl.tensor, id_stride: tl.tensor,
    ends: tl.tensor, end_stride: tl.tensor, slots: tl.tensor, key_tokens: tl.tensor,
    token: tl.tensor, group: tl.tensor,
) -> IdList:  # fmt: skip
    """To the list, the keys stop at the token's end. `token` and `group` are int64."""
    if ends is not None:
        key_tokens = tl.minimum(tl.maximum(tl.load(ends + token * end_stride), 0), key_tokens).to(tl.int32)
    return IdList(id_base + (token * token_stride + group * list_stride), id_stride, slots, key_tokens)


@triton.jit
def ids_at(listed: IdList, slots: tl.tensor) -> tl.tensor:
    return tl.load(listed.base + slots.to(tl.int64) * listed.stride, slots < listed.end, -1)


@triton.jit
def names_a_key(listed: IdList, ids: tl.tensor) -> tl.tensor:
    return (ids >= 0) & (ids < listed.key_tokens)


@triton.jit
def load_ids(listed: IdList, first: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The ids in COUNT slots from `first`, and which of them name a key."""
    ids = ids_at(listed, first + tl.arange(0, COUNT))
    return ids, names_a_key(listed, ids)


@triton.jit
def keys_at(listed: IdList, first: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys in COUNT *places* from `first`, and which of them the row sees. An id stands for BLOCK places."""
    places = first + tl.arange(0, COUNT)
    slots, offsets = places // BLOCK, places % BLOCK
    ids = ids_at(listed, slots)
    keys = ids.to(tl.int32) + offsets
    return keys, names_a_key(listed, ids) & (keys < listed.key_tokens)


@triton.jit
def cut_at(listed: IdList, end: tl.tensor) -> IdList:
    return IdList(listed.base, listed.stride, end, listed.key_tokens)


@triton.jit
def used_slots(listed: IdList, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of the slots from `first`: one past the last that names a key, or 0; and how many name one."""
    ends = tl.zeros((SCAN,), tl.int32)
    counts = ends
    for start in range(first, listed.end, SCAN):
        _, present = load_ids(listed, start, SCAN)
        ends = tl.where(present, start + 1 + tl.arange(0, SCAN), ends)
        counts += present.to(tl.int32)
    return tl.max(ends), tl.sum(counts)
