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
from longspan.ops.attention import configs
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_forward import COUNTS, attend_tile, empty_state, finish_rows, launch_on
from longspan.ops.attention.triton_layout import (
    band,
    band_tiles,
    head_base,
    locate_slot,
    reachable,
    sequence_span,
    slot_count,
)

MOST_SPLITS = 128
LEAST_SHARE = 256  # keys; a shorter share does not repay its part of the merge
FEWEST_ROWS = 16  # of a matrix product


@triton.jit(do_not_specialize=[*COUNTS, "splits"])
def _decode_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, splits: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    query_offsets: tl.tensor, key_bounds: tl.tensor,
    sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor, heads: tl.tensor, group: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, left: tl.tensor, right: tl.tensor,
    PADDED: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    HEADS: tl.constexpr, POSITIVE_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out` [Tq, H, splits, Dv] and `lse` [Tq, H, splits]."""
    # Neighbouring programs take neighbouring heads of the same keys, which lie together in memory.
    group_tiles = tl.cdiv(group, HEADS)
    head_tiles = heads // group * group_tiles
    head_tile, rest = tl.program_id(0) % head_tiles, tl.program_id(0) // head_tiles
    key_head, split = head_tile // group_tiles, rest % splits
    sequence, first = locate_slot(query_offsets, sequences, rest // splits, QUERIES)
    query_start, queries = sequence_span(query_offsets, sequence, sequences, query_tokens, False)
    if first >= queries:
        return
    key_start, keys = sequence_span(key_bounds, sequence, sequences, key_tokens, PADDED)
    keys = reachable(keys, sequence, sequences)
    lowest, highest = band(queries, keys, left, right)
    tiles = band_tiles(first, queries, keys, lowest, highest, QUERIES, KEYS)
    share = tl.cdiv(tiles[3] - tiles[0], splits)
    begin = tiles[0] + split * share

    rows = first + tl.arange(0, QUERIES * HEADS) // HEADS
    member = head_tile % group_tiles * HEADS + tl.arange(0, QUERIES * HEADS) % HEADS
    real = (rows < queries) & (member < group)
    token, head = query_start + rows, (key_head * group + member).to(tl.int64)
    features = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    q += (token * q_strides[1] + head * q_strides[2])[:, None]
    query_tile = tl.load(q + features * q_strides[3], real[:, None] & (features < DIM), 0.0)
    k = head_base(k, k_strides, sequence, key_start, key_head)
    v = head_base(v, v_strides, sequence, key_start, key_head)

    output, running_max, running_sum = empty_state(QUERIES * HEADS, VALUE_WIDTH)
    for tile in range(begin, tl.minimum(begin + share, tiles[3])):
        output, running_max, running_sum = attend_tile(
            output, running_max, running_sum, query_tile, k, v, k_strides, v_strides,
            rows, tile * KEYS, keys, lowest, highest, scale, softcap, DIM, VALUE_DIM, KEYS, POSITIVE_SCALE, True,
        )  # fmt: skip

    sink_logit = -INFINITY if sink is None else tl.load(sink + head, real, 0.0)
    output, row_lse = finish_rows(output, running_max, running_sum, sink_logit)
    places = (token * heads + head) * splits + split
    value_features = tl.arange(0, VALUE_WIDTH)[None, :]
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

    # Splits only fill the GPU, so its size bounds the partial results whatever the lengths are.
    busy = max(problem.sequences, ceil_div(tokens, tiles.queries)) * head_tiles
    reach = min(k.shape[-3], problem.left + tokens)
    splits = max(min(config.resident * target.processors // busy, reach // LEAST_SHARE, MOST_SPLITS), 1)
    programs = slot_count(problem.query_offsets, tokens, tiles.queries) * splits * head_tiles

    def attend(*results: Tensor | None) -> None:
        launch_on(
            _decode_kernel, programs, problem, tiles, *results, splits,
            HEADS=tile_heads, POSITIVE_SCALE=problem.scale > 0,
        )  # fmt: skip

    sink = merged_sink(problem.sink, torch.float32)
    if splits == 1:
        attend(out, lse, sink)
        return
    partial_out, partial_lse = lse.new_empty(tokens, heads, splits, value_dim), lse.new_empty(tokens, heads, splits)
    attend(partial_out, partial_lse, None)
    merge_splits(out, lse, sink, partial_out, partial_lse, MOST_SPLITS)
