"""The last launch of a captured chunk, which takes all the turns that are left.

A graph's launches are fixed before its ranges are known. Decoding would spend longer on the empty turns of the worst
case than on its keys, so it launches only a few, and then this slower kernel, which usually finds nothing to do.
"""

import triton
import triton.language as tl

from longspan.ops.select.triton_choose import Run, count_flags, kept_scores_of, merge, places
from longspan.ops.select.triton_score import Factors, Operands
from longspan.ops.select.triton_tasks import COUNTS, TEAM_SIZE, Chunk, Ranges, keys_in_any, lanes, ledger, window_of
from longspan.ops.select.triton_teams import score_team, team_windows


@triton.jit
def _merge_window(
    chunk: Chunk, local: tl.tensor, turn: tl.tensor, ids: tl.tensor, id_scores: tl.tensor, LIST: tl.constexpr
) -> None:
    """Fold a window's keys, LIST at a time, into the row's `topk` winners from earlier turns."""
    window, topk, slot = window_of(chunk, local, turn), chunk.topk, tl.arange(0, LIST)
    row, kept_scores = (chunk.first + local).to(tl.int64), kept_scores_of(window)
    for low in range(0, window.high, LIST):
        run = Run(window.scores, low, tl.minimum(low + LIST, window.high), window.origin)
        merge(ids + row * topk, kept_scores, topk, run, None, topk, LIST, lanes, places, count_flags)
        tl.debug_barrier()
    if id_scores is not None:
        changed = slot < tl.where(window.high > 0, topk, 0)
        tl.store(id_scores + row * topk + slot, tl.load(kept_scores + slot, changed), changed)


@triton.jit(do_not_specialize=COUNTS)
def finish_kernel(
    workspace: tl.tensor, ranges: Ranges, keys: tl.tensor, topk: tl.tensor, score_all: tl.tensor, first: tl.tensor,
    rows: tl.tensor, row_words: tl.tensor, room: tl.tensor, planned: tl.tensor, turn: tl.tensor,
    ids: tl.tensor, id_scores: tl.tensor, operands: Operands, factors: Factors,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, LIST: tl.constexpr, KEYS: tl.constexpr,
    TEAM: tl.constexpr, HEAD_TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program scores and merges by itself, for one team of the turn before `turn`."""
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    leader = tl.program_id(0)
    size = tl.load(ledger(chunk) + TEAM_SIZE + leader)
    while size > 0:
        window = team_windows(chunk, leader, size, turn, TEAM)
        begin, end = keys_in_any(window)
        if begin < end:
            score_team(
                chunk, operands, factors, leader, size, window, begin, tl.cdiv(end - begin, KEYS), False,
                HEADS, DIM, WIDTH, KEYS, HEAD_TILE, STAGES,
            )  # fmt: skip
            tl.debug_barrier()
            for member in range(size):
                _merge_window(chunk, leader + member, turn, ids, id_scores, LIST)
            tl.debug_barrier()
        size, turn = tl.where(begin < end, size, 0), turn + 1
