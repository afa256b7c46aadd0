"""The choice kernel: a program finds one row's exact top k, with all candidates in registers.

Keys are ranked by (score down, id up). A row too long to hold is first narrowed to the k groups with
the best maxima, ranked alike. Those hold every winner: a winner's group is outranked only by groups
with a better key, and there are fewer than k of those. So no buffer's need depends on the scores.

Scores are never NaN here, so NaN marks an absent candidate and fails every comparison.
"""

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import launch
from longspan.device.maths import INFINITY
from longspan.ops.select import configs
from longspan.ops.select.problem import Problem
from longspan.ops.select.triton_score import (
    COUNTS,
    GROUP,
    WORDS,
    Workspace,
    needs_groups,
    row_range,
    within_panel,
)

INTERPOLATIONS = tl.constexpr(12)  # smooth scores need about 8; bisection then ends within 32 more


@triton.jit
def _mark_absent(values: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.where(present, values, tl.full((), -1, tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def _to_rank(value: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does, with -0.0 and 0.0 both 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _to_float(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -0x80000000, rank).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def _winners(values: tl.tensor, present: tl.tensor, topk: tl.tensor) -> tl.tensor:
    """Flags the best `topk` of the `present` values that are not NaN; earlier ones win ties."""
    # Narrow [low, high) until exactly topk values reach low, or it holds a single float.
    low = _to_rank(tl.min(tl.where(values == values, values, INFINITY)))
    high = _to_rank(tl.max(tl.where(values == values, values, -INFINITY))) + 1
    reach_low, reach_high, steps = present, 0, 0
    while (reach_low > topk) & (low + 1 < high):
        share = (reach_low - topk).to(tl.float32) / (reach_low - reach_high).to(tl.float32)
        guess = _to_float(low) + (_to_float(high) - _to_float(low)) * share
        middle = (low >> 1) + (high >> 1)
        pivot = tl.where((guess == guess) & (steps < INTERPOLATIONS), _to_rank(guess), middle)
        pivot = tl.minimum(tl.maximum(pivot, low + 1), high - 1)
        reach = _count(values >= _to_float(pivot))
        enough = reach >= topk
        low, reach_low = tl.where(enough, pivot, low), tl.where(enough, reach, reach_low)
        high, reach_high = tl.where(enough, high, pivot), tl.where(enough, reach_high, reach)
        steps += 1

    threshold = _to_float(low)
    if reach_low > topk:
        tied = values == threshold
        values = _mark_absent(values, ~tied | (tl.cumsum(tied.to(tl.int32)) <= topk - reach_high))
    return values >= threshold


@triton.jit
def _places(flags: tl.tensor) -> tl.tensor:
    return tl.cumsum(flags.to(tl.int32)) - 1


@triton.jit
def _choose_in_run(
    source: tl.tensor, low: tl.tensor, high: tl.tensor, topk: tl.tensor,
    winners: tl.tensor, bias: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """List the positions, plus `bias`, of the best of `source[low:high]`."""
    position = low // GROUP * GROUP + tl.arange(0, SIZE)
    values = tl.load(source + position, position < tl.cdiv(high, GROUP) * GROUP)
    flags = _winners(_mark_absent(values, (position >= low) & (position < high)), high - low, topk)
    tl.store(winners + _places(flags), position + bias, flags)


@triton.jit
def _choose_in_groups(
    scores: tl.tensor, low: tl.tensor, high: tl.tensor, topk: tl.tensor,
    winners: tl.tensor, bias: tl.tensor, LIST: tl.constexpr,
) -> None:  # fmt: skip
    """Replace a list of `topk` groups by the best keys in them."""
    lane = tl.arange(0, LIST * GROUP)
    listed = lane // GROUP < topk
    position = tl.load(winners + lane // GROUP, listed, 0) * GROUP + lane % GROUP
    position = tl.max_contiguous(tl.multiple_of(position, GROUP), GROUP)
    present = listed & (position >= low) & (position < high)
    values = _mark_absent(tl.load(scores + position, listed), present)
    tl.debug_barrier()  # every thread has read the list before any overwrites it
    flags = _winners(values, _count(present), topk)
    tl.store(winners + _places(flags), position + bias, flags)


@triton.jit
def _merge(
    ids: tl.tensor, kept_scores: tl.tensor, kept: tl.tensor,
    winners: tl.tensor, scores_by_id: tl.tensor, found: tl.tensor, topk: tl.tensor, LIST: tl.constexpr,
) -> None:  # fmt: skip
    """Fold a panel's `found` winners into the `kept` ones of earlier panels, whose ids are lower."""
    lane = tl.arange(0, 2 * LIST)
    old, new = lane < kept, (lane >= LIST) & (lane < LIST + found)
    key = tl.load(tl.where(old, ids + lane, winners + (lane - LIST)), old | new, 0)
    values = _mark_absent(tl.load(tl.where(old, kept_scores + lane, scores_by_id + key), old | new), old | new)
    tl.debug_barrier()  # every thread has read the kept ones before any overwrites them
    flags = _winners(values, kept + found, topk)
    places = _places(flags)
    tl.store(ids + places, key, flags)
    tl.store(kept_scores + places, values, flags)


@triton.jit(do_not_specialize=COUNTS)
def _choose_kernel(
    workspace: tl.tensor, row_step: tl.tensor, panel_step: tl.tensor, panel_start: tl.tensor, first: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, range_strides: tl.tuple, keys: tl.tensor, topk: tl.tensor,
    ids: tl.tensor, id_scores: tl.tensor,
    LIST: tl.constexpr, GROUPED: tl.constexpr, MERGED: tl.constexpr,
) -> None:  # fmt: skip
    local = tl.num_programs(0) - 1 - tl.program_id(0)  # under causal ranges, the longest rows first
    row = (first + local).to(tl.int64)
    panel = panel_step * WORDS
    start, end = row_range(starts, ends, range_strides, row, keys)
    low, high = within_panel(start, panel_start, panel), within_panel(end, panel_start, panel)
    scores = workspace + local.to(tl.int64) * row_step * WORDS
    ids += row * topk
    slot = tl.arange(0, LIST)

    if end - start <= topk:
        tl.store(ids + slot, tl.where(slot < end - start, start + slot, -1), slot < topk)
        if id_scores is not None:
            position = start - panel_start + slot
            here = (position >= low) & (position < high)
            padding = (slot >= end - start) & (slot < topk)
            tl.store(id_scores + row * topk + slot, tl.load(scores + position, here, -INFINITY), here | padding)
    elif high > low:
        winners = ids
        if MERGED:
            winners = (scores + panel + panel // GROUP).to(tl.pointer_type(tl.int32))

        # A short row chooses among its scores, a long one among its groups' maxima.
        grouped = needs_groups(low, high, LIST)
        source = scores + tl.where(grouped, panel, 0)
        run_low, run_high = tl.where(grouped, low // GROUP, low), tl.where(grouped, tl.cdiv(high, GROUP), high)
        bias = tl.where(grouped, 0, panel_start)
        span = run_high - run_low // GROUP * GROUP
        if span <= 2 * LIST:
            _choose_in_run(source, run_low, run_high, topk, winners, bias, 2 * LIST)
        elif span <= 4 * LIST:
            _choose_in_run(source, run_low, run_high, topk, winners, bias, 4 * LIST)
        else:
            _choose_in_run(source, run_low, run_high, topk, winners, bias, GROUP * LIST)
        tl.debug_barrier()  # the list is complete before other threads read it
        if GROUPED:
            if grouped:
                _choose_in_groups(scores, low, high, topk, winners, panel_start, LIST)
                tl.debug_barrier()

        if MERGED:
            kept_scores = scores + panel + panel // GROUP + LIST
            kept = tl.minimum(tl.maximum(panel_start - start, 0), topk)
            found = tl.minimum(high - low, topk)
            _merge(ids, kept_scores, kept, winners, scores - panel_start, found, topk, LIST)
            tl.debug_barrier()
        if id_scores is not None:
            if MERGED:
                best = tl.load(kept_scores + slot, slot < topk)
            else:
                best = tl.load(scores + tl.load(ids + slot, slot < topk, 0), slot < topk)
            tl.store(id_scores + row * topk + slot, best, slot < topk)


def choose(
    problem: Problem,
    workspace: Workspace,
    first: int,
    rows: int,
    panel_start: int,
    ids: Tensor,
    id_scores: Tensor | None,
) -> None:
    launch(
        _choose_kernel, rows, ids.device, *workspace.geometry(problem, first, panel_start), ids, id_scores,
        workspace.width, workspace.panel > configs.GROUP * workspace.width, problem.k.shape[0] > workspace.panel,
        num_warps=configs.choice_warps(workspace.width),
    )  # fmt: skip
