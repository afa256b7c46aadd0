"""A float32 product in bfloat16 parts, on its own. The interpreter runs attention without it."""

import pytest
import torch
import triton
import triton.language as tl

from longspan.device.launch import launch
from longspan.device.products import product_in_parts
from tests.support.compare import assert_identical
from tests.support.sites import on

LIMITS = torch.finfo(torch.float32)


@triton.jit
def _multiply(out, left, right):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + places, product_in_parts(tl.load(left + places), tl.load(right + places)))


def multiply(left, right):
    out = torch.empty_like(left)
    launch(_multiply, 1, left.device, out, left, right)
    return out


@on("triton")
@pytest.mark.parametrize("sizes", [(1, 1), (1e36, 1e-30), (1e-30, 1e-3), (1e18, 1e18)], ids=str)
def test_the_error_is_a_few_roundings_of_the_terms(site, sizes):
    left, right = (site.randn(64, 64) * size for size in sizes)
    error = (multiply(left, right) - left.double() @ right.double()).abs()
    assert (error <= 2**-22 * (left.double().abs() @ right.double().abs())).all()


@on("triton")
def test_an_identity_passes_every_bit_of_large_and_small_floats(site):
    least = -120 if site.device == "cuda" else -100  # the interpreter's casts drop subnormals
    x = (1 + torch.rand(64, 64, device=site.device)) * 2.0 ** torch.randint(least, 127, (64, 64), device=site.device)
    x[0, 0], x[1, 1] = LIMITS.max, LIMITS.min
    identity = torch.eye(64, device=site.device)
    assert_identical(multiply(x, identity), x)
    assert_identical(multiply(identity, x), x)


@on("triton")
def test_infinities_and_nan_are_those_of_a_plain_product(site):
    left, right = site.randn(64, 64), site.randn(64, 64)
    left[0, 0], left[1, 1], left[2, 2], right[3, 3], right[0, 4] = torch.inf, -torch.inf, torch.nan, torch.inf, 0
    left.view(torch.int32)[5, 5] = 0x7F800001  # a NaN whose leading bits are an infinity's
    left[6, 6], right[6, 6] = 1.2345e30, 1.2345e30
    actual, exact = multiply(left, right), (left.double()[:, :, None] * right.double()).sum(1).float()
    assert_identical(actual.isfinite(), exact.isfinite())
    torch.testing.assert_close(actual[~exact.isfinite()], exact[~exact.isfinite()], equal_nan=True)
