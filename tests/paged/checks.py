"""Each paged reader on random values in shuffled pages, against its operator's dense oracle."""

import pytest
import torch

import longspan
from tests.attention.oracle import dense_attention
from tests.paged.cases import FP8, index_bytes, latent_bytes, layout_of, offsets_of, random_latents
from tests.select.oracle import dense_scores, stable_topk
from tests.sparse_mla.oracle import dense_sparse_mla
from tests.support.compare import assert_accurate, assert_identical


def check_attention(
    site, lengths, queries, dtype=torch.float32, size=16, heads=(4, 2), dims=(24, 16), arrange=None, **options
):
    layout, offsets = layout_of(site, lengths, size), offsets_of(site, queries or [1] * len(lengths))
    q = site.randn(int(offsets[-1]), heads[0], dims[0], dtype=dtype)
    k, v = (site.randn(sum(lengths), heads[1], dim, dtype=dtype) for dim in dims)
    operands = (q, layout.fill(k), layout.fill(v), layout.table, layout.lengths)
    actual = longspan.paged.attention(
        *map(arrange or (lambda x: x), operands),
        cu_seqlens_q=offsets if queries else None,
        return_lse=True,
        backend=site.backend,
        **options,
    )
    options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets_of(site, lengths)}
    exact, plain = dense_attention(q.double(), k.double(), v.double(), **options), dense_attention(q, k, v, **options)
    for each in zip(actual, exact, plain, ("out", "lse"), strict=True):
        assert_accurate(*each, dtype)


def check_select(site, lengths, queries, form, topk=8, size=16, arrange=lambda x: x, outside=0, heads=3, **options):
    """Small integers and powers of two have exact scores, so that the slots must equal the oracle's."""
    layout, counts = layout_of(site, lengths, size), queries or [1] * len(lengths)
    tokens, dtype = sum(counts) + 2 * outside, torch.float16 if form == "copies" else FP8
    q, k = site.randn(tokens, heads, 128).round().to(dtype), site.randn(sum(lengths), 128).round().to(dtype)
    weights, k_scale = site.randn(tokens, heads).mul(4).round(), None
    cache = layout.fill(k)
    if form != "copies":
        k_scale = site.randn(len(k)).round().exp2()
        cache = index_bytes(cache, layout.fill(k_scale)) if form == "bytes" else cache
        options["k_scale"] = None if form == "bytes" else layout.fill(k_scale)
    slots, scores = longspan.paged.select_topk(
        q, arrange(cache), weights, layout.table, layout.lengths, topk,
        cu_seqlens_q=offsets_of(site, counts) + outside if queries else None,
        scale=0.5, return_scores=True, backend=site.backend, **options,
    )  # fmt: skip

    ranges = [
        (start, start + length - later)
        for start, length, count in zip(offsets_of(site, lengths).tolist(), lengths, counts, strict=False)
        for later in reversed(range(count))
    ]
    exact = torch.cat(
        [dense_scores(a, k, b, 0.5, k_scale) for a, b in zip(q.split(16), weights.split(16), strict=True)]
    )
    ids = stable_topk(exact, *site.ints([(0, 0)] * outside + ranges + [(0, 0)] * outside).T, topk)
    assert_identical(slots, layout.slots_of(ids))
    assert_identical(scores, exact[:, None].gather(2, ids.long().clamp(min=0)).float().masked_fill(ids < 0, -torch.inf))


def check_sparse_mla(site, quantised, dtype, arrange=torch.clone, queries=2, count=40, heads=5, size=16):
    if site.backend == "hopper" and dtype == torch.float32:
        pytest.skip("the Hopper backend takes 16 bits")
    layout, q, sink = layout_of(site, [70, 9], size), site.randn(queries, heads, 576, dtype=dtype), site.randn(heads)
    parts, kv = random_latents(site, 79)
    kv = kv if quantised else kv.to(dtype)
    cache = latent_bytes(*map(layout.fill, parts)) if quantised else layout.fill(kv)
    ids = torch.randint(-1, 79, (queries, 1, count)).to(site.device)
    ids[0, 0, 0] = ids[-1] = -1
    slots = layout.slots_of(ids)
    slots[0, 0, 0] = layout.pages * layout.size
    options = {"scale": 0.05, "value_dim": 512, "sink": sink}
    actual = longspan.paged.sparse_mla(q, arrange(cache), slots, **options, return_lse=True, backend=site.backend)
    exact, plain = (
        dense_sparse_mla(q.to(each), kv[:, None].to(each), ids, **options) for each in (torch.float64, dtype)
    )
    for each in zip(actual, exact, plain, ("out", "lse"), strict=True):
        assert_accurate(*each, dtype)
