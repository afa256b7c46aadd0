import functools

import pytest
import torch

import longspan
from tests.attention.oracle import dense_attention
from tests.invariance.batches import assert_same_bits, prefills_and_decoding, sized
from tests.paged.cases import layout_of, offsets_of
from tests.support.compare import assert_accurate, assert_matches_oracle
from tests.support.sites import Site, everywhere, on, strided

MASKS = {"causal": {"causal": True}, "sliding": {"window": (37, 0), "softcap": 3.0}}


def check_serving(site, lengths, heads, dims, dtype, options):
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

    layout = layout_of(site, lengths)
    pages = layout.fill(k), layout.fill(v)
    for step in prefills_and_decoding(site, lengths):
        queries, table = q[step.rows], layout.table[step.sequences]
        assert_same_bits(paged(queries, *pages, table, step.lengths, cu_seqlens_q=step.offsets), training, step.rows)

        # A padded cache that has dropped what no query sees.
        left = options.get("window", (max(lengths), 0))[0]
        dropped = (step.lengths - step.offsets.diff() - left).clamp(min=0)
        caches = [x.expand(len(table), *x.shape) for x in (k, v)]
        spans = torch.stack([step.starts + dropped, step.starts + step.lengths], 1)
        assert_same_bits(flat(queries, *caches, cu_seqlens_q=step.offsets, key_spans=spans), training, step.rows)

    last = slice(lengths[0] - 1, lengths[0])
    assert_same_bits(flat(strided(q[last]), strided(k[: last.stop]), strided(v[: last.stop])), training, last)


@everywhere
@pytest.mark.parametrize("mask", MASKS)
def test_training_prefill_and_decoding_have_the_same_bits(site, mask):
    check_serving(site, sized(site, [60, 9], [900, 9, 300]), (2, 1), (24, 16), torch.float32, MASKS[mask])


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("heads", "dims"), [((64, 8), (64, 64)), ((24, 24), (128, 128)), ((12, 2), (192, 128))])
def test_the_same_bits_at_model_sizes(heads, dims, dtype, mask):
    check_serving(Site(None, "cuda"), [9000, 1, 700, 2048, 130], heads, dims, dtype, MASKS[mask])


@on("triton")
@pytest.mark.parametrize("options", [{"scale": -0.2}, {"window": (3, 2)}, {"window": (0, -1)}], ids=str)
def test_results_and_gradients_are_right_under_any_mask(site, options):
    """With 8 heads a pass has 2 queries, so the first sequence has more than a whole round of sliding passes."""
    inputs = {"q": site.randn(80, 8, 16), "k": site.randn(84, 1, 16), "v": site.randn(84, 1, 16)}
    options = options | {"cu_seqlens_q": site.ints([1, 73, 73, 79]), "cu_seqlens_k": site.ints([0, 76, 80, 83])}
    attend = functools.partial(longspan.attention, **options, batch_invariant=True, backend=site.backend)
    if "scale" in options:
        assert_matches_oracle(attend, lambda **x: dense_attention(**x, **options)[0], inputs, None)
    else:
        exact = dense_attention(**{name: x.double() for name, x in inputs.items()}, **options)[0]
        assert_accurate(attend(**inputs), exact, dense_attention(**inputs, **options)[0])
