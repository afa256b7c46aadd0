"""The attention forward kernel: a program takes one head of one tile of queries through its keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.core.sinks import merged_sink
from longspan.device.launch import launch, padded, target_of
from longspan.device.maths import INFINITY, LOG2_E, dot, tanh
from longspan.device.softmax import advance_softmax, finish_softmax
from longspan.device.tiles import load_tile, store_tile
from longspan.ops.attention import configs
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_layout import (
    band,
    band_tiles,
    cache_strides,
    head_base,
    locate_program,
    locate_slot,
    locate_task,
    planned_slots,
    reachable,
    sequence_span,
    slot_count,
    tile_count,
    tile_span,
    visible,
)

# Counts that change from call to call must not select a compiled variant.
COUNTS = ["slots", "sequences", "query_tokens", "key_tokens", "heads", "group", "left", "right"]


@triton.jit
def empty_state(ROWS: tl.constexpr, VALUE_WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The output, running maximum and running sum of rows that have seen no key."""
    output = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
    return output, tl.full((ROWS,), -INFINITY, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def attend_tile(
    output: tl.tensor, running_max: tl.tensor, running_sum: tl.tensor, query_tile: tl.tensor,
    k: tl.tensor, v: tl.tensor, k_strides: tl.tuple, v_strides: tl.tuple,
    rows: tl.tensor, start: tl.tensor, stop: tl.tensor, lowest: tl.tensor, highest: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, POSITIVE_SCALE: tl.constexpr, EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The state after one more tile of keys. Only an edge tile is masked."""
    key_tile = load_tile(k, k_strides[1], k_strides[3], start, stop, KEYS, DIM, query_tile.shape[1], EDGE)
    scores = dot(query_tile, key_tile.T)
    to_base2 = scale * LOG2_E
    if softcap is not None:
        scores, to_base2 = tanh(scores * (scale / softcap)), softcap * LOG2_E
    elif not POSITIVE_SCALE:
        scores, to_base2 = scores * scale, LOG2_E
    if EDGE:
        scores = tl.where(visible(rows, start, stop, lowest, highest, tl.arange(0, KEYS)), scores, -INFINITY)
    weights, rescale, running_max, running_sum = advance_softmax(scores, to_base2, running_max, running_sum)
    value_tile = load_tile(v, v_strides[1], v_strides[3], start, stop, KEYS, VALUE_DIM, output.shape[1], EDGE)
    return dot(weights.to(value_tile.dtype), value_tile, output * rescale[:, None]), running_max, running_sum


@triton.jit
def finish_rows(
    output: tl.tensor, running_max: tl.tensor, running_sum: tl.tensor, sink_logit: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised output, and `lse`."""
    normaliser, row_lse = finish_softmax(running_max, running_sum, sink_logit)
    return tl.where(running_sum[:, None] == 0, 0.0, output * normaliser[:, None]), row_lse


@triton.jit(do_not_specialize=COUNTS)
def _forward_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, slots: tl.tensor, tasks: tl.tensor, entries: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    query_offsets: tl.tensor, key_bounds: tl.tensor,
    sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor, heads: tl.tensor, group: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, left: tl.tensor, right: tl.tensor,
    PADDED: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUE_WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    POSITIVE_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    head, slot = locate_program(tasks, slots, heads, True)
    sequence, first = locate_slot(query_offsets, sequences, slot, QUERIES)
    query_start, queries = sequence_span(query_offsets, sequence, sequences, query_tokens, False)
    if tasks is not None:
        first, queries, tiles = locate_task(tasks, slot, QUERIES)
    if first >= queries:
        return
    key_start, keys = sequence_span(key_bounds, sequence, sequences, key_tokens, PADDED)
    keys = reachable(keys, sequence, sequences)
    lowest, highest = band(queries, keys, left, right)
    if tasks is None:
        tiles = band_tiles(first, queries, keys, lowest, highest, QUERIES, KEYS)
    rows = first + tl.arange(0, QUERIES)

    q = head_base(q, q_strides, sequence, query_start, head)
    k = head_base(k, k_strides, sequence, key_start, head // group)
    v = head_base(v, v_strides, sequence, key_start, head // group)
    query_tile = load_tile(q, q_strides[1], q_strides[3], first, queries, QUERIES, DIM, WIDTH)

    output, running_max, running_sum = empty_state(QUERIES, VALUE_WIDTH)
    for edge in tl.static_range(2):
        for step in range(tile_count(tiles, entries, edge, KEYS)):
            start, stop = tile_span(tiles, entries, step, keys, edge, KEYS)
            output, running_max, running_sum = attend_tile(
                output, running_max, running_sum, query_tile, k, v, k_strides, v_strides,
                rows, start, stop, lowest, highest, scale, softcap, DIM, VALUE_DIM, KEYS, POSITIVE_SCALE, edge,
            )  # fmt: skip

    sink_logit = -INFINITY if sink is None else tl.load(sink + head)
    output, row_lse = finish_rows(output, running_max, running_sum, sink_logit)
    out += (query_start * heads + head) * VALUE_DIM
    store_tile(out, heads * VALUE_DIM, first, queries, output, VALUE_DIM)
    tl.store(lse + (query_start + rows) * heads + head, row_lse, rows < queries)


def config_of(problem: Problem) -> configs.Config:
    q, v = problem.q, problem.v
    return configs.config_for(target_of(q.device).architecture, q.element_size(), max(q.shape[-1], v.shape[-1]))


def launch_on(
    kernel: triton.JITFunction,
    programs: int,
    problem: Problem,
    tiles: configs.Tiles,
    *leading: object,
    **constants: object,
) -> None:
    """Launch a kernel whose own `leading` arguments are followed by those that all share."""
    q, k, v = problem.q, problem.k, problem.v
    launch(
        kernel, programs, q.device, *leading,
        q, k, v, cache_strides(q), cache_strides(k), cache_strides(v),
        problem.query_offsets, problem.key_bounds,
        problem.sequences, q.shape[0], k.shape[-3], q.shape[1], q.shape[1] // k.shape[-2],
        problem.scale, problem.softcap or None, problem.left, problem.right,
        problem.padded, q.shape[-1], padded(q.shape[-1]), v.shape[-1], padded(v.shape[-1]),
        tiles.queries, tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages, **constants,
    )  # fmt: skip


def query_work(problem: Problem, tile: int) -> tuple[int, Tensor | None, Tensor | None]:
    """The slots, tasks and entries of a kernel that owns tiles of queries."""
    if problem.by_query is None:
        return slot_count(problem.query_offsets, problem.q.shape[0], tile), None, None
    return planned_slots(problem.by_query, tile), *problem.by_query


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    config = config_of(problem)
    tiles = (problem.narrow and config.narrow_forward) or config.forward
    slots, *schedule = query_work(problem, tiles.queries)
    launch_on(
        _forward_kernel, slots * problem.q.shape[1], problem, tiles,
        out, lse, merged_sink(problem.sink, torch.float32), slots, *schedule, POSITIVE_SCALE=problem.scale > 0,
    )  # fmt: skip
