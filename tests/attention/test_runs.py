"""`attention_on_runs` is sparse attention, from dense tiles under a mask of bits."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from longspan.ops.attention.api import attention_on_runs, has_kernels_for_runs
from tests.attention.runs import causal_runs
from tests.sparse_attention.cases import judged_terms, operands, upstream_for
from tests.sparse_attention.oracle import dense_sparse_attention, key_counts
from tests.support.compare import assert_matches_oracle
from tests.support.sites import Site, on


def check(site, sequences, queries, keys, length, count, heads, groups, dim, dtype):
    inputs = operands(site, sequences * queries, sequences * keys, heads, groups, (dim, dim), None, dtype)
    (runs, ends), upstream = causal_runs(site, sequences, queries, keys, length, count), upstream_for(site, inputs)
    function = partial(attention_on_runs, runs=runs, ends=ends, length=length, sequences=sequences, scale=dim**-0.5)
    named = {"indices": runs[:, None], "block_size": length, "ends": ends}
    terms = judged_terms(inputs, upstream, **named) if site.device == "cuda" else None
    return assert_matches_oracle(function, partial(dense_sparse_attention, **named), inputs, upstream, terms)


@pytest.mark.parametrize(("sequences", "queries", "keys", "length"), [(1, 600, 600, 4), (3, 5, 70, 3)])
def test_the_reference(sequences, queries, keys, length):
    check(Site("reference", "cpu"), sequences, queries, keys, length, 9, 4, 2, 16, torch.float32)


@on("hopper")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("sequences", "queries", "keys", "length", "count"),
    [(1, 1500, 1500, 4, 65), (3, 203, 777, 3, 300), (2, 1, 130, 32, 2), (2, 640, 640, 1, 5)],
)
def test_the_kernels(site, dtype, sequences, queries, keys, length, count):
    assert has_kernels_for_runs(site.randn(1, 8, 256, dtype=dtype))
    check(site, sequences, queries, keys, length, count, 8, 2, 256, dtype)


@on("hopper")
def test_repeatable_gradients(site):
    results = []
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(2):
            torch.manual_seed(0)
            results.append(check(site, 2, 900, 900, 4, 65, 8, 2, 256, torch.bfloat16))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on("triton")
@pytest.mark.parametrize(("queries", "keys", "length"), [(66, 131, 3), (3, 64, 32)])
def test_both_masks_hold_the_named_keys(site, queries, keys, length):
    from longspan.ops.attention.triton_runs import mask_by_key, mask_by_query

    runs, ends = causal_runs(site, 2, queries, keys, length, 20)
    q, k = site.randn(2 * queries), site.randn(2 * keys)
    problem = SimpleNamespace(q=q, k=k, runs=runs, run_ends=ends, run_length=length, sequences=2, device=q.device)
    named = key_counts(2 * keys, runs[:, None], length, ends).view(2, queries, 2, keys).sum(2).bool()
    for mask, expected in ((mask_by_query(problem), named), (mask_by_key(problem), named.mT)):
        rows, columns = 2 * expected.shape[1], expected.shape[2]
        bits = (mask.words.T[:rows, :, None] >> torch.arange(64, device=q.device) & 1).flatten(1).bool()
        assert torch.equal(bits[:, :columns], expected.flatten(0, 1)) and not bits[:, columns:].any()
