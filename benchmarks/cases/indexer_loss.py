"""The indexer loss in bf16, given `lse`: attention of 64 heads x 576, an indexer of 32 x 128, top 2,048, causal."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases.sparse_mla import causal_ids
from benchmarks.peers import DSA, indexer_gradients, versions
from benchmarks.trial import OURS, Trial, assert_rows_close, randn
from longspan import causal_ranges, indexer_loss

HEADS, DIM, INDEX_HEADS, INDEX_DIM = 64, 576, 32, 128
SCALE = 256**-0.5


def _keys(tokens: int, kind: str) -> tuple[dict[str, Tensor], Tensor]:
    """The arguments that name each row's keys, and how many it has."""
    if kind == "dense":
        starts, ends = causal_ranges(torch.tensor([0, tokens], device="cuda"), tokens)
        return {"starts": starts, "ends": ends}, ends - starts
    indices = causal_ids(tokens, tokens, kind == "local", 2048 if kind == "packed" else None)
    return {"indices": indices}, (indices >= 0).sum((1, 2))


def trials(tokens: int, kind: str, clock: str = "events", cudnn: bool = False) -> Iterator[Trial]:
    weights = (randn(tokens, INDEX_HEADS, dtype=torch.float32) * INDEX_HEADS**-0.5).requires_grad_()
    trained = [randn(tokens, INDEX_HEADS, INDEX_DIM, grad=True), randn(tokens, INDEX_DIM, grad=True), weights]
    q, kv = randn(tokens, HEADS, DIM), randn(tokens, 1, DIM)
    keys, counts = _keys(tokens, kind)
    # The expected lse of normal logits. Any lse takes the same time, and the check reads the same one.
    lse = (counts.log()[:, None] + SCALE**2 * DIM / 2).repeat(1, HEADS)

    def step(
        upstream: Tensor, rows: Any = slice(None), backend: str | None = None, trained: list[Tensor] = trained
    ) -> tuple[Tensor, ...]:
        inputs = trained if backend is None else [trained[0][rows], trained[1], trained[2][rows]]
        own = {name: x[rows] for name, x in keys.items()}
        loss = indexer_loss(*inputs, q[rows], kv, scale=SCALE, lse=lse[rows], backend=backend, **own)
        return loss.detach(), *torch.autograd.grad(loss, inputs, upstream[rows])

    upstream = randn(tokens, dtype=torch.float32)
    sample = torch.linspace(0, tokens - 1, 16, device="cuda").long().unique()

    # The keys' gradient sums over rows, so it is checked on a run that weights only the sample. That compiles, too.
    # Its operands are eighths, whose dots are exact: among millions of others, a rounding would open some ReLU.
    exact = [(x.detach() * 8).round_().div_(8).requires_grad_() for x in trained[:2]] + [weights]
    sampled_grad_k = step(torch.zeros_like(upstream).index_copy_(0, sample, upstream[sample]), trained=exact)[2]
    grad_k = step(upstream, sample, "reference", exact)[2]

    def check_peer(name: str, grad_q: Tensor, grad_k: Tensor, grad_weights: Tensor) -> None:
        """It weights all rows alike. Only the last 64 queries can name the last 64 keys."""
        ones = torch.ones_like(upstream)
        _, expected_q, _, expected_weights = step(ones, sample, "reference")
        assert_rows_close(name, grad_q[sample].flatten(1), expected_q.flatten(1))
        assert_rows_close(name, grad_weights[sample], expected_weights)
        assert_rows_close(name, grad_k[-64:], step(ones, slice(-64, None), "reference")[2][-64:])

    def check(name: str, results: tuple[Tensor, ...]) -> None:
        if name != OURS:
            check_peer(name, *results)
            return
        loss, grad_q, _, grad_weights = step(upstream, sample, "reference")
        assert_rows_close(name, results[0][sample, None], loss[:, None], 1e-3)
        assert_rows_close(name, results[1][sample].flatten(1), grad_q.flatten(1))
        assert_rows_close(name, results[3][sample], grad_weights)
        assert_rows_close(name, sampled_grad_k, grad_k)

    flops = 2 * int(counts.sum()) * (HEADS * DIM + 3 * INDEX_HEADS * INDEX_DIM)
    contenders = {OURS: partial(step, upstream)}
    if cudnn and DSA in versions():
        peer = partial(indexer_gradients, trained, q, kv, lse, keys["indices"], SCALE)
        contenders[f"{DSA} (gradients only)"] = peer(deterministic=False)
        contenders[f"{DSA} (gradients only, deterministic)"] = peer(deterministic=True)
    yield Trial("forward + backward", contenders, check, flops, clock=clock)


CASES = {
    "sparse-16K": (16_384, partial(trials, kind="random", cudnn=True)),
    "sparse-16K-local": (16_384, partial(trials, kind="local")),
    "sparse-16K-packed-2K": (16_384, partial(trials, kind="packed")),
    "sparse-160K": (163_840, partial(trials, kind="random")),
    "sparse-160K-local": (163_840, partial(trials, kind="local")),
    "dense-16K": (16_384, partial(trials, kind="dense")),
    "dense-64K": (65_536, partial(trials, kind="dense")),
    "dense-160K": (163_840, partial(trials, kind="dense", clock="once")),
}
