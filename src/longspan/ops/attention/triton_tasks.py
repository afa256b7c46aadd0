"""How every attention kernel starts, portable or Hopper: the arguments that all take, and finding a task.

A task is one tile of rows of one sequence. Its walk is the tiles of columns that those rows see. They are found in two
steps, so that a program with a spare slot can return in between.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import launch, target_of
from longspan.device.storage import (
    Packing,
    Span,
    Strided,
    locate_slot,
    packing_of,
    paged,
    slot_count,
    span_of,
    strided,
    through_a_table,
    with_alignment_shown,
    within_offsets,
)
from longspan.device.visits import (
    PLAN_TILE,
    Band,
    Plan,
    TileRange,
    entries_in_plan,
    rows_in_plan,
    tiles_in_band,
    transposed,
    window_band,
)
from longspan.ops.attention import configs
from longspan.ops.attention.plan import TILE, Schedule
from longspan.ops.attention.problem import Problem

assert TILE == PLAN_TILE.value  # plans are built without Triton, so they cannot import the kernels' constant


class Operands(NamedTuple):
    q: Strided
    k: Strided  # or, in the kernels that read pages, `Paged`
    v: Strided
    queries: Packing
    keys: Packing


class Scoring(NamedTuple):
    """How a product of a query and a key becomes a logit."""

    scale: tl.tensor
    softcap: tl.tensor  # None is off


class Counts(NamedTuple):
    """A problem's integers. Kernels take them one by one, since `do_not_specialize` does not reach into a tuple."""

    sequences: tl.tensor
    query_tokens: tl.tensor
    key_tokens: tl.tensor  # of each cache, when padded
    heads: tl.tensor
    group: tl.tensor  # query heads for each key head
    left: tl.tensor
    right: tl.tensor


COUNTS = ["slots", *Counts._fields]  # these change from call to call, and must not select a compiled variant


class Task(NamedTuple):
    """The rows that a program owns."""

    slot: tl.tensor
    rows: Span  # their sequence; under a plan, it ends where the task's rows do
    first: tl.tensor  # the tile's first row within `rows`; past their end if the slot is a spare one


class Walk(NamedTuple):
    """The columns that a task's rows see."""

    columns: Span
    band: Band
    tiles: TileRange


@triton.jit
def locate_program(
    plan: Plan, slots: tl.tensor, heads: tl.tensor, LAST_FIRST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's head and slot, such that the longest tasks start first.

    A plan lists those first. Under a causal mask they are the first keys, or the last queries (LAST_FIRST).
    """
    program = tl.program_id(0)
    if plan is not None:
        head, slot = program % heads, program // heads
    elif LAST_FIRST:
        head, slot = program // slots, slots - 1 - program % slots
    else:
        head, slot = program // slots, program % slots
    return head, slot


@triton.jit
def locate_task(
    operands: Operands, counts: Counts, plan: Plan, slot: tl.tensor, ROWS: tl.constexpr, BY_KEY: tl.constexpr = False
) -> Task:
    """The slot's ROWS rows, which are queries or, BY_KEY, keys."""
    packing, tokens = (operands.keys, counts.key_tokens) if BY_KEY else (operands.queries, counts.query_tokens)
    sequence, first = locate_slot(packing, counts.sequences, slot, ROWS)
    rows = span_of(packing, sequence, counts.sequences, tokens)
    if plan is not None:
        first, end = rows_in_plan(plan, slot, ROWS)
        rows = Span(sequence, rows.start, end)
    return Task(slot, rows, first)


@triton.jit
def locate_walk(
    operands: Operands, counts: Counts, plan: Plan, task: Task,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BY_KEY: tl.constexpr = False,
) -> Walk:  # fmt: skip
    """The task's columns, in tiles of COLUMNS. Rows outside the offsets have none."""
    packing, tokens = (operands.queries, counts.query_tokens) if BY_KEY else (operands.keys, counts.key_tokens)
    sequence, start, columns = span_of(packing, task.rows.sequence, counts.sequences, tokens)
    columns = tl.where(within_offsets(sequence, counts.sequences), columns, 0)
    # A plan comes with one sequence of all the tokens, and a window that hides nothing.
    rows = task.rows.length if plan is None else counts.key_tokens if BY_KEY else counts.query_tokens
    if BY_KEY:
        band = transposed(window_band(columns, rows, counts.left, counts.right))
    else:
        band = window_band(rows, columns, counts.left, counts.right)
    if plan is None:
        tiles = tiles_in_band(band, task.first, rows, columns, ROWS, COLUMNS)
    else:
        tiles = entries_in_plan(plan, task.slot, ROWS)
    return Walk(Span(sequence, start, columns), band, tiles)


def _work(tensor: Tensor, bounds: Tensor | None, schedule: Schedule | None, tile: int) -> tuple[int, Plan | None]:
    if schedule is None:
        return slot_count(tensor, bounds, tile), None
    return schedule.tasks.shape[0] * (TILE // tile), Plan(schedule.tasks, schedule.entries)


def query_work(problem: Problem, tile: int) -> tuple[int, Plan | None]:
    """The slot count and the plan, for a kernel whose rows are `tile` queries."""
    return _work(problem.q, problem.query_offsets, problem.by_query, tile)


def key_work(problem: Problem, tile: int) -> tuple[int, Plan | None]:
    """The slot count and the plan, for a kernel whose rows are `tile` keys."""
    return _work(problem.k, problem.key_bounds, problem.by_key, tile)


def shared_arguments(problem: Problem, q: Tensor, k: Tensor, v: Tensor) -> tuple[object, ...]:
    """The arguments from `operands` to `right`. The tensors are the problem's own, or copies of them."""
    queries, keys = packing_of(q, problem.query_offsets), packing_of(k, problem.key_bounds)
    tokens, heads, _ = q.shape
    caches: list[Any] = [strided(x) if problem.table is None else paged(x, problem.table) for x in (k, v)]
    return (
        Operands(strided(q), with_alignment_shown(caches[0], k), with_alignment_shown(caches[1], v), queries, keys),
        problem.sequences, tokens, problem.key_tokens, heads, heads // k.shape[-2],
        Scoring(problem.scale, problem.softcap or None), problem.left, problem.right,
    )  # fmt: skip


def config_of(problem: Problem) -> configs.Config:
    q, v = problem.q, problem.v
    return configs.config_for(target_of(q.device).architecture, q.element_size(), max(q.shape[-1], v.shape[-1]))


def launch_on(
    kernel: triton.JITFunction, programs: int, problem: Problem, tiles: configs.Tiles, *own: object, **constants: object
) -> None:
    """Launch a portable kernel, whose `own` arguments are followed by those that all share."""
    q, k, v = problem.q, problem.k, problem.v
    stages = tiles.stages if problem.table is None else through_a_table(tiles.stages)
    launch(
        kernel, programs, q.device, *own, *shared_arguments(problem, q, k, v),
        q.shape[-1], v.shape[-1], tiles.queries, tiles.keys,
        num_warps=tiles.warps, num_stages=stages, **constants,
    )  # fmt: skip
