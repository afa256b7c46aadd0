import pytest
import torch

import longspan
from tests.attention.oracle import dense_attention
from tests.paged.cases import layout_of, offsets_of, with_gaps
from tests.support.compare import assert_accurate, assert_identical
from tests.support.sites import every_dtype, everywhere, strided


def check(site, lengths, queries, dtype=torch.float32, size=16, heads=(4, 2), dims=(24, 16), arrange=None, **options):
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


@everywhere
@every_dtype
def test_one_query_each(site, dtype):
    check(site, [70, 0, 16, 1], None, dtype, sink=site.randn(4))


@everywhere
@pytest.mark.parametrize("size", [16, 64, 256])
def test_long_sequences_whose_keys_are_split(site, size):
    check(site, [1100, 30], None, size=size, heads=(4, 1))


@everywhere
@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 2.0}, {"window": (20, 3), "scale": -0.3}], ids=str)
def test_prefill_beside_decoding(site, options):
    check(site, [90, 33, 5, 2, 40], [40, 1, 0, 4, 3], **options)


@everywhere
@pytest.mark.parametrize("arrange", [strided, with_gaps, lambda x: x if x.is_floating_point() else x.long().cpu()])
def test_any_layout(site, arrange):
    check(site, [50, 17], [3, 1], arrange=arrange, causal=True)


@everywhere
def test_pages_before_the_window_may_have_been_given_away(site):
    layout, q, k = layout_of(site, [100]), site.randn(2, 2, 16), site.randn(100, 1, 16)
    cache, options = layout.fill(k), {"cu_seqlens_q": site.ints([0, 2]), "window": (18, 0), "backend": site.backend}
    expected = longspan.paged.attention(q, cache, cache, layout.table, layout.lengths, **options)
    cache[layout.table[0, :5]] = torch.nan
    layout.table[0, :3] = -1
    assert_identical(longspan.paged.attention(q, cache, cache, layout.table, layout.lengths, **options), expected)


@everywhere
@pytest.mark.parametrize(("sequences", "entries", "pages"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_nothing_to_read(site, sequences, entries, pages):
    cache, table = site.randn(pages, 16, 1, 16), site.ints([0] * sequences * entries).view(sequences, entries)
    q, lengths = site.randn(sequences, 2, 16), site.ints([0] * sequences)
    out, lse = longspan.paged.attention(q, cache, cache, table, lengths, return_lse=True, backend=site.backend)
    assert_identical((out, lse), (torch.zeros_like(q), torch.full_like(q[..., 0], -torch.inf)))
