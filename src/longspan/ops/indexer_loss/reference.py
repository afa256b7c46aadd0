"""The indexer loss in PyTorch: a chunk of queries at a time, and a few heads at a time within it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core.chunks import chunks_of_ranges
from longspan.core.precision import exact_matmul
from longspan.core.sinks import merged_sink, softmax_share
from longspan.ops.indexer_loss.problem import Gradients, Problem, Results

CHUNK_ELEMENTS = 2**22
MOST_ROWS = 512
HEAD_BLOCK = 8


class Chunk(NamedTuple):
    rows: Tensor | slice
    keys: Tensor | slice  # each row's own ids [rows, slots], or the span or ids that all the rows share
    hidden: Tensor  # [rows, slots]

    def take(self, table: Tensor, dtype: torch.dtype) -> Tensor:
        """[rows, slots, dim] with zeros at padding, or [slots, dim]."""
        taken = table[self.keys].to(dtype)
        return taken if taken.dim() == 2 else taken.masked_fill_(self.hidden[..., None], 0)

    def add_key_gradient(self, total: Tensor, grad_dots: Tensor, queries: Tensor) -> None:
        if isinstance(self.keys, slice):
            total[self.keys] += exact_matmul(grad_dots.flatten(0, 1).T, queries.flatten(0, 1))
            return
        terms = exact_matmul(grad_dots.mT, queries).masked_fill_(self.hidden[..., None], 0)
        # For repeatable sums: `index_add_` keeps one order on a CPU, and `index_put_` does on a GPU.
        if total.device.type == "cpu":
            total.index_add_(0, self.keys.flatten(), terms.flatten(0, 1))
        else:
            total.index_put_((self.keys,), terms, accumulate=True)


def _chunks(problem: Problem) -> Iterator[Chunk]:
    """All ranks of a `head_group` must cut alike, so attention's head count, which may differ, plays no part."""
    indices, keys, elements = problem.indices, len(problem.index_k), CHUNK_ELEMENTS // problem.pool_size
    if indices is None:
        starts, ends = problem.starts, problem.ends
        assert starts is not None and ends is not None
        for rows, span in chunks_of_ranges(starts, ends, keys, MOST_ROWS, elements // HEAD_BLOCK):
            key = torch.arange(span.start, span.stop, device=starts.device)
            yield Chunk(rows, span, (key < starts[rows, None]) | (key >= ends[rows, None]))
        return
    widest = max(problem.kv.shape[2], problem.index_k.shape[1], HEAD_BLOCK)
    step = min(max(elements // (indices.shape[2] * widest), 1), MOST_ROWS)
    for first in range(0, len(problem.q), step):
        ids = indices[first : first + step, 0].long()
        hidden = (ids < 0) | (ids >= keys)
        yield Chunk(slice(first, first + step), ids.masked_fill(hidden, 0), hidden)


def _head_blocks(queries: Tensor) -> list[slice]:
    return [slice(first, first + HEAD_BLOCK) for first in range(0, queries.shape[1], HEAD_BLOCK)]


def _pool_members(problem: Problem, chunk: Chunk) -> Chunk:
    """The chunk with a slot for each of attention's keys. Those of a pool are neighbours."""
    if problem.pool_starts is None:
        return chunk
    member = torch.arange(problem.pool_size, device=problem.device)
    ids = (problem.pool_starts[chunk.keys].long()[..., None] + member).flatten(-2)
    outside = (ids < 0) | (ids >= len(problem.kv))
    hidden = chunk.hidden.repeat_interleave(problem.pool_size, 1) | outside
    return Chunk(chunk.rows, ids.masked_fill(outside, 0), hidden)


def _logits(problem: Problem, chunk: Chunk) -> Iterator[tuple[slice, Tensor]]:
    """A few heads of one group, and their logits [rows, heads, slots]."""
    for group in range(problem.kv.shape[1]):
        keys, end = chunk.take(problem.kv[:, group], problem.dtype), (group + 1) * problem.group_heads
        for first in range(group * problem.group_heads, end, HEAD_BLOCK):
            heads = slice(first, min(first + HEAD_BLOCK, end))
            logits = exact_matmul(problem.q[chunk.rows, heads].to(keys.dtype), keys.mT).mul_(problem.scale)
            yield heads, logits.masked_fill_(chunk.hidden[:, None], -torch.inf)


def _target(problem: Problem, chunk: Chunk, lse_out: Tensor | None = None) -> Tensor:
    """Attention's probabilities, summed over heads, pools and ranks. Without `problem.lse`, fills `lse_out`."""
    members, sink = _pool_members(problem, chunk), merged_sink(problem.sink, problem.dtype)
    target = problem.q.new_zeros(members.hidden.shape, dtype=problem.dtype)
    for heads, logits in _logits(problem, members):
        if problem.lse is not None:
            lse = problem.lse[chunk.rows, heads]
        else:
            assert lse_out is not None
            lse = logits.logsumexp(2) if sink is None else logits.logsumexp(2).logaddexp(sink[heads])
            lse_out[chunk.rows, heads] = lse
        target += softmax_share(logits, lse[..., None]).sum(1)
    target = target.masked_fill_(members.hidden, 0).unflatten(1, (-1, problem.pool_size)).sum(2)
    problem.sum_over_ranks(target)
    return target


def _scores(problem: Problem, chunk: Chunk, keys: Tensor) -> Tensor:
    scores = keys.new_zeros(chunk.hidden.shape)
    for heads in _head_blocks(problem.index_q):
        dots = exact_matmul(problem.index_q[chunk.rows, heads].to(keys.dtype), keys.mT)
        scores += dots.relu_().mul_(problem.weights[chunk.rows, heads, None].to(keys.dtype)).sum(1)
    return scores.mul_(problem.index_scale).masked_fill_(chunk.hidden, -torch.inf)


def forward(problem: Problem, results: Results) -> None:
    for chunk in _chunks(problem):
        target = _target(problem, chunk, results.lse)
        scores = _scores(problem, chunk, chunk.take(problem.index_k, problem.dtype))
        mass, score_lse = target.sum(1, keepdim=True), scores.logsumexp(1, keepdim=True)
        p = target / mass
        terms = (p * (p.log() - (scores - score_lse))).masked_fill_((target == 0) | (p == 0), 0)
        results.loss[chunk.rows] = terms.sum(1)
        results.score_lse[chunk.rows], results.mass[chunk.rows] = score_lse[:, 0], mass[:, 0]
        if problem.indices is not None:
            results.target[chunk.rows] = target


def backward(problem: Problem, upstream: Tensor, score_lse: Tensor, mass: Tensor, target: Tensor) -> Gradients:
    """`upstream` includes `index_scale`. The scores' gradient is `softmax(score) - p`."""
    index_q, index_k, weights, dtype = problem.index_q, problem.index_k, problem.weights, problem.dtype
    grad_q, grad_weights = index_q.new_zeros(index_q.shape), weights.new_zeros(weights.shape)
    grad_k = index_k.new_zeros(index_k.shape, dtype=dtype)
    for chunk in _chunks(problem):
        rows, keys = chunk.rows, chunk.take(index_k, dtype)
        p = (_target(problem, chunk) if problem.indices is None else target[rows]) / mass[rows, None]
        grad_scores = (softmax_share(_scores(problem, chunk, keys), score_lse[rows, None]) - p) * upstream[rows, None]
        hidden = (chunk.hidden | (mass[rows, None] == 0))[:, None]
        grad_scores = grad_scores[:, None].masked_fill_(hidden, 0)

        # A non-finite value has reached its own rows through the scores; it must not reach others as 0 * NaN.
        keys = keys.nan_to_num(0, 0, 0)
        for heads in _head_blocks(index_q):
            queries = index_q[rows, heads].to(dtype).nan_to_num(0, 0, 0)
            dots = exact_matmul(queries, keys.mT).relu_()
            grad_weights[rows, heads] = (grad_scores * dots).sum(2).to(weights.dtype)
            grad_dots = (grad_scores * weights[rows, heads, None].to(dtype)).masked_fill_(hidden | (dots == 0), 0)
            grad_q[rows, heads] = exact_matmul(grad_dots, keys).to(index_q.dtype)
            chunk.add_key_gradient(grad_k, grad_dots, queries)
    return grad_q, grad_k.to(index_k.dtype), grad_weights
