"""The decoding kernel, for a few queries against many keys.

A tile's rows are the (query, head) pairs of one key head, so its keys are read once. Programs take a
share of the keys each, and a second kernel merges their results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.core.sinks import merged_sink
from longspan.device.launch import ceil_div, padded, target_of
from longspan.device.maths import INFINITY
from longspan.device.merge import merge_splits
from longspan.device.storage import pair_addresses, tokens_in_span
from longspan.device.tiles import load_features, width_for
from longspan.ops.attention import configs
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_forward import attend_tile, empty_state, finish_rows
from longspan.ops.attention.triton_tasks import (
    COUNTS,
    Counts,
    Operands,
    Scoring,
    launch_on,
    locate_task,
    locate_walk,
    query_work,
)

MOST_SPLITS = 128
LEAST_SHARE = 256  # keys; merging a shorter share would cost more time than splitting saves
FEWEST_ROWS = 16  # of a matrix product


@triton.jit(do_not_specialize=[*COUNTS, "splits"])
def _decode_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, splits: tl.tensor,
    operands: Operands, sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, scoring: Scoring, left: tl.tensor, right: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    HEADS: tl.constexpr, POSITIVE_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out` [Tq, H, splits, Dv] and `lse` [Tq, H, splits]."""
    # Neighbouring programs take neighbouring heads of the same keys, which lie together in memory.
    group_tiles = tl.cdiv(group, HEADS)
    head_tiles = heads // group * group_tiles
    head_tile, rest = tl.program_id(0) % head_tiles, tl.program_id(0) // head_tiles
    key_head, split = head_tile // group_tiles, rest % splits
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    task = locate_task(operands, counts, None, rest // splits, QUERIES)
    queries, first = task.rows, task.first
    if first >= queries.length:
        return
    keys, band, tiles = locate_walk(operands, counts, None, task, QUERIES, KEYS)
    share = tl.cdiv(tiles.end - tiles.begin, splits)
    begin = tiles.begin + split * share

    # Each row of the tile is a query, and a member of the key head's group.
    rows = first + tl.arange(0, QUERIES * HEADS) // HEADS
    member = head_tile % group_tiles * HEADS + tl.arange(0, QUERIES * HEADS) % HEADS
    real = (rows < queries.length) & (member < group)
    token, head = queries.start + rows, (key_head * group + member).to(tl.int64)
    query_rows = pair_addresses(operands.q, token, head)[:, None]
    query_tile = load_features(query_rows, operands.q.feature_stride, real, 0, DIM, width_for(DIM))
    k, v = tokens_in_span(operands.k, keys, key_head), tokens_in_span(operands.v, keys, key_head)

    state = empty_state(QUERIES * HEADS, VALUE_DIM)
    for tile in range(begin, tl.minimum(begin + share, tiles.end)):
        state = attend_tile(
            state, scoring, query_tile, k, v, band, rows, tile * KEYS, keys.length,
            DIM, VALUE_DIM, KEYS, POSITIVE_SCALE, EDGE=True,
        )  # fmt: skip

    sink_logit = -INFINITY if sink is None else tl.load(sink + head, real, 0.0)
    output, row_lse = finish_rows(state, sink_logit)
    places = (token * heads + head) * splits + split
    value_features = tl.arange(0, width_for(VALUE_DIM))[None, :]
    out += places[:, None] * VALUE_DIM + value_features
    tl.store(out, output.to(out.dtype.element_ty), real[:, None] & (value_features < VALUE_DIM))
    tl.store(lse + places, row_lse, real)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    q, k = problem.q, problem.k
    tokens, heads, value_dim = out.shape
    target, key_heads = target_of(q.device), k.shape[-2]
    config = configs.decoding_for(target.architecture, q.element_size(), max(q.shape[-1], value_dim))

    group = heads // key_heads
    tile_heads = min(padded(group, 1), config.rows)
    rows = FEWEST_ROWS if tile_heads * ceil_div(tokens, problem.sequences) <= FEWEST_ROWS else config.rows
    tiles = configs.Tiles(rows // tile_heads, config.keys, config.warps, config.stages)
    head_tiles = key_heads * ceil_div(group, tile_heads)

    # Split only until the GPU is full. The partial results then have a bounded size, whatever the lengths are.
    busy = max(problem.sequences, ceil_div(tokens, tiles.queries)) * head_tiles
    reach = min(k.shape[-3], problem.left + tokens)
    splits = max(min(config.resident * target.processors // busy, reach // LEAST_SHARE, MOST_SPLITS), 1)
    programs = query_work(problem, tiles.queries)[0] * splits * head_tiles

    def launch_into(*results: Tensor | None) -> None:
        launch_on(
            _decode_kernel, programs, problem, tiles, *results, splits,
            HEADS=tile_heads, POSITIVE_SCALE=problem.scale > 0,
        )  # fmt: skip

    sink = merged_sink(problem.sink, torch.float32)
    if splits == 1:
        launch_into(out, lse, sink)
        return
    partial_out, partial_lse = lse.new_empty(tokens, heads, splits, value_dim), lse.new_empty(tokens, heads, splits)
    launch_into(partial_out, partial_lse, None)
    merge_splits(out, lse, sink, partial_out, partial_lse, MOST_SPLITS)
