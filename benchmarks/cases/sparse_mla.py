"""Sparse MLA in bf16 with 2,048 causal ids a query: uniformly random, local, overlapping, or in documents."""

from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

import longspan
from benchmarks.peers import DSA, SparseMla, versions
from benchmarks.trial import CHUNKED_GATHER, OURS, Trial, assert_rows_close, lazy_backward_of, randn

TOPK, VALUE_DIM, SCALE = 2048, 512, 256**-0.5
RECENT = 512
NEIGHBOURS, SHARED = 8, 0.7
ours = partial(longspan.sparse_mla, scale=SCALE, value_dim=VALUE_DIM)


@cache  # the longest take seconds, and serve two operators
def causal_ids(
    tokens: int, queries: int, local: bool = False, document: int | None = None, overlap: bool = False, topk: int = TOPK
) -> Tensor:
    """Ids for the last `queries` tokens, as the selector writes them: distinct, ascending, then -1.

    With `local`, a query takes its RECENT latest keys, and the rest by a popularity that all queries
    share plus noise of its own, a third as wide.

    With `overlap`, each run of NEIGHBOURS queries draws from one pool of `topk / SHARED` random keys. Two of them then
    share 70% of their ids and four name 1.4 times `topk` keys, as published for DeepSeek-V3.2 (arXiv 2607.24593).
    """
    ids = torch.full((queries, 1, topk), -1, dtype=torch.int32, device="cuda")
    keys, popularity = torch.arange(tokens, device="cuda"), 3 * torch.rand(tokens, device="cuda")
    step = max(2**27 // tokens // NEIGHBOURS, 1) * NEIGHBOURS
    for first in range(0, queries, step):
        own = keys[tokens - queries :][first : first + step, None]
        scores = torch.rand(len(own), tokens, device="cuda")
        if local:
            scores.add_(popularity).masked_fill_(keys > own - RECENT, 5)
        if overlap:
            draws = scores[::NEIGHBOURS].masked_fill(keys > own[::NEIGHBOURS], -1)
            pools = draws.topk(min(round(topk / SHARED), tokens), sorted=False).indices
            pools = pools.repeat_interleave(NEIGHBOURS, 0)[: len(own)]
            scores.scatter_(1, pools, 1 + torch.rand(pools.shape, device="cuda"))
        scores.masked_fill_((keys > own) | (keys < own - own % (document or tokens)), -1)
        best, chosen = scores.topk(min(topk, tokens), sorted=False)
        chosen = chosen.masked_fill_(best < 0, tokens).sort().values
        ids[first : first + step, 0, : chosen.shape[1]] = chosen.masked_fill_(chosen == tokens, -1)
    return ids


def chunked_gather(q: Tensor, kv: Tensor, ids: Tensor, rows: int = 512) -> Tensor:
    """Plain PyTorch, on the gathered keys of a chunk of queries."""
    out = q.new_empty(*q.shape[:2], VALUE_DIM)
    for q_part, id_part, out_part in zip(q.split(rows), ids.split(rows), out.split(rows), strict=True):
        keys = kv[:, 0][id_part[:, 0]]
        logits = torch.bmm(q_part, keys.mT, out_dtype=torch.float32).mul_(SCALE).masked_fill_(id_part < 0, -torch.inf)
        torch.bmm(logits.softmax(-1).to(q.dtype), keys[..., :VALUE_DIM], out=out_part)
    return out


def _reference(q: Tensor, kv: Tensor, ids: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
    leaves = [q.detach().requires_grad_(), kv.detach().requires_grad_()]
    out = ours(*leaves, ids, backend="reference")
    return out.detach(), *torch.autograd.grad(out, leaves, upstream)


def trials(
    tokens: int,
    heads: int = 64,
    dim: int = 576,
    queries: int | None = None,
    local: bool = False,
    document: int | None = None,
    peers: bool = False,
    shuffled: bool = False,
    overlap: bool = False,
    topk: int = TOPK,
    cudnn: bool = False,
) -> Iterator[Trial]:
    queries = min(queries or tokens, tokens)
    q, kv = randn(queries, heads, dim), randn(tokens, 1, dim)
    ids = causal_ids(tokens, queries, local, document, overlap, topk)
    if shuffled:  # as torch.topk leaves them: in no order, but with the padding last
        ids = ids.gather(2, (torch.rand(ids.shape, device="cuda") + (ids < 0)).argsort())
    upstream = randn(queries, heads, VALUE_DIM)

    # The reference checks 16 rows, and the gradient of the last 64 keys, which only the last 64 queries can name.
    rows = torch.linspace(0, queries - 1, 16, device="cuda").long()
    out, grad_q, _ = _reference(q[rows], kv, ids[rows], upstream[rows])
    grad_kv = _reference(q[-64:], kv, ids[-64:], upstream[-64:])[2][-64:]

    def check(name: str, results: Tensor | tuple[Tensor, ...]) -> None:
        if isinstance(results, Tensor):
            assert_rows_close(name, results[rows], out)
        else:
            assert_rows_close(name, results[0][rows], grad_q)
            assert_rows_close(name, results[1][-64:], grad_kv)

    functions = {OURS: ours} | ({f"{OURS} (portable)": partial(ours, backend="triton")} if peers else {})
    forward = functions | ({CHUNKED_GATHER: chunked_gather} if peers else {})
    pairs, decoding = heads * int((ids >= 0).sum()), queries <= 64
    contenders = {name: partial(function, q, kv, ids) for name, function in forward.items()}
    peer = SparseMla(q, kv, ids, SCALE) if cudnn and DSA in versions() else None
    if peer:
        contenders[DSA] = peer.forward
    yield Trial("forward", contenders, check, 2 * pairs * (dim + VALUE_DIM), clock="graph" if decoding else "events")
    if decoding:
        return

    leaves = [x.detach().requires_grad_() for x in (q, kv)]
    steps = {"backward": False} | ({"deterministic backward": True} if peers else {})
    for step, deterministic in steps.items():
        contenders = {
            name: lazy_backward_of(partial(function, *leaves, ids, deterministic=deterministic), leaves, upstream)
            for name, function in functions.items()
        }
        if peer:
            contenders[DSA] = partial(peer.backward, upstream, deterministic)
        yield Trial(step, contenders, check, 2 * pairs * (3 * dim + 2 * VALUE_DIM))


CASES = {
    "16K": (16_384, partial(trials, peers=True, cudnn=True)),
    "16K-local": (16_384, partial(trials, local=True)),
    "16K-overlap": (16_384, partial(trials, overlap=True, cudnn=True)),
    "16K-packed-8x2K": (16_384, partial(trials, document=2048)),
    "16K-shuffled": (16_384, partial(trials, shuffled=True)),
    "32K": (32_768, partial(trials, cudnn=True)),
    "32K-overlap": (32_768, partial(trials, overlap=True, cudnn=True)),
    "32K-shuffled": (32_768, partial(trials, shuffled=True)),
    "160K": (163_840, trials),
    "160K-local": (163_840, partial(trials, local=True)),
    "last-4096-of-128K": (131_072, partial(trials, queries=4096)),
    "last-4096-of-128K-shuffled": (131_072, partial(trials, queries=4096, shuffled=True)),
    **{f"16K-{heads}-heads": (16_384, partial(trials, heads=heads)) for heads in (8, 16, 32, 128)},
    "16K-dim-512": (16_384, partial(trials, dim=512)),
    "16K-dim-512-640-ids": (16_384, partial(trials, dim=512, topk=640, cudnn=True)),
    "1-query-128K": (131_072, partial(trials, queries=1)),
}
