"""Kernels that read only the ranges, and share out memory and work by them.

A *team* is up to TEAM consecutive rows whose windows overlap. `triton_teams.py` scores a team with one read of its
keys. A *tile* of TILE rows goes to `triton_score.py` instead, if its rows have enough keys in common.
"""

import triton
import triton.language as tl

from longspan.ops.select import configs
from longspan.ops.select.triton_tasks import (
    COUNTS,
    GROUP,
    LEDGER_ROWS,
    PARTS_DONE,
    PLACE,
    ROOM,
    STEP,
    TASKS_TAKEN,
    TEAM_SIZE,
    TEAM_WORK,
    TILE_PROGRAMS,
    UNFINISHED,
    WORDS,
    Chunk,
    Ranges,
    ledger,
    row_range,
    steps_in_turn,
    steps_to_score,
)

TILE = tl.constexpr(configs.TILE)
LEDGER_LENGTH = tl.constexpr(configs.LEDGER_WORDS // configs.WORDS)
TEAMS_A_TILE = tl.constexpr(8)  # a key takes about as long for a tile as for this many teams
LEAST_GAIN = tl.constexpr(256)  # steps of a tile that take about as long as planning does
NO_STEP = tl.constexpr(2**30)


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@triton.jit
def _steps(chunk: Chunk, local: tl.tensor, packed: tl.tensor, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The steps `begin..end` of the rows' windows. An empty window overlaps nothing."""
    start, end = row_range(chunk, local)
    steps = steps_to_score(chunk, start, end)
    begin, count = steps_in_turn(start, steps, tl.where(packed, steps, chunk.room), turn)
    return tl.where(count > 0, begin, NO_STEP), tl.where(count > 0, begin + count, 0)


@triton.jit
def _place_rows(chunk: Chunk, turn: tl.tensor, capacity: tl.tensor, LIST: tl.constexpr) -> tl.tensor:
    """Give each row room for its whole range if they all fit, and equal room if not. Returns whether they do."""
    local = tl.arange(0, LEDGER_ROWS)
    start, end = row_range(chunk, local)
    steps = steps_to_score(chunk, start, end)
    length = tl.where(steps > 0, tl.cdiv(steps * (STEP + STEP // GROUP) + LIST, WORDS), 0)
    packed = tl.sum(length.to(tl.int64)) <= capacity
    length = tl.where(packed, length, tl.where(local < chunk.rows, chunk.row_words, 0))
    tl.store(ledger(chunk) + PLACE + local, tl.cumsum(length) - length + LEDGER_LENGTH)
    tl.store(ledger(chunk) + ROOM + local, tl.where(packed, steps, chunk.room))
    unfinished = 0
    if not packed:
        unfinished = tl.sum((steps > chunk.room * (turn + 1)).to(tl.int32))
    tl.store(ledger(chunk) + UNFINISHED, unfinished)
    tl.store(ledger(chunk) + TASKS_TAKEN, 0)
    tl.store(ledger(chunk) + PARTS_DONE + local, 0)
    return packed


@triton.jit(do_not_specialize=COUNTS)
def plan_kernel(
    workspace: tl.tensor, ranges: Ranges, keys: tl.tensor, topk: tl.tensor, score_all: tl.tensor, first: tl.tensor,
    rows: tl.tensor, row_words: tl.tensor, room: tl.tensor, planned: tl.tensor, turn: tl.tensor,
    capacity: tl.tensor, programs: tl.tensor, LIST: tl.constexpr, TEAM: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes a turn's ledger.

    `capacity` is the workspace after the ledger, in WORDS. `programs` will score tiles: with none, teams take every
    row. Teams are scored KEYS keys at a time.
    """
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    packed = _place_rows(chunk, turn, capacity, LIST)

    TILES: tl.constexpr = LEDGER_ROWS // TILE
    tile, lane = tl.arange(0, TILES), tl.arange(0, TILE)[None, :]
    local = tile[:, None] * TILE + lane
    begin, end = _steps(chunk, local, packed, turn)
    tile_steps = tl.maximum(tl.max(end, 1) - tl.min(begin, 1), 0)

    # Within a tile, a run of overlapping rows is cut into teams from its first row on.
    last_begin, last_end = _steps(chunk, local - 1, packed, turn)
    run_start = tl.associative_scan(tl.where((begin < last_end) & (last_begin < end), 0, lane), 1, _larger)
    joins = (end > 0) & ((lane - run_start) % TEAM == 0)
    size, last_begin, last_end = joins.to(tl.int32), begin, end
    for member in tl.static_range(1, TEAM):
        next_begin, next_end = _steps(chunk, local + member, packed, turn)
        joins &= (next_begin < last_end) & (last_begin < next_end) & (lane + member < TILE)
        begin, end = tl.where(joins, tl.minimum(begin, next_begin), begin), tl.maximum(end, next_end * joins)
        size, last_begin, last_end = size + joins, next_begin, next_end
    team_steps = tl.where(size > 0, end - begin, 0)

    tile_steps = tl.where(tl.sum(team_steps, 1) // TEAMS_A_TILE > tile_steps, tile_steps * (programs > 0), 0)
    work = tl.where(tile_steps[:, None] > 0, 0, tl.cdiv(team_steps * STEP, KEYS))
    tile_work = tl.sum(work, 1)
    tl.store(ledger(chunk) + TEAM_SIZE + local, size)
    tl.store(ledger(chunk) + TEAM_WORK + local, tl.cumsum(work, 1) + (tl.cumsum(tile_work) - tile_work)[:, None])
    # Each tile with work gets one program, and its share of the others.
    spare = (programs - tl.sum((tile_steps > 0).to(tl.int32))).to(tl.int64)
    shares = (spare * tile_steps // tl.maximum(tl.sum(tile_steps), 1)).to(tl.int32) + (tile_steps > 0)
    tl.store(ledger(chunk) + TILE_PROGRAMS + tile, tl.cumsum(shares))


@triton.jit(do_not_specialize=COUNTS)
def survey_kernel(
    workspace: tl.tensor, ranges: Ranges, keys: tl.tensor, topk: tl.tensor, score_all: tl.tensor, rows: tl.tensor
) -> None:
    """For each tile of the call: the room that its longest row needs, and whether it is worth planning."""
    chunk = Chunk(workspace, ranges, keys, topk, score_all, 0, rows, 0, 0, 0)
    TILES: tl.constexpr = LEDGER_ROWS // TILE
    tile = tl.program_id(0) * TILES + tl.arange(0, TILES)
    start, end = row_range(chunk, tile[:, None] * TILE + tl.arange(0, TILE)[None, :])
    steps = steps_to_score(chunk, start, end)
    begin = tl.min(tl.where(steps > 0, start // STEP, NO_STEP), 1)
    tile_steps = tl.max(tl.where(steps > 0, start // STEP + steps, 0), 1) - begin
    scattered = tile_steps - tl.sum(steps, 1) // (2 * TEAMS_A_TILE) > LEAST_GAIN
    tl.store(ledger(chunk) + 2 * tile, tl.max(steps, 1), tile * TILE < rows)
    tl.store(ledger(chunk) + 2 * tile + 1, scattered.to(tl.int32), tile * TILE < rows)
