"""Building selector calls."""

import torch

import longspan
from tests.support.sites import on

everywhere = on("reference", "triton", "hopper")


def operands(site, queries, keys, heads=2, dim=32, dtype=torch.float32):
    return site.randn(queries, heads, dim, dtype=dtype), site.randn(keys, dim, dtype=dtype), site.randn(queries, heads)


def exact_operands(site, queries, keys, heads=2, dim=32, dtype=torch.float32):
    """Small integers: every sum is exact on every backend, and many scores tie."""
    return tuple(x.float().mul(1.5).round().to(x.dtype) for x in operands(site, queries, keys, heads, dim, dtype))


def select_given_scores(site, scores, starts, ends, topk, **options):
    """Every row sees exactly `scores` [Sk], which arrive as the keys' scales."""
    q = torch.ones(len(starts), 1, 16, dtype=torch.float16, device=site.device)
    k = torch.ones(len(scores), 16, dtype=torch.float16, device=site.device)
    return longspan.select_topk(
        q, k, torch.ones(len(starts), 1, device=site.device), starts, ends, topk,
        scale=1 / 16, k_scale=scores.to(site.device), backend=site.backend, **options,
    )  # fmt: skip


def ragged_ranges(site, lengths, queries, stride=None):
    """Causal ranges for the last `queries` tokens of sequences that are packed, or else begin `stride` keys apart."""
    ranges, start = [], 0
    for length, count in zip(lengths, queries, strict=True):
        ranges += [(start, start + length - later) for later in reversed(range(count))]
        start += stride or length
    return site.ints(ranges).T.contiguous().unbind()
