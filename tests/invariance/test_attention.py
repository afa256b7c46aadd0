import functools

import pytest
import torch

import longspan
from tests.attention.oracle import dense_attention
from tests.invariance.batches import sized
from tests.invariance.checks import check_attention
from tests.support.compare import assert_accurate, assert_matches_oracle
from tests.support.sites import Site, everywhere, on

MASKS = {"causal": {"causal": True}, "sliding": {"window": (37, 0), "softcap": 3.0}}


@everywhere
@pytest.mark.parametrize("mask", MASKS)
def test_training_prefill_and_decoding_have_the_same_bits(site, mask):
    check_attention(site, sized(site, [60, 9], [900, 9, 300]), (2, 1), (24, 16), torch.float32, MASKS[mask])


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("heads", "dims"), [((64, 8), (64, 64)), ((24, 24), (128, 128)), ((12, 2), (192, 128)), ((16, 2), (256, 256))]
)
def test_the_same_bits_at_model_sizes(heads, dims, dtype, mask):
    check_attention(Site(None, "cuda"), [9000, 1, 700, 2048, 130], heads, dims, dtype, MASKS[mask])


@on("hopper")
@pytest.mark.parametrize("dims", [(40, 32), (72, 96)])
def test_the_hopper_kernel_and_the_portable_one_agree_at_odd_dims(site, dims):
    check_attention(site, [2900, 9, 300], (6, 2), dims, torch.bfloat16, {"causal": True, "scale": 0.9})


@on("triton")
@pytest.mark.parametrize("options", [{"scale": -0.2}, {"window": (3, 2)}, {"window": (0, -1)}], ids=str)
def test_results_and_gradients_are_right_under_any_mask(site, options):
    """With 8 heads a pass has 2 queries, so the first sequence has more than a whole round of sliding passes."""
    heads = 1 if "scale" in options else 8  # the interpreter's backward goes by heads
    inputs = {"q": site.randn(80, heads, 16), "k": site.randn(84, 1, 16), "v": site.randn(84, 1, 16)}
    options = options | {"cu_seqlens_q": site.ints([1, 73, 73, 79]), "cu_seqlens_k": site.ints([0, 76, 80, 83])}
    attend = functools.partial(longspan.attention, **options, batch_invariant=True, backend=site.backend)
    if "scale" in options:
        assert_matches_oracle(attend, lambda **x: dense_attention(**x, **options)[0], inputs, None)
    else:
        exact = dense_attention(**{name: x.double() for name, x in inputs.items()}, **options)[0]
        assert_accurate(attend(**inputs), exact, dense_attention(**inputs, **options)[0])
