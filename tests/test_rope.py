"""The patched models' RoPE, as a kernel and in PyTorch."""

import pytest
import torch

from longspan.ops.rope import api, triton_kernel
from tests.support.compare import assert_accurate
from tests.support.sites import every_dtype, on, strided


def rotated(x, cos, sin):
    pairs = torch.complex(x[..., ::2].double(), x[..., 1::2].double()) * torch.complex(cos.double(), sin.double())
    return torch.cat([pairs.real, pairs.imag], -1)


@on("reference", "triton")
@every_dtype
@pytest.mark.parametrize(("rows", "heads", "pairs", "arrange"), [(1, 70, 32, torch.clone), (2, 3, 5, strided)])
def test_it_rotates_into_a_slice_and_back(site, dtype, rows, heads, pairs, arrange):
    rotate = triton_kernel.rotate if site.backend == "triton" else api.rope_into
    x, angles = arrange(site.randn(2, 3, heads, 2 * pairs, dtype=dtype)), site.randn(rows, 3, 1, pairs)
    cos, sin, room = arrange(angles.cos()), angles.sin(), x.new_zeros(2, 3, heads, 2 * pairs + 32)
    out, again, exact = room[..., 16:-16], torch.zeros_like(x), rotated(x, cos, sin)
    rotate(out, x, cos, sin, False)
    assert_accurate(out, exact, exact.to(dtype), "forward", dtype)
    assert not room[..., :16].any() and not room[..., -16:].any()
    rotate(again, out, cos, sin, True)
    assert_accurate(again, x.double(), x, "backwards", dtype)
