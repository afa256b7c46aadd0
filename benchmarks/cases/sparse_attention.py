"""Sparse attention in bf16 on 2,048 causal keys a query, in random runs that all groups share."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import longspan
from benchmarks.cases.sparse_mla import RECENT, TOPK
from benchmarks.trial import OURS, Trial, assert_rows_close, lazy_backward_of, randn


def causal_runs(ends: Tensor, tokens: int, block_size: int, local: bool = False) -> Tensor:
    """Distinct aligned runs before each query's end, ascending, then -1.

    With `local`, a query takes its RECENT latest keys, and the rest by a popularity that all queries share plus noise
    of its own, a third as wide.
    """
    starts = torch.arange(0, tokens, block_size, device="cuda")
    popularity, parts = 3 * torch.rand(len(starts), device="cuda"), []
    for end in ends[:, None].split(max(2**27 // len(starts), 1)):
        scores = torch.rand(len(end), len(starts), device="cuda")
        if local:
            scores.add_(popularity).masked_fill_(starts >= end - RECENT, 5)
        best, chosen = scores.masked_fill_(starts >= end, -1).topk(min(TOPK // block_size, len(starts)), sorted=False)
        ids = (chosen * block_size).masked_fill_(best < 0, tokens).sort().values
        parts.append(ids.masked_fill_(ids == tokens, -1).int())
    return torch.cat(parts)[:, None]


def trials(
    tokens: int,
    heads: tuple[int, int] = (16, 2),
    dim: int = 256,
    block_size: int = 4,
    queries: int | None = None,
    local: bool = False,
    shuffled: bool = False,
) -> Iterator[Trial]:
    queries = min(queries or tokens, tokens)
    q, upstream = (randn(queries, heads[0], dim) for _ in range(2))
    k, v = (randn(tokens, heads[1], dim) for _ in range(2))
    ends = torch.arange(tokens - queries, tokens, dtype=torch.int32, device="cuda") + 1
    ids = causal_runs(ends, tokens, block_size, local)
    if shuffled:  # as torch.topk leaves them: in no order, but with the padding last
        ids = ids.gather(2, (torch.rand(ids.shape, device="cuda") + (ids < 0)).argsort())
    ours = partial(longspan.sparse_attention, block_size=block_size)

    def reference(rows: Tensor | slice) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in (q[rows], k, v)]
        out = ours(*leaves, ids[rows], ends=ends[rows], backend="reference")
        return out.detach(), *torch.autograd.grad(out, leaves, upstream[rows])

    # The reference checks 16 rows, and the gradients of the last 256 keys, which only the last 256 queries can see.
    rows = torch.linspace(0, queries - 1, 16, device="cuda").long()
    (out, grad_q), of_last_keys = reference(rows)[:2], [x[-256:].clone() for x in reference(slice(-256, None))[2:]]

    def check(name: str, results: Tensor | tuple[Tensor, ...]) -> None:
        if isinstance(results, Tensor):
            assert_rows_close(name, results[rows], out)
            return
        assert_rows_close(name, results[0][rows], grad_q)
        for actual, expected in zip(results[1:], of_last_keys, strict=True):
            assert_rows_close(name, actual[-256:], expected)

    seen = (ends[:, None, None] - ids).clamp(max=block_size)[ids >= 0]
    products, decoding = 2 * heads[0] * dim * int(seen.sum()), queries <= 64
    forward = partial(ours, q, k, v, ids, ends=ends)
    yield Trial("forward", {OURS: forward}, check, 2 * products, clock="graph" if decoding else "events")
    if not decoding:
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        backward = lazy_backward_of(partial(ours, *leaves, ids, ends=ends), leaves, upstream)
        yield Trial("backward", {OURS: backward}, check, 5 * products)


CASES = {
    "16K": (16_384, trials),
    "128K-local": (131_072, partial(trials, local=True)),
    "last-4096-of-128K": (131_072, partial(trials, queries=4096)),
    "last-4096-of-128K-shuffled": (131_072, partial(trials, queries=4096, shuffled=True)),
    "last-4096-of-128K-single-keys": (131_072, partial(trials, queries=4096, heads=(48, 4), dim=128, block_size=1)),
    "1-query-128K": (131_072, partial(trials, queries=1)),
}
