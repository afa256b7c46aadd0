"""Clamped SwiGLU against its formula."""

from functools import partial

import pytest
import torch

import longspan
from tests.support.compare import assert_matches_oracle
from tests.support.sites import every_dtype, everywhere, far_apart, on, strided
from tests.swiglu.oracle import formula

SEVEN = {"alpha": 1.702, "limit": 7.0, "up_bias": 1.0, "interleaved": True}


def check(site, x, **options):
    upstream = [strided(site.randn(*x.shape[:-1], x.shape[-1] // 2, dtype=x.dtype))]
    function = partial(longspan.swiglu, backend=site.backend, **options)
    return assert_matches_oracle(function, partial(formula, **options), {"x": x}, upstream)


@everywhere
@every_dtype
@pytest.mark.parametrize("options", [{}, SEVEN, {"limit": 10.0}], ids=["plain", "seven", "halves"])
def test_dtypes_and_options(site, dtype, options):
    check(site, site.randn(2, 7, 2 * 1280, dtype=dtype) * 6, **options)


@everywhere
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("shape", [(2,), (700, 6), (3, 2 * 10_920), (0, 8), (4, 0)], ids=str)
def test_any_width(site, interleaved, shape):
    check(site, site.randn(*shape, dtype=torch.float16) * 6, limit=7.0, interleaved=interleaved)


@everywhere
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", [strided, far_apart, lambda x: x[:1].expand(3, -1), lambda x: x[:, 2:]])
def test_any_strides(site, interleaved, layout):
    check(site, layout(site.randn(3, 48, dtype=torch.float16)), interleaved=interleaved)


@everywhere
def test_values_and_gradients_at_the_limit(site):
    values = torch.tensor([7.0, -7.0, 20.0, -20.0, torch.nan], device=site.device)
    x = torch.cartesian_prod(values, values).requires_grad_()
    out = longspan.swiglu7(x, backend=site.backend)
    gate, up = x.detach().unbind(1)
    capped = gate.clamp(max=7)
    expected = capped * torch.sigmoid(1.702 * capped) * (up.clamp(-7, 7) + 1)
    torch.testing.assert_close(out[:, 0], expected, rtol=1e-5, atol=0, equal_nan=True)

    (grad,) = torch.autograd.grad(out, x, torch.ones_like(out))
    assert torch.equal(grad[:, 0] == 0, gate > 7)
    assert torch.equal(grad[:, 1] == 0, up.abs() > 7)


def test_the_gradient_at_the_limit_passes_where_the_input_does_not_show_that_it_is_differentiated():
    x = torch.tensor([[7.0, 7.0, 1.0, -7.0]])
    expected = torch.autograd.functional.jacobian(longspan.swiglu7, x)
    assert expected.count_nonzero() == 4
    exported = torch.export.export(longspan.nn.SwiGLU7(), (x,)).module()
    torch.testing.assert_close(torch.autograd.functional.jacobian(exported, x), expected)
    torch.testing.assert_close(torch.func.jacfwd(longspan.swiglu7)(x), expected)


@everywhere
def test_out_dtype_gets_the_float32_result(site):
    x = site.randn(5, 64, dtype=torch.bfloat16) * 6
    out = longspan.swiglu7(x, 1.702, 7.0, torch.float32, backend=site.backend)
    torch.testing.assert_close(out, formula(x.float(), **SEVEN))


@on("reference")
def test_float64(site):
    check(site, site.randn(5, 64, dtype=torch.float64) * 6, **SEVEN)


def test_modules():
    x = torch.randn(5, 64) * 6
    torch.testing.assert_close(longspan.nn.SwiGLU7()(x), formula(x, **SEVEN))
    torch.testing.assert_close(longspan.nn.SwiGLU(limit=2)(x), formula(x, limit=2))
    assert not longspan.nn.SwiGLU7().state_dict()
    with pytest.raises(ValueError, match="limit must be positive"):
        longspan.nn.SwiGLU7(limit=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compile_sees_the_plain_expression(device):
    graphs = []
    compiled = torch.compile(longspan.swiglu7, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.randn(4, 8, device=device))
    assert "sigmoid" in graphs[0].code and "longspan" not in graphs[0].code
