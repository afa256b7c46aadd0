"""Outputs and gradients against the dense oracle."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longspan
from tests.attention.cases import attend, check, operands, upstream_for
from tests.attention.oracle import dense_attention
from tests.support.compare import assert_matches_oracle, results_and_gradients
from tests.support.sites import Site, every_dtype, everywhere, on

MASKS = [{}, {"causal": True}, {"window": (70, 3)}, {"causal": True, "window": (20, 9)}, {"window": (-1, 2)}]


@everywhere
@every_dtype
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_packed_ragged_and_empty_sequences(site, dtype, mask):
    offsets = {
        "cu_seqlens_q": site.ints([2, 2, 3, 140, 150, 190, 197]),
        "cu_seqlens_k": site.ints([1, 9, 40, 240, 240, 251, 258]),
    }
    check(site, operands(site, 200, 261, 2, 1, dtype=dtype), **offsets, **mask)


@everywhere
@pytest.mark.parametrize(("heads", "key_heads"), [(1, 1), (3, 3), (6, 2), (4, 1)])
def test_grouped_heads(site, heads, key_heads):
    check(site, operands(site, 40, 50, heads, key_heads), causal=True)


@everywhere
@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        (1, 3, torch.float16),
        (64, 64, torch.bfloat16),
        (72, 40, torch.float16),
        (128, 128, torch.bfloat16),
        (192, 128, torch.bfloat16),
        (256, 256, torch.float16),
        (200, 256, torch.float32),
    ],
)
def test_head_dims(site, dim, value_dim, dtype):
    tokens = 700 if site.device == "cuda" else 70
    check(site, operands(site, tokens, tokens + 9, 2, 1, dim, value_dim, dtype=dtype), causal=True)


@everywhere
@pytest.mark.parametrize("sinks", [None, 0, 1, 3])
def test_sinks_with_softcap_and_an_empty_key_range(site, sinks):
    inputs = operands(site, 30, 20, sinks=sinks)
    if sinks:
        inputs["sink"] += 4  # beyond the cap, which must not apply to it
    check(site, inputs, cu_seqlens_q=site.ints([0, 9, 30]), cu_seqlens_k=site.ints([0, 0, 20]), softcap=2.0)


@everywhere
def test_flat_sink_in_its_own_dtype_with_minus_infinity(site):
    inputs = operands(site, 30, 20, dtype=torch.float16)
    inputs["sink"] = torch.tensor([-torch.inf, 1, 30, -2], device=site.device, dtype=torch.float16)
    assert check(site, inputs, causal=True)["gradient of sink"][0] == 0


@everywhere
@pytest.mark.parametrize("scale", [0.0, -0.3, 1.5])
def test_any_scale(site, scale):
    check(site, operands(site, 70, 70), scale=scale, causal=True)


@everywhere
@pytest.mark.parametrize(("softcap", "gain"), [(50.0, 5000.0), (15.0, 15.0), (1e4, 1.0), (-1.0, 3.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_logits_that_reach_the_softcap(site, softcap, gain, dtype):
    inputs = operands(site, 70, 70, dtype=dtype)
    if gain > 1000:  # every logit saturates: +-5,000
        inputs["q"] = inputs["q"].sign()[..., :1].expand(-1, -1, 32).contiguous()
        inputs["k"] = inputs["k"].sign()[..., :1].expand(-1, -1, 32).contiguous()
    check(site, inputs, softcap=softcap, scale=gain / 32 if gain > 1000 else gain / 32**0.5)


@everywhere
@pytest.mark.parametrize("options", [{"softcap": torch.finfo().max}, {"softcap": 1e-46}, {"scale": 1e-46}], ids=str)
def test_options_at_the_ends_of_float32(site, options):
    inputs = operands(site, 20, 20)
    actual = attend(site, causal=True, **options)(**inputs)
    exact = dense_attention(**{name: x.double() for name, x in inputs.items()}, causal=True, **options)
    torch.testing.assert_close(actual, exact, rtol=1e-5, atol=1e-5, check_dtype=False)


@everywhere
def test_window_includes_both_ends_and_no_more(site):
    q = torch.zeros(6, 1, 16, device=site.device)
    v = torch.eye(6, 16, device=site.device)[:, None]
    seen = longspan.attention(q, q, v, window=(3, 0), backend=site.backend)[:, 0, :6] > 0
    assert seen.nonzero().tolist() == [[i, j] for i in range(6) for j in range(max(0, i - 3), i + 1)]


@everywhere
@pytest.mark.parametrize("spans", [None, [[0, 90], [17, 60], [5, 5]]])
def test_padded_caches(site, spans):
    inputs = operands(site, 50, (3, 90))
    inputs["k"] = inputs["k"].transpose(1, 2).contiguous().transpose(1, 2)  # stored [B, Hkv, T, D]
    key_spans = None if spans is None else site.ints(spans, torch.int64)
    check(site, inputs, cu_seqlens_q=site.ints([1, 2, 40, 48]), key_spans=key_spans, causal=True)


@everywhere
def test_one_padded_cache_needs_no_offsets(site):
    check(site, operands(site, 5, (1, 90)), key_spans=site.ints([[3, 77]]), window=(40, 0))


def assert_unaffected(site, inputs, poisons, kept_rows, **options):
    """NaN in the `poisons` (name: rows) changes no bit of any result's `kept_rows`."""
    upstream = upstream_for(site, inputs)
    clean = results_and_gradients(attend(site, **options), inputs, upstream)
    for name, rows in poisons.items():
        (inputs | {"upstream": upstream[0]})[name][rows] = torch.nan
    dirty = results_and_gradients(attend(site, **options), inputs, upstream)
    for name in clean:
        assert torch.equal(clean[name][kept_rows], dirty[name][kept_rows]), name
    return dirty


@everywhere
def test_tokens_outside_the_offsets_affect_nothing(site):
    inputs = operands(site, 946, 946, 1, 1, dtype=torch.float16)
    poisons = dict.fromkeys(["q", "k", "v", "upstream"], slice(944, None))
    offsets = site.ints([0, 300, 600, 944])
    results = assert_unaffected(site, inputs, poisons, ..., cu_seqlens_q=offsets, window=(100, 50))
    assert torch.equal(results["result 1"][944:], inputs["sink"].expand(2, 1))
    for name in ("result 0", "gradient of q", "gradient of k", "gradient of v"):
        assert not results[name][944:].any(), name


@everywhere
def test_one_sequence_does_not_affect_another(site):
    inputs = operands(site, 100, 100, sinks=None, dtype=torch.float16)
    poisons = dict.fromkeys(["q", "k", "v", "upstream"], slice(37, 70))
    others = [*range(37), *range(70, 100)]
    assert_unaffected(site, inputs, poisons, others, cu_seqlens_q=site.ints([0, 37, 70, 100]))


@everywhere
def test_slots_outside_a_span_affect_nothing(site):
    outside = (slice(None), [*range(5), *range(60, 90)])
    options = {"cu_seqlens_q": site.ints([0, 9, 20]), "key_spans": site.ints([[5, 60], [5, 60]])}
    assert_unaffected(site, operands(site, 20, (2, 90)), {"k": outside, "v": outside}, ..., **options)


@everywhere
@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_tokens_on_one_side(site, queries, keys):
    check(site, operands(site, queries, keys))


@everywhere
def test_no_sequences(site):
    check(site, operands(site, 4, 4), cu_seqlens_q=site.ints([2]))
    check(site, operands(site, 4, (0, 4)), cu_seqlens_q=site.ints([2]))


@everywhere
@settings(max_examples=12)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 70)), min_size=1, max_size=4),
    margin=st.integers(0, 3),
    group=st.integers(1, 2),
    causal=st.booleans(),
    window=st.tuples(st.integers(-1, 80), st.integers(-1, 80)),
)
def test_random_layouts(site, lengths, margin, group, causal, window):
    torch.manual_seed(0)
    cu_q, cu_k = (list(itertools.accumulate(side, initial=margin)) for side in zip(*lengths, strict=True))
    inputs = operands(site, cu_q[-1] + margin, cu_k[-1] + margin, group, 1)
    check(site, inputs, cu_seqlens_q=site.ints(cu_q), cu_seqlens_k=site.ints(cu_k), causal=causal, window=window)


@on("reference")
def test_float64(site):
    inputs = {name: x.double() for name, x in operands(site, 30, 40).items()}
    assert check(site, inputs, causal=True, softcap=3.0)["result 1"].dtype == torch.float64


def test_the_comparator_catches_a_window_one_key_too_wide():
    site = Site("reference", "cpu")
    inputs = operands(site, 200, 200, dtype=torch.bfloat16)
    with pytest.raises(AssertionError, match="rows are off"):
        assert_matches_oracle(
            attend(site, window=(129, 0)),
            lambda **x: dense_attention(**x, window=(128, 0)),
            inputs,
            upstream_for(site, inputs),
        )
