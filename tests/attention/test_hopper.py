"""The Hopper kernels, at the head dims and lengths that reach their pipelines and tile edges."""

import pytest
import torch

from tests.attention.cases import attend, check, operands, upstream_for
from tests.attention.test_results import MASKS
from tests.support.compare import results_and_gradients
from tests.support.sites import Site

pytestmark = pytest.mark.gpu
HOPPER = Site("hopper", "cuda")


def inputs_for(queries, keys, dim=128, dtype=torch.bfloat16, heads=6):
    return operands(HOPPER, queries, keys, heads, 2, dim, dtype=dtype)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("mask", [*MASKS, {"window": (700, 300)}], ids=str)
def test_packed_ragged_and_empty_sequences(dim, mask):
    offsets = {
        "cu_seqlens_q": HOPPER.ints([2, 2, 3, 1400, 1500, 2100, 2356, 2997]),
        "cu_seqlens_k": HOPPER.ints([1, 9, 400, 1900, 1900, 2051, 2307, 2958]),
    }
    check(HOPPER, inputs_for(3000, 2961, dim), **offsets, **mask)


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


def test_nan_stays_in_its_sequence_or_outside_the_offsets():
    poisoned = [*range(100, 700), *range(944, 946)]
    inputs, kept = inputs_for(946, 946), [*range(100), *range(828, 946)]
    offsets = HOPPER.ints([0, 100, 700, 828, 944])  # the kept sequences have one key tile, so one atomic add
    upstream = upstream_for(HOPPER, inputs)
    clean = results_and_gradients(attend(HOPPER, cu_seqlens_q=offsets), inputs, upstream)
    for tensor in (inputs["q"], inputs["k"], inputs["v"], upstream[0]):
        tensor[poisoned] = torch.nan
    dirty = results_and_gradients(attend(HOPPER, cu_seqlens_q=offsets), inputs, upstream)
    for name in clean.keys() - {"gradient of sink"}:
        assert torch.equal(clean[name][kept], dirty[name][kept]), name


def test_a_shape_it_does_not_take_says_so():
    with pytest.raises(ValueError, match=r"head dims of 64 or 128, got torch\.bfloat16 with 32 and 32"):
        attend(HOPPER)(**inputs_for(3, 3, 32))
