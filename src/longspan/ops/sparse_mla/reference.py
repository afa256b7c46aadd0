"""Sparse MLA in PyTorch, one chunk of queries at a time. The backward recomputes each chunk."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core.chunks import without_padding
from longspan.core.pages import dequantised
from longspan.core.precision import compute_dtype, exact_matmul, fresh_copy
from longspan.core.sinks import merged_sink, sink_share, softmax_share
from longspan.ops.sparse_mla.problem import Problem

CHUNK_ELEMENTS = 2**23  # of a chunk's gathered keys, logits and queries together


class Chunk(NamedTuple):
    rows: slice  # into q
    ids: Tensor  # [rows, G, K], with 0 for padding
    padding: Tensor  # [rows, G, K]
    q: Tensor  # [rows, G, heads per group, D]
    keys: Tensor  # [rows, G, K, D], zero at padding


def _by_group(problem: Problem, rows: Tensor, padding: Tensor) -> Tensor:
    """[rows, H, dim] as [rows, G, heads per group, dim] in the compute dtype, zero where there is no key."""
    wide = rows.to(compute_dtype(problem.q.dtype)).unflatten(1, (problem.groups, -1))
    return wide.masked_fill(padding.all(-1)[..., None, None], 0)


def _gathered(problem: Problem, ids: Tensor) -> Tensor:
    kv, dtype = problem.kv, compute_dtype(problem.q.dtype)
    group = torch.arange(problem.groups, device=kv.device)[:, None]
    keys = kv[ids, group] if kv.dim() == 3 else kv[ids // kv.shape[1], ids % kv.shape[1], group]
    return dequantised(keys, dtype) if problem.quantised else keys.to(dtype)


def _chunks(problem: Problem, invariant: bool = False) -> Iterator[Chunk]:
    """An `invariant` chunk is one row, with exactly the keys that it sees."""
    q, indices = problem.q, problem.indices
    (tokens, heads, dim), count = q.shape, indices.shape[2]
    if count == 0 or problem.key_tokens == 0:
        return
    step = 1 if invariant else max(CHUNK_ELEMENTS // (count * (problem.groups * dim + heads) + heads * dim), 1)
    for first in range(0, tokens, step):
        rows = slice(first, first + step)
        ids = indices[rows].long()
        padding = (ids < 0) | (ids >= problem.key_tokens)
        ids, queries = ids.masked_fill(padding, 0), q[rows]
        if invariant:
            (ids, padding), queries = without_padding(ids, padding), fresh_copy(queries)
        keys = _gathered(problem, ids).masked_fill_(padding[..., None], 0)
        yield Chunk(rows, ids, padding, _by_group(problem, queries, padding), keys.contiguous())


def _softmax(problem: Problem, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """Probabilities [rows, G, heads per group, K], and `lse` [rows, H]."""
    logits = exact_matmul(chunk.q, chunk.keys.mT).mul_(problem.scale)
    logits.masked_fill_(chunk.padding[:, :, None], -torch.inf)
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
        out[chunk.rows] = exact_matmul(probabilities, chunk.keys[..., : problem.value_dim]).flatten(1, 2)


def _add_to_keys(total: Tensor, places: Tensor, rows: Tensor, deterministic: bool) -> None:
    """`index_add_` is serial on a CPU and atomic on a GPU, where an accumulating `index_put_` sorts instead."""
    if deterministic and total.device.type != "cpu":
        total.index_put_((places,), rows, accumulate=True)
    else:
        total.index_add_(0, places, rows)


def backward(problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor, ...]:
    """Gradients of q and kv, and each row's `delta = sum(out * grad_out) - grad_lse`.

    Each chunk is computed afresh, so the rounded `out` and `lse` are not read.
    """
    grad_q, grad_kv = problem.q.new_zeros(problem.q.shape), grad_lse.new_zeros(problem.kv.shape)
    delta = -grad_lse
    group = torch.arange(problem.groups, device=grad_q.device)[:, None]
    for chunk in _chunks(problem):
        upstream = _by_group(problem, grad_out[chunk.rows], chunk.padding)
        probabilities, _ = _softmax(problem, chunk)

        grad_probabilities = exact_matmul(upstream, chunk.keys[..., : problem.value_dim].mT)
        delta[chunk.rows] += (probabilities * grad_probabilities).sum(-1).flatten(1)
        grad_logits = grad_probabilities.sub_(_by_group(problem, delta[chunk.rows, :, None], chunk.padding))
        grad_scores = grad_logits.mul_(probabilities).mul_(problem.scale)
        grad_q[chunk.rows] = exact_matmul(grad_scores, chunk.keys).flatten(1, 2)

        grad_keys = exact_matmul(grad_scores.mT, chunk.q)
        grad_keys[..., : problem.value_dim] += exact_matmul(probabilities.mT, upstream)
        grad_keys.masked_fill_(chunk.padding[..., None], 0)
        places = (chunk.ids * problem.groups + group).flatten()
        _add_to_keys(grad_kv.flatten(0, 1), places, grad_keys.flatten(0, 2), problem.deterministic)
    return grad_q, grad_kv.to(problem.kv.dtype), delta
