"""The selector (dim 128, top 2,048, causal) against chunked scores plus torch.topk."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import longspan
from benchmarks.trial import OURS, Trial, randn

TOPK, DIM = 2048, 128


def chunked_topk(
    q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, chunks: list[list[int]]
) -> Tensor:
    """Plain PyTorch. Each of `chunks` (first row, end row, first key, end key) scores only the keys it needs."""
    ids = q.new_full((len(q), 1, TOPK), -1, dtype=torch.int32)
    for first, last, low, high in chunks:
        dots = torch.mm(q[first:last].flatten(0, 1), k[low:high].T, out_dtype=torch.float32)
        scores = torch.bmm(weights[first:last, None], dots.relu_().unflatten(0, (last - first, -1)))[:, 0]
        key = torch.arange(low, high, device=q.device)
        scores.masked_fill_((key < starts[first:last, None]) | (key >= ends[first:last, None]), -torch.inf)
        best, places = scores.topk(min(TOPK, high - low), sorted=False)
        ids[first:last, 0, : best.shape[1]] = torch.where(best > -torch.inf, places + low, -1)
    return ids


def check_rows(name: str, ids: Tensor, operands: tuple[Tensor, ...], tolerance: float = 1e-5) -> None:
    """On 16 rows, the chosen scores are those that a stable sort of float64 scores puts first."""
    q, k, weights, starts, ends = operands
    for row in torch.linspace(0, len(q) - 1, 16).long().tolist():
        start, end = int(starts[row]), int(ends[row])
        scores = weights[row].double() @ (q[row].double() @ k[start:end].double().T).relu()
        chosen = ids[row, 0][ids[row, 0] >= 0].unique() - start
        best = scores.sort(descending=True, stable=True).values[:TOPK]
        valid = len(chosen) == len(best) and chosen.min() >= 0 and chosen.max() < len(scores)
        if not valid or (best - scores[chosen].sort(descending=True).values).max() > 2 * tolerance * scores.abs().max():
            raise AssertionError(f"{name} chose wrong ids for row {row}")


def trials(tokens: int, heads: int = 32, queries: int | None = None, document: int | None = None) -> Iterator[Trial]:
    queries = min(queries or tokens, tokens)
    offsets = torch.tensor([*range(0, tokens, document or tokens), tokens], device="cuda")
    starts, ends = longspan.causal_ranges(offsets, queries, query_offset=tokens - queries)
    operands = (
        randn(queries, heads, DIM),
        randn(tokens, DIM),
        randn(queries, heads, dtype=torch.float32),
        starts,
        ends,
    )

    rows = max(2**30 // (heads * (document or tokens)), 1)  # 4 GiB of per-head scores
    edges = [(first, min(first + rows, queries)) for first in range(0, queries, rows)]
    lows, highs = starts.tolist(), ends.tolist()
    chunks = [[first, last, lows[first], highs[last - 1]] for first, last in edges]
    contenders = {
        OURS: partial(longspan.select_topk, *operands, TOPK),
        "chunked + torch.topk": partial(chunked_topk, *operands, chunks),
    }
    flops = 2 * heads * DIM * int((ends - starts).sum())
    clock = "graph" if queries <= 64 else "events"
    yield Trial("bf16", contenders, partial(check_rows, operands=operands), flops, clock=clock)


CASES = {
    "16K": (16_384, trials),
    "64K": (65_536, trials),
    "128K": (131_072, trials),
    "64K-packed-8x8K": (65_536, partial(trials, document=8192)),
    "last-4096-of-1M": (2**20, partial(trials, queries=4096)),
    "64K-64-heads": (65_536, partial(trials, heads=64)),
    "1-query-128K": (131_072, partial(trials, queries=1)),
}
