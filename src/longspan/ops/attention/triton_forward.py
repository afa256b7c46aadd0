"""The attention forward kernel: a program takes one head of one tile of queries through its keys."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longspan.core.sinks import sink_for_kernel
from longspan.device.folds import thread_sums, total_of_threads
from longspan.device.maths import INFINITY, LOG2_E, tanh
from longspan.device.products import fast_dot
from longspan.device.softmax import advance_softmax, finish_softmax, softmax_weights
from longspan.device.storage import tokens_in_span
from longspan.device.tiles import Rows, load_tile, store_tile, width_for
from longspan.device.visits import Band, Plan, step_columns, step_count, visible
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_tasks import (
    COUNTS,
    Counts,
    Operands,
    Scoring,
    config_of,
    launch_on,
    locate_program,
    locate_task,
    locate_walk,
    query_work,
)


class State(NamedTuple):
    """The online softmax of a tile of rows, after the keys so far."""

    output: tl.tensor  # not yet normalised
    running_max: tl.tensor
    running_sum: tl.tensor  # [rows], or `thread_sums` [rows, 4] where the Hopper kernel's bits are wanted


@triton.jit
def empty_state(ROWS: tl.constexpr, VALUE_DIM: tl.constexpr, BY_THREAD: tl.constexpr = False) -> State:
    VALUE_WIDTH: tl.constexpr = width_for(VALUE_DIM)
    output = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
    running_sum = tl.zeros((ROWS, 4), tl.float32) if BY_THREAD else tl.zeros((ROWS,), tl.float32)
    return State(output, tl.full((ROWS,), -INFINITY, tl.float32), running_sum)


@triton.jit
def attend_tile(
    state: State, scoring: Scoring, query_tile: tl.tensor, k: Rows, v: Rows,
    band: Band, rows: tl.tensor, start: tl.tensor, stop: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, POSITIVE_SCALE: tl.constexpr, EDGE: tl.constexpr,
    hides_any: tl.tensor = True, SLACK: tl.constexpr = 0, ONE_PAGE: tl.constexpr = False,
) -> State:  # fmt: skip
    """The state after the tile of keys `start..stop`. Only an EDGE tile is masked, and only if it `hides_any` key."""
    key_tile = load_tile(k, start, stop, KEYS, DIM, query_tile.shape[1], EDGE, ONE_PAGE)
    scores = fast_dot(query_tile, key_tile.T)
    to_base2 = scoring.scale * LOG2_E
    if scoring.softcap is not None:
        scores, to_base2 = tanh(scores * (scoring.scale / scoring.softcap)), scoring.softcap * LOG2_E
    elif not POSITIVE_SCALE:  # the softmax takes the maximum before it applies its factor, which must be positive
        scores, to_base2 = scores * scoring.scale, LOG2_E
    if EDGE and hides_any:
        scores = tl.where(visible(band, rows, start, stop, tl.arange(0, KEYS)), scores, -INFINITY)
    _, running_max, running_sum = state
    if len(running_sum.shape) == 1:
        weights, rescale, running_max, running_sum = advance_softmax(scores, to_base2, running_max, running_sum)
    else:
        weights, rescale, running_max = softmax_weights(scores, tl.max(scores, 1), to_base2, running_max, SLACK)
        running_sum = tl.fma(running_sum, rescale[:, None], thread_sums(weights))
    value_tile = load_tile(v, start, stop, KEYS, VALUE_DIM, state.output.shape[1], EDGE, ONE_PAGE)
    output = fast_dot(weights.to(value_tile.dtype), value_tile, state.output * rescale[:, None])
    return State(output, running_max, running_sum)


@triton.jit
def finish_rows(state: State, sink_logit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The normalised output, and `lse`."""
    total = state.running_sum if len(state.running_sum.shape) == 1 else total_of_threads(state.running_sum)
    normaliser, row_lse = finish_softmax(state.running_max, total, sink_logit)
    return tl.where(normaliser[:, None] == 0, 0.0, state.output * normaliser[:, None]), row_lse


@triton.jit(do_not_specialize=COUNTS)
def _forward_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, slots: tl.tensor, plan: Plan,
    operands: Operands, sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, scoring: Scoring, left: tl.tensor, right: tl.tensor,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, POSITIVE_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    counts = Counts(sequences, query_tokens, key_tokens, heads, group, left, right)
    head, slot = locate_program(plan, slots, heads, LAST_FIRST=True)
    task = locate_task(operands, counts, plan, slot, QUERIES)
    queries, first = task.rows, task.first
    if first >= queries.length:
        return
    keys, band, tiles = locate_walk(operands, counts, plan, task, QUERIES, KEYS)
    rows = first + tl.arange(0, QUERIES)
    q = tokens_in_span(operands.q, queries, head)
    k, v = tokens_in_span(operands.k, keys, head // group), tokens_in_span(operands.v, keys, head // group)
    query_tile = load_tile(q, first, queries.length, QUERIES, DIM, width_for(DIM))

    state = empty_state(QUERIES, VALUE_DIM)
    for edge in tl.static_range(2):
        for step in range(step_count(tiles, plan, edge, KEYS)):
            start, stop = step_columns(step, tiles, plan, keys.length, edge, KEYS)
            state = attend_tile(
                state, scoring, query_tile, k, v, band, rows, start, stop, DIM, VALUE_DIM, KEYS, POSITIVE_SCALE, edge
            )

    sink_logit = -INFINITY if sink is None else tl.load(sink + head).to(tl.float32)
    output, row_lse = finish_rows(state, sink_logit)
    out += (queries.start * heads + head) * VALUE_DIM
    store_tile(out, heads * VALUE_DIM, first, queries.length, output, VALUE_DIM)
    tl.store(lse + (queries.start + rows) * heads + head, row_lse, rows < queries.length)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    config = config_of(problem)
    tiles = (problem.narrow and config.narrow_forward) or config.forward
    if problem.v.shape[-1] > tiles.features:
        for first in range(0, problem.v.shape[-1], tiles.features):
            values = problem.v[..., first : first + tiles.features]
            part = out.new_empty((*out.shape[:2], values.shape[-1]))
            forward(problem._replace(v=values), part, lse)
            out[..., first : first + tiles.features].copy_(part)
        return
    slots, plan = query_work(problem, tiles.queries)
    launch_on(
        _forward_kernel, slots * problem.q.shape[1], problem, tiles,
        out, lse, sink_for_kernel(problem.sink), slots, plan, POSITIVE_SCALE=problem.scale > 0,
    )  # fmt: skip
