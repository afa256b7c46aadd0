"""`attention_on_runs` is sparse attention, from dense tiles under a mask of bits."""

from functools import partial

import pytest
import torch

from longspan.ops.attention import library
from longspan.ops.attention.api import has_kernels_for_runs
from tests.attention.runs import attend_on_runs, causal_runs
from tests.sparse_attention.cases import judged_terms, operands, upstream_for
from tests.sparse_attention.oracle import dense_sparse_attention, key_counts
from tests.support.compare import assert_matches_oracle
from tests.support.sites import Site, on


def check(site, queries, keys, length, count, heads, groups, dim, dtype, sinks=None):
    inputs = operands(site, sum(queries), sum(keys), heads, groups, (dim, dim), sinks, dtype)
    (runs, ends), upstream = causal_runs(site, queries, keys, length, count), upstream_for(site, inputs)
    function = partial(attend_on_runs, runs=runs, ends=ends, length=length, queries=queries, keys=keys, scale=dim**-0.5)
    named = {"indices": runs[:, None], "block_size": length, "ends": ends}
    terms = judged_terms(inputs, upstream, **named) if site.device == "cuda" else None
    return assert_matches_oracle(function, partial(dense_sparse_attention, **named), inputs, upstream, terms)


@pytest.mark.parametrize(("queries", "keys", "length"), [([600], [600], 4), ([5, 0, 9], [70, 0, 9], 3)])
def test_the_reference(queries, keys, length):
    check(Site("reference", "cpu"), queries, keys, length, 9, 4, 2, 16, torch.float32, 1)


@on("hopper")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "length", "count", "sinks"),
    [
        ([1500], [1500], 4, 65, None),
        ([203] * 3, [777] * 3, 3, 300, None),
        ([1, 1], [130, 130], 32, 2, None),
        ([640, 640], [640, 640], 1, 5, None),
        ([70, 3, 0, 513, 129], [600, 3, 0, 513, 129], 1, 256, 1),
    ],
    ids=str,
)
def test_the_kernels(site, dtype, queries, keys, length, count, sinks):
    assert has_kernels_for_runs(site.randn(1, 8, 256, dtype=dtype))
    check(site, queries, keys, length, count, 8, 2, 256, dtype, sinks)


@on("hopper")
def test_repeatable_gradients(site):
    results = []
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(2):
            torch.manual_seed(0)
            results.append(check(site, [900] * 2, [900] * 2, 4, 65, 8, 2, 256, torch.bfloat16))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on("triton")
@pytest.mark.parametrize(("queries", "keys", "length"), [([66, 0, 2], [131, 0, 65], 3), ([3, 3], [64, 64], 32)])
def test_both_masks_hold_the_named_keys(site, queries, keys, length, monkeypatch):
    from longspan.ops.attention.triton_runs import mask_by_key, mask_by_query

    monkeypatch.setattr(library, "attention", lambda problem: problem)
    runs, ends = causal_runs(site, queries, keys, length, 20)
    q, k = site.randn(sum(queries), 1, 1), site.randn(sum(keys), 1, 1)
    problem = attend_on_runs(q, k, k, runs, ends, length, queries, keys, scale=1.0)
    named = key_counts(len(k), runs[:, None], length, ends).view(len(q), len(k)).bool()
    blocks = [rows.split(keys, 1)[number] for number, rows in enumerate(named.split(queries))]
    for mask, own in ((mask_by_query(problem), blocks), (mask_by_key(problem), [x.T for x in blocks])):
        bits = (mask.words.T[:, :, None] >> torch.arange(64, device=q.device) & 1).flatten(1).bool()
        expected = torch.cat([torch.nn.functional.pad(x, (0, bits.shape[1] - x.shape[1])) for x in own])
        assert torch.equal(bits[: len(expected)], expected) and not bits[len(expected) :].any()
