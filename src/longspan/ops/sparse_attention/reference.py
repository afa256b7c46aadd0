"""Sparse attention in PyTorch, one chunk of queries at a time. The backward recomputes each chunk."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core.chunks import without_padding
from longspan.core.precision import compute_dtype, exact_matmul, fresh_copy
from longspan.core.sinks import merged_sink, sink_share, softmax_share
from longspan.ops.sparse_attention.problem import Problem

CHUNK_ELEMENTS = 2**23  # of a chunk's gathered keys and values, logits and queries together


class Chunk(NamedTuple):
    """Its runs are spelled out as N single keys."""

    rows: slice  # into q
    named: Tensor  # [rows, G, N], with 0 where absent
    absent: Tensor  # [rows, G, N]
    q: Tensor  # [rows, G, heads per group, D]
    keys: Tensor  # [rows, G, N, D], zero where absent
    values: Tensor  # [rows, G, N, Dv], likewise


def _by_group(problem: Problem, rows: Tensor, absent: Tensor) -> Tensor:
    """[rows, H, dim] as [rows, G, heads per group, dim] in the compute dtype, zero for a query without keys."""
    wide = rows.to(compute_dtype(problem.q.dtype)).unflatten(1, (problem.groups, -1))
    return wide.masked_fill(absent.all(-1)[..., None, None], 0)


def _chunks(problem: Problem, invariant: bool = False) -> Iterator[Chunk]:
    """An `invariant` chunk is one row, with exactly the keys that it sees."""
    q, k, v = problem.q, problem.k, problem.v
    run = torch.arange(min(problem.block_size, len(k)), device=q.device)
    count, heads, dims = problem.indices.shape[2] * len(run), q.shape[1], k.shape[2] + v.shape[2]
    if count == 0:
        return
    step = 1 if invariant else max(CHUNK_ELEMENTS // (count * (problem.groups * dims + heads) + heads * dims), 1)
    group = torch.arange(problem.groups, device=q.device)[:, None]
    for first in range(0, len(q), step):
        rows = slice(first, first + step)
        ids = problem.indices[rows].long().expand(-1, problem.groups, -1)
        named = (ids.masked_fill((ids < 0) | (ids >= len(k)), len(k))[..., None] + run).flatten(2)
        absent = named >= (len(k) if problem.ends is None else problem.ends[rows, None, None].clamp(max=len(k)))
        named.masked_fill_(absent, 0)
        queries = q[rows]
        if invariant:
            (named, absent), queries = without_padding(named, absent), fresh_copy(queries)
        keys, values = (x[named, group].to(compute_dtype(q.dtype)).masked_fill_(absent[..., None], 0) for x in (k, v))
        yield Chunk(rows, named, absent, _by_group(problem, queries, absent), keys, values)


def _softmax(problem: Problem, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """Probabilities [rows, G, heads per group, N], and `lse` [rows, H]."""
    logits = exact_matmul(chunk.q, chunk.keys.mT).mul_(problem.scale).masked_fill_(chunk.absent[:, :, None], -torch.inf)
    sink = merged_sink(problem.sink, logits.dtype)
    sink = logits.new_full((), -torch.inf) if sink is None else sink.view(problem.groups, -1, 1)
    top = torch.maximum(logits.amax(-1, keepdim=True), sink)
    weights = softmax_share(logits, top)
    total = weights.sum(-1, keepdim=True) + sink_share(sink, top)
    return weights.div_(total.masked_fill(total == 0, 1)), (top + total.log()).flatten(1)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    sink = merged_sink(problem.sink, lse.dtype)
    out.zero_()
    lse[:] = -torch.inf if sink is None else sink
    for chunk in _chunks(problem, problem.batch_invariant):
        probabilities, lse[chunk.rows] = _softmax(problem, chunk)
        out[chunk.rows] = exact_matmul(probabilities, chunk.values).flatten(1, 2)


def _add_terms(problem: Problem, total: Tensor, chunk: Chunk, terms: Tensor) -> None:
    """Add `terms` [rows, G, N, dim] to the rows of `total` [Sk, G, dim] that the chunk names."""
    targets = (chunk.named * problem.groups + torch.arange(problem.groups, device=total.device)[:, None]).flatten()
    terms = terms.masked_fill_(chunk.absent[..., None], 0).flatten(0, 2)
    if problem.deterministic and total.device.type != "cpu":  # there `index_add_` is atomic, and this sorts
        total.flatten(0, 1).index_put_((targets,), terms, accumulate=True)
    else:
        total.flatten(0, 1).index_add_(0, targets, terms)


def backward(problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor, ...]:
    """Gradients of q, k and v, and each row's `delta = sum(out * grad_out) - grad_lse`.

    Each chunk is computed afresh, so the rounded `out` and `lse` are not read.
    """
    grad_q, delta = problem.q.new_zeros(problem.q.shape), -grad_lse
    grad_k, grad_v = grad_lse.new_zeros(problem.k.shape), grad_lse.new_zeros(problem.v.shape)
    for chunk in _chunks(problem):
        upstream = _by_group(problem, grad_out[chunk.rows], chunk.absent)
        probabilities, _ = _softmax(problem, chunk)
        grad_probabilities = exact_matmul(upstream, chunk.values.mT)
        delta[chunk.rows] += (probabilities * grad_probabilities).sum(-1).flatten(1)
        centred = grad_probabilities.sub_(_by_group(problem, delta[chunk.rows, :, None], chunk.absent))
        grad_scores = centred.mul_(probabilities).mul_(problem.scale)
        grad_q[chunk.rows] = exact_matmul(grad_scores, chunk.keys).flatten(1, 2)
        _add_terms(problem, grad_k, chunk, exact_matmul(grad_scores.mT, chunk.q))
        _add_terms(problem, grad_v, chunk, exact_matmul(probabilities.mT, upstream))
    return grad_q, grad_k.to(grad_q.dtype), grad_v.to(grad_q.dtype), delta
