"""The last launch of a captured chunk, which takes all the keys that its turns have left.

A graph's launches are fixed before its ranges are known. Decoding would spend longer on the empty turns of the worst
case than on its keys, so it launches only a few, and then this slower kernel, which usually finds nothing to do.

A task is one *part* of a team's remaining keys. Its program scores them LIST at a time, and keeps each row's winners in
the row's room. The program that ends a team's last task merges all the parts. No program waits for another.
"""

import triton
import triton.language as tl

from longspan.ops.select.triton_choose import Run, count_flags, kept_scores_of, merge, places
from longspan.ops.select.triton_score import Factors, Operands
from longspan.ops.select.triton_tasks import (
    COUNTS,
    PARTS_DONE,
    STEP,
    TASKS_TAKEN,
    TEAM_SIZE,
    UNFINISHED,
    Chunk,
    Ranges,
    Window,
    keys_in_any,
    lanes,
    ledger,
    row_range,
    window_of,
)
from longspan.ops.select.triton_teams import score_team

LEAST_LISTS = tl.constexpr(4)  # of keys in a part


@triton.jit
def _rest(chunk: Chunk, local: tl.tensor, turn: tl.tensor) -> Window:
    """All of a row's keys from this turn on."""
    window = window_of(chunk, local, turn)
    high = tl.where(window.high > 0, row_range(chunk, local)[1] - window.origin, 0)
    return Window(window.origin, window.low, high, window.scores, window.room)


@triton.jit
def _cut(rest: Window, begin: tl.tensor, end: tl.tensor, part: tl.tensor, LIST: tl.constexpr) -> Window:
    """Those of the keys that lie in `begin..end`. A part has LIST words each for scores, winners and their scores."""
    low, high = tl.maximum(rest.origin - begin, 0), tl.minimum(rest.origin + rest.high, end) - begin
    scores = rest.scores + part * 3 * LIST
    return Window(begin + low * 0, tl.where(high > low, low, 0), tl.where(high > low, high, 0), scores, rest.room)


@triton.jit
def _count_winners(window: Window, topk: tl.tensor) -> tl.tensor:
    return tl.minimum(window.high - window.low, topk)


@triton.jit
def _winners_of(window: Window, LIST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return (window.scores + LIST).to(tl.pointer_type(tl.int32)), window.scores + 2 * LIST


@triton.jit
def _merge_parts(
    chunk: Chunk, local: tl.tensor, turn: tl.tensor, begin: tl.tensor, end: tl.tensor, part_keys: tl.tensor,
    ids: tl.tensor, id_scores: tl.tensor, LIST: tl.constexpr,
) -> None:  # fmt: skip
    """Fold the parts' winners into the row's `topk` from the earlier turns."""
    rest, topk = _rest(chunk, local, turn), chunk.topk
    first_slot, kept_scores = (chunk.first + local).to(tl.int64) * topk, kept_scores_of(rest)
    for part in range(tl.cdiv(end - begin, part_keys)):
        part_begin = begin + part * part_keys
        window = _cut(rest, part_begin, part_begin + tl.minimum(part_keys, end - part_begin), part, LIST)
        if window.high > 0:
            winners, scores = _winners_of(window, LIST)
            run = Run(scores, 0, _count_winners(window, topk), None)
            merge(ids + first_slot, kept_scores, topk, run, winners, topk, LIST, lanes, places, count_flags)
    if id_scores is not None:
        slot = tl.arange(0, LIST)
        changed = slot < tl.where(rest.high > 0, topk, 0)
        tl.store(id_scores + first_slot + slot, tl.load(kept_scores + slot, changed), changed)


@triton.jit(do_not_specialize=COUNTS)
def finish_kernel(
    workspace: tl.tensor, ranges: Ranges, keys: tl.tensor, topk: tl.tensor, score_all: tl.tensor, first: tl.tensor,
    rows: tl.tensor, row_words: tl.tensor, room: tl.tensor, planned: tl.tensor, turn: tl.tensor,
    ids: tl.tensor, id_scores: tl.tensor, operands: Operands, factors: Factors,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, LIST: tl.constexpr, KEYS: tl.constexpr,
    TEAM: tl.constexpr, HEAD_TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The ledger is that of the turn before `turn`."""
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    unfinished = tl.load(ledger(chunk) + UNFINISHED)
    if unfinished == 0:
        return
    parts = tl.minimum(tl.cdiv(tl.num_programs(0) * TEAM, unfinished), room * STEP // (3 * LIST))
    task = tl.atomic_add(ledger(chunk) + TASKS_TAKEN, 1)
    while task < rows * parts:
        leader, part = task // parts, task % parts
        size = tl.load(ledger(chunk) + TEAM_SIZE + leader)
        rests = _rest(chunk, tl.where(tl.arange(0, TEAM) < size, leader + tl.arange(0, TEAM), rows), turn)
        begin, end = keys_in_any(rests)
        part_keys = tl.maximum(tl.cdiv(end - begin, parts * LIST), LEAST_LISTS) * LIST
        team_parts = tl.cdiv(end - begin, part_keys)
        if part < team_parts:
            part_begin = begin + part * part_keys
            for lists in range(tl.cdiv(tl.minimum(part_keys, end - part_begin), LIST)):
                key = part_begin + lists * LIST
                score_team(
                    chunk, operands, factors, leader, size, _cut(rests, key, key + LIST, part, LIST), key, LIST // KEYS,
                    False, HEADS, DIM, WIDTH, KEYS, HEAD_TILE, STAGES,
                )  # fmt: skip
                tl.debug_barrier()
                for member in range(size):
                    rest = _rest(chunk, leader + member, turn)
                    new = _cut(rest, key, key + LIST, part, LIST)
                    if new.high > 0:
                        winners, scores = _winners_of(new, LIST)
                        kept = _count_winners(_cut(rest, part_begin, key, part, LIST), topk)
                        run = Run(new.scores, new.low, new.high, key)
                        merge(winners, scores, kept, run, None, topk, LIST, lanes, places, count_flags)
            if tl.atomic_add(ledger(chunk) + PARTS_DONE + leader, 1) == team_parts - 1:
                tl.debug_barrier()
                for member in range(size):
                    _merge_parts(chunk, leader + member, turn, begin, end, part_keys, ids, id_scores, LIST)
        task = tl.atomic_add(ledger(chunk) + TASKS_TAKEN, 1)
