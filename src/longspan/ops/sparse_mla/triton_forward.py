"""The sparse MLA forward kernel: a program takes a tile of one query's heads through its ids.

With too few queries to fill the GPU, programs take a share of the ids each and a second kernel merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.core.sinks import merged_sink
from longspan.device.launch import ceil_div, padded, target_of
from longspan.device.maths import INFINITY, LOG2_E, dot
from longspan.device.merge import merge_splits
from longspan.device.softmax import advance_softmax, finish_softmax
from longspan.ops.sparse_mla import configs
from longspan.ops.sparse_mla.problem import Problem
from longspan.ops.sparse_mla.triton_layout import (
    COUNTS,
    config_of,
    divide,
    gather,
    head_tiles,
    launch_on,
    load_ids,
    store_rows,
    used_slots,
)

MOST_SPLITS = 32


@triton.jit(do_not_specialize=[*COUNTS, "splits", "share"])
def _forward_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, splits: tl.tensor, share: tl.tensor,
    q: tl.tensor, kv: tl.tensor, indices: tl.tensor, q_strides: tl.tuple, kv_strides: tl.tuple,
    token_stride: tl.tensor, group_stride: tl.tensor, id_stride: tl.tensor,
    count: tl.tensor, key_tokens: tl.tensor, groups: tl.tensor, group_heads: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, TAIL_WIDTH: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out` [S, H, splits, VALUE_DIM] and `lse` [S, H, splits]; a split has `share` slots."""
    row, head_tile = divide(tl.program_id(0), tl.cdiv(group_heads, HEADS))
    row, split = divide(row, splits)
    token, group = divide(row.to(tl.int64), groups)
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real = heads < group_heads
    q += token * q_strides[0] + group * group_heads * q_strides[1]
    kv += group * kv_strides[1]
    indices += token * token_stride + group * group_stride

    first = split * share
    end = tl.minimum(first + share, count)
    has_holes = end > 0
    if not SPLIT:  # a share is too short to repay the scan
        end, used = used_slots(indices, id_stride, first, end, key_tokens)
        has_holes = used < end
        # The same value, from a sum within a warp. Triton 3.8's loop spills unless its bound is known to be uniform.
        end = tl.sum(tl.where(tl.arange(0, 32) == 0, end, 0))
    if FEATURES == 0:
        query_front = gather(q, q_strides[1], q_strides[2], heads, real, 0, VALUE_DIM, VALUE_WIDTH)
        if DIM > VALUE_DIM:
            query_tail = gather(q, q_strides[1], q_strides[2], heads, real, VALUE_DIM, DIM, TAIL_WIDTH)

    output = tl.zeros((HEADS, VALUE_WIDTH), tl.float32)
    running_max = tl.full((HEADS,), -INFINITY, tl.float32)
    running_sum = tl.zeros((HEADS,), tl.float32)
    for start in range(first, end, KEYS):
        ids, valid = load_ids(indices, id_stride, start, end, key_tokens, KEYS)
        values = gather(kv, kv_strides[0], kv_strides[2], ids, valid, 0, VALUE_DIM, VALUE_WIDTH)
        scores = tl.zeros((HEADS, KEYS), tl.float32)
        if FEATURES == 0:
            scores = dot(query_front, values.T, scores)
            if DIM > VALUE_DIM:
                key_tail = gather(kv, kv_strides[0], kv_strides[2], ids, valid, VALUE_DIM, DIM, TAIL_WIDTH)
                scores = dot(query_tail, key_tail.T, scores)
        else:
            for feature in range(0, DIM, FEATURES):
                query_part = gather(q, q_strides[1], q_strides[2], heads, real, feature, DIM, FEATURES)
                key_part = gather(kv, kv_strides[0], kv_strides[2], ids, valid, feature, DIM, FEATURES)
                scores = dot(query_part, key_part.T, scores)
        # Reading the ids again, one per column of the scores, is dear. Most rows have padding only at the end.
        bias = tl.zeros((KEYS,), tl.float32)
        if has_holes | (start + KEYS > end):
            bias = tl.where(load_ids(indices, id_stride, start, end, key_tokens, KEYS)[1], 0.0, -INFINITY)
        logits = scores * scale + bias[None, :]
        weights, rescale, running_max, running_sum = advance_softmax(logits, LOG2_E, running_max, running_sum)
        output = dot(weights.to(values.dtype), values, output * rescale[:, None])

    sink_logit = -INFINITY if sink is None else tl.load(sink + group * group_heads + heads, real, 0.0)
    normaliser, row_lse = finish_softmax(running_max, running_sum, sink_logit)
    places = (row.to(tl.int64) * group_heads + heads) * splits + split
    store_rows(out, places, real, 0, output * normaliser[:, None], VALUE_DIM)
    tl.store(lse + places, row_lse, real)


def split_count(problem: Problem) -> int:
    """How many programs share one query's ids: enough for two programs a processor."""
    tiles = config_of(problem).decode
    programs = max(problem.q.shape[0] * head_tiles(problem, tiles), 1)
    wanted = 2 * target_of(problem.q.device).processors // programs
    return max(min(wanted, ceil_div(problem.indices.shape[2], tiles.keys), MOST_SPLITS), 1)


def _attend(problem: Problem, tiles: configs.Tiles, out: Tensor, lse: Tensor, sink: Tensor | None, splits: int) -> None:
    tokens, _, dim = problem.q.shape
    share = ceil_div(problem.indices.shape[2], splits * tiles.keys) * tiles.keys
    launch_on(
        _forward_kernel, tokens * head_tiles(problem, tiles) * splits, problem, tiles, out, lse, sink, splits, share,
        VALUE_WIDTH=padded(problem.value_dim), TAIL_WIDTH=padded(dim - problem.value_dim), SPLIT=splits > 1,
    )  # fmt: skip


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    config, splits = config_of(problem), split_count(problem)
    sink = merged_sink(problem.sink, torch.float32)
    if splits == 1:
        _attend(problem, config.forward, out, lse, sink, 1)
        return
    tokens, heads, value_dim = out.shape
    partial_out, partial_lse = lse.new_empty(tokens, heads, splits, value_dim), lse.new_empty(tokens, heads, splits)
    _attend(problem, config.decode, partial_out, partial_lse, None, splits)
    merge_splits(out, lse, sink, partial_out, partial_lse, MOST_SPLITS)
