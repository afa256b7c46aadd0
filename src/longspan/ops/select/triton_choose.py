"""The choice kernel: a program finds one row's exact top k, with all candidates in registers.

Keys are ranked by (score down, id up). A row too long to hold is first narrowed to the k groups with
the best maxima, ranked alike. Those hold every winner: a winner's group is outranked only by groups
with a better key, and there are fewer than k of those. So no buffer's size depends on the scores.

NaN marks an absent candidate, and fails every comparison. The steps take three functions from their
kernel, so that the Hopper kernel can lay out the same steps its own way: `LANES(size, run)` is
`arange(size)`, `COUNT(flags)` counts flags, and `PLACES(flags)` counts those before each lane.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from longspan.device.maths import INFINITY
from longspan.ops.select.triton_tasks import (
    COUNTS,
    GROUP,
    Chunk,
    Ranges,
    Window,
    lanes,
    mark_absent,
    needs_groups,
    row_range,
    window_of,
)

INTERPOLATIONS = tl.constexpr(16)  # smooth scores need about 6; bisection then ends within 32 more


class Run(NamedTuple):
    """Candidates that lie side by side: `source[low:high]`. Each is known by its position plus `bias`."""

    source: tl.tensor
    low: tl.tensor
    high: tl.tensor
    bias: tl.tensor


class Interval(NamedTuple):
    """`size` candidates, whose ranks are at least `low` and below `high`."""

    low: tl.tensor
    high: tl.tensor
    size: tl.tensor


@triton.jit
def _to_rank(value: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does, with -0.0 and 0.0 both 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _to_float(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -0x80000000, rank).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _deviation(reach: tl.tensor, total: tl.tensor) -> tl.tensor:
    """How far below the middle of a bell curve a threshold lies that `reach` of `total` values pass, in some unit."""
    return tl.sqrt(tl.sqrt(reach.to(tl.float32) + 0.5)) - tl.sqrt(tl.sqrt((total - reach).to(tl.float32) + 0.5))


@triton.jit
def _interval_of(values: tl.tensor, present: tl.tensor, floor: tl.tensor, COUNT: tl.constexpr) -> Interval:
    """Holds all `present` values, or those above `floor` if that is neither None nor NaN."""
    high = _to_rank(tl.max(values, 0)) + 1
    if floor is None:
        low = _to_rank(tl.min(values, 0))
    elif floor == floor:
        low, present = _to_rank(floor) + 1, COUNT(values > floor)
    else:
        low = _to_rank(tl.min(values, 0))
    return Interval(low, high, present)


@triton.jit
def _winners(
    values: tl.tensor, total: tl.tensor, interval: Interval, topk: tl.tensor, PLACES: tl.constexpr, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Flags the best `topk` values in the interval; earlier ones win ties. Also returns a rank that only they reach,
    ties aside. About `total` values are not NaN."""
    # Narrow the interval until exactly topk values reach `low`, or only one float is left.
    # `reach_low` and `reach_high` count the values at or above each end. Pivots are interpolated from those counts.
    low, high, reach_low = interval
    reach_high, steps, streak = 0, 0, 0
    stalled = topk < 0
    target = _deviation(topk, total)
    above, below = _deviation(reach_low, total) - target, target - _deviation(topk * 0, total)
    while (reach_low > topk) & (low + 1 < high):
        guess = _to_float(low) + (_to_float(high) - _to_float(low)) * (above / (above + below))
        middle = (low >> 1) + (high >> 1)
        pivot = tl.where((guess == guess) & ~stalled & (steps < INTERPOLATIONS), _to_rank(guess), middle)
        # If three steps have not raised `low`, test for a tie at the very bottom, as among zeros or -inf.
        pivot = tl.where((reach_low == interval.size) & (steps == 3), low, pivot)
        pivot = tl.minimum(tl.maximum(pivot, low + 1), high - 1)
        reach = COUNT(values >= _to_float(pivot))
        enough = reach >= topk
        # An outlier stretches the interval, and interpolation then rules out no value. Bisect after such a step.
        stalled = ((reach == reach_low) | (reach == reach_high)) & (reach_low - reach_high > 64)
        low, reach_low = tl.where(enough, pivot, low), tl.where(enough, reach, reach_low)
        high, reach_high = tl.where(enough, high, pivot), tl.where(enough, reach_high, reach)
        # From the third step that moves the same end, each one halves the other end's pull.
        streak = tl.where(enough, tl.maximum(streak, 0) + 1, tl.minimum(streak, 0) - 1)
        miss, pull = _deviation(reach, total) - target, tl.where(streak * streak > 4, 0.5, 1.0)
        above, below = tl.where(enough, miss, above * pull), tl.where(enough, below * pull, -miss)
        steps += 1

    threshold = _to_float(low)
    if reach_low > topk:
        tied = values == threshold
        values = mark_absent(values, ~tied | (PLACES(tied) < topk - reach_high))
    return values >= threshold, low


@triton.jit
def _list_winners(
    values: tl.tensor, positions: tl.tensor, bias: tl.tensor, total: tl.tensor, interval: Interval, topk: tl.tensor,
    winners: tl.tensor, PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> Interval:  # fmt: skip
    """Store `positions + bias` for the best values in the interval. Returns one that holds those, with their count."""
    tl.debug_barrier()  # `winners` may be the memory that the threads have just read their candidates from
    flags, low = _winners(values, total, interval, topk, PLACES, COUNT)
    tl.store(winners + PLACES(flags), positions + bias, flags)
    return Interval(low, interval.high, tl.minimum(interval.size, topk))


@triton.jit
def _choose_in_run(
    run: Run, floor: tl.tensor, topk: tl.tensor, winners: tl.tensor,
    SIZE: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> Interval:  # fmt: skip
    """`_list_winners` for a run that fits SIZE lanes."""
    source, low, high, bias = run
    base = low // GROUP * GROUP
    lane = LANES(SIZE, 4)
    values = tl.load(source + base + lane, lane < tl.cdiv(high - base, GROUP) * GROUP, float("nan"))
    interval = _interval_of(values, high - low, floor, COUNT)
    return _list_winners(values, lane, base + bias, high - low, interval, topk, winners, PLACES, COUNT)


@triton.jit
def _choose_in_groups(
    scores: tl.tensor, groups: Interval, topk: tl.tensor, winners: tl.tensor, bias: tl.tensor,
    LIST: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> Interval:  # fmt: skip
    """Replace a list of groups by the best keys in them. A thread reads half a group at a time."""
    half = LANES(2 * LIST, 1)
    position = tl.load(winners + half // 2, half // 2 < groups.size, -1) * GROUP + half % 2 * 4
    position = tl.join(position, position + 2).reshape(4 * LIST)
    position = tl.join(position, position + 1).reshape(GROUP * LIST)
    position = tl.max_contiguous(tl.multiple_of(position, 4), 4)
    values = tl.load(scores + position, position >= 0, float("nan"))
    # No key below the maxima's interval can win: either topk maxima lie in it, or it begins just above the floor.
    interval = Interval(groups.low, groups.high, COUNT(values >= _to_float(groups.low)))
    return _list_winners(values, position, bias, groups.size * GROUP, interval, topk, winners, PLACES, COUNT)


@triton.jit
def merge(
    ids: tl.tensor, kept_scores: tl.tensor, kept: tl.tensor, run: Run, listed: tl.tensor, topk: tl.tensor,
    LIST: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Fold up to LIST keys into the `kept` winners, whose ids are lower.

    They are the run's, unless `listed` holds their ids in its places `low..high`. The run's source then has their
    scores by id, or by place if it has no bias.
    """
    lane = LANES(2 * LIST, 4)
    place = run.low + lane - LIST
    old, new = lane < kept, (lane >= LIST) & (place < run.high)
    if listed is None:
        key = tl.where(old, tl.load(ids + lane, old, 0), place + run.bias)
    else:
        key = tl.load(tl.where(old, ids + lane, listed + place), old | new, 0)
    position = place if run.bias is None else key - run.bias
    values = tl.load(tl.where(old, kept_scores + lane, run.source + position), old | new, float("nan"))
    tl.debug_barrier()  # every thread has read the kept ones before any overwrites them
    total = kept + run.high - run.low
    flags, _ = _winners(values, total, _interval_of(values, total, None, COUNT), topk, PLACES, COUNT)
    slots = PLACES(flags)
    tl.store(ids + slots, key, flags)
    tl.store(kept_scores + slots, values, flags)
    tl.debug_barrier()


@triton.jit
def kept_scores_of(window: Window) -> tl.tensor:
    return window.scores + window.room + window.room // GROUP


@triton.jit
def _choose_in_panel(
    window: Window, floor: tl.tensor, topk: tl.tensor, winners: tl.tensor,
    LIST: tl.constexpr, GROUPED: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr,
    SHORT: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """List the ids of the best keys in a window of at most one panel. Returns how many."""
    # Few keys are chosen among directly, and more by their groups' maxima first.
    low, high = window.low, window.high
    grouped = needs_groups(low, high, LIST)
    run_low, run_high = tl.where(grouped, low // GROUP, low), tl.where(grouped, tl.cdiv(high, GROUP), high)
    source, bias = window.scores + tl.where(grouped, window.room, 0), tl.where(grouped, 0, window.origin)
    run = Run(source, run_low, run_high, bias)
    span = run_high - run_low // GROUP * GROUP
    if span <= 2 * LIST:
        found = _choose_in_run(run, floor, topk, winners, 2 * LIST, LANES, PLACES, COUNT)
    elif SHORT or span <= 4 * LIST:
        found = _choose_in_run(run, floor, topk, winners, 4 * LIST, LANES, PLACES, COUNT)
    else:
        found = _choose_in_run(run, floor, topk, winners, GROUP * LIST, LANES, PLACES, COUNT)
    tl.debug_barrier()  # the list is complete before other threads read it
    if GROUPED and grouped:
        scores, origin = window.scores, window.origin
        found = _choose_in_groups(scores, found, topk, winners, origin, LIST, LANES, PLACES, COUNT)
        tl.debug_barrier()
    return found.size


@triton.jit(noinline=True)  # inlined in its loop, it would have its lanes hoisted, and spill
def _take_panel(
    scores: tl.tensor, room: tl.tensor, origin: tl.tensor, low: tl.tensor, high: tl.tensor, ids: tl.tensor,
    kept: tl.tensor, merges: tl.tensor, topk: tl.tensor,
    LIST: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Write the ids of the best of a window's keys `low..high`. If the row `merges`, `kept` earlier winners compete."""
    window, slot = Window(origin, low, high, scores, room), LANES(LIST, 1)
    kept_scores, winners = kept_scores_of(window), tl.where(merges, (scores + room).to(ids.dtype), ids)
    floor = float("nan")  # bars no key
    if kept > 0:  # a key must beat the worst of them
        floor = tl.min(tl.load(kept_scores + slot, slot < kept, INFINITY), 0)
    found = _choose_in_panel(window, floor, topk, winners, LIST, True, LANES, PLACES, COUNT)
    if merges:
        merge(ids, kept_scores, kept, Run(scores, 0, found, origin), winners, topk, LIST, LANES, PLACES, COUNT)


@triton.jit
def choose_row(
    chunk: Chunk, turn: tl.tensor, ids: tl.tensor, id_scores: tl.tensor,
    LIST: tl.constexpr, GROUPED: tl.constexpr, MERGED: tl.constexpr,
    LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr, SHORT: tl.constexpr = False,
) -> None:  # fmt: skip
    """Write one row's `ids` and, unless that is None, their `id_scores`.

    LIST is at least `topk`. GROUPED says that a window may be long enough to have maxima, and MERGED that a row may
    take more than one turn or panel. SHORT says that the row spans at most `4 * LIST` keys.
    """
    PANEL: tl.constexpr = GROUP * GROUP * LIST
    local = tl.num_programs(0) - 1 - tl.program_id(0)  # under causal ranges, the longest rows first
    start, end = row_range(chunk, local)
    window, topk = window_of(chunk, local, turn), chunk.topk
    scores, origin = window.scores, window.origin
    row = (chunk.first + local).to(tl.int64)
    ids += row * topk
    slot = LANES(LIST, 1)

    if end - start <= topk:  # every key wins
        if turn == 0:
            tl.store(ids + slot, tl.where(slot < end - start, start + slot, -1), slot < topk)
            if id_scores is not None:
                best = tl.load(scores + window.low + slot, slot < end - start, -INFINITY)
                tl.store(id_scores + row * topk + slot, best, slot < topk)
    elif window.high > 0:
        if MERGED:
            merges = end - start > tl.minimum(window.high, PANEL) - window.low
            for panel in range(0, window.high, PANEL):
                low, high = tl.maximum(window.low, panel), tl.minimum(window.high, panel + PANEL)
                kept = tl.where(origin + panel > start, topk, 0)
                _take_panel(scores, window.room, origin, low, high, ids, kept, merges, topk, LIST, LANES, PLACES, COUNT)
        else:
            _choose_in_panel(window, None, topk, ids, LIST, GROUPED, LANES, PLACES, COUNT, SHORT)
        if id_scores is not None:
            sources = scores + (tl.load(ids + slot, slot < topk, 0) - origin)
            if MERGED:
                sources = tl.where(merges, kept_scores_of(window) + slot, sources)
            tl.store(id_scores + row * topk + slot, tl.load(sources, slot < topk), slot < topk)


@triton.jit
def count_flags(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def places(flags: tl.tensor) -> tl.tensor:
    return tl.cumsum(flags.to(tl.int32)) - flags.to(tl.int32)


@triton.jit(do_not_specialize=COUNTS)
def choose_kernel(
    workspace: tl.tensor, ranges: Ranges, keys: tl.tensor, topk: tl.tensor, score_all: tl.tensor, first: tl.tensor,
    rows: tl.tensor, row_words: tl.tensor, room: tl.tensor, planned: tl.tensor, turn: tl.tensor,
    ids: tl.tensor, id_scores: tl.tensor, LIST: tl.constexpr, GROUPED: tl.constexpr, MERGED: tl.constexpr,
) -> None:  # fmt: skip
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    choose_row(chunk, turn, ids, id_scores, LIST, GROUPED, MERGED, lanes, places, count_flags)


def launch_options(width: int, decoding: bool) -> dict[str, int]:
    return {"num_warps": width // 128}
