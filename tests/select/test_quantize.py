"""fp8 quantisation, and the selector on its results."""

import pytest
import torch

import longspan
from tests.select.cases import operands
from tests.select.oracle import scaled_for_fp8
from tests.support.sites import Site, everywhere, strided


@everywhere
@pytest.mark.parametrize(("shape", "rotate"), [((70, 3, 128), True), ((9, 8), True), ((9, 48), False), ((0, 16), True)])
def test_values_are_the_rounded_rotation_over_the_least_power_of_two(site, shape, rotate):
    x = strided(
        torch.randint(-8, 9, shape, device=site.device).half() * 2.0 ** site.randn(*shape[:-1], 1).round().half()
    )
    x[:1] = 0
    values, scales = longspan.quantize_fp8(x, rotate=rotate, backend=site.backend)
    assert (values.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
    scaled, expected_scales = scaled_for_fp8(x, rotate)
    assert torch.equal(scales, expected_scales)
    if site != ("triton", "cpu"):  # the interpreter's fp8 rounding drops the carry into the exponent
        assert torch.equal(values.float(), scaled.to(values.dtype).float())
    representable = scaled.to(values.dtype).float() == scaled
    assert torch.equal(values.float()[representable], scaled[representable])


@everywhere
def test_a_non_finite_vector_gets_a_nan_scale_and_spoils_no_other(site):
    x = site.randn(4, 128, dtype=torch.float16)
    x[1, 5], x[2, 9] = torch.nan, torch.inf
    assert longspan.quantize_fp8(x, backend=site.backend)[1].isnan().tolist() == [False, True, True, False]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_selector_keeps_most_ids_in_fp8(device):
    site = Site(None, device)
    q, k, weights = operands(site, 70, 2000, 4, 128, torch.bfloat16)
    ranges = site.ints([0] * 70), site.ints([2000] * 70)
    (q8, q_scale), (k8, k_scale) = longspan.quantize_fp8(q), longspan.quantize_fp8(k)
    ids = longspan.select_topk(q, k, weights, *ranges, 256)
    ids8 = longspan.select_topk(q8, k8, weights * q_scale, *ranges, 256, k_scale=k_scale)
    assert 0.9 < (ids.mT == ids8).any(2).float().mean() < 1


def test_rotation_needs_a_power_of_two():
    with pytest.raises(ValueError, match="power of two to rotate it, got 48"):
        longspan.quantize_fp8(torch.ones(2, 48))
