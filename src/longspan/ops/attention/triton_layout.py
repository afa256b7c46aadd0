"""Where a program's tile lies: its sequence, and the band of keys that its queries see.

Sequences -1 and B stand for the tokens before and after the offsets, and see nothing. Sequence `s`
owns the tile slots from `offsets[s] // TILE + s + 1`, which leaves each enough room with no prefix
sum, so the host can size a grid without reading the offsets.

Under a plan, `tasks` gives the rows and `entries` the columns instead, both cut to the kernel's own
tiles. Without one, they are None.
"""

import triton
import triton.language as tl
from torch import Tensor

from longspan.ops.attention import plan

PLAN_TILE = tl.constexpr(plan.TILE)


def slot_count(offsets: Tensor | None, tokens: int, tile: int) -> int:
    return -(-tokens // tile) if offsets is None else tokens // tile + offsets.shape[0] + 1


def planned_slots(schedule: plan.Schedule, tile: int) -> int:
    return schedule.tasks.shape[0] * (plan.TILE // tile)


def cache_strides(keys: Tensor) -> tuple[int, ...]:
    """(sequence, token, head, feature) strides. Packed keys are one cache that all sequences share."""
    return keys.stride() if keys.dim() == 4 else (0, *keys.stride())


@triton.jit
def locate_slot(
    offsets: tl.tensor, sequences: tl.tensor, slot: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The slot's sequence, and its first row within that sequence (past the end for a spare slot)."""
    sequence = slot * 0
    first_slot = 0
    if offsets is not None:
        sequence -= 1
        highest = sequences
        while sequence < highest:
            middle = (sequence + highest + 1) >> 1
            middle_slot = tl.load(offsets + middle) // TILE + middle + 1
            reached = middle_slot <= slot
            sequence = tl.where(reached, middle, sequence)
            first_slot = tl.where(reached, middle_slot, first_slot)
            highest = tl.where(reached, highest, middle - 1)
    return sequence, (slot - first_slot) * TILE


@triton.jit
def sequence_span(
    bounds: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """(int64 start, int32 length) from offsets, or from the spans of padded caches."""
    if bounds is None:
        start, end = tokens * 0, tokens
    elif PADDED:
        inside = (sequence >= 0) & (sequence < sequences)
        start, end = tl.load(bounds + 2 * sequence, inside, 0), tl.load(bounds + 2 * sequence + 1, inside, 0)
    else:
        start = tl.load(bounds + sequence, sequence >= 0, 0)
        end = tl.load(bounds + sequence + 1, sequence < sequences, tokens)
    return start.to(tl.int64), end - start


@triton.jit
def reachable(length: tl.tensor, sequence: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """How many of the other side's tokens take part: none, outside the offsets."""
    return tl.where((sequence >= 0) & (sequence < sequences), length, 0)


@triton.jit
def band(queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lowest and highest visible `key - query`, both counted from their sequence's start."""
    return tl.maximum(keys - queries - left, -queries), tl.minimum(keys - queries + right, keys)


@triton.jit
def band_tiles(
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Column tiles for the rows from `first`: (begin, whole begin, whole end, end).

    The whole ones are visible to every row and need no mask; the rest are the band's two edges.
    """
    last = tl.minimum(first + ROW_TILE, rows) - 1
    begin = tl.maximum(first + lowest, 0) // COLUMN_TILE
    end = tl.cdiv(tl.maximum(tl.minimum(last + highest + 1, columns), 0), COLUMN_TILE)
    end = tl.maximum(end, begin)
    whole_begin = tl.minimum(tl.cdiv(tl.maximum(last + lowest, 0), COLUMN_TILE), end)
    whole_end = tl.maximum(tl.minimum(first + highest + 1, columns), 0) // COLUMN_TILE
    return begin, whole_begin, tl.maximum(whole_end, whole_begin), end


@triton.jit
def locate_program(
    tasks: tl.tensor, slots: tl.tensor, heads: tl.tensor, BACKWARDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's head and slot. The longest go first: a plan's first tasks, or a causal mask's last rows."""
    program = tl.program_id(0)
    if tasks is not None:
        head, slot = program % heads, program // heads
    elif BACKWARDS:
        head, slot = program // slots, slots - 1 - program % slots
    else:
        head, slot = program // slots, program % slots
    return head, slot


@triton.jit
def locate_task(tasks: tl.tensor, slot: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """The slot's first row, the end of its task's rows, and the task's entries in the form of `band_tiles`."""
    PARTS: tl.constexpr = PLAN_TILE // TILE
    task = tasks + (slot // PARTS).to(tl.int64) * 5
    first, begin = tl.load(task), tl.load(task + 2)
    return first + slot % PARTS * TILE, first + tl.load(task + 1), (begin, begin, tl.load(task + 3), tl.load(task + 4))


@triton.jit
def tile_count(tiles: tl.tuple, entries: tl.tensor, EDGE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    begin, whole_begin, whole_end, end = tiles
    count = (end - begin) - (whole_end - whole_begin) if EDGE else whole_end - whole_begin
    return count if entries is None else count * (PLAN_TILE // TILE)


@triton.jit
def tile_span(
    tiles: tl.tuple, entries: tl.tensor, step: tl.tensor, columns: tl.tensor, EDGE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first column of the step-th whole or edge tile, and the column that it must stop before.

    A band's two edges share one loop.
    """
    begin, whole_begin, whole_end, _ = tiles
    if entries is not None:
        PARTS: tl.constexpr = PLAN_TILE // TILE
        entry = entries + ((whole_end if EDGE else begin) + step // PARTS).to(tl.int64) * 2
        first = tl.load(entry)
        start, stop = first + tl.cast(step, tl.int32) % PARTS * TILE, first + tl.load(entry + 1)
    elif EDGE:
        start, stop = (begin + step + tl.where(begin + step < whole_begin, 0, whole_end - whole_begin)) * TILE, columns
    else:
        start, stop = (whole_begin + step) * TILE, columns
    return start, stop


@triton.jit
def visible(
    rows: tl.tensor,
    first_column: tl.tensor,
    columns: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    lanes: tl.tensor,
) -> tl.tensor:
    """The [rows, lanes] mask of an edge tile. `lanes` counts the tile's columns from 0."""
    column = lanes[None, :]
    low = rows + lowest - first_column
    high = tl.minimum(rows + highest, columns - 1) - first_column
    return (column >= low[:, None]) & (column <= high[:, None])


@triton.jit
def head_base(cache: tl.tensor, strides: tl.tuple, sequence: tl.tensor, start: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The address of one head of a sequence's first token."""
    return cache + sequence.to(tl.int64) * strides[0] + start * strides[1] + tl.cast(head, tl.int64) * strides[2]
