"""The decoding kernel, for a few queries against many keys, and for paged keys.

A tile's rows are (query, head) pairs of one key head, so the heads of a group read their keys once. Long sequences'
keys are split among programs, as `triton_shares.py` decides.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longspan.core.sinks import sink_for_kernel
from longspan.device.launch import ceil_div, padded, target_of
from longspan.device.maths import INFINITY
from longspan.device.storage import Span, Strided, pair_addresses, span_of, tokens_in_span
from longspan.device.tiles import load_features, store_rows, width_for
from longspan.device.visits import part_of, step_columns, step_count
from longspan.ops.attention import configs
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_forward import attend_tile, empty_state, finish_rows
from longspan.ops.attention.triton_shares import (
    PIECES,
    Place,
    find_in_ledger,
    ledger_total,
    merge_shares,
    partial_place,
    share_out,
)
from longspan.ops.attention.triton_tasks import (
    COUNTS,
    Counts,
    Operands,
    Scoring,
    Task,
    launch_on,
    locate_task,
    locate_walk,
    query_work,
)


class Pairs(NamedTuple):
    """What each row of a tile stands for."""

    token: tl.tensor
    head: tl.tensor
    real: tl.tensor


@triton.jit
def pairs_of(
    queries: Span, rows: tl.tensor, end: tl.tensor, head_tile: tl.tensor, group: tl.tensor, HEADS: tl.constexpr
) -> Pairs:
    """`rows` has each query HEADS times, for some members of a key head's group. Those from `end` on are not real."""
    group_tiles = tl.cdiv(group, HEADS)
    member = head_tile % group_tiles * HEADS + tl.arange(0, rows.shape[0]) % HEADS
    real = (rows < end) & (member < group)
    return Pairs(queries.start + rows, (head_tile // group_tiles * group + member).to(tl.int64), real)


@triton.jit
def load_pairs(q: Strided, pairs: Pairs, DIM: tl.constexpr) -> tl.tensor:
    starts = pair_addresses(q, pairs.token, pairs.head)[:, None]
    return load_features(starts, q.feature_stride, pairs.real, 0, DIM, width_for(DIM))


@triton.jit(do_not_specialize=[*COUNTS, "lone_splits"])
def _decode_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor,
    ledger: tl.tensor, partial_out: tl.tensor, partial_lse: tl.tensor, lone_splits: tl.tensor,
    operands: Operands, sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, scoring: Scoring, left: tl.tensor, right: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    HEADS: tl.constexpr, POSITIVE_SCALE: tl.constexpr, MASK_ALL: tl.constexpr, ONE_PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one piece for HEADS heads. Without partial results, each tile of queries is one piece."""
    # Neighbouring programs take neighbouring heads of the same keys, which lie together in memory.
    group_tiles = tl.cdiv(group, HEADS)
    head_tiles = heads // group * group_tiles
    head_tile, piece = tl.program_id(0) % head_tiles, tl.program_id(0) // head_tiles
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    if partial_out is None:
        task, split, splits = locate_task(operands, counts, None, piece, QUERIES), 0, 1
        if task.first >= task.rows.length:
            return
    elif ledger is None:
        query_tiles = tl.cdiv(query_tokens, QUERIES)
        task = locate_task(operands, counts, None, piece % query_tiles, QUERIES)
        split, splits = piece // query_tiles, lone_splits
        place = Place(task.rows.sequence, piece, splits, tl.zeros((), tl.int32))
    else:
        if piece >= ledger_total(ledger, sequences, PIECES):
            return
        place = find_in_ledger(ledger, sequences, piece, PIECES)
        span = span_of(operands.queries, place.sequence, sequences, query_tokens)
        query_tiles = tl.cdiv(span.length, QUERIES)  # these run side by side on a split, and share its keys in L2
        task = Task(piece, span, place.within % query_tiles * QUERIES)
        split, splits = place.within // query_tiles, place.splits
    keys, band, tiles = locate_walk(operands, counts, None, task, QUERIES, KEYS)
    tiles = part_of(tiles, split, splits)

    # Each row of the tile is a query, and a member of the key head's group.
    key_head = head_tile // group_tiles
    rows = task.first + tl.arange(0, QUERIES * HEADS) // HEADS
    pairs = pairs_of(task.rows, rows, task.rows.length, head_tile, group, HEADS)
    token, head, real = pairs
    query_tile = load_pairs(operands.q, pairs, DIM)
    k, v = tokens_in_span(operands.k, keys, key_head), tokens_in_span(operands.v, keys, key_head)

    state = empty_state(QUERIES * HEADS, VALUE_DIM)
    if MASK_ALL:
        for tile in range(tiles.begin, tiles.end):
            state = attend_tile(
                state, scoring, query_tile, k, v, band, rows, tile * KEYS, keys.length,
                DIM, VALUE_DIM, KEYS, POSITIVE_SCALE, EDGE=True, ONE_PAGE=ONE_PAGE,
            )  # fmt: skip
    else:
        for edge in tl.static_range(2):
            for step in range(step_count(tiles, None, edge, KEYS)):
                start, stop = step_columns(step, tiles, None, keys.length, edge, KEYS)
                state = attend_tile(
                    state, scoring, query_tile, k, v, band, rows, start, stop,
                    DIM, VALUE_DIM, KEYS, POSITIVE_SCALE, edge, ONE_PAGE=ONE_PAGE,
                )  # fmt: skip

    # The sink joins here if the result is final, and otherwise in the merge.
    sink_logit = -INFINITY
    if sink is not None:
        sink_logit = tl.where(splits == 1, tl.load(sink + head, real, 0.0).to(tl.float32), -INFINITY)
    output, row_lse = finish_rows(state, sink_logit)
    if partial_out is None or splits == 1:
        store_rows(out, token * heads + head, real, 0, output, VALUE_DIM)
        tl.store(lse + token * heads + head, row_lse, real)
    else:
        places = partial_place(place, rows, head, heads) + split
        store_rows(partial_out, places, real, 0, output, VALUE_DIM)
        tl.store(partial_lse + places, row_lse, real)


def tile_choices(problem: Problem) -> tuple[configs.Decoding, ...]:
    q = problem.q
    dim = max(q.shape[-1], problem.v.shape[-1])
    return configs.decoding_for(target_of(q.device).architecture, q.element_size(), dim)


def divide_tile(problem: Problem, config: configs.Decoding) -> tuple[configs.Tiles, int, int]:
    """Its rows as queries and heads, and how many such tiles of heads a token has."""
    key_heads = problem.k.shape[-2]
    group = problem.q.shape[1] // key_heads
    tile_heads = min(padded(group, 1), config.rows)
    tiles = configs.Tiles(config.rows // tile_heads, config.keys, config.warps, config.stages)
    return tiles, tile_heads, key_heads * ceil_div(group, tile_heads)


def _tile_for(problem: Problem, group: int) -> configs.Decoding:
    """The smallest tile that holds the mean sequence's pairs.

    The smallest of all is slow on a prefill, so it serves only where the batch cannot hide one.
    """
    q, sequences = problem.q, problem.sequences
    smallest, *others = choices = tile_choices(problem)
    if padded(group, 1) * max(q.shape[0] - sequences + 1, 1) <= smallest.rows:
        return smallest
    pairs = padded(group, 1) * ceil_div(q.shape[0], max(sequences, 1))
    return next((each for each in others if pairs <= each.rows), choices[-1])


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    config = _tile_for(problem, out.shape[1] // problem.k.shape[-2])
    if problem.table is not None:
        config = replace(config, stages=config.stages + config.table_stages)
    tiles, tile_heads, head_tiles = divide_tile(problem, config)

    # Split only until the GPU is full. The partial results then have a bounded size, whatever the lengths are.
    wanted = config.programs_per_processor * target_of(out.device).processors // head_tiles
    shares, sink = share_out(problem, wanted, tiles.queries), sink_for_kernel(problem.sink)
    pieces, lone_splits = query_work(problem, tiles.queries)[0], 1
    if shares is not None and shares.ledger is None:
        lone_splits = shares.partial_lse.shape[2]
        pieces *= lone_splits
    elif shares is not None:
        pieces += wanted
    one_page = problem.table is not None and problem.k.shape[1] >= tiles.keys
    launch_on(
        _decode_kernel, pieces * head_tiles, problem, tiles, out, lse, sink, *shares or (None,) * 3, lone_splits,
        HEADS=tile_heads, POSITIVE_SCALE=problem.scale > 0, MASK_ALL=config.mask_all, ONE_PAGE=one_page,
    )  # fmt: skip
    if shares is not None:
        merge_shares(problem, shares, out, lse, sink)
