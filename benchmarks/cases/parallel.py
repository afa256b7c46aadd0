"""One rank's share of one causal document under context parallelism, in bf16. Nothing is sent: the keys are whole."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import longspan
from benchmarks.cases.indexer_loss import DIM, HEADS, INDEX_DIM, INDEX_HEADS
from benchmarks.cases.select_topk import check_rows
from benchmarks.cases.sparse_mla import SCALE, TOPK, VALUE_DIM
from benchmarks.trial import OURS, Trial, assert_rows_close, backward_of, randn
from longspan.parallel.layout import balanced_layout

RANKS = (8, 64)
DENSE_HEADS, DENSE_KEY_HEADS, DENSE_DIM = 64, 8, 128
SELECT, LOSS = "select_topk", "indexer_loss forward + backward"
MLA_FORWARD, MLA_BACKWARD = "sparse_mla forward", "sparse_mla backward"
DENSE_FORWARD, DENSE_BACKWARD = "attention forward", "attention backward"
TAIL = 1024  # rows

Clock = Literal["events", "once"]
mla = partial(longspan.sparse_mla, scale=SCALE, value_dim=VALUE_DIM)


def busiest_rows(tokens: int, ranks: int, device: torch.device) -> Tensor:
    """The positions that `Sharding.balanced` gives the rank with the most causal pairs."""
    layout = balanced_layout(torch.tensor([0, tokens]), tokens, ranks)
    return max((layout.positions(rank, device) for rank in range(ranks)), key=lambda own: int((own + 1).sum()))


def dense_heads(ranks: int) -> tuple[int, int]:
    """A rank's query heads and key heads, which are repeated when there are fewer than ranks."""
    return DENSE_HEADS // ranks, max(DENSE_KEY_HEADS // ranks, 1)


def _sample(x: Tensor) -> Tensor:
    return torch.linspace(0, len(x) - 1, 16, device=x.device).long().unique()


def _mla_trials(q: Tensor, kv: Tensor, ids: Tensor, positions: Tensor, clock: Clock) -> Iterator[Trial]:
    upstream, sample = randn(len(q), HEADS, VALUE_DIM), _sample(q)
    late = slice(int(positions[-TAIL:][0]), int(positions[-1]) + 1)  # keys that only the last rows can name

    def reference(rows: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
        leaves = [q[rows].detach().requires_grad_(), kv.detach().requires_grad_()]
        out = mla(*leaves, ids[rows], backend="reference")
        grad_q, grad_kv = torch.autograd.grad(out, leaves, upstream[rows])
        return out.detach(), grad_q, grad_kv[late].clone()

    (out, grad_q, _), grad_kv = reference(sample), reference(slice(-TAIL, None))[2]

    def check_forward(name: str, result: Tensor) -> None:
        assert_rows_close(name, result[sample], out)

    def check_backward(name: str, results: tuple[Tensor, Tensor]) -> None:
        assert_rows_close(name, results[0][sample], grad_q)
        assert_rows_close(name, results[1][late], grad_kv)

    pairs = HEADS * int((ids >= 0).sum())
    leaves = [x.detach().requires_grad_() for x in (q, kv)]
    forward, backward = partial(mla, q, kv, ids), backward_of(mla(*leaves, ids), leaves, upstream)
    backward()  # "once" has no warm-up of its own
    yield Trial(MLA_FORWARD, {OURS: forward}, check_forward, 2 * pairs * (DIM + VALUE_DIM), clock=clock)
    yield Trial(MLA_BACKWARD, {OURS: backward}, check_backward, 2 * pairs * (3 * DIM + 2 * VALUE_DIM), clock=clock)


def _loss_trial(index: tuple[Tensor, Tensor, Tensor], q: Tensor, kv: Tensor, ids: Tensor, clock: Clock) -> Trial:
    lse = mla(q, kv, ids, return_lse=True)[1]
    upstream, sample = randn(len(q), dtype=torch.float32), _sample(q)

    def step(upstream: Tensor, rows: Any = slice(None), backend: str | None = None) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in (index[0][rows], index[1], index[2][rows])]
        options = {"scale": SCALE, "indices": ids[rows], "lse": lse[rows], "backend": backend}
        loss = longspan.indexer_loss(*leaves, q[rows], kv, **options)
        return loss.detach(), *torch.autograd.grad(loss, leaves, upstream[rows])

    # The keys' gradient sums over rows, so it comes from a run that weights only the sample. That is the warm-up too.
    named = ids[sample, 0].long()
    sampled_grad_k = step(torch.zeros_like(upstream).index_copy_(0, sample, upstream[sample]))[2][named]

    def check(name: str, results: tuple[Tensor, ...]) -> None:
        loss, grad_q, grad_k, grad_weights = step(upstream, sample, "reference")
        assert_rows_close(name, results[0][sample, None], loss[:, None], 1e-3)
        assert_rows_close(name, results[1][sample].flatten(1), grad_q.flatten(1))
        assert_rows_close(name, results[3][sample], grad_weights)
        assert_rows_close(name, sampled_grad_k.flatten(1), grad_k[named].flatten(1))

    flops = 2 * int((ids >= 0).sum()) * (HEADS * DIM + 3 * INDEX_HEADS * INDEX_DIM)
    return Trial(LOSS, {OURS: partial(step, upstream)}, check, flops, clock=clock)


def sparse_trials(tokens: int, ranks: int) -> Iterator[Trial]:
    """GLM's shapes. Attention and the loss read the selector's own ids."""
    index_k, kv = randn(tokens, INDEX_DIM), randn(tokens, 1, DIM)
    positions = busiest_rows(tokens, ranks, kv.device)
    rows, ends = len(positions), (positions + 1).int()
    clock: Clock = "once" if rows > 2**16 else "events"
    weights = randn(rows, INDEX_HEADS, dtype=torch.float32) * INDEX_HEADS**-0.5
    index = (randn(rows, INDEX_HEADS, INDEX_DIM), index_k, weights)
    operands = (*index, torch.zeros_like(ends), ends)
    select = partial(longspan.select_topk, *operands, TOPK)
    ids, flops = select(), 2 * INDEX_HEADS * INDEX_DIM * int(ends.sum())
    yield Trial(SELECT, {OURS: select}, partial(check_rows, operands=operands), flops, clock=clock)

    q = randn(rows, HEADS, DIM)
    yield _loss_trial(index, q, kv, ids, clock)
    yield from _mla_trials(q, kv, ids, positions, clock)


def dense_trials(tokens: int, ranks: int) -> Iterator[Trial]:
    """After the all-to-all: every token, and this rank's heads."""
    heads, key_heads = dense_heads(ranks)
    inputs = [randn(tokens, count, DENSE_DIM, grad=True) for count in (heads, key_heads, key_heads)]
    upstream = randn(tokens, heads, DENSE_DIM)
    ours = partial(longspan.attention, causal=True, sink=randn(heads, dtype=torch.float32))

    def part(rows: slice, backend: str | None) -> tuple[Tensor, ...]:
        """These queries' output and gradient, and what they add to the gradients of their own keys and values."""
        q, k, v = (x.detach() for x in inputs)
        leaves = [x.requires_grad_() for x in (q[rows], k[: rows.stop], v[: rows.stop])]
        out = ours(*leaves, backend=backend)
        grad_q, grad_k, grad_v = torch.autograd.grad(out, leaves, upstream[rows])
        return out.detach(), grad_q, grad_k[rows].clone(), grad_v[rows].clone()

    part(slice(0, min(tokens, 16_384)), None)  # compiles
    windows = [slice(max(stop - 16, 0), stop) for stop in (-(-tokens * quarter // 4) for quarter in (1, 2, 3, 4))]
    expected = [part(rows, "reference") for rows in windows]
    outputs = []

    def check_forward(name: str, out: Tensor) -> None:
        outputs.append(out)  # for the backward, since another forward takes seconds
        for rows, wanted in zip(windows, expected, strict=True):
            assert_rows_close(name, out[rows].detach(), wanted[0])

    def check_backward(name: str, gradients: tuple[Tensor, ...]) -> None:
        for rows, wanted in zip(windows, expected, strict=True):
            assert_rows_close(name, gradients[0][rows], wanted[1])
        for actual, wanted in zip(gradients[1:], expected[-1][2:], strict=True):  # no other query sees the last keys
            assert_rows_close(name, actual[windows[-1]], wanted)

    flops = 2 * DENSE_DIM * heads * tokens * (tokens + 1)
    yield Trial(DENSE_FORWARD, {OURS: partial(ours, *inputs)}, check_forward, flops, clock="once")
    backward = backward_of(outputs.pop() if outputs else ours(*inputs), inputs, upstream)
    yield Trial(DENSE_BACKWARD, {OURS: backward}, check_backward, 2.5 * flops, clock="once")


CASES = {
    f"{kind}-1M-{ranks}-ranks": (2**20, partial(trials, ranks=ranks))
    for ranks in RANKS
    for kind, trials in (("sparse", sparse_trials), ("dense", dense_trials))
}
