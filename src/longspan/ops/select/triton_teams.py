"""Scoring a few queries at a time, as in decoding. The keys are the product's rows, and the heads its columns.

A team of four gives the same bits as `triton_score.py`: each sum runs through the heads in order. The columns are laid
out so that, on NVIDIA's tensor cores, a thread holds all the heads of one query. A team of one sums in any order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from longspan.device.maths import dot, relu
from longspan.device.storage import pair_addresses, tokens_of_head
from longspan.device.tiles import Rows, load_features, load_tile, row_addresses
from longspan.ops.select.triton_score import Factors, Operands, any_needs_groups, store_scores
from longspan.ops.select.triton_tasks import (
    COUNTS,
    LEDGER_ROWS,
    TEAM_SIZE,
    TEAM_WORK,
    Chunk,
    Ranges,
    Window,
    keys_in_any,
    lanes,
    ledger,
    window_of,
)


class Task(NamedTuple):
    """Some tiles of keys for one team."""

    leader: tl.tensor  # its first row in the chunk
    size: tl.tensor
    window: Window  # of each of its rows
    first_key: tl.tensor
    tiles: tl.tensor
    reached: tl.tensor  # where the next team's tiles begin


@triton.jit
def by_query(columns: tl.tensor, TEAM: tl.constexpr) -> tl.tensor:
    """[keys, columns] as [TEAM, keys, heads]. Queries take turns at the columns, two heads at a time."""
    KEYS: tl.constexpr = columns.shape[0]
    PAIRS: tl.constexpr = columns.shape[1] // TEAM // 2
    return columns.reshape(KEYS, PAIRS, TEAM, 2).permute(2, 0, 1, 3).reshape(TEAM, KEYS, 2 * PAIRS)


@triton.jit
def _halves(heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return heads.reshape(heads.shape[0], heads.shape[1], 2, heads.shape[2] // 2).permute(0, 1, 3, 2).split()


@triton.jit
def add_in_order(sums: tl.tensor, weights: tl.tensor, terms: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Add the first HEADS weighted terms along the last axis, one after another."""
    HALF: tl.constexpr = terms.shape[2] // 2
    if HALF == 0:
        sums = tl.fma(tl.sum(weights, 2), tl.sum(terms, 2), sums)
    else:
        early_weights, late_weights = _halves(weights)
        early_terms, late_terms = _halves(terms)
        sums = add_in_order(sums, early_weights, early_terms, min(HEADS, HALF))
        if HEADS > HALF:
            sums = add_in_order(sums, late_weights, late_terms, HEADS - HALF)
    return sums


@triton.jit
def query_of(
    chunk: Chunk, leader: tl.tensor, size: tl.tensor, column: tl.tensor, HEADS: tl.constexpr, TEAM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row and head that a column of the product stands for, and whether there is one."""
    member, head = column // 2 % TEAM, column // (2 * TEAM) * 2 + column % 2
    return (chunk.first + leader + member).to(tl.int64), head.to(tl.int64), (member < size) & (head < HEADS)


@triton.jit
def weight_of(weights: Rows, row: tl.tensor, head: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(row_addresses(weights, row) + head * weights.feature_stride, present, 0).to(tl.float32)


@triton.jit
def score_team(
    chunk: Chunk, operands: Operands, factors: Factors, leader: tl.tensor, size: tl.tensor, window: Window,
    first_key: tl.tensor, tiles: tl.tensor, grouped: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr, HEAD_TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Score `size` rows from `leader` on some tiles of keys."""
    TEAM: tl.constexpr = window.origin.shape[0]
    column = tl.arange(0, TEAM * HEAD_TILE)
    row, head, present = query_of(chunk, leader, size, column, HEADS, TEAM)
    q = operands.q
    queries = load_features(pair_addresses(q, row, head)[:, None], q.feature_stride, present, 0, DIM, WIDTH)
    weight = weight_of(operands.weights, row, head, present)[None, :]

    for tile in tl.range(tiles, num_stages=STAGES):  # naming the stages also has the keys' scales loaded ahead
        tile_key = first_key + tile * KEYS
        terms = relu(dot(load_tile(tokens_of_head(operands.k, 0), tile_key, chunk.keys, KEYS, DIM, WIDTH), queries.T))
        if TEAM == 1:  # a padding head's zeros times an infinite key are NaN
            sums = tl.sum(tl.where(head[None, :] < HEADS, weight * terms, 0.0), 1)[None, :]
        else:
            each_weight = by_query(weight.broadcast_to(terms.shape), TEAM)
            sums = add_in_order(0.0, each_weight, by_query(terms, TEAM), HEADS)
        store_scores(sums, factors, tile_key, chunk.keys, window, grouped)


@triton.jit
def share_of(total: tl.tensor, part: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    total = total.to(tl.int64)
    return (total * part // parts).to(tl.int32), (total * (part + 1) // parts).to(tl.int32)


@triton.jit
def own_share(chunk: Chunk) -> tuple[tl.tensor, tl.tensor]:
    """This program's part of all the teams' key tiles, laid end to end. Without a plan, one stands for its one task."""
    done, stop = 0, 1
    if chunk.planned != 0:
        done, stop = share_of(
            tl.load(ledger(chunk) + TEAM_WORK + LEDGER_ROWS - 1), tl.program_id(0), tl.num_programs(0)
        )
    return done, stop


@triton.jit
def next_task(
    chunk: Chunk, turn: tl.tensor, done: tl.tensor, stop: tl.tensor, member: tl.tensor,
    KEYS: tl.constexpr, LANES: tl.constexpr,
) -> Task:  # fmt: skip
    """The first team's tiles in `done..stop`. Without a plan, each row is a team, and all get as many programs."""
    leader, size, reached = tl.program_id(0) % chunk.rows, 1, 1
    if chunk.planned != 0:
        leader = tl.sum((tl.load(ledger(chunk) + TEAM_WORK + LANES(LEDGER_ROWS, 4)) <= done).to(tl.int32))
        size, reached = tl.load(ledger(chunk) + TEAM_SIZE + leader), tl.load(ledger(chunk) + TEAM_WORK + leader)
    window = window_of(chunk, leader + member, turn)  # need not wait for the size
    window = Window(window.origin, window.low, tl.where(member < size, window.high, 0), window.scores, window.room)
    begin, end = keys_in_any(window)
    tiles = tl.cdiv(end - begin, KEYS)
    if chunk.planned != 0:
        first_tile, end_tile = tiles - (reached - done), tiles - tl.maximum(reached - stop, 0)
    else:
        first_tile, end_tile = share_of(tiles, tl.program_id(0) // chunk.rows, tl.num_programs(0) // chunk.rows)
    return Task(leader, size, window, begin + first_tile * KEYS, end_tile - first_tile, reached)


@triton.jit(do_not_specialize=COUNTS)
def teams_kernel(
    workspace: tl.tensor, ranges: Ranges, keys: tl.tensor, topk: tl.tensor, score_all: tl.tensor, first: tl.tensor,
    rows: tl.tensor, row_words: tl.tensor, room: tl.tensor, planned: tl.tensor, turn: tl.tensor,
    operands: Operands, factors: Factors,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, LIST: tl.constexpr, KEYS: tl.constexpr,
    TEAM: tl.constexpr, HEAD_TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    done, stop = own_share(chunk)
    while done < stop:
        task = next_task(chunk, turn, done, stop, tl.arange(0, TEAM), KEYS, lanes)
        if task.tiles > 0:
            score_team(
                chunk, operands, factors, task.leader, task.size, task.window, task.first_key, task.tiles,
                any_needs_groups(task.window, LIST), HEADS, DIM, WIDTH, KEYS, HEAD_TILE, STAGES,
            )  # fmt: skip
        done = task.reached
