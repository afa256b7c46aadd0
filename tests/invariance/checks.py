"""A training pass, then the same rows as an engine would serve them, bit for bit.

`steps` are the engine's batches, `size` is its page's, and `arrange` lays out its tensors.
"""

import functools

import torch

import longspan
from tests.invariance.batches import assert_same_bits, prefills_and_decoding
from tests.paged.cases import layout_of, offsets_of, with_gaps
from tests.support.compare import assert_accurate
from tests.support.sites import strided


def check_attention(site, lengths, heads, dims, dtype, options, steps=None, size=16, arrange=torch.clone):
    q = site.randn(sum(lengths), heads[0], dims[0], dtype=dtype)
    k, v = (site.randn(sum(lengths), heads[1], dim, dtype=dtype) for dim in dims)
    options = options | {"sink": site.randn(heads[0]), "return_lse": True, "backend": site.backend}
    flat, paged = (
        functools.partial(f, **options, batch_invariant=True) for f in (longspan.attention, longspan.paged.attention)
    )
    offsets = offsets_of(site, lengths)
    training = flat(q.clone().requires_grad_(), k, v, cu_seqlens_q=offsets)
    for got, usual in zip(training, longspan.attention(q, k, v, cu_seqlens_q=offsets, **options), strict=True):
        assert_accurate(got, usual, usual, precision=dtype)

    layout = layout_of(site, lengths, size)
    pages = arrange(layout.fill(k)), arrange(layout.fill(v))
    for step in steps or prefills_and_decoding(site, lengths):
        queries, table = arrange(q[step.rows]), layout.table[step.sequences]
        assert_same_bits(paged(queries, *pages, table, step.lengths, cu_seqlens_q=step.offsets), training, step.rows)

        # A padded cache that has dropped what no query sees.
        left = options.get("window", (max(lengths), 0))[0]
        dropped = (step.lengths - step.offsets.diff() - left).clamp(min=0)
        caches = [x.expand(len(table), *x.shape) for x in (k, v)]
        spans = torch.stack([step.starts + dropped, step.starts + step.lengths], 1)
        assert_same_bits(flat(queries, *caches, cu_seqlens_q=step.offsets, key_spans=spans), training, step.rows)

    last = slice(lengths[0] - 1, lengths[0])
    assert_same_bits(flat(strided(q[last]), strided(k[: last.stop]), strided(v[: last.stop])), training, last)


def with_holes(ids):
    """The same ids in the same order, among half as much padding again."""
    wider = ids.new_full((*ids.shape[:2], ids.shape[2] * 3 // 2), -1, dtype=torch.int64)
    places = torch.rand(wider.shape, device=ids.device).argsort()[..., : ids.shape[2]].sort().values
    return wider.scatter_(2, places, ids.long())


def check_sparse_layer(site, lengths, index_heads, heads, dims, topk, dtype, steps=None, size=16, arrange=torch.clone):
    tokens, (dim, value_dim) = sum(lengths), dims
    index_q, index_k = site.randn(tokens, index_heads, 128, dtype=dtype), site.randn(tokens, 128, dtype=dtype)
    weights, q, kv = (
        site.randn(tokens, index_heads),
        site.randn(tokens, heads, dim, dtype=dtype),
        site.randn(tokens, 1, dim, dtype=dtype),
    )
    choosing = {"topk": topk, "return_scores": True, "batch_invariant": True, "backend": site.backend}
    usual = {
        "scale": 0.1,
        "value_dim": value_dim,
        "sink": site.randn(heads),
        "return_lse": True,
        "backend": site.backend,
    }
    attending = usual | {"batch_invariant": True}

    starts, ends = longspan.causal_ranges(offsets_of(site, lengths), tokens)
    ids, scores = longspan.select_topk(index_q, index_k, weights, starts, ends, **choosing)
    training = longspan.sparse_mla(q.clone().requires_grad_(), kv, ids, **attending)
    for got, wanted in zip(training, longspan.sparse_mla(q[-4:], kv, ids[-4:], **usual), strict=True):
        assert_accurate(got[-4:], wanted, wanted, precision=dtype)

    layout = layout_of(site, lengths, size)
    index_pages, latent_pages = arrange(layout.fill(index_k)), arrange(layout.fill(kv[:, 0]))
    for number, step in enumerate(steps or prefills_and_decoding(site, lengths)):
        rows = step.rows
        flat = longspan.select_topk(index_q[rows], index_k, weights[rows], starts[rows], ends[rows], **choosing)
        assert_same_bits(flat, (ids, scores), rows)
        batch = layout.table[step.sequences], step.lengths
        paged = longspan.paged.select_topk(
            arrange(index_q[rows]), index_pages, weights[rows], *batch, cu_seqlens_q=step.offsets, **choosing
        )
        assert_same_bits(paged, (layout.slots_of(ids), scores), rows)
        cache = with_gaps(latent_pages) if number % 2 else latent_pages
        attended = longspan.paged.sparse_mla(arrange(q[rows]), cache, with_holes(paged[0]), **attending)
        assert_same_bits(attended, training, rows)
