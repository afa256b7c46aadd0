"""Random cases of SwiGLU and fp8 quantisation."""

from functools import partial

import torch

import longspan
from tests.fuzz.draws import Kind
from tests.select.oracle import scaled_for_fp8
from tests.support.compare import assert_identical, assert_matches_oracle
from tests.swiglu.oracle import formula


def _swiglu_traits(draws, dealt):
    return {
        "width": draws.one_of(8, 16, 40, 1280, 2736) if dealt.layout != "contiguous" else draws.one_of(7, 90, 1365),
        "interleaved": draws.chance(),
        "out_dtype": draws.one_of(None, None, torch.float32),
    }


def _swiglu(case, traits):
    rows = case.one_of((), (case.size(case.most(300, 5), 0),), (case.size(case.most(300, 5)),), (2, case.size(5)))
    x = case.randn(*rows, 2 * traits.width, dtype=traits.dtype, gain=case.one_of(1, 6), step=case.one_of(None, 0.5))
    options = {
        "alpha": case.one_of(1.0, 1.702, case.uniform(-2, 2)),
        "limit": case.one_of(None, 7.0, 2.5),
        "up_bias": case.one_of(0.0, 1.0, -0.25),
        "interleaved": traits.interleaved,
    }
    function = case.bind(longspan.swiglu, **options, out_dtype=traits.out_dtype)
    upstream = [case.laid_out(case.upstream(*rows, traits.width, dtype=traits.dtype))]
    if case.model:
        case.model.widen_channels(x, factor=4)
    assert_matches_oracle(function, partial(formula, **options), {"x": case.laid_out(x)}, upstream, gain=case.gain)


def _quantize_traits(draws, dealt):
    rotate = dealt.turn == 0
    return {"rotate": rotate, "dim": draws.one_of(8, 64, 128, 256) if rotate else draws.one_of(5, 48, 200)}


def _quantize(case, traits):
    rows = case.size(case.most(300, 9), 0), case.randint(1, 5)
    # Multiples of a power of two, so that the rotation's sums are exact in any order.
    step = 2.0 ** case.randint(-12, 4)
    x = case.randn(*rows[: case.randint(1, 2)], traits.dim, dtype=traits.dtype, gain=8 * step, step=step)
    if case.model:
        case.model.widen_channels(x)
    values, scales = case.bind(longspan.quantize_fp8, rotate=traits.rotate)(x=case.laid_out(x))
    scaled, expected_scales = scaled_for_fp8(x, traits.rotate)
    assert_identical(scales, expected_scales)
    rounded = scaled.to(values.dtype).float()
    # The interpreter misrounds fp8, so there only the values that need no rounding count.
    counted = rounded == scaled if case.site == ("triton", "cpu") else ...
    assert_identical(values.float()[counted], rounded[counted])


KINDS = [
    Kind("swiglu", 5, ("triton", None), _swiglu_traits, _swiglu),
    Kind("quantize_fp8", 4, ("triton", None), _quantize_traits, _quantize),
]
