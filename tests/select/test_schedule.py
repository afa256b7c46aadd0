"""The host's schedule, with no kernel run: it covers every key, keeps the cap, and grows as the work does."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longspan.ops.select.configs import GROUP, LEDGER_ROWS, LEDGER_WORDS, STEP, TILE
from longspan.ops.select.problem import Problem
from longspan.ops.select.schedule import Schedule, Survey


def schedule_of(queries, keys, topk=2048, chunk=None, cap=2**28):
    q, k = torch.empty(queries, 1, 1, device="meta"), torch.empty(keys, 1, device="meta")
    return Schedule(Problem(q, k, q, q, q, None, None, topk, 1.0, chunk, cap, False, False, None), True, TILE)


def survey_of(longest, scattered=False):
    """Of tiles whose rows need at most `longest` keys of room."""
    steps = (torch.as_tensor(longest) + STEP - 1) // STEP
    return Survey(torch.stack([steps, torch.full_like(steps, scattered)], 1).flatten())


def test_packed_documents_take_turns_in_proportion_to_their_tokens():
    for tokens in (2**17, 2**20, 2**23):
        survey = survey_of(torch.arange(TILE, tokens + 1, TILE).sub(1).remainder(4096) + 1)
        assert len(list(schedule_of(tokens, tokens).turns(survey))) == tokens // 16_384


def test_captured_decoding_takes_few_turns_beside_its_keys():
    for queries in (1, 64, 65, 256, 1024):
        for keys in (2**k for k in range(12, 26)):
            schedule = schedule_of(queries, keys)
            turns = schedule.turns_with_finish() if schedule.wants_finish() else schedule.turns(None)
            assert len(list(turns)) <= 3 + keys // 2**20


@settings(max_examples=300)
@given(
    queries=st.integers(1, 3000),
    keys=st.sampled_from([1, 1024, 16_384, 16_385, 40_000, 2**17, 2**17 + 1, 2**18 + 1, 10**6]),
    topk=st.sampled_from([1, 2048, 4096]),
    chunk=st.sampled_from([None, 17, 64, 100, 2048]),
    spare=st.sampled_from([0, 16_000, 17_000, 10**6, 10**7, 2**28, 2**31]),
    kind=st.sampled_from(["blind", "surveyed", "scattered", "captured"]),
    seed=st.integers(0, 9),
)
def test_every_schedule_covers_the_ranges_within_the_cap(queries, keys, topk, chunk, spare, kind, seed):
    width = 2048 if topk <= 2048 else 4096
    panel = min(64 * width, -(-keys // 1024) * 1024)
    cap = 4 * (panel + panel // GROUP * (panel > GROUP * width) + width * (keys > panel)) + spare  # one row's needs
    schedule = schedule_of(queries, keys, topk, chunk, cap)
    assert 4 * schedule.words <= cap
    longest = torch.full((-(-queries // TILE),), keys)
    if kind == "captured" and schedule.wants_finish():
        turns = schedule.turns_with_finish()
    elif kind in ("surveyed", "scattered"):
        longest = (longest * torch.rand(len(longest), generator=torch.Generator().manual_seed(seed)) ** seed).long()
        turns = schedule.turns(survey_of(longest, kind == "scattered"))
    else:
        turns = schedule.turns(None)

    longest, covered = longest.repeat_interleave(TILE)[:queries], torch.zeros(queries, dtype=torch.int64)
    for turn in turns:
        rows = slice(turn.first, turn.first + turn.rows)
        assert turn.rows <= min(chunk or queries, LEDGER_ROWS if turn.planned else queries)
        assert turn.rows * turn.row_words + turn.planned * LEDGER_WORDS <= schedule.words
        merges = int(longest[rows].max()) > min(turn.room, 64 * width)
        maxima = turn.room // GROUP * (turn.room > GROUP * width)
        assert turn.room % STEP == 0 and turn.room + maxima + merges * width <= turn.row_words
        assert not merges or (maxima >= width and keys > 64 * width)
        assert (covered[rows] == turn.number * turn.room).all()
        covered[rows] += keys if turn.finishes else turn.room
    assert (covered >= longest.clamp(min=1)).all()
