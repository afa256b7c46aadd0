"""The steps of the selector, sparse MLA and the indexer loss. The reference checks a sample of rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import longspan
from benchmarks.sweep.shapes import Batch
from benchmarks.sweep.steps import (
    Step,
    bound_ms,
    causal_ranges,
    named_keys,
    nbytes,
    only_rows,
    random_ids,
    sample_rows,
)
from benchmarks.trial import OURS, assert_rows_close, backward_of, lazy_backward_of, randn

SCALE = 256**-0.5


def select_topk(batch: Batch, heads: int, dim: int, topk: int, dtype: str) -> Iterator[Step]:
    tokens, fp8 = sum(batch.queries), dtype != "bfloat16"
    q, k = (randn(*size).to(getattr(torch, dtype)) for size in ((tokens, heads, dim), (sum(batch.keys), dim)))
    weights, k_scale = randn(tokens, heads, dtype=torch.float32), torch.ones(len(k), device="cuda") if fp8 else None
    starts, ends = causal_ranges(batch)

    def check(name: str, ids: Tensor) -> None:
        """The chosen keys' float64 scores are the best ones, within the selector's tolerance."""
        rows = sample_rows(tokens, 4)
        for row, start, end in zip(rows, starts[rows].tolist(), ends[rows].tolist(), strict=True):
            scores = weights[row].double() @ (q[row].double() @ k[start:end].double().T).relu()
            scores, chosen = scores.cpu(), ids[row, 0].cpu()
            chosen, best = chosen[(chosen >= start) & (chosen < end)].unique(), scores.topk(min(topk, end - start))[0]
            slack = 2 * (1e-3 if fp8 else 1e-5) * scores.abs().max()
            if len(chosen) != len(best) or (scores[chosen - start].sort(descending=True)[0] < best - slack).any():
                raise AssertionError(f"{name} chose wrong ids for row {row}")

    moved = k.nbytes + (batch.kind != "decoding") * (nbytes(q, weights) + 4 * tokens * topk)
    ours = partial(longspan.select_topk, q, k, weights, starts, ends, topk, k_scale=k_scale)
    yield Step("forward", {OURS: ours}, check, bound_ms(moved, 2 * heads * dim * batch.pairs(), fp8=fp8))


def sparse_mla(batch: Batch, heads: int, dims: tuple[int, int], topk: int) -> Iterator[Step]:
    (dim, value_dim), tokens, pairs = dims, sum(batch.queries), batch.pairs(topk)
    q, kv = randn(tokens, heads, dim, grad=batch.trains), randn(sum(batch.keys), 1, dim, grad=batch.trains)
    ids, upstream, rows = random_ids(batch, topk), randn(tokens, heads, value_dim), sample_rows(tokens)
    attend = partial(longspan.sparse_mla, scale=SCALE, value_dim=value_dim)
    ours = partial(attend, q, kv, ids)

    def check(name: str, out: Tensor) -> None:
        assert_rows_close(name, out[rows], attend(q[rows], kv, ids[rows], backend="reference"))

    def check_gradients(name: str, results: tuple[Tensor, ...]) -> None:
        """kv's gradient sums over rows, so it is checked on a run that weights only the sample."""
        grad_q, grad_kv = backward_of(attend(q[rows], kv, ids[rows], backend="reference"), [q, kv], upstream[rows])()
        assert_rows_close(name, results[0][rows], grad_q[rows])
        assert_rows_close(name, backward_of(ours(), [kv], only_rows(upstream, rows))()[0], grad_kv)

    gathered = pairs * kv[0].nbytes
    moved = named_keys(ids, len(kv)) * kv[0].nbytes + (batch.kind != "decoding") * nbytes(q, upstream, ids)
    yield Step("forward", {OURS: ours}, check, bound_ms(moved, 2 * heads * pairs * (dim + value_dim), gathered))
    if batch.trains:
        bound = bound_ms(2 * moved, 2 * heads * pairs * (3 * dim + 2 * value_dim), gathered, 4 * pairs * dim)
        yield Step("backward", {OURS: lazy_backward_of(ours, [q, kv], upstream)}, check_gradients, bound)


def indexer_loss(
    batch: Batch, heads: int, dim: int, indexer: tuple[int, int], topk: int | None = None
) -> Iterator[Step]:
    """The indexer's operands are eighths, whose dots are exact: a rounding would open some ReLU."""
    (index_heads, index_dim), tokens, pairs = indexer, sum(batch.queries), batch.pairs(topk)
    trained = [randn(tokens, *size).mul_(8).round_().div_(8) for size in (indexer, (index_dim,))]
    trained = [x.requires_grad_() for x in (*trained, randn(tokens, index_heads).float() * index_heads**-0.5)]
    q, kv, upstream = randn(tokens, heads, dim), randn(tokens, 1, dim), randn(tokens, dtype=torch.float32)
    starts, ends = causal_ranges(batch)
    keys = {"indices": random_ids(batch, topk)} if topk else {"starts": starts, "ends": ends}
    lse = ((ends - starts).clamp(max=topk or tokens).log()[:, None] + SCALE**2 * dim / 2).repeat(
        1, heads
    )  # as expected

    def step(upstream: Tensor, rows: Any = slice(None), backend: str | None = None) -> tuple[Tensor, ...]:
        inputs = trained if backend is None else [trained[0][rows], trained[1], trained[2][rows]]
        own = {name: x[rows] for name, x in keys.items()}
        loss = longspan.indexer_loss(*inputs, q[rows], kv, scale=SCALE, lse=lse[rows], backend=backend, **own)
        return loss.detach(), *torch.autograd.grad(loss, inputs, upstream[rows])

    def check(name: str, results: tuple[Tensor, ...]) -> None:
        rows = sample_rows(tokens)
        loss, grad_q, grad_k, grad_weights = step(upstream, rows, "reference")
        assert_rows_close(name, results[0][rows, None], loss[:, None], 1e-3)
        assert_rows_close(name, results[1][rows].flatten(1), grad_q.flatten(1))
        assert_rows_close(name, results[3][rows], grad_weights)
        assert_rows_close(name, step(only_rows(upstream, rows))[2].flatten(), grad_k.flatten())

    moved = nbytes(q, kv, lse, *keys.values()) + 2 * nbytes(*trained)
    flops = 2 * pairs * (heads * dim + 3 * index_heads * index_dim)
    by_id = (2 * pairs * (dim + index_dim), 4 * pairs * index_dim) if topk else ()
    yield Step("forward + backward", {OURS: partial(step, upstream)}, check, bound_ms(moved, flops, *by_id))
