"""Which backend runs, and in what precision."""

import warnings

import pytest
import torch

from longspan.core import kernels
from tests.support.kernels import entry_kernels, launches
from tests.support.operators import BY_NAME, Call, assert_alike, every_call, every_example, every_kernel_call
from tests.support.sites import Site


def inputs_in(call, dtype, tokens=None):
    """A uint8 cache of index keys fixes the queries' dtype, so another cache stands in."""
    example = BY_NAME["paged_select_topk"] if call.example.name == "paged_select_topk_fp8" else call.example
    return call._replace(example=example).inputs(tokens, dtype)


@every_example
@pytest.mark.parametrize(
    ("backend", "dtype", "message"),
    [
        ("triton", torch.float64, "backend='triton': kernels do not take float64"),
        ("hopper", torch.float16, "cannot run on backend='hopper'"),
        ("cuda", torch.float16, r"backend must be one of .* got 'cuda'"),
    ],
)
def test_a_named_backend_never_falls_back(example, backend, dtype, message):
    call = Call(example, Site(backend, "cpu"))
    with pytest.raises(ValueError, match=message):
        call.run(**inputs_in(call, dtype))


@every_kernel_call
def test_only_the_hopper_backend_launches_gluon_kernels(call):
    with launches() as launched:
        call.everything(call.inputs())
    assert launched
    assert ("gluon" in {entry_kernels()[name] for name in launched}) == (call.site.backend == "hopper")


@every_example
@pytest.mark.gpu
def test_falling_back_on_a_gpu_warns_once(example):
    call = Call(example, Site(None, "cuda"))
    inputs = inputs_in(call, torch.float64, 9)
    kernels._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call.everything(inputs)
        call.everything(inputs)
    assert sum("reference: kernels do not take float64" in str(warning.message) for warning in caught) == 1


def widened(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


@every_call("reference", where=lambda call: call.example.name not in ("quantize_fp8", "paged_select_topk_fp8"))
def test_the_reference_returns_everything_in_float64(call):
    results = call.everything(widened(call.inputs()))
    quantised = call.example.writes and call.example.name.endswith("fp8")
    assert {x.dtype for x in results.values()} - {torch.int32} == {torch.uint8 if quantised else torch.float64}


@every_call("reference", "triton", brief_on=())
def test_float32_keeps_its_precision_under_autocast_and_tf32(call):
    inputs = call.inputs(20, torch.float32)
    if call.example.trained:
        expected = Call(call.example, Site("reference", call.site.device)).everything(widened(inputs))
    else:  # ids and fp8 values jump with the last bit
        expected = call.everything(inputs)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(call.site.device, torch.bfloat16):
            actual = call.everything(inputs)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_alike(actual, expected, torch.float32)
