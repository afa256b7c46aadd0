"""One call per operator, at a model's size on a GPU and a small one on a CPU, with its plain PyTorch twin."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import longspan


class Case(NamedTuple):
    title: str
    run: partial[Tensor]  # of an operator, so it takes `backend`
    plain: Callable[[], Tensor]
    error: Callable[[Tensor, Tensor], float]  # of a result against the reference's
    tolerance: float


def _worst_row_error(actual: Tensor, expected: Tensor) -> float:
    expected = expected.float()
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())


def _sampler(device: torch.device) -> Callable[..., Tensor]:
    return partial(torch.randn, device=device, dtype=torch.float32 if device.type == "cpu" else torch.bfloat16)


def attention(device: torch.device) -> Case:
    tokens, heads = (2048, 4) if device.type == "cpu" else (14_336, 24)
    q, k, v = _sampler(device)(3, tokens, heads, 128)
    sink = torch.randn(heads, device=device)

    def plain() -> Tensor:
        logits = torch.einsum("qhd,khd->hqk", q * 128**-0.5, k)
        logits = torch.cat([logits, sink.to(q.dtype)[:, None, None].expand(-1, tokens, 1)], -1)
        return torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., :-1], v)

    return Case(
        f"attention with sinks: {tokens:,} tokens, {heads} heads x 128",
        partial(longspan.attention, q, k, v, sink=sink),
        plain,
        _worst_row_error,
        2**-6,
    )


def range_attention(device: torch.device) -> Case:
    tokens, block = (2048, 128) if device.type == "cpu" else (14_336, 112)
    q, k, v = _sampler(device)(3, tokens, 4, 128)
    starts = torch.arange(0, tokens, block, device=device)[:, None]
    q_ranges = torch.cat([starts, starts + block], 1)
    k_ranges = torch.cat([starts - 2 * block, starts + 3 * block], 1).clamp(0, tokens)
    plan = longspan.plan_ranges(q_ranges, k_ranges, tokens, tokens)

    def plain() -> Tensor:
        blocks = torch.arange(tokens, device=device) // block
        logits = torch.einsum("qhd,khd->hqk", q * 128**-0.5, k)
        logits.masked_fill_((blocks[:, None] - blocks).abs() > 2, -torch.inf)
        return torch.einsum("hqk,khd->qhd", logits.softmax(-1), v)

    return Case(
        f"range_attention: {tokens:,} tokens, 4 heads x 128, 5 blocks of {block} each",
        partial(longspan.range_attention, q, k, v, plan),
        plain,
        _worst_row_error,
        2**-6,
    )


def select_topk(device: torch.device) -> Case:
    # With fewer heads, many keys score exactly 0, and torch.topk settles ties arbitrarily.
    tokens, heads, topk = (2048, 16, 256) if device.type == "cpu" else (16_384, 32, 2048)
    q, k = _sampler(device)(tokens, heads, 128), _sampler(device)(tokens, 128)
    weights = torch.randn(tokens, heads, device=device)
    starts, ends = longspan.causal_ranges(torch.tensor([0, tokens], device=device), tokens)

    def plain() -> Tensor:
        scores = weights[:, None] @ (q.float() @ k.float().T).relu_()
        future = torch.arange(tokens, device=device) >= ends[:, None, None]
        best, ids = scores.masked_fill_(future, -torch.inf).topk(topk)
        return ids.masked_fill_(best == -torch.inf, -1)

    def share_of_other_ids(actual: Tensor, expected: Tensor) -> float:
        """In the worst row. Keys whose scores tie within rounding may swap, one pair at a time."""
        chosen = torch.zeros(2, tokens, tokens + 1, dtype=torch.bool, device=device)
        chosen.scatter_(2, torch.stack([actual, expected])[:, :, 0].long() + 1, True)
        return float((chosen[0] != chosen[1]).sum(1).max()) / (2 * topk)

    return Case(
        f"select_topk: {tokens:,} tokens, {heads} heads x 128, top {topk:,}",
        partial(longspan.select_topk, q, k, weights, starts, ends, topk),
        plain,
        share_of_other_ids,
        2 / topk,
    )


def sparse_mla(device: torch.device) -> Case:
    tokens, heads, topk = (512, 16, 64) if device.type == "cpu" else (4096, 64, 2048)
    q, kv = _sampler(device)(tokens, heads, 576), _sampler(device)(tokens, 1, 576)
    ids = torch.rand(tokens, 1, tokens, device=device).topk(topk).indices.int()

    def plain() -> Tensor:
        keys = kv[ids[:, 0], 0]
        return (q @ keys.mT * 256**-0.5).softmax(-1) @ keys[..., :512]

    return Case(
        f"sparse_mla: {tokens:,} tokens, {heads} heads x 576, {topk:,} ids each",
        partial(longspan.sparse_mla, q, kv, ids, scale=256**-0.5, value_dim=512),
        plain,
        _worst_row_error,
        2**-6,
    )


def sparse_attention(device: torch.device) -> Case:
    tokens, queries, runs = (2048, 256, 32) if device.type == "cpu" else (32_768, 1024, 512)
    q, (k, v) = _sampler(device)(queries, 16, 256), _sampler(device)(2, tokens, 2, 256)
    ids = 4 * torch.rand(queries, 1, tokens // 4, device=device).topk(runs).indices.int()

    def plain() -> Tensor:
        named = (ids.mT + torch.arange(4, device=device)).flatten(1)
        logits = torch.einsum("tghd,tkgd->tghk", q.unflatten(1, (2, 8)) / 16, k[named])
        return torch.einsum("tghk,tkgd->tghd", logits.softmax(-1), v[named]).flatten(1, 2)

    return Case(
        f"sparse_attention: {queries:,} queries on {tokens:,} keys, 16/2 heads x 256, {runs} runs of 4 each",
        partial(longspan.sparse_attention, q, k, v, ids, block_size=4),
        plain,
        _worst_row_error,
        2**-6,
    )


def indexer_loss(device: torch.device) -> Case:
    tokens, heads, index_heads, topk = (512, 8, 8, 128) if device.type == "cpu" else (4096, 64, 32, 1024)
    randn = _sampler(device)
    index_q, index_k = randn(tokens, index_heads, 128), randn(tokens, 128)
    weights = torch.randn(tokens, index_heads, device=device) * index_heads**-0.5
    q, kv = randn(tokens, heads, 576), randn(tokens, 1, 576)
    indices = torch.randint(tokens, (tokens, 1, topk), device=device)

    def plain() -> Tensor:
        logits = (q @ kv[:, 0].T).take_along_dim(indices, 2).float() / 16
        scores = (weights[:, None] @ (index_q @ index_k.T).relu_().float()).gather(2, indices)[:, 0] * 128**-0.5
        return torch.nn.functional.kl_div(scores.log_softmax(1), logits.softmax(2).mean(1), reduction="none").sum(1)

    return Case(
        f"indexer_loss: {tokens:,} tokens, {heads} heads x 576, {topk:,} ids",
        partial(longspan.indexer_loss, index_q, index_k, weights, q, kv, scale=1 / 16, indices=indices),
        plain,
        lambda actual, expected: _worst_row_error(actual[:, None], expected[:, None]),
        2**-10,
    )


def swiglu7(device: torch.device) -> Case:
    tokens, width = (1024, 1280) if device.type == "cpu" else (14_336, 8192)
    x = 3 * _sampler(device)(tokens, 2 * width)

    def plain() -> Tensor:
        gate, up = x[:, ::2].float().clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
        return (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(x.dtype)

    title = f"swiglu7: {tokens:,} tokens x {width:,}"
    return Case(title, partial(longspan.swiglu7, x), plain, _worst_row_error, 2**-8)


CASES = (attention, range_attention, select_topk, sparse_mla, sparse_attention, indexer_loss, swiglu7)
