"""The sparse MLA forward kernel: a program takes a tile of one query's heads through its ids.

With too few queries to fill the GPU, programs take a share of the ids each and a second kernel merges them.
"""

import triton
import triton.language as tl
from torch import Tensor

from longspan.core.sinks import sink_for_kernel
from longspan.device.launch import ceil_div, target_of
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.merge import merge_splits
from longspan.device.products import fast_dot
from longspan.device.softmax import advance_softmax, finish_softmax
from longspan.device.tiles import gather_rows, store_rows, width_for
from longspan.device.visits import cut_at, load_ids, used_slots
from longspan.ops.sparse_mla import configs
from longspan.ops.sparse_mla.problem import Problem
from longspan.ops.sparse_mla.triton_latents import gather_keys
from longspan.ops.sparse_mla.triton_tasks import (
    COUNTS,
    Indices,
    Operands,
    config_of,
    divide,
    head_tiles,
    launch_on,
    locate_row,
)

MOST_SPLITS = 32


@triton.jit(do_not_specialize=[*COUNTS, "splits", "share"])
def _forward_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, splits: tl.tensor, share: tl.tensor,
    operands: Operands, id_base: tl.tensor, token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    slots: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out` [S, H, splits, VALUE_DIM] and `lse` [S, H, splits]; a split has `share` slots.

    A key's first VALUE_DIM features are also its value. The rest are its *tail*.
    """
    VALUE_WIDTH: tl.constexpr = width_for(VALUE_DIM)
    TAIL_WIDTH: tl.constexpr = width_for(DIM - VALUE_DIM)
    indices = Indices(id_base, token_stride, group_stride, id_stride, slots, key_tokens)
    number, head_tile = divide(tl.program_id(0), tl.cdiv(group_heads, HEADS))
    number, split = divide(number, splits)
    row = locate_row(operands, indices, number.to(tl.int64), groups, group_heads)
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real = heads < group_heads

    first = split * share
    end = tl.minimum(first + share, slots)
    has_holes = end > 0
    if not SPLIT:  # find where the padding begins; on a split's few ids, that would cost more than it saves
        end, used = used_slots(cut_at(row.listed, end), first)
        has_holes = used < end
        # This leaves `end` as it is. After a sum within a warp, the compiler knows that all threads hold the same
        # bound. Without that, Triton 3.8's loop spills.
        end = tl.sum(tl.where(tl.arange(0, 32) == 0, end, 0))
    listed = cut_at(row.listed, end)
    if FEATURES == 0:  # the queries are loaded once, whole
        query_front = gather_rows(row.queries, heads, real, 0, VALUE_DIM, VALUE_WIDTH)
        if DIM > VALUE_DIM:
            query_tail = gather_rows(row.queries, heads, real, VALUE_DIM, DIM, TAIL_WIDTH)

    output = tl.zeros((HEADS, VALUE_WIDTH), tl.float32)
    running_max = tl.full((HEADS,), -INFINITY, tl.float32)
    running_sum = tl.zeros((HEADS,), tl.float32)
    for start in range(first, end, KEYS):
        ids, present = load_ids(listed, start, KEYS)
        values = gather_keys(row, ids, present, 0, VALUE_DIM, VALUE_WIDTH)
        scores = tl.zeros((HEADS, KEYS), tl.float32)
        if FEATURES == 0:
            scores = fast_dot(query_front, values.T, scores)
            if DIM > VALUE_DIM:
                scores = fast_dot(query_tail, gather_keys(row, ids, present, VALUE_DIM, DIM, TAIL_WIDTH).T, scores)
        else:
            for feature in range(0, DIM, FEATURES):
                query_part = gather_rows(row.queries, heads, real, feature, DIM, FEATURES)
                key_part = gather_keys(row, ids, present, feature, DIM, FEATURES)
                scores = fast_dot(query_part, key_part.T, scores)
        # The mask needs the ids again, in the layout of the scores' columns. That read is slow, so it is done only
        # for tiles that may hold padding. In most rows that is the last one.
        bias = tl.zeros((KEYS,), tl.float32)
        if has_holes | (start + KEYS > end):
            bias = tl.where(load_ids(listed, start, KEYS)[1], 0.0, -INFINITY)
        logits = scores * scale + bias[None, :]
        weights, rescale, running_max, running_sum = advance_softmax(logits, LOG2_E, running_max, running_sum)
        output = fast_dot(weights.to(values.dtype), values, output * rescale[:, None])

    own_heads = row.group * group_heads + heads
    sink_logit = -INFINITY if sink is None else tl.load(sink + own_heads, real, 0.0).to(tl.float32)
    normaliser, row_lse = finish_softmax(running_max, running_sum, sink_logit)
    places = (number.to(tl.int64) * group_heads + heads) * splits + split
    store_rows(out, places, real, 0, output * normaliser[:, None], VALUE_DIM)
    tl.store(lse + places, row_lse, real)


def tile_choices(problem: Problem) -> tuple[configs.Tiles, configs.Tiles]:
    """The usual tiles, and those for very few queries."""
    config = config_of(problem)
    return config.quantised if problem.quantised else (config.forward, config.decode)


def tiles_and_splits(problem: Problem) -> tuple[configs.Tiles, int]:
    """The tiles, and how many programs share one query's ids: as many as the GPU runs at once."""
    config, processors = config_of(problem), target_of(problem.q.device).processors
    usual, small = tile_choices(problem)
    if problem.batch_invariant:
        return usual, 1

    def programs(tiles: configs.Tiles) -> int:
        return max(problem.q.shape[0] * head_tiles(problem, tiles), 1)

    def most_splits(tiles: configs.Tiles) -> int:
        return max(min(ceil_div(problem.indices.shape[2], tiles.keys), MOST_SPLITS), 1)

    if most_splits(small) > 1 and programs(small) * most_splits(small) <= 2 * processors:
        return small, most_splits(small)
    fitting = config.resident * processors // programs(usual)
    return usual, max(min(fitting, most_splits(usual)), 1)


def _launch_splits(
    problem: Problem, tiles: configs.Tiles, out: Tensor, lse: Tensor, sink: Tensor | None, splits: int
) -> None:
    share = ceil_div(problem.indices.shape[2], splits * tiles.keys) * tiles.keys
    programs = problem.q.shape[0] * head_tiles(problem, tiles) * splits
    launch_on(_forward_kernel, programs, problem, tiles, out, lse, sink, splits, share, SPLIT=splits > 1)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    tiles, splits = tiles_and_splits(problem)
    sink = sink_for_kernel(problem.sink)
    if splits == 1:
        _launch_splits(problem, tiles, out, lse, sink, 1)
        return
    tokens, heads, value_dim = out.shape
    partial_out, partial_lse = lse.new_empty(tokens, heads, splits, value_dim), lse.new_empty(tokens, heads, splits)
    _launch_splits(problem, tiles, partial_out, partial_lse, None, splits)
    merge_splits(out, lse, sink, partial_out, partial_lse, MOST_SPLITS)
