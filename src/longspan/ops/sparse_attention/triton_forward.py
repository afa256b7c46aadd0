"""The sparse attention forward kernel: a program takes a tile of one query's heads through its keys.

With too few queries to fill the GPU, programs take a share of the places each, and a second kernel merges them.
"""

import triton
import triton.language as tl
from torch import Tensor

from longspan.core.sinks import sink_for_kernel
from longspan.device.compact import compact_chunks
from longspan.device.launch import ceil_div, target_of
from longspan.device.maths import INFINITY, LOG2_E
from longspan.device.merge import merge_splits
from longspan.device.products import fast_dot
from longspan.device.softmax import advance_softmax, finish_softmax
from longspan.device.storage import heads_of_token, tokens_of_head
from longspan.device.tiles import gather_rows, store_rows, width_for
from longspan.device.visits import keys_at, list_of_row
from longspan.ops.sparse_attention import configs
from longspan.ops.sparse_attention.problem import Problem
from longspan.ops.sparse_attention.triton_order import outgrows_cache, with_ordered_ids
from longspan.ops.sparse_attention.triton_tasks import (
    ID_COUNTS,
    Operands,
    config_of,
    divide,
    launch_tasks,
    products_in_steps,
    survey,
    task_count,
)

MOST_SPLITS = 32
RESIDENT = 2  # programs that a processor runs at once, at least
TOKENS_IN_STEP = 4096  # a launch's, when keys outgrow L2: its programs start together, and slowly drift apart


@triton.jit(do_not_specialize=[*ID_COUNTS, "groups", "splits"])
def _forward_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, splits: tl.tensor, operands: Operands,
    id_base: tl.tensor, token_stride: tl.tensor, list_stride: tl.tensor, id_stride: tl.tensor,
    ends: tl.tensor, end_stride: tl.tensor, slots: tl.tensor, key_tokens: tl.tensor, tokens: tl.tensor,
    groups: tl.tensor, scale: tl.tensor,
    GROUP_HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out` [S, H, splits, VALUE_DIM] and `lse` [S, H, splits]."""
    WIDTH: tl.constexpr = width_for(DIM)
    VALUE_WIDTH: tl.constexpr = width_for(VALUE_DIM)
    number, head_tile = divide(tl.program_id(0), tl.cdiv(GROUP_HEADS, HEADS))
    number, split = divide(number, splits)
    group, token = divide(number.to(tl.int64), tokens)
    listed = list_of_row(
        id_base, token_stride, list_stride, id_stride, ends, end_stride, slots, key_tokens, token, group
    )
    query_rows = heads_of_token(operands.q, token, group * GROUP_HEADS)
    key_rows, value_rows = tokens_of_head(operands.k, group), tokens_of_head(operands.v, group)
    heads = head_tile * HEADS + tl.arange(0, HEADS)
    real = heads < GROUP_HEADS
    if FEATURES == 0:
        queries = gather_rows(query_rows, heads, real, 0, DIM, WIDTH)

    first_gap, end = survey(listed, BLOCK)
    share = tl.cdiv(end, splits * KEYS) * KEYS
    output = tl.zeros((HEADS, VALUE_WIDTH), tl.float32)
    running_max = tl.full((HEADS,), -INFINITY, tl.float32)
    running_sum = tl.zeros((HEADS,), tl.float32)
    for step in range(0, tl.minimum(share, end - split * share), KEYS):  # from 0, or Triton 3.9 does not pipeline it
        start = split * share + step
        keys, present = keys_at(listed, start, KEYS, BLOCK)
        if FEATURES == 0:
            scores = fast_dot(queries, gather_rows(key_rows, keys, present, 0, DIM, WIDTH).T)
        else:
            scores = products_in_steps(query_rows, heads, real, key_rows, keys, present, DIM, FEATURES)
        values = gather_rows(value_rows, keys, present, 0, VALUE_DIM, VALUE_WIDTH)
        bias = tl.zeros((KEYS,), tl.float32)
        if start + KEYS > first_gap:  # the mask reads the ids again, in the scores' layout, so whole tiles go without
            bias = tl.where(keys_at(listed, start, KEYS, BLOCK)[1], 0.0, -INFINITY)
        logits = scores * scale + bias[None, :]
        weights, rescale, running_max, running_sum = advance_softmax(logits, LOG2_E, running_max, running_sum)
        output = fast_dot(weights.to(values.dtype), values, output * rescale[:, None])

    own_heads = group * GROUP_HEADS + heads
    sink_logit = -INFINITY if sink is None else tl.load(sink + own_heads, real, 0.0).to(tl.float32)
    normaliser, row_lse = finish_softmax(running_max, running_sum, sink_logit)
    targets = (token * groups * GROUP_HEADS + own_heads) * splits + split
    store_rows(out, targets, real, 0, output * normaliser[:, None], VALUE_DIM)
    tl.store(lse + targets, row_lse, real)


def split_count(problem: Problem, tiles: configs.Tiles) -> int:
    """How many programs share a task: as many as fill the GPU."""
    room = RESIDENT * target_of(problem.device).processors // max(task_count(problem, tiles), 1)
    return max(min(room, ceil_div(problem.places, tiles.keys), MOST_SPLITS), 1)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    tiles, sink = configs.tiles_for(config_of(problem).forward, problem.group_heads), sink_for_kernel(problem.sink)
    tokens, heads, value_dim = out.shape
    if problem.batch_invariant:
        for part, keys in compact_chunks(problem.indices, problem.k.shape[0], problem.block_size, problem.ends):
            listed = problem._replace(q=problem.q[part], indices=keys, ends=None, block_size=1)
            launch_tasks(_forward_kernel, listed, tiles, out[part], lse[part], sink, 1)
    elif (splits := split_count(problem, tiles)) > 1:
        partial_out, partial_lse = lse.new_empty(tokens, heads, splits, value_dim), lse.new_empty(tokens, heads, splits)
        launch_tasks(_forward_kernel, problem, tiles, partial_out, partial_lse, None, splits, splits=splits)
        merge_splits(out, lse, sink, partial_out, partial_lse, MOST_SPLITS)
    elif outgrows_cache(problem):
        for first in range(0, tokens, TOKENS_IN_STEP):
            part = slice(first, first + TOKENS_IN_STEP)
            launch_tasks(
                _forward_kernel, with_ordered_ids(problem.of_tokens(part)), tiles, out[part], lse[part], sink, 1
            )
    else:
        launch_tasks(_forward_kernel, problem, tiles, out, lse, sink, 1)
