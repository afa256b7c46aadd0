"""What the selector's kernels share: their workspace, and finding a row's keys in it.

A *row* is one query, and a launch covers a *chunk* of rows. A row has *room* in the workspace for the scores of some
keys, counted from the row's own start. A longer row takes several *turns*, each on the next *window* of that many keys.
A *group* is GROUP consecutive keys, for which the scoring kernels also store the best score.

A row of the workspace has up to three parts:

1. The window's scores.
2. Its groups' maxima, if the window is long. Winners that wait to be merged then replace them.
3. If the row needs merging, the scores of its winners so far.

Rows have equal room, unless the chunk is *planned*. The workspace then begins with a *ledger*, which `triton_plan.py`
writes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from longspan.ops.select import configs

GROUP = tl.constexpr(configs.GROUP)
STEP = tl.constexpr(configs.STEP)
WORDS = tl.constexpr(configs.WORDS)
# These change from launch to launch, and must not select a compiled variant.
COUNTS = ["first", "rows", "row_words", "room", "planned", "turn", "keys", "topk", "score_all", "capacity", "programs"]

# Where the ledger's int32 entries begin. These have one for each row:
LEDGER_ROWS = tl.constexpr(configs.LEDGER_ROWS)
PLACE = tl.constexpr(0)  # where the row begins in the workspace, in WORDS
ROOM = tl.constexpr(configs.LEDGER_ROWS)  # in STEPs
TEAM_SIZE = tl.constexpr(2 * configs.LEDGER_ROWS)  # of the team that the row leads, or 0
TEAM_WORK = tl.constexpr(3 * configs.LEDGER_ROWS)  # the key tiles of all teams up to and including that one
PARTS_DONE = tl.constexpr(4 * configs.LEDGER_ROWS)  # of that team, counted by `triton_finish.py`
# One for each tile of rows: the programs of all tiles up to and including it.
TILE_PROGRAMS = tl.constexpr(5 * configs.LEDGER_ROWS)
# Single ones:
UNFINISHED = tl.constexpr(configs.LEDGER_WORDS - 2)  # how many rows have keys past this turn
TASKS_TAKEN = tl.constexpr(configs.LEDGER_WORDS - 1)  # counted by `triton_finish.py`


class Ranges(NamedTuple):
    """Each row's keys, as the caller gave them."""

    starts: tl.tensor
    ends: tl.tensor
    start_stride: tl.tensor
    end_stride: tl.tensor


class Chunk(NamedTuple):
    """What a launch covers. Kernels take its fields one by one: `do_not_specialize` does not reach into a tuple."""

    workspace: tl.tensor
    ranges: Ranges
    keys: tl.tensor
    topk: tl.tensor
    score_all: tl.tensor  # score even the rows that are short enough to keep every key
    first: tl.tensor  # the chunk's first row
    rows: tl.tensor
    row_words: tl.tensor  # the length of a row of the workspace, in WORDS
    room: tl.tensor  # in STEPs
    planned: tl.tensor  # if so, the ledger overrides the last two


class Window(NamedTuple):
    """The keys of a row, or of each of several rows, in one turn. Key `origin + i` has its score in `scores[i]`."""

    origin: tl.tensor  # a multiple of STEP
    low: tl.tensor  # the row's range is `low..high`, counted from the origin
    high: tl.tensor  # 0 if there is nothing to score
    scores: tl.tensor
    room: tl.tensor  # in keys


@triton.jit
def lanes(SIZE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Shared steps take this as an argument. A Gluon kernel passes its own, in which a thread holds RUN neighbours."""
    return tl.arange(0, SIZE)


@triton.jit
def ledger(chunk: Chunk) -> tl.tensor:
    return chunk.workspace.to(tl.pointer_type(tl.int32))


@triton.jit
def row_range(chunk: Chunk, local: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys `start..end` of the chunk's local-th row, clamped to those that exist. Past its rows there are none."""
    ranges, row, present = chunk.ranges, (chunk.first + local).to(tl.int64), (local >= 0) & (local < chunk.rows)
    start = tl.load(ranges.starts + row * ranges.start_stride, present, 0)
    end = tl.load(ranges.ends + row * ranges.end_stride, present, 0)
    start = tl.minimum(tl.maximum(start, 0), chunk.keys).to(tl.int32)
    return start, tl.maximum(start, tl.minimum(tl.maximum(end, 0), chunk.keys).to(tl.int32))


@triton.jit
def steps_to_score(chunk: Chunk, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The room that holds the whole range, or 0 if it needs no scores."""
    wanted = end - start > tl.where(chunk.score_all != 0, 0, chunk.topk)
    return tl.where(wanted, tl.cdiv(end, STEP) - start // STEP, 0)


@triton.jit
def steps_in_turn(
    start: tl.tensor, steps: tl.tensor, room: tl.tensor, turn: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Of a row's `steps`, the first one in this turn's window, and how many it has there."""
    done = tl.minimum(room.to(tl.int64) * turn, steps).to(tl.int32)
    return start // STEP + done, tl.minimum(steps - done, room)


@triton.jit
def window_of(chunk: Chunk, local: tl.tensor, turn: tl.tensor) -> Window:
    start, end = row_range(chunk, local)
    place, room = local * chunk.row_words, local * 0 + chunk.room
    if chunk.planned != 0:
        place = tl.load(ledger(chunk) + PLACE + local, local < chunk.rows, 0)
        room = tl.load(ledger(chunk) + ROOM + local, local < chunk.rows, 0)
    first_step, steps = steps_in_turn(start, steps_to_score(chunk, start, end), room, turn)
    origin = first_step * STEP
    low, high = tl.maximum(start - origin, 0), tl.maximum(tl.minimum(end - origin, steps * STEP), 0)
    return Window(origin, low, high, chunk.workspace + place.to(tl.int64) * WORDS, room * STEP)


@triton.jit
def keys_in_any(window: Window) -> tuple[tl.tensor, tl.tensor]:
    """The keys `begin..end` that hold all the rows' windows. `begin` is a multiple of STEP."""
    live = window.high > 0
    end = tl.max(tl.where(live, window.origin + window.high, 0))
    return tl.min(tl.where(live, window.origin, end)) // STEP * STEP, end


@triton.jit
def needs_groups(low: tl.tensor, high: tl.tensor, LIST: tl.constexpr) -> tl.tensor:
    """Whether keys `low..high` are more than a choosing program can hold at once."""
    return high - low // GROUP * GROUP > GROUP * LIST


@triton.jit
def mark_absent(values: tl.tensor, present: tl.tensor) -> tl.tensor:
    """NaN stands for a candidate that is not there. It fails every comparison, so it never wins."""
    return tl.where(present, values, float("nan"))
