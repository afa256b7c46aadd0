import functools

import pytest
import torch

import longspan
from longspan.device import compact
from tests.invariance.batches import assert_same_bits, sized
from tests.invariance.checks import check_sparse_layer, with_holes
from tests.support.compare import assert_accurate
from tests.support.sites import Site, everywhere, on


@everywhere
def test_training_prefill_and_decoding_have_the_same_bits(site):
    check_sparse_layer(site, sized(site, [19, 3], [700, 5, 200]), 3, 2, (32, 16), sized(site, 17, 100), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "triton", "hopper"])
@pytest.mark.parametrize(("index_heads", "heads"), [(32, 64), (64, 16), (128, 128)])
def test_the_same_bits_at_model_sizes(backend, index_heads, heads):
    check_sparse_layer(
        Site(backend, "cuda"), [20_000, 1, 700, 2500], index_heads, heads, (576, 512), 2048, torch.bfloat16
    )


@on("reference", "triton", "hopper")
@pytest.mark.parametrize("heads", [4, 72])
def test_the_selector_in_fp8_and_with_more_heads_than_a_team_holds(site, heads):
    keys, queries = sized(site, (200, 66), (40_000, 300))
    queries = 2 if site == ("reference", "cpu") else queries
    (q, _), (k, k_scale) = (longspan.quantize_fp8(site.randn(*shape, 128)) for shape in ((queries, heads), (keys,)))
    weights, starts, ends = site.randn(queries, heads), site.ints([0] * queries), site.ints([keys] * queries)
    ends[2 : sized(site, queries, 2)] = 0  # the interpreter's time goes by the rows that have keys
    options = {"topk": 50, "k_scale": k_scale, "return_scores": True, "batch_invariant": True, "backend": site.backend}
    whole, rows = longspan.select_topk(q, k, weights, starts, ends, **options), slice(1, 2)
    assert_same_bits(longspan.select_topk(q[rows], k, weights[rows], starts[rows], ends[rows], **options), whole, rows)


@everywhere
def test_sparse_attention_goes_by_the_keys_however_they_are_named(site, monkeypatch):
    monkeypatch.setattr(compact, "CHUNK_PLACES", sized(site, 1, 2**16))
    tokens, runs, dtype = sized(site, (17, 7, torch.float32), (600, 200, torch.bfloat16))
    q, k, v = (site.randn(*shape, 32, dtype=dtype) for shape in ((tokens, 4), (900, 2), (900, 2)))
    ids, ends = torch.randint(-50, 950, (tokens, 2, runs), device=site.device), site.ints(range(600, 600 + tokens))
    usual = functools.partial(longspan.sparse_attention, sink=site.randn(4), return_lse=True, backend=site.backend)
    whole = usual(q, k, v, ids, block_size=3, ends=ends, batch_invariant=True)
    for got, wanted in zip(whole, usual(q[-2:], k, v, ids[-2:], block_size=3, ends=ends[-2:]), strict=True):
        assert_accurate(got[-2:], wanted, wanted, precision=dtype)

    keys = (ids.where(ids >= 0, 900)[..., None] + site.ints([0, 1, 2])).flatten(2)
    keys = keys.where(keys < ends[:, None, None], -1)
    for rows in (slice(0, 1), slice(-3, None)):
        assert_same_bits(usual(q[rows], k, v, with_holes(keys[rows]), batch_invariant=True), whole, rows)
