"""Bounds on the scores' gradient, for its lift (see `device/lift.py`): one for each sequence and key head.

A key's gradient sums over the queries of its sequence and the heads of its group, so those share a lift.
A score's gradient is at most `|grad_out . (value - out)| + |grad_lse|`, and `out` is no longer than the longest value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded
from longspan.device.lift import lift_for, needs_lift
from longspan.device.maths import INFINITY
from longspan.device.storage import (
    Packing,
    Strided,
    flat_start,
    packing_of,
    pair_addresses,
    span_of,
    strided,
    within_offsets,
)
from longspan.device.tiles import load_features, width_for
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_tasks import COUNTS, Counts

BLOCK = 1024  # tokens per step
NORMED = 2048  # elements per program of `_norm_kernel`


@triton.jit(do_not_specialize=["rows", "tokens", "heads"])
def _norm_kernel(
    norms: tl.tensor, x: Strided, rows: tl.tensor, tokens: tl.tensor, heads: tl.tensor,
    DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts = pair_addresses(x, row // heads % tokens, row % heads) + row // heads // tokens * x.sequence_stride
    values = load_features(starts[:, None], x.feature_stride, row < rows, 0, DIM, width_for(DIM), True).to(tl.float32)
    tl.store(norms + row, tl.sqrt(tl.sum(values * values, 1)), row < rows)


def _norms(x: Tensor) -> Tensor:
    """Over the features. Torch's own norm is slow on rows this short."""
    norms, (tokens, heads, dim) = x.new_empty(x.shape[:-1], dtype=torch.float32), x.shape[-3:]
    rows, count = NORMED // padded(dim), norms.numel()
    launch(_norm_kernel, ceil_div(count, rows), x.device, norms, strided(x), count, tokens, heads, dim, rows)
    return norms


@triton.jit
def _largest(column: tl.tensor, stride: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The largest finite magnitude in a column. A row with inf or NaN has no finite gradient to protect."""
    largest = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        row = first + tl.arange(0, BLOCK)
        sizes = tl.abs(tl.load(column + row.to(tl.int64) * stride, row < count, 0.0))
        largest = tl.maximum(largest, tl.where(sizes < INFINITY, sizes, 0.0))
    return tl.max(largest)


@triton.jit(do_not_specialize=COUNTS)
def _bound_kernel(
    bounds: tl.tensor, upstream_norms: tl.tensor, grad_lse: tl.tensor, value_norms: tl.tensor,
    query_packing: Packing, key_packing: Packing,
    sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor, heads: tl.tensor, group: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one query head of one sequence."""
    sequence, head, key_heads = tl.program_id(0) // heads, tl.program_id(0) % heads, heads // group
    queries = span_of(query_packing, sequence, sequences, query_tokens)
    keys = span_of(key_packing, sequence, sequences, key_tokens)
    key_start = flat_start(key_packing, keys, key_tokens)
    value = _largest(value_norms + key_start * key_heads + head // group, key_heads, keys.length, BLOCK)
    upstream = _largest(upstream_norms + queries.start * heads + head, heads, queries.length, BLOCK)
    bound = 2 * upstream * value + _largest(grad_lse + queries.start * heads + head, heads, queries.length, BLOCK)
    tl.atomic_max(bounds + sequence * key_heads + head // group, bound, sem="relaxed")


def score_bounds(problem: Problem, grad_out: Tensor, grad_lse: Tensor) -> Tensor | None:
    """float32 [sequences, key heads], or None for a dtype that needs no lift."""
    if not needs_lift(problem.q.dtype):
        return None
    v, (tokens, heads) = problem.v, grad_lse.shape
    upstream_norms, value_norms = _norms(grad_out), _norms(v)
    bounds = grad_lse.new_zeros(problem.sequences, v.shape[-2])
    launch(
        _bound_kernel, problem.sequences * heads, v.device, bounds, upstream_norms, grad_lse.contiguous(), value_norms,
        packing_of(problem.q, problem.query_offsets), packing_of(v, problem.key_bounds),
        problem.sequences, tokens, v.shape[-3], heads, heads // v.shape[-2], BLOCK,
    )  # fmt: skip
    return bounds


@triton.jit
def sequence_lift(bounds: tl.tensor, counts: Counts, sequence: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    """The lift of one sequence and key head. Tokens outside the offsets have no bound, and no gradient to lift."""
    place = bounds + sequence * (counts.heads // counts.group) + key_head
    return lift_for(tl.load(place, within_offsets(sequence, counts.sequences), 0.0))
