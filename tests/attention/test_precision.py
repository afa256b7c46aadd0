"""The ends of float16's and float32's ranges, large logits and long sums."""

import math
from functools import partial

import pytest
import torch

from tests.attention.cases import attend, check, operands, upstream_for
from tests.attention.oracle import dense_attention, dense_mask, masked_probabilities
from tests.support.compare import (
    assert_accurate,
    assert_accurate_in_range,
    results_and_gradients,
)
from tests.support.roundings import attention_terms, logit_drift
from tests.support.sites import everywhere, on


@on("reference", "triton", "hopper")
@pytest.mark.parametrize("dim", [64, 128])
def test_float16_under_loss_scaling_in_one_sequence_and_a_tiny_gradient_in_the_next(site, dim):
    """The scores' gradient passes 65,504 in the first, whose logits are all negative. In the second it is tiny."""
    inputs, scale, offsets = operands(site, 140, 140, 2, 1, dim, dtype=torch.float16), 2.0**-10, [0, 6, 140]
    q, k, v, _ = inputs.values()
    v[:6] *= 32
    v[6:] /= 16
    q[:6, :, 0], k[:6, :, 0] = -160, 128
    q[6:] *= 8
    k[6:] *= 16
    k[6:, :, 1] *= 512
    q[6:, :, 1] /= 512
    inputs["sink"] -= 20
    gains = torch.tensor([2.0**11] * 6 + [2.0**-14] * 134, device=site.device)
    upstream = [
        (x.transpose(0, -1) * gains).transpose(0, -1).to(x.dtype).contiguous() for x in upstream_for(site, inputs)
    ]
    run = attend(site, cu_seqlens_q=site.ints(offsets), causal=True, scale=scale)
    actual = results_and_gradients(run, inputs, upstream)

    for rows in (slice(0, 6), slice(6, 140)):
        own = {name: (x if name == "sink" else x[rows]).double() for name, x in inputs.items()}
        own_upstream, (q, k, v, sink) = [x[rows] for x in upstream], own.values()
        exact = results_and_gradients(partial(dense_attention, causal=True, scale=scale), own, own_upstream)
        probabilities, _ = masked_probabilities(q, k, dense_mask(q, k, causal=True), sink, scale)
        terms = attention_terms(probabilities, q, k, v, own_upstream, scale)
        for name in ("gradient of q", "gradient of k", "gradient of v"):
            assert (exact[name].abs() < 6e4).float().mean() > 0.98  # the results, unlike that gradient, nearly all fit
            assert_accurate_in_range(actual[name][rows], exact[name], exact[name], name, torch.float16, terms[name])


@everywhere
@pytest.mark.parametrize("size", [1e2, 1e4, 1e6])
def test_large_logits_move_each_probability_by_no_more_than_the_documented_share(site, size):
    """The dots are exact. With an identity as the upstream gradient, v's gradient is the backward's probabilities."""
    inputs, scale = operands(site, 32, 40, 1, 1), 0.3
    q, k = (inputs[name].round_() for name in "qk")
    q[..., 0] = k[..., 0] = round(math.sqrt(size / scale))
    upstream = [torch.eye(32, device=site.device)[:, None], q.new_zeros(32, 1)]
    actual = results_and_gradients(attend(site, scale=scale), inputs, upstream)["gradient of v"][:, 0].T
    exact = masked_probabilities(q.double(), k.double(), dense_mask(q, k), inputs["sink"], scale)[0][:, 0]
    assert (actual / exact).log().abs().max() <= logit_drift(q, k, scale)


@on("triton")
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("key_size", "value_size"), [(2.0**-118, 1.0), (2.0**118, 2.0**-8), (1.0, 2.0**-118)])
def test_float32_keeps_its_accuracy_near_the_ends_of_its_range(site, queries, key_size, value_size):
    inputs = operands(site, queries, 70, 2, 1, 64)
    inputs["q"] /= key_size
    inputs["k"] *= key_size
    inputs["v"] *= value_size
    check(site, inputs, causal=True)


@on("triton")
def test_the_largest_float32_stays_hidden_behind_a_mask(site):
    inputs = operands(site, 40, 40, 2, 1, 64)
    expected = attend(site, causal=True)(**inputs)[0]
    inputs["k"][-1], inputs["v"][-1] = torch.finfo(torch.float32).max, torch.finfo(torch.float32).min
    assert torch.equal(attend(site, causal=True)(**inputs)[0][:-1], expected[:-1])


@pytest.mark.gpu
@on("triton")
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("queries", "keys"), [(1, 200_000), (8192, 8192)])
@pytest.mark.parametrize(("name", "means"), [("result 0", (1, 0)), ("gradient of v", (0, 1))])
def test_float32_sums_of_one_sign_do_not_drift(site, dim, queries, keys, name, means):
    """Tensor cores truncate, so a sum that they kept through a long walk would come out too small.

    The gradients of q and k are no such sums. On these inputs they cancel, and show the rounding of the saved output.
    """
    inputs = operands(site, queries, keys, 2, 1, dim)
    inputs["v"] += means[0]
    upstream = [x + means[1] for x in upstream_for(site, inputs)]
    wide = {label: x.double() for label, x in inputs.items()}
    runs = (attend(site), inputs), (dense_attention, wide), (dense_attention, inputs)
    assert_accurate(*(results_and_gradients(*run, upstream)[name] for run in runs), name)
