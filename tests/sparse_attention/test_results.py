"""Outputs and gradients against the dense oracle."""

import pytest
import torch

import longspan
from longspan.device import cache
from longspan.ops.sparse_attention import library, reference, triton_backward, triton_forward, triton_order
from longspan.ops.sparse_attention.problem import Problem
from tests.sparse_attention.cases import attend, check, operands, random_ids, upstream_for
from tests.sparse_attention.oracle import key_counts
from tests.support.compare import assert_accurate, assert_identical, results_and_gradients
from tests.support.sites import everywhere, on


@pytest.fixture(params=["by key", "by query"])
def either_way(request, site, monkeypatch):
    """Each backward, whatever the shape. The second also splits the forward, which the first does not."""
    by_key = request.param == "by key"
    if site.backend == "reference" and not by_key:
        pytest.skip("the reference has one way")
    monkeypatch.setattr(library, "HEADS_READ_PER_KEY_ADDED", 1000 if by_key else 0)
    monkeypatch.setattr(triton_forward, "split_count", lambda *_: 1 if by_key else 3)


def test_the_oracle_counts_keys_as_the_docs_say():
    counts = key_counts(8, torch.tensor([[[6, -1, 1, 8, 2]], [[6, 1, 2, 2, -2]]]), 3, torch.tensor([99, 4]))
    assert counts[:, 0].tolist() == [[0, 1, 2, 2, 1, 0, 1, 1], [0, 1, 3, 3, 0, 0, 0, 0]]


@everywhere
@pytest.mark.parametrize(
    ("heads", "groups", "lists", "dims", "block_size", "dtype"),
    [
        (16, 2, 1, (256, 256), 4, torch.bfloat16),
        (24, 2, 2, (128, 128), 1, torch.float16),
        (72, 1, 1, (192, 24), 21, torch.float16),
        (6, 2, 1, (41, 72), 3, torch.float32),
    ],
)
def test_shapes_and_dtypes(site, either_way, heads, groups, lists, dims, block_size, dtype):
    queries, keys, places = (150, 500, 300) if site.device == "cuda" else (2, 40, 45)
    inputs = operands(site, queries, keys, heads, groups, dims, dtype=dtype)
    ends = torch.randint(keys // 2, keys + 9, (queries,), device=site.device)
    check(site, inputs, random_ids(site, inputs, places // block_size, lists), block_size=block_size, ends=ends)


@on("reference")
def test_float64(site):
    inputs = {name: x.double() for name, x in operands(site, 4, 20).items()}
    assert check(site, inputs, random_ids(site, inputs, 9), block_size=2)["result 1"].dtype == torch.float64


@everywhere
def test_causal_runs_with_an_unfinished_last_one_are_causal_attention(site):
    inputs, tokens = operands(site, 6, 6), torch.arange(6, device=site.device)
    actual = attend(site, site.ints([[[0, 4]]]).expand(6, 1, 2), block_size=4, ends=tokens + 1)(**inputs)
    expected = longspan.attention(**inputs, causal=True, return_lse=True, backend="reference")
    for result, wanted in zip(actual, expected, strict=True):
        assert_accurate(result, wanted, wanted, precision=inputs["q"].dtype)


@everywhere
def test_whole_tiles_then_a_cut_run_and_whole_tiles_of_padding(site, either_way):
    inputs = operands(site, 3, 90)
    ids = site.ints([[list(range(0, 68, 4))], [[-1] * 16 + [5]], [[-1] * 17]])
    results = check(site, inputs, ids, block_size=4, ends=site.ints([63, 90, 90]))
    assert not results["result 0"][2].any()
    assert not results["gradient of q"][2].any()


@everywhere
def test_every_id_out_of_range_is_padding_though_its_run_would_reach_a_key(site):
    ids = site.ints([[[9, 3, -2, 2**32 + 1, 8, -(2**63), 2**63 - 1, 3, 2**31]]] * 2, torch.int64)
    check(site, operands(site, 2, 9), ids, block_size=4, ends=site.ints([2**32 + 1, -(2**32) + 5], torch.int64))


@everywhere
def test_a_run_longer_than_the_keys(site):
    check(site, operands(site, 1, 5), site.ints([[[2, 0]]]), block_size=2**40 if site.backend == "reference" else 50)


@everywhere
def test_keys_and_rows_that_take_no_part_affect_nothing(site, either_way):
    inputs, ids = operands(site, 2, 12), site.ints([[[-1, 1, 7, 11]], [[-1, 12, 6, -1]]])
    upstream, run = upstream_for(site, inputs), attend(site, ids, block_size=4, ends=site.ints([9, 6]))
    expected = results_and_gradients(run, inputs, upstream)
    unseen = [0, 5, 6, 9, 10, 11]
    inputs["k"][unseen] = inputs["v"][unseen] = inputs["q"][1] = upstream[0][1] = torch.nan
    assert_identical(results_and_gradients(run, inputs, upstream), expected)


@everywhere
@pytest.mark.parametrize("culprit", ["q", "k", "upstream"])
def test_non_finite_values_reach_only_their_own_rows_keys(site, either_way, culprit):
    """The other row's keys share a tile with those, and even a run."""
    inputs, ids = operands(site, 2, 8), site.ints([[[0]], [[2]]])
    upstream, run = upstream_for(site, inputs), attend(site, ids, block_size=4, ends=site.ints([2, 8]))
    expected = results_and_gradients(run, inputs, upstream)
    (inputs | {"upstream": upstream[0]})[culprit][0, 0, 0] = torch.inf if culprit == "upstream" else torch.nan
    actual = results_and_gradients(run, inputs, upstream)
    for name in ("gradient of k", "gradient of v"):
        assert not actual[name][:2, 0, 0].isfinite().any()
        assert_identical(actual[name][2:], expected[name][2:])


@everywhere
def test_a_large_sink_and_one_of_minus_infinity(site):
    inputs = operands(site, 2, 9)
    inputs["sink"][0, :4] += 6
    inputs["sink"][0, 4:6] = -torch.inf
    gradient = check(site, inputs, site.ints([[[4, -1, 2]], [[-1, -1, -1]]]))["gradient of sink"]
    assert gradient[0, :4].all()
    assert not gradient[0, 4:6].any()


@everywhere
@pytest.mark.parametrize("gain", [2.0**-14, 2.0**11])
def test_float16_under_loss_scaling_and_under_a_tiny_upstream_gradient(site, either_way, gain):
    """The scores' gradient leaves float16's range at either end, and those of q and k do not."""
    inputs = operands(site, 2, 40, dtype=torch.float16)
    small = gain < 1
    inputs["q"] *= 64 if small else 1 / 64
    inputs["k"] *= 1 / 64
    inputs["v"] *= 1 / 16 if small else 256
    results = check(site, inputs, random_ids(site, inputs, 20 if small else 3, padding=0), gain=gain, block_size=4)
    assert results["gradient of q"].isfinite().all()


@everywhere
@pytest.mark.parametrize(("queries", "keys", "count"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_no_queries_keys_or_ids(site, either_way, queries, keys, count):
    inputs = operands(site, queries, keys)
    run = attend(site, random_ids(site, inputs, count), block_size=4)
    results = results_and_gradients(run, inputs, upstream_for(site, inputs))
    assert results["result 0"].shape == (queries, 8, 32)
    assert not any(results[name].any() for name in ("result 0", "gradient of q", "gradient of k", "gradient of v"))
    torch.testing.assert_close(results["result 1"], inputs["sink"].expand(queries, -1))


@everywhere
def test_several_chunks_on_keys_that_outgrow_the_cache(site, either_way, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(triton_backward, "_tokens_per_chunk", lambda problem: 2)
    monkeypatch.setattr(triton_forward, "TOKENS_IN_STEP", 2)
    monkeypatch.setattr(triton_order, "BANDS", 3)
    monkeypatch.setattr(cache, "CACHED_BYTES", 1)
    monkeypatch.setattr(cache, "BAND", 32)
    inputs = operands(site, 3, 40, heads=16, groups=2)
    check(site, inputs, random_ids(site, inputs, 17), block_size=4, ends=site.ints([40, 31, 22]))


@on("triton")
def test_ordering_keeps_every_id_and_sorts_the_bands(site, monkeypatch):
    monkeypatch.setattr(cache, "CACHED_BYTES", 1)
    inputs = operands(site, 1, 200)
    ids = random_ids(site, inputs, 300)
    ids[0, 0, :2] = site.ints([0, 159])
    problem = Problem(
        inputs["q"], inputs["k"], inputs["v"], ids, site.ints([160]), None, 1, 1.0, False, False, "triton"
    )
    kept = ids[(ids >= 0) & (ids < 160)]
    expected = kept[(kept // 10).argsort(stable=True)].tolist() + [-1] * (300 - len(kept))
    assert triton_order.with_ordered_ids(problem).indices.flatten().tolist() == expected


@on("triton")
def test_which_backward_runs(site):
    inputs = operands(site, 1, 9)

    def backward(**options):
        arguments = inputs | {"indices": site.ints([[[0]]]), "backend": "triton"} | options
        return longspan.which_kernel(longspan.sparse_attention, **arguments).backward.kernel

    assert backward() == "triton_by_query"
    assert backward(block_size=4) == backward(deterministic=True) == "triton_by_key"


@on("triton")
def test_a_shape_beyond_the_kernels_says_so(site):
    with pytest.raises(ValueError, match="a head dim up to 256, got 257"):
        attend(site, site.ints([[[0]]]))(**operands(site, 1, 2, dims=(8, 257)))
    with pytest.raises(ValueError, match="heads x ids x block_size up to"):
        attend(site, site.ints([[[0]]]), block_size=2**40)(**operands(site, 1, 2))
