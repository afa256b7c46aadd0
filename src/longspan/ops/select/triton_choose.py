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
    WORDS,
    Chunk,
    Ranges,
    mark_absent,
    needs_groups,
    row_range,
    within_panel,
    workspace_row,
)

INTERPOLATIONS = tl.constexpr(16)  # smooth scores need about 8; bisection then ends within 32 more


class Run(NamedTuple):
    """Candidates that lie side by side: `source[low:high]`. Each is known by its position plus `bias`."""

    source: tl.tensor
    low: tl.tensor
    high: tl.tensor
    bias: tl.tensor


@triton.jit
def _to_rank(value: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does, with -0.0 and 0.0 both 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _to_float(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -0x80000000, rank).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _winners(
    values: tl.tensor, present: tl.tensor, topk: tl.tensor, PLACES: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Flags the best `topk` of the `present` values that are not NaN; earlier ones win ties."""
    # Search for a threshold in [low, high), until exactly topk values reach `low` or only one float is left.
    # `reach_low` and `reach_high` count the values at or above each end. Pivots are interpolated from those counts.
    low, high = _to_rank(tl.min(values, 0)), _to_rank(tl.max(values, 0)) + 1
    reach_low, reach_high, steps = present, 0, 0
    stalled = topk < 0
    while (reach_low > topk) & (low + 1 < high):
        share = (reach_low - topk).to(tl.float32) / (reach_low - reach_high).to(tl.float32)
        guess = _to_float(low) + (_to_float(high) - _to_float(low)) * share
        middle = (low >> 1) + (high >> 1)
        pivot = tl.where((guess == guess) & ~stalled & (steps < INTERPOLATIONS), _to_rank(guess), middle)
        # If three steps have not raised `low`, test for a tie at the very bottom, as among zeros or -inf.
        pivot = tl.where((reach_low == present) & (steps == 3), low, pivot)
        pivot = tl.minimum(tl.maximum(pivot, low + 1), high - 1)
        reach = COUNT(values >= _to_float(pivot))
        enough = reach >= topk
        # An outlier stretches the interval, and interpolation then rules out no value. Bisect after such a step.
        stalled = ((reach == reach_low) | (reach == reach_high)) & (reach_low - reach_high > 64)
        low, reach_low = tl.where(enough, pivot, low), tl.where(enough, reach, reach_low)
        high, reach_high = tl.where(enough, high, pivot), tl.where(enough, reach_high, reach)
        steps += 1

    threshold = _to_float(low)
    if reach_low > topk:
        tied = values == threshold
        values = mark_absent(values, ~tied | (PLACES(tied) < topk - reach_high))
    return values >= threshold


@triton.jit
def _list_winners(
    values: tl.tensor, labels: tl.tensor, present: tl.tensor, floor: tl.tensor, topk: tl.tensor, winners: tl.tensor,
    PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store the labels of the best values above `floor`, if there is one. Returns how many."""
    if floor is not None:
        values = mark_absent(values, ~(values <= floor))
        present = COUNT(values == values)
    tl.debug_barrier()  # `winners` may be the memory that the threads have just read their candidates from
    flags = _winners(values, present, topk, PLACES, COUNT)
    tl.store(winners + PLACES(flags), labels, flags)
    return tl.minimum(present, topk)


@triton.jit
def _choose_in_run(
    run: Run, floor: tl.tensor, topk: tl.tensor, winners: tl.tensor,
    SIZE: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`_list_winners` for a run that fits SIZE lanes."""
    source, low, high, bias = run
    base = low // GROUP * GROUP
    lane = LANES(SIZE, 4)
    values = tl.load(source + base + lane, lane < tl.cdiv(high - base, GROUP) * GROUP, float("nan"))
    return _list_winners(values, lane + (base + bias), high - low, floor, topk, winners, PLACES, COUNT)


@triton.jit
def _choose_in_groups(
    scores: tl.tensor, groups: tl.tensor, floor: tl.tensor, topk: tl.tensor, winners: tl.tensor, bias: tl.tensor,
    LIST: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Replace a list of groups by the best keys in them. A thread reads half a group at a time."""
    half = LANES(2 * LIST, 1)
    position = tl.load(winners + half // 2, half // 2 < groups, -1) * GROUP + half % 2 * 4
    position = tl.join(position, position + 2).reshape(4 * LIST)
    position = tl.join(position, position + 1).reshape(GROUP * LIST)
    position = tl.max_contiguous(tl.multiple_of(position, 4), 4)
    values = tl.load(scores + position, position >= 0, float("nan"))
    # `groups * GROUP` overcounts where the range ends inside a group. That is harmless: a floor brings a recount, and
    # without one there are topk groups, so at least topk keys.
    return _list_winners(values, position + bias, groups * GROUP, floor, topk, winners, PLACES, COUNT)


@triton.jit
def _merge(
    ids: tl.tensor, kept_scores: tl.tensor, kept: tl.tensor,
    winners: tl.tensor, scores_by_id: tl.tensor, found: tl.tensor, topk: tl.tensor,
    LIST: tl.constexpr, LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Fold a panel's `found` winners into the `kept` ones of earlier panels, whose ids are lower."""
    lane = LANES(2 * LIST, 4)
    old, new = lane < kept, (lane >= LIST) & (lane < LIST + found)
    key = tl.load(tl.where(old, ids + lane, winners + (lane - LIST)), old | new, 0)
    values = tl.load(tl.where(old, kept_scores + lane, scores_by_id + key), old | new, float("nan"))
    tl.debug_barrier()  # every thread has read the kept ones before any overwrites them
    flags = _winners(values, kept + found, topk, PLACES, COUNT)
    places = PLACES(flags)
    tl.store(ids + places, key, flags)
    tl.store(kept_scores + places, values, flags)


@triton.jit
def choose_row(
    chunk: Chunk, ids: tl.tensor, id_scores: tl.tensor, LIST: tl.constexpr, GROUPED: tl.constexpr, MERGED: tl.constexpr,
    LANES: tl.constexpr, PLACES: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Write one row's `ids` and, unless that is None, their `id_scores`.

    LIST is at least `topk`. GROUPED says that the panel is long enough to have maxima, and MERGED that there are
    several panels.
    """
    panel_start, panel, topk = chunk.panel_start, chunk.panel_step * WORDS, chunk.topk
    local = tl.num_programs(0) - 1 - tl.program_id(0)  # under causal ranges, the longest rows first
    row = (chunk.first + local).to(tl.int64)
    start, end = row_range(chunk, row)
    low, high = within_panel(chunk, start), within_panel(chunk, end)
    scores = workspace_row(chunk, local)
    ids += row * topk
    slot = LANES(LIST, 1)

    if end - start <= topk:  # every key wins
        tl.store(ids + slot, tl.where(slot < end - start, start + slot, -1), slot < topk)
        if id_scores is not None:
            position = start - panel_start + slot
            here = (position >= low) & (position < high)
            padding = (slot >= end - start) & (slot < topk)
            tl.store(id_scores + row * topk + slot, tl.load(scores + position, here, -INFINITY), here | padding)
    elif high > low:
        winners = ids
        if MERGED:
            winners, kept_scores = (scores + panel).to(tl.pointer_type(tl.int32)), scores + panel + panel // GROUP
            kept = tl.minimum(tl.maximum(panel_start - start, 0), topk)
            # Once topk are kept, a later key must beat the worst of them. Until then the floor is NaN, which bars none.
            floor = mark_absent(tl.min(tl.load(kept_scores + slot, slot < kept, INFINITY), 0), kept == topk)
        else:
            floor: tl.constexpr = None  # type: ignore[no-redef]

        # A short row chooses among its scores, a long one among its groups' maxima.
        grouped = needs_groups(low, high, LIST)
        run_low, run_high = tl.where(grouped, low // GROUP, low), tl.where(grouped, tl.cdiv(high, GROUP), high)
        source, bias = scores + tl.where(grouped, chunk.panel_step, 0) * WORDS, tl.where(grouped, 0, panel_start)
        run = Run(source, run_low, run_high, bias)
        span = run_high - run_low // GROUP * GROUP
        if span <= 2 * LIST:
            found = _choose_in_run(run, floor, topk, winners, 2 * LIST, LANES, PLACES, COUNT)
        elif span <= 4 * LIST:
            found = _choose_in_run(run, floor, topk, winners, 4 * LIST, LANES, PLACES, COUNT)
        else:
            found = _choose_in_run(run, floor, topk, winners, GROUP * LIST, LANES, PLACES, COUNT)
        tl.debug_barrier()  # the list is complete before other threads read it
        if GROUPED and grouped:
            found = _choose_in_groups(scores, found, floor, topk, winners, panel_start, LIST, LANES, PLACES, COUNT)
            tl.debug_barrier()

        if MERGED:
            _merge(ids, kept_scores, kept, winners, scores - panel_start, found, topk, LIST, LANES, PLACES, COUNT)
            tl.debug_barrier()
        if id_scores is not None:
            if MERGED:
                best = tl.load(kept_scores + slot, slot < topk)
            else:
                best = tl.load(scores + tl.load(ids + slot, slot < topk, 0), slot < topk)
            tl.store(id_scores + row * topk + slot, best, slot < topk)


@triton.jit
def _lanes(SIZE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE)


@triton.jit
def _count_flags(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def _places(flags: tl.tensor) -> tl.tensor:
    return tl.cumsum(flags.to(tl.int32)) - flags.to(tl.int32)


@triton.jit(do_not_specialize=COUNTS)
def choose_kernel(
    workspace: tl.tensor, row_step: tl.tensor, panel_step: tl.tensor, panel_start: tl.tensor, first: tl.tensor,
    ranges: Ranges, keys: tl.tensor, topk: tl.tensor,
    ids: tl.tensor, id_scores: tl.tensor, LIST: tl.constexpr, GROUPED: tl.constexpr, MERGED: tl.constexpr,
) -> None:  # fmt: skip
    chunk = Chunk(workspace, row_step, panel_step, panel_start, first, ranges, keys, topk)
    choose_row(chunk, ids, id_scores, LIST, GROUPED, MERGED, _lanes, _places, _count_flags)


def launch_options(width: int, decoding: bool) -> dict[str, int]:
    return {"num_warps": width // 128}
