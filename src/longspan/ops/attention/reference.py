"""Attention in PyTorch, one chunk of queries at a time. The backward recomputes each chunk."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core.pages import read_tokens
from longspan.core.precision import compute_dtype, exact_matmul, fresh_copy
from longspan.core.sinks import merged_sink, sink_share, softmax_share
from longspan.ops.attention.plan import TILE, Schedule
from longspan.ops.attention.problem import Problem


class Chunk(NamedTuple):
    rows: slice  # into q
    keys: tuple[int | slice | Tensor, ...]  # into k and v: the keys that any of the rows sees
    hidden: Tensor | None  # [rows, keys]


def _chunks(problem: Problem) -> Iterator[Chunk]:
    """Chunks cover exactly the rows that see a key."""
    if problem.by_query is None:
        return _band_chunks(problem)
    return _planned_chunks(problem.by_query, problem.query_chunk_size)


def _planned_chunks(schedule: Schedule, size: int) -> Iterator[Chunk]:
    lanes = torch.arange(TILE, device=schedule.entries.device)
    for (begin, _, end), neighbours in itertools.groupby(sorted(schedule.tasks.tolist()), lambda task: task[2:]):
        if begin == end:
            continue
        tasks, entries = list(neighbours), schedule.entries[begin:end]
        keys = (entries[:, :1] + lanes)[lanes < entries[:, 1:]]
        stop = tasks[-1][0] + tasks[-1][1]
        for first in range(tasks[0][0], stop, size):
            yield Chunk(slice(first, min(first + size, stop)), (keys,), None)


def _in_runs(problem: Problem, rows: slice, key: Tensor) -> Tensor:
    """[rows, keys]: whether the last run that begins by each key holds it."""
    assert problem.runs is not None and problem.run_ends is not None
    firsts = problem.runs[rows].long().sort().values
    begun = torch.searchsorted(firsts, key.repeat(len(firsts), 1), right=True)
    first = torch.nn.functional.pad(firsts, (1, 0), value=-1).gather(1, begun)
    return (first >= 0) & (key < first + problem.run_length) & (key < problem.run_ends[rows, None])


def _band_chunks(problem: Problem) -> Iterator[Chunk]:
    offsets = [0, len(problem.q)] if problem.query_offsets is None else problem.query_offsets.tolist()
    if problem.key_bounds is None:
        spans = [(0, problem.k.shape[-3])] * problem.sequences
    else:
        bounds = problem.key_bounds.tolist()
        spans = bounds if problem.padded else list(itertools.pairwise(bounds))

    for sequence, (key_start, key_end) in enumerate(spans):
        if key_start == key_end:
            continue
        start, end = offsets[sequence], offsets[sequence + 1]
        shift = key_end - end  # query row r stands at key r + shift
        for first in range(max(start, key_start - shift - problem.right), end, problem.query_chunk_size):
            last = min(first + problem.query_chunk_size, end)
            low = max(key_start, first + shift - problem.left)
            high = min(key_end, last + shift + problem.right)
            position = torch.arange(first + shift, last + shift, device=problem.q.device)[:, None]
            key = torch.arange(low, high, device=problem.q.device)
            hidden = (key < position - problem.left) | (key > position + problem.right)
            if problem.runs is not None:
                hidden |= ~_in_runs(problem, slice(first, last), key - key_start)
            keys = (sequence, slice(low, high)) if problem.padded else (slice(low, high),)
            yield Chunk(slice(first, last), keys, hidden)


def _by_head(problem: Problem, tokens: Tensor) -> Tensor:
    """[tokens, heads, dim] as [Hkv, heads per key head, tokens, dim], in the compute dtype."""
    wide = tokens.to(compute_dtype(problem.q.dtype))
    return wide.transpose(0, 1).unflatten(0, (problem.k.shape[-2], -1))


def _times_shared(by_query: Tensor, by_key: Tensor) -> Tensor:
    """A key head's queries go as the rows of one product. Broadcasting would copy the keys for each query head."""
    return exact_matmul(by_query.flatten(1, 2), by_key[:, 0]).unflatten(1, by_query.shape[1:3])


def _summed_by_key(weights: Tensor, by_query: Tensor) -> Tensor:
    """[keys, Hkv, dim]: each key's weighted sum over the queries of all its heads."""
    return exact_matmul(weights.flatten(1, 2).mT, by_query.flatten(1, 2)).transpose(0, 1)


def _by_token(heads: Tensor) -> Tensor:
    return heads.flatten(0, 1).transpose(0, 1)


def _softmax(problem: Problem, chunk: Chunk, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Probabilities, `lse` [..., rows, 1] and, with a softcap, the tanh of the logits."""
    logits = _times_shared(q, k.mT).mul_(problem.scale)
    squashed = None
    if problem.softcap:
        squashed = logits.div_(problem.softcap).tanh_()
        logits = squashed * problem.softcap
    if chunk.hidden is not None:
        logits.masked_fill_(chunk.hidden, -torch.inf)

    sink = merged_sink(problem.sink, q.dtype)
    sink = q.new_tensor(-torch.inf) if sink is None else sink.view(*q.shape[:2], 1, 1)
    top = torch.maximum(logits.amax(-1, keepdim=True), sink)
    weights = softmax_share(logits, top)
    total = weights.sum(-1, keepdim=True) + sink_share(sink, top)
    return weights.div_(total.masked_fill(total == 0, 1)), top + total.log(), squashed


def _keys_of(problem: Problem, chunk: Chunk, cache: Tensor) -> Tensor:
    if problem.table is None:
        return cache[chunk.keys]
    sequence, tokens = chunk.keys
    assert isinstance(tokens, slice)
    return read_tokens(cache, problem.table[sequence], tokens, cache.dtype)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if problem.batch_invariant:  # a chunk is then one row, with exactly the keys that it sees
        problem = problem._replace(query_chunk_size=1)
    sink = merged_sink(problem.sink, lse.dtype)
    out.zero_()
    lse[:] = -torch.inf if sink is None else sink
    for chunk in _chunks(problem):
        operands = problem.q[chunk.rows], _keys_of(problem, chunk, problem.k), _keys_of(problem, chunk, problem.v)
        q, k, v = (_by_head(problem, fresh_copy(x) if problem.batch_invariant else x) for x in operands)
        probabilities, chunk_lse, _ = _softmax(problem, chunk, q, k)
        out[chunk.rows] = _by_token(_times_shared(probabilities, v))
        lse[chunk.rows] = _by_token(chunk_lse)[..., 0]


def backward(problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor, ...]:
    """Gradients of q, k and v, and each row's `delta = sum(out * grad_out) - grad_lse`.

    Each chunk is computed afresh, so the rounded `out` and `lse` are not read.
    """
    grad_q = problem.q.new_zeros(problem.q.shape)
    grad_k, grad_v = grad_lse.new_zeros(problem.k.shape), grad_lse.new_zeros(problem.v.shape)
    delta = -grad_lse
    for chunk in _chunks(problem):
        q, upstream = _by_head(problem, problem.q[chunk.rows]), _by_head(problem, grad_out[chunk.rows])
        k, v = _by_head(problem, problem.k[chunk.keys]), _by_head(problem, problem.v[chunk.keys])
        probabilities, _, squashed = _softmax(problem, chunk, q, k)

        grad_probabilities = _times_shared(upstream, v.mT)
        delta[chunk.rows] += _by_token((probabilities * grad_probabilities).sum(-1))
        grad_logits = grad_probabilities.sub_(_by_head(problem, delta[chunk.rows, :, None]))
        grad_scores = grad_logits.mul_(probabilities).mul_(problem.scale)
        if squashed is not None:
            grad_scores *= 1 - squashed.square()

        grad_q[chunk.rows] = _by_token(_times_shared(grad_scores, k))
        grad_k[chunk.keys] += _summed_by_key(grad_scores, q)
        grad_v[chunk.keys] += _summed_by_key(probabilities, upstream)
    return grad_q, grad_k.to(problem.k.dtype), grad_v.to(problem.v.dtype), delta
