"""Cutting a call into chunks of rows that fit the workspace, and each chunk into turns.

The ranges are on the device, and the host never waits for them. So it starts by assuming that any row may span all the
keys, or all of a sequence's pages. A long call also has its ranges surveyed, and goes by the survey from the moment
that it arrives. No id depends on the schedule.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.device.launch import ceil_div
from longspan.ops.select.configs import DECODE_QUERIES, GROUP, LEDGER_ROWS, LEDGER_WORDS, STEP, TILE, list_width
from longspan.ops.select.problem import Problem, allocated

AMPLE_WORDS = 2**26  # a workspace grows no further for the sake of fewer turns
MOST_ROWS = 16_384  # in a surveyed chunk
FEW_TURNS = 8  # a call with no more needs no survey
FEW_PAIRS = 2**17  # of decoding queries and keys: scoring them all takes no longer than a plan
FEW_KEYS = 2**14  # likewise for a tile of queries


class Turn(NamedTuple):
    """The launches for one window of a chunk's rows."""

    first: int
    rows: int
    row_words: int
    room: int  # keys
    planned: bool
    number: int
    finishes: bool = False  # takes all the later turns too


class Survey:
    """What `survey_kernel` found, on its way to the host."""

    def __init__(self, findings: Tensor) -> None:
        self.findings = findings.to("cpu", non_blocking=True, copy=True)
        self.copied = torch.accelerator.current_stream(findings.device).record_event() if findings.is_cuda else None
        self.steps: list[int] = []
        self.scattered: list[int] = []

    def has_arrived(self) -> bool:
        if not self.steps and (self.copied is None or self.copied.query()):
            self.steps, self.scattered = self.findings.view(-1, 2).T.tolist()
        return bool(self.steps)

    def longest(self, first: int, rows: int) -> int:
        """Room that holds any of these rows."""
        return STEP * max(1, *self.steps[first // TILE : ceil_div(first + rows, TILE)])

    def any_scattered(self, first: int, rows: int) -> bool:
        return any(self.scattered[first // TILE : ceil_div(first + rows, TILE)])


class Schedule:
    """`teams` says whether the call may be scored by teams, and `tile` is the rows that its other kernel takes."""

    def __init__(self, problem: Problem, teams: bool, tile: int) -> None:
        self.queries, self.keys, self.longest, self.tile = problem.q.shape[0], problem.keys, problem.longest, tile
        self.width = list_width(problem.topk)
        self.panel = GROUP * GROUP * self.width
        self.all_keys = ceil_div(self.longest, 1024) * 1024
        self.most_rows = min(problem.query_chunk_size or self.queries, self.queries)

        least = self._least_row_words(self.all_keys)
        self.words = least * problem.chunk_rows(4 * least)
        if self.queries <= DECODE_QUERIES:
            teams &= self.queries > 1 and self.queries * self.longest > FEW_PAIRS
        else:
            teams &= self.keys > FEW_KEYS
        if teams or self.longest > self.panel:
            allowed = (problem.workspace_bytes - problem.spent_bytes) // 512 * 128
            useful = LEDGER_WORDS + self.most_rows * self._row_words(self.all_keys, True)
            self.words = max(self.words, min(allowed, useful, AMPLE_WORDS))
        self.may_plan = teams and self.words >= LEDGER_WORDS + least
        # A call with nearly as many queries as keys is mostly prefill. It is planned only where a survey asks for it.
        self.plans = self.may_plan and (self.queries <= DECODE_QUERIES or 2 * self.queries <= self.keys)

    def _row_words(self, room: int, merges: bool) -> int:
        maxima = room // GROUP if room > GROUP * self.width else 0
        return allocated(4 * (room + maxima + merges * self.width)) // 4

    def _least_row_words(self, longest: int) -> int:
        """With less, a row would take more merges than its length calls for."""
        return self._row_words(min(longest, self.panel), longest > self.panel)

    def _rows_that_fit(self, row_words: int, planned: bool, left: int) -> int:
        rows = min((self.words - planned * LEDGER_WORDS) // row_words, self.most_rows, left)
        rows = min(rows, LEDGER_ROWS) if planned else rows
        return rows - rows % self.tile if self.tile < rows < left else rows

    def _first_turn(self, first: int, rows: int, longest: int, planned: bool) -> Turn:
        """With as much room as the rows can use, or get."""
        available = (self.words - planned * LEDGER_WORDS) // rows // 128 * 128
        row_words = self._row_words(longest, longest > self.panel)
        if row_words <= available:
            return Turn(first, rows, row_words, longest, planned, 0)
        return Turn(first, rows, available, (available - self.width) // (STEP + STEP // GROUP) * STEP, planned, 0)

    def _blind_chunk(self, first: int) -> Turn:
        rows = self._rows_that_fit(self._least_row_words(self.all_keys), self.plans, self.queries - first)
        return self._first_turn(first, rows, self.all_keys, self.plans)

    def _surveyed_chunk(self, first: int, survey: Survey) -> Turn:
        left = self.queries - first

        def fitting(rows: int, planned: bool) -> int:
            return self._rows_that_fit(self._least_row_words(self._longest(survey, first, rows)), planned, left)

        counts = [*range(TILE, min(left, MOST_ROWS), TILE), min(left, MOST_ROWS)]
        too_many = bisect.bisect(counts, False, key=lambda rows: fitting(rows, False) < rows)
        rows = counts[too_many - 1] if too_many else fitting(counts[0], False)
        planned = self.may_plan and survey.any_scattered(first, rows)
        if planned:
            rows = min(rows, fitting(rows, True))
        return self._first_turn(first, rows, self._longest(survey, first, rows), planned)

    def _longest(self, survey: Survey, first: int, rows: int) -> int:
        return min(survey.longest(first, rows), self.all_keys)

    def _most_turns(self) -> int:
        turn = self._blind_chunk(0)
        return ceil_div(self.queries, turn.rows) * ceil_div(self.longest, turn.room)

    def wants_survey(self) -> bool:
        return self._most_turns() > FEW_TURNS and 2 * ceil_div(self.queries, TILE) <= self.words

    def turns(self, survey: Survey | None) -> Iterator[Turn]:
        first = 0
        while first < self.queries:
            turn = self._surveyed_chunk(first, survey) if survey and survey.has_arrived() else self._blind_chunk(first)
            yield turn
            for number in range(1, ceil_div(self.longest, turn.room)):
                if survey and survey.has_arrived() and number * turn.room >= survey.longest(first, turn.rows):
                    break
                yield turn._replace(number=number)
            first += turn.rows

    def wants_finish(self) -> bool:
        """Whether a captured call would lose much time to empty turns, if it proved to be decoding."""
        return self.plans and self.longest > self.panel and self._most_turns() > 1

    def turns_with_finish(self) -> Iterator[Turn]:
        """Chunks are sized for a batch that reads every key with four queries."""
        chunks = ceil_div(6 * self.keys, self.words)
        most_rows = ceil_div(self.queries, chunks * TILE) * TILE
        least = self._row_words(2 * GROUP * self.width, True)
        first = 0
        while first < self.queries:
            rows = min(self._rows_that_fit(least, True, self.queries - first), most_rows)
            turn = self._first_turn(first, rows, self.all_keys, True)
            yield turn
            if turn.room < self.longest:
                yield turn._replace(number=1, finishes=True)
            first += rows
