"""Outputs and gradients against the dense oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longspan.device import cache
from longspan.ops.sparse_mla import reference, triton_backward, triton_forward
from tests.sparse_mla.cases import attend, check, everywhere, operands, random_ids, upstream_for
from tests.support.compare import assert_accurate, assert_identical, results_and_gradients
from tests.support.sites import ON_GPU, Site, on

either_sum = pytest.mark.parametrize("deterministic", [False, True], ids=["float sums", "repeatable sums"])


@pytest.fixture(params=[1, 3], ids=["whole", "split"])
def either_forward(request, monkeypatch):
    """Few queries would always be split on a GPU, and hardly ever in the interpreter."""
    chosen = triton_forward.tiles_and_splits
    monkeypatch.setattr(triton_forward, "tiles_and_splits", lambda problem: (chosen(problem)[0], request.param))


@everywhere
@pytest.mark.parametrize(
    ("heads", "groups", "dim", "value_dim", "dtype"),
    [
        (128, 1, 576, 512, torch.bfloat16),
        (72, 1, 512, 512, torch.float16),
        (32, 1, 320, 256, torch.bfloat16),
        (80, 2, 288, 256, torch.float16),
        (6, 2, 41, 24, torch.float32),
        (2, 1, 576, 512, torch.float32),
    ],
)
def test_shapes_and_dtypes(site, heads, groups, dim, value_dim, dtype):
    if site.backend == "hopper" and dtype == torch.float32:
        pytest.skip("the Hopper kernels take 16-bit inputs")
    queries, count = (150, 300) if site.device == "cuda" else (2, 70)
    inputs = operands(site, queries, 200, heads, groups, dim, dtype=dtype)
    check(site, inputs, random_ids(site, inputs, count), value_dim=value_dim)


@on("hopper")
@pytest.mark.parametrize(("queries", "groups", "count"), [(1, 1, 2048), (3, 2, 257), (11, 1, 1300), (30, 1, 700)])
def test_few_queries_whose_ids_are_split(site, queries, groups, count):
    inputs = operands(site, queries, 900, 72 * groups, groups)
    ids = random_ids(site, inputs, count)
    ids[0, :, : count // 2], ids[1::3] = -1, -1  # whole splits of padding, and rows of nothing else
    check(site, inputs, ids)


@everywhere
@pytest.mark.parametrize(("heads", "groups"), [(1, 1), (8, 1), (9, 3)])
def test_few_heads_and_groups(site, heads, groups):
    inputs = operands(site, 2, 30, heads, groups)
    check(site, inputs, random_ids(site, inputs, 13))


@pytest.mark.parametrize("backend", ["reference"] if ON_GPU else ["reference", "triton"])
@settings(max_examples=8)
@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 50), st.integers(1, 35), st.integers(1, 2)),
    count=st.integers(1, 40),
    value_dim=st.integers(1, 50),
    tail=st.integers(0, 20),
    sinks=st.sampled_from([None, 0, 1, 3]),
    scale=st.sampled_from([0.2, 0.0, -0.1]),
    deterministic=st.booleans(),
)
def test_any_small_shape(backend, sizes, count, value_dim, tail, sinks, scale, deterministic):
    site, (queries, keys, group_heads, groups) = Site(backend, "cpu"), sizes
    torch.manual_seed(0)
    inputs = operands(site, queries, keys, group_heads * groups, groups, value_dim + tail, sinks, torch.float32)
    check(site, inputs, random_ids(site, inputs, count), scale, value_dim, deterministic=deterministic)


@on("reference")
def test_float64(site):
    inputs = {name: x.double() for name, x in operands(site, 4, 20).items()}
    assert check(site, inputs, random_ids(site, inputs, 9))["result 1"].dtype == torch.float64


@everywhere
@pytest.mark.parametrize("sinks", [None, 2])
def test_a_first_tile_of_padding_and_a_row_of_nothing_else(site, sinks, either_forward):
    inputs = operands(site, 2, 9, sinks=sinks)
    results = check(site, inputs, site.ints([[[-1] * 64 + [5]], [[-1] * 65]]))
    assert not results["result 0"][1].any()
    assert not results["gradient of q"][1].any()


@everywhere
def test_every_id_out_of_range_is_padding(site):
    ids = site.ints([[[9, 3, -2, 2**32 + 1, 8, -(2**63), 2**63 - 1, 3, 2**31]]], torch.int64)
    check(site, operands(site, 1, 9), ids)


@everywhere
@either_sum
def test_rows_that_take_no_part_affect_nothing(site, deterministic):
    inputs, ids = operands(site, 2, 9), site.ints([[[-1, 3, 9, 7, 1]], [[-1, 9, -1, -1, -1]]])
    upstream, run = upstream_for(site, inputs), attend(site, ids, deterministic=deterministic)
    expected = results_and_gradients(run, inputs, upstream)
    inputs["kv"][[0, -1]] = inputs["q"][1] = upstream[0][1] = torch.nan
    inputs["kv"][4] = torch.tensor(1e30).to(inputs["kv"].dtype)  # infinite in float16
    assert_identical(results_and_gradients(run, inputs, upstream), expected)


@everywhere
@either_sum
@pytest.mark.parametrize("culprit", ["q", "kv", "upstream"])
def test_non_finite_values_reach_only_their_own_rows_keys(site, culprit, deterministic):
    inputs, ids = operands(site, 2, 6), site.ints([[[0, 1, -1]], [[2, 3, 4]]])
    upstream, run = upstream_for(site, inputs), attend(site, ids, deterministic=deterministic)
    expected = results_and_gradients(run, inputs, upstream)["gradient of kv"]
    (inputs | {"upstream": upstream[0]})[culprit][0, 0, 0] = torch.inf if culprit == "upstream" else torch.nan
    actual = results_and_gradients(run, inputs, upstream)["gradient of kv"]
    assert not actual[:2].isfinite().any()
    assert_accurate(actual[2:], expected[2:], expected[2:])


@everywhere
def test_a_large_sink_and_one_of_minus_infinity(site, either_forward):
    inputs = operands(site, 2, 9)
    inputs["sink"][0, :8] += 6
    inputs["sink"][0, 8:10] = -torch.inf
    gradient = check(site, inputs, site.ints([[[4, -1, 2]], [[-1, -1, -1]]]))["gradient of sink"]
    assert gradient[0, :8].all()
    assert not gradient[0, 8:10].any()


@everywhere
def test_two_halves_merge_through_lse(site):
    inputs = operands(site, 2, 50, sinks=None)
    ids = random_ids(site, inputs, 40)
    outs, lses = map(torch.stack, zip(*(attend(site, half)(**inputs) for half in ids.chunk(2, -1)), strict=True))
    out, lse = attend(site, ids)(**inputs)
    torch.testing.assert_close(lses.logsumexp(0), lse)
    assert_accurate((outs * lses.softmax(0)[..., None]).sum(0), out, out, precision=out.dtype)


@everywhere
def test_large_logits(site, either_forward):
    inputs = operands(site, 1, 40)
    inputs["q"] *= 20
    ids = random_ids(site, inputs, 40)
    expected = attend(Site("reference", site.device), ids)(**{name: x.double() for name, x in inputs.items()})
    plain = attend(Site("reference", site.device), ids)(**inputs)
    for results in zip(attend(site, ids)(**inputs), expected, plain, strict=True):
        assert_accurate(*results, precision=inputs["q"].dtype)


@everywhere
@either_sum
@pytest.mark.parametrize(("queries", "keys", "count"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_no_queries_keys_or_ids(site, queries, keys, count, deterministic):
    inputs = operands(site, queries, keys)
    run = attend(site, random_ids(site, inputs, count), deterministic=deterministic)
    results = results_and_gradients(run, inputs, upstream_for(site, inputs))
    assert results["result 0"].shape == (queries, 16, 512)
    assert not any(results[name].any() for name in ("result 0", "gradient of q", "gradient of kv"))
    torch.testing.assert_close(results["result 1"], inputs["sink"].expand(queries, -1))


@everywhere
def test_chunks_that_end_inside_a_token(site, monkeypatch):
    inputs = operands(site, 4, 30, heads=4, groups=2)
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(triton_backward, "WORKSPACE_BYTES", 3 * 2 * 10 * 16 * inputs["q"].element_size())
    check(site, inputs, random_ids(site, inputs, 10))


@on("triton")
@either_sum
def test_rows_of_several_bands_and_part_of_one(site, deterministic, monkeypatch):
    monkeypatch.setattr(cache, "CACHED_BYTES", 1)
    inputs = operands(site, 3, 700, heads=4, groups=2, dim=32)
    check(site, inputs, random_ids(site, inputs, 2 * cache.BAND + 5), value_dim=32, deterministic=deterministic)


@everywhere
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_repeatable_sums_follow_the_gradients_size(site, size):
    dtype = torch.bfloat16 if site.device == "cuda" else torch.float32  # float16 has no such range
    inputs = operands(site, 1, 3, dtype=dtype)  # every term lands on one of three keys
    upstream = [size * x for x in upstream_for(site, inputs)]
    check(site, inputs, random_ids(site, inputs, 20), upstream=upstream, deterministic=True)


@on("triton")
def test_the_global_switch_makes_the_sums_independent_of_order(site):
    inputs = operands(site, 4, 5, sinks=None)
    ids, upstream = random_ids(site, inputs, 8), upstream_for(site, inputs)
    expected = results_and_gradients(attend(site, ids, deterministic=True), inputs, upstream)
    torch.use_deterministic_algorithms(True)
    try:
        flipped = inputs | {"q": inputs["q"].flip(0)}
        actual = results_and_gradients(attend(site, ids.flip(0)), flipped, [x.flip(0) for x in upstream])
    finally:
        torch.use_deterministic_algorithms(False)
    assert_identical(actual["gradient of kv"], expected["gradient of kv"])


@on("triton")
def test_a_shape_beyond_the_kernels_says_so(site):
    inputs = operands(site, 1, 2)
    with pytest.raises(ValueError, match="value_dim up to 512, got 576"):
        attend(site, site.ints([[[0]]]), value_dim=576)(**inputs)
    with pytest.raises(ValueError, match="dim - value_dim up to 64, got 65"):
        attend(site, site.ints([[[0]]]), value_dim=511)(**inputs)
