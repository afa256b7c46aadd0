"""The Hopper kernels, at the head dims and lengths that reach their pipelines and tile edges."""

from functools import partial

import pytest
import torch

from longspan.ops.attention import hopper_configs
from tests.attention.cases import attend, check, check_against, operands, upstream_for
from tests.attention.oracle import dense_attention
from tests.attention.test_results import MASKS
from tests.support.compare import assert_accurate, results_and_gradients
from tests.support.sites import Site

pytestmark = pytest.mark.gpu
HOPPER = Site("hopper", "cuda")


WIDTHS = [(64, 64), (128, 128), (192, 128), (256, 256)]


def inputs_for(queries, keys, dims=(128, 128), dtype=torch.bfloat16, heads=(6, 2)):
    return operands(HOPPER, queries, keys, *heads, *dims, dtype=dtype)


def ragged_offsets():
    return {
        "cu_seqlens_q": HOPPER.ints([2, 2, 3, 1400, 1500, 2100, 2356, 2997]),
        "cu_seqlens_k": HOPPER.ints([1, 9, 400, 1900, 1900, 2051, 2307, 2958]),
    }


def check_ragged(dims, dtype=torch.bfloat16, heads=(6, 2), **options):
    check(HOPPER, inputs_for(3000, 2961, dims, dtype, heads), **ragged_offsets(), **options)


@pytest.mark.parametrize("mask", [*MASKS, {"window": (700, 300)}], ids=str)
@pytest.mark.parametrize("dims", WIDTHS, ids=str)
def test_packed_ragged_and_empty_sequences(dims, mask):
    check_ragged(dims, **mask)


@pytest.mark.parametrize("mask", [*MASKS, {"window": (700, 300), "softcap": 2.0}], ids=str)
def test_three_consumers(mask, monkeypatch):
    monkeypatch.setattr(hopper_configs, "LONG_WALK", 0)
    check_ragged((64, 64), torch.float16 if "softcap" in mask else torch.bfloat16, **mask)


@pytest.mark.parametrize("growth", [0.5, 6.0])
def test_three_consumers_on_logits_that_rise_in_some_rows(growth):
    """A warp rescales only when one of its rows' maxima has grown by more than the slack."""
    inputs = inputs_for(2100, 2100, (64, 64), heads=(2, 2))
    inputs["q"][..., 0] = 0
    inputs["q"][::37, :, 0] = 8
    inputs["k"][..., 0] = (torch.arange(2100, device="cuda") // 128 * growth)[:, None]
    out = attend(HOPPER)(**inputs)[0]
    exact = dense_attention(**{name: x.double() for name, x in inputs.items()})[0]
    assert_accurate(out, exact, dense_attention(**inputs)[0])


@pytest.mark.parametrize("heads", [(3, 3), (5, 1)], ids=str)  # the keys' gradients are stored, or summed
@pytest.mark.parametrize("dims", [(8, 40), (72, 72), (96, 64), (136, 104), (64, 200), (248, 136)], ids=str)
def test_dims_narrower_than_their_tiles(dims, heads):
    check_ragged(dims, heads=heads, causal=True)


@pytest.mark.parametrize("dims", WIDTHS, ids=str)
def test_float16_with_a_softcap(dims):
    check_ragged(dims, torch.float16, heads=(2, 2), causal=True, softcap=2.0)


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (700, 300)}, {"window": (5, -1)}], ids=str)
@pytest.mark.parametrize(("dims", "heads"), [((64, 64), (36, 1)), ((128, 128), (3, 3)), ((256, 256), (4, 2))], ids=str)
def test_deterministic_gradients_are_right_and_repeat(dims, heads, mask):
    inputs = inputs_for(3000, 2961, dims, heads=heads)
    function, upstream = attend(HOPPER, **ragged_offsets(), **mask, deterministic=True), upstream_for(HOPPER, inputs)
    check_against(HOPPER, function, partial(dense_attention, **ragged_offsets(), **mask), inputs)
    first, *others = (results_and_gradients(function, inputs, upstream) for _ in range(4))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


def test_programs_that_take_some_of_a_groups_heads():
    check_ragged((64, 64), heads=(36, 1), causal=True)


def test_features_beyond_the_head_dim_affect_nothing():
    inputs = inputs_for(300, 300, (72, 72))
    for name in "qkv":
        inputs[name] = torch.cat([inputs[name], inputs[name] * torch.nan], -1)[..., :72]
    check(HOPPER, inputs, causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gain", [15.0, 5000.0])
def test_logits_that_reach_the_softcap(dtype, gain):
    inputs = inputs_for(500, 700, dtype=dtype)
    if gain > 1000:  # every logit saturates
        inputs |= {name: inputs[name].sign()[..., :1].expand(-1, -1, 128).contiguous() for name in "qk"}
    check(HOPPER, inputs, softcap=15.0, scale=gain / 128 if gain > 1000 else gain / 128**0.5)


def test_padded_caches_stored_head_first():
    inputs = inputs_for(500, (3, 900))
    inputs["k"] = inputs["k"].transpose(1, 2).contiguous().transpose(1, 2)
    spans = HOPPER.ints([[0, 900], [17, 600], [5, 5]])
    check(HOPPER, inputs, cu_seqlens_q=HOPPER.ints([1, 2, 400, 480]), key_spans=spans, causal=True)


def test_tokens_at_a_stride_of_zero_which_tma_cannot_take():
    check(HOPPER, {name: x if name == "sink" else x[:1].expand_as(x) for name, x in inputs_for(3, 3).items()})


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_tokens(queries, keys):
    check(HOPPER, inputs_for(queries, keys))


@pytest.mark.parametrize("heads", [(2, 2), (2, 1)], ids=str)
@pytest.mark.parametrize("dims", WIDTHS, ids=str)
def test_nan_stays_in_its_sequence_or_outside_the_offsets(dims, heads):
    poisoned = [*range(100, 700), *range(944, 946)]
    inputs, kept = inputs_for(946, 946, dims, heads=heads), [*range(100), *range(828, 946)]
    offsets = HOPPER.ints([0, 100, 700, 828, 944])  # the kept ones' sums have at most two terms, in either order
    upstream = upstream_for(HOPPER, inputs)
    clean = results_and_gradients(attend(HOPPER, cu_seqlens_q=offsets), inputs, upstream)
    for tensor in (inputs["q"], inputs["k"], inputs["v"], upstream[0]):
        tensor[poisoned] = torch.nan
    dirty = results_and_gradients(attend(HOPPER, cu_seqlens_q=offsets), inputs, upstream)
    for name in clean.keys() - {"gradient of sink"}:
        assert torch.equal(clean[name][kept], dirty[name][kept]), name


def test_a_shape_it_does_not_take_says_so():
    with pytest.raises(ValueError, match=r"multiples of 8, got torch\.bfloat16 with 36 and 32"):
        attend(HOPPER)(**inputs_for(3, 3, (36, 32)))
