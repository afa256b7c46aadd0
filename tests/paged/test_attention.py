import pytest
import torch

import longspan
from tests.paged.cases import layout_of, with_gaps
from tests.paged.checks import check_attention
from tests.support.compare import assert_identical
from tests.support.sites import every_dtype, everywhere, strided


@everywhere
@every_dtype
def test_one_query_each(site, dtype):
    check_attention(site, [70, 0, 16, 1], None, dtype, sink=site.randn(4))


@everywhere
@pytest.mark.parametrize("size", [16, 64, 256])
def test_long_sequences_whose_keys_are_split(site, size):
    check_attention(site, [1100, 30], None, size=size, heads=(4, 1))


@everywhere
@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 2.0}, {"window": (20, 3), "scale": -0.3}], ids=str)
def test_prefill_beside_decoding(site, options):
    check_attention(site, [90, 33, 5, 2, 40], [40, 1, 0, 4, 3], **options)


@everywhere
@pytest.mark.parametrize("arrange", [strided, with_gaps, lambda x: x if x.is_floating_point() else x.long().cpu()])
def test_any_layout(site, arrange):
    check_attention(site, [50, 17], [3, 1], arrange=arrange, causal=True)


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


@everywhere
def test_queries_and_no_sequences(site):
    q, cache, table, sink = site.randn(3, 2, 16), site.randn(2, 16, 1, 16), site.ints([[0]])[:0], site.randn(2)
    options = {"cu_seqlens_q": site.ints([1]), "backend": site.backend}
    for invariant in (False, True):
        actual = longspan.paged.attention(
            q, cache, cache, table, table[:, 0], sink=sink, return_lse=True, batch_invariant=invariant, **options
        )
        torch.testing.assert_close(actual, (torch.zeros_like(q), sink.expand(3, 2)))
    assert (longspan.paged.select_topk(q, cache[:, :, 0], q[..., 0], table, table[:, 0], 4, **options) == -1).all()
