"""Launching the selector's kernels: each turn of the schedule is planned if need be, scored, and chosen from."""

import dataclasses
import importlib
from functools import cached_property

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from longspan.device.launch import Series, ceil_div, launch, padded, target_of
from longspan.device.storage import Paged, paged, strided, through_a_table
from longspan.device.tiles import Rows
from longspan.ops.select import configs
from longspan.ops.select.configs import GROUP, LEDGER_ROWS, LEDGER_WORDS, STEP, TILE, WORDS
from longspan.ops.select.problem import Problem
from longspan.ops.select.schedule import Schedule, Survey, Turn
from longspan.ops.select.triton_finish import finish_kernel
from longspan.ops.select.triton_plan import plan_kernel, survey_kernel
from longspan.ops.select.triton_score import Factors, Operands, PagedFactors, score_kernel
from longspan.ops.select.triton_slots import ids_to_slots
from longspan.ops.select.triton_tasks import Ranges
from longspan.ops.select.triton_teams import teams_kernel

MOST_TEAM_HEADS = 64  # four queries with more do not fit a program's registers
PLANNED_PROGRAMS = 6  # that score tiles, for each processor. Few, because they often find nothing to do
PLAN_WARPS = 8


def _is_aligned(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    steps = [stride * tensor.element_size() for stride in outer]
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(step > 0 and step % 16 == 0 for step in steps)


def _suits_descriptors(problem: Problem) -> bool:
    """Whether TMA can read a head of the queries, and the keys, as whole tiles."""
    q, k = problem.q, problem.k
    whole_tiles = problem.table is None or k.shape[1] >= STEP
    return whole_tiles and q.stride(1) == q.shape[2] == padded(q.shape[2], 32) and _is_aligned(q) and _is_aligned(k)


def _has_lone_queries(problem: Problem) -> bool:
    """Whether rows will hardly share keys, and their heads may be summed in any order."""
    sequences = 0 if problem.table is None else problem.table.shape[0]
    return problem.q.shape[0] <= min(sequences, configs.LONE_ROWS) and not problem.batch_invariant


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.accelerator.device_index(device.index):
        return torch.cuda.is_current_stream_capturing()


def _operands(problem: Problem) -> tuple[Operands, Factors | PagedFactors]:
    k, k_scale, table, weights = problem.k, problem.k_scale, problem.table, problem.weights
    keys = strided(k) if table is None else paged(k, table)
    operands = Operands(strided(problem.q), keys, Rows(weights, *weights.stride()))
    factors = Factors(k_scale, 1 if k_scale is None else k_scale.stride(-1), problem.scale)
    if k_scale is None or not isinstance(keys, Paged):
        return operands, factors
    return operands, PagedFactors(*factors, k_scale.stride(0), keys.page_bits, table)


def _series(kernel: object, device: torch.device, tiles: configs.Tiles) -> Series:
    limit = {} if tiles.registers is None else {"maxnreg": tiles.registers}
    return Series(kernel, device, num_warps=tiles.warps, num_stages=tiles.stages, **limit)


class Launcher:
    """The kernels and arguments that every turn of one call shares."""

    def __init__(self, problem: Problem, ids: Tensor, scores: Tensor | None, backend: str) -> None:
        q, longest = problem.q, problem.longest
        (queries, heads, dim), size = q.shape, q.element_size()
        self.problem, self.device, self.outputs, self.backend = problem, q.device, (ids, scores), backend
        architecture, self.processors = target_of(self.device)
        config, decoding = configs.config_for(architecture, size, dim), queries <= configs.DECODE_QUERIES

        # Which of the two scoring kernels the call may use, with their tiles.
        teams = config.decode if config.decode.queries <= 4 else None
        if teams and heads > MOST_TEAM_HEADS:
            teams = dataclasses.replace(teams, queries=1)
        if teams and problem.table is not None:
            teams = dataclasses.replace(teams, stages=through_a_table(teams.stages))
        may_differ = decoding and not problem.batch_invariant  # from the tiles' bits, as teams of one do
        self.teams = teams if teams and (may_differ or teams.queries == 4) else None
        self.tiles = None if decoding and self.teams else config.decode if may_differ else config.score
        if self.tiles and problem.table is not None:  # the keys' addresses need more registers than TMA does
            self.tiles = dataclasses.replace(self.tiles, registers=None)
        readable = config.descriptors and _suits_descriptors(problem)
        self.descriptors = readable and problem.table is None  # for tiles, whose keys may span pages
        self.gluon_tiles = self.gluon_teams = self.lone = False
        if readable and backend == "hopper" and dim * size >= 128:
            if self.tiles and self.descriptors and config.hopper_score and heads % config.hopper_score.stages == 0:
                self.tiles, self.gluon_tiles = config.hopper_score, True
            if self.teams and config.hopper_decode and self.teams.queries == 4:
                self.teams, self.gluon_teams = config.hopper_decode, True
            if config.hopper_lone and _has_lone_queries(problem):
                self.tiles, self.teams, self.gluon_teams, self.lone = None, config.hopper_lone, True, True
        self.schedule = Schedule(
            problem, self.teams is not None and not self.lone, self.tiles.queries if self.tiles else 1
        )

        self.workspace = q.new_empty(self.schedule.words, dtype=torch.float32)
        ranges = Ranges(problem.starts, problem.ends, problem.starts.stride(0), problem.ends.stride(0))
        self.call = (self.workspace, ranges, problem.keys, problem.topk, int(scores is not None))
        self.width, width = padded(dim, 32 if size == 1 else 16), self.schedule.width
        self.scoring = (*_operands(problem), heads, dim, self.width, width)

        choice = importlib.import_module(f"longspan.ops.select.{backend}_choose")
        options = choice.launch_options(width, decoding)
        options["num_warps"] = configs.CHOICE_WARPS.get(architecture, options["num_warps"])
        self.chooser = Series(choice.choose_kernel, self.device, **options)
        self.choosing = (ids, scores, width, longest > GROUP * width, longest > self.schedule.panel)

    @cached_property
    def short_chooser(self) -> Series:
        return Series(self.chooser.kernel, self.device, num_warps=self.schedule.width // 512, maxnreg=128)

    @cached_property
    def planner(self) -> Series:
        return Series(plan_kernel, self.device, num_warps=PLAN_WARPS)

    @cached_property
    def tile_scorer(self) -> tuple[Series, tuple[object, ...]]:
        problem, tiles = self.problem, self.tiles
        assert tiles is not None
        shared = (*self.scoring, tiles.keys, tiles.queries)
        if not self.descriptors:
            return _series(score_kernel, self.device, tiles), (*shared, None, None)
        blocks = (problem.q.flatten(1), [tiles.queries, self.width]), (problem.k, [tiles.keys, self.width])
        if self.gluon_tiles:
            from longspan.ops.select import hopper_score

            descriptors = [hopper_score.describe(*block) for block in blocks]
            return _series(hopper_score.score_kernel, self.device, tiles), (*shared, *descriptors, tiles.stages)
        descriptors = [TensorDescriptor.from_tensor(*block) for block in blocks]
        return _series(score_kernel, self.device, tiles), (*shared, *descriptors)

    @cached_property
    def team_scorer(self) -> tuple[Series, tuple[object, ...]]:
        teams = self.teams
        assert teams is not None
        head_tile = padded(self.problem.q.shape[1], 16 // teams.queries)
        arguments = (*self.scoring, teams.keys, teams.queries, head_tile, teams.stages)
        if self.gluon_teams:
            from longspan.ops.select import hopper_score, hopper_teams

            descriptor = hopper_score.describe(self.problem.k, [teams.keys, self.width])
            return _series(hopper_teams.teams_kernel, self.device, teams), (*arguments, descriptor)
        return _series(teams_kernel, self.device, teams), arguments

    def survey(self) -> Survey:
        queries = self.problem.q.shape[0]
        launch(survey_kernel, ceil_div(queries, LEDGER_ROWS), self.device, *self.call, queries)
        return Survey(self.workspace[: 2 * ceil_div(queries, TILE)].view(torch.int32))

    def run(self, turn: Turn) -> None:
        first, rows, row_words, room, planned, number, finishes = turn
        chunk = (*self.call, first, rows, row_words // WORDS, room // STEP, int(planned), number)
        tiles, teams, processors = self.tiles, self.teams, self.processors
        if finishes:
            series, arguments = self.team_scorer
            launch(finish_kernel, 2 * processors, self.device, *chunk, *self.outputs, *arguments[:9], 3, num_warps=4)
            return
        if planned:
            assert teams is not None
            programs = max(processors * PLANNED_PROGRAMS, LEDGER_ROWS // TILE) if tiles else 0
            capacity = (self.schedule.words - LEDGER_WORDS) // WORDS
            self.planner.launch(1, *chunk, capacity, programs, self.schedule.width, teams.queries, teams.keys)
        if tiles:
            if not planned:
                programs = _equal_shares(ceil_div(rows, tiles.queries), room, tiles, processors)
            series, arguments = self.tile_scorer
            series.launch(programs, *chunk, *arguments)
        if teams and (planned or not tiles):
            pooled = planned or self.lone  # all the rows' tiles are then shared out as one task
            programs = _equal_shares(1 if pooled else rows, room * (rows if pooled else 1), teams, processors)
            series, arguments = self.team_scorer
            series.launch(programs, *chunk, *arguments)
        self._choose(turn, chunk)

    def _choose(self, turn: Turn, chunk: tuple[object, ...]) -> None:
        if self.backend != "hopper":
            self.chooser.launch(turn.rows, *chunk, *self.choosing)
            return
        width, many = self.schedule.width, turn.rows > 2 * self.processors
        all_short = many and self.problem.longest <= 4 * width
        divided = many and not all_short and (turn.planned or turn.room <= GROUP * width)
        if all_short or (divided and turn.number == 0):
            self.short_chooser.launch(turn.rows, *chunk, *self.outputs, width, False, False, int(divided), True)
        if not all_short:
            self.chooser.launch(turn.rows, *chunk, *self.choosing, int(divided), False)


def _equal_shares(tasks: int, keys: int, tiles: configs.Tiles, processors: int) -> int:
    """Programs that fill the GPU, the same number for each task, unless its `keys` are too few."""
    return tasks * min(ceil_div(processors * tiles.programs_per_processor, tasks), ceil_div(keys, tiles.keys))


def select(problem: Problem, ids: Tensor, scores: Tensor | None, backend: str) -> None:
    launcher = Launcher(problem, ids, scores, backend)
    schedule = launcher.schedule
    if schedule.wants_finish() and _is_capturing(problem.device):
        turns = schedule.turns_with_finish()
    elif schedule.wants_survey() and not _is_capturing(problem.device):
        turns = schedule.turns(launcher.survey())
    else:
        turns = schedule.turns(None)
    for turn in turns:
        launcher.run(turn)
    if problem.table is not None:
        ids_to_slots(ids, problem.table, problem.k.shape[1])
