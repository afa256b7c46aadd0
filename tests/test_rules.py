"""The rules that every operator keeps, on every backend."""

import warnings

import pytest
import torch
import triton

from longspan.core import backends
from longspan.core.operator import Operator
from tests.support.operators import assert_identical, every_operator
from tests.support.sites import Site, everywhere, on

GPU = Site("triton", "cuda")


@every_operator
@everywhere
def test_results_and_gradients_repeat_bitwise(example, site):
    inputs = example.inputs(site, 70, torch.float16)
    assert_identical(example.everything(site.backend, inputs), example.everything(site.backend, inputs))


@every_operator
@everywhere
def test_autocast_and_tf32_settings_do_not_lower_precision(example, site):
    inputs = example.inputs(site, 40, torch.float32)
    expected = example.everything(site.backend, inputs)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(site.device, torch.bfloat16):
            actual = example.everything(site.backend, inputs)
    finally:
        torch.set_float32_matmul_precision("highest")
    with torch.autocast(site.device, torch.bfloat16):
        assert_identical(example.everything(site.backend, inputs), expected)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@every_operator
@everywhere
def test_one_dynamic_graph_serves_every_length(example, site):
    torch.compiler.reset()
    compiler = "inductor" if site == GPU else "aot_eager"
    compiled = torch.compile(example.run, fullgraph=True, dynamic=True, backend=compiler)
    for tokens, stance in ((21, "default"), (70, "fail_on_recompile")):
        inputs = example.inputs(site, tokens, torch.float16)
        with torch.compiler.set_stance(stance):
            actual = example.everything(site.backend, inputs, compiled)
        assert_identical(actual, example.everything(site.backend, inputs))


@every_operator
@on("triton")
def test_opcheck(example, site, monkeypatch):
    calls, call = {}, Operator.__call__
    with monkeypatch.context() as patch:
        patch.setattr(Operator, "__call__", lambda self, *args: calls.update({self: args}) or call(self, *args))
        example.everything(site.backend, example.inputs(site, 9, torch.float16))
    monkeypatch.undo()  # opcheck traces with real tensors, and would record the poisoning
    assert calls
    for operator, args in calls.items():
        needs_grad = operator.with_autograd is not None
        args = [x.detach().requires_grad_(needs_grad and x.requires_grad) if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(operator.op, args)


@every_operator
def test_a_named_backend_never_falls_back(example, monkeypatch):
    cpu = Site(None, "cpu")
    with pytest.raises(ValueError, match="backend='triton': kernels do not take float64"):
        example.run("triton", **example.inputs(cpu, 9, torch.float64))
    with pytest.raises(ValueError, match="cannot run on backend='hopper'"):
        example.run("hopper", **example.inputs(cpu, 9, torch.float16))
    with pytest.raises(ValueError, match=r"backend must be one of .* got 'cuda'"):
        example.run("cuda", **example.inputs(cpu, 9, torch.float16))


@every_operator
@pytest.mark.gpu
def test_falling_back_on_a_gpu_warns_once(example):
    inputs = example.inputs(GPU, 9, torch.float64)
    backends._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        example.everything(None, inputs)
        example.everything(None, inputs)
    assert sum("reference: kernels do not take float64" in str(warning.message) for warning in caught) == 1


@every_operator
@pytest.mark.gpu
def test_graph_capture_and_replay_with_new_values(example):
    inputs, fresh = (example.inputs(GPU, 70, torch.float16) for _ in range(2))
    expected = example.everything(None, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = example.everything(None, inputs)
    for name in inputs:
        inputs[name].copy_(fresh[name])
    graph.replay()
    assert_identical(captured, expected)


@every_operator
@pytest.mark.gpu
def test_a_side_stream_orders_the_work_and_the_host_never_waits(example):
    inputs, fresh = (example.inputs(GPU, 70, torch.float16) for _ in range(2))
    expected = example.everything(None, fresh)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a launch on another stream would overtake the copies
            for name in inputs:
                inputs[name].copy_(fresh[name])
            actual = example.everything(None, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_identical(actual, expected)


@every_operator
@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one(example):
    inputs = example.inputs(GPU, 70, torch.float16)
    actual = example.everything(None, {name: x.to("cuda:1") for name, x in inputs.items()})
    assert_identical({name: x.to("cuda:0") for name, x in actual.items()}, example.everything(None, inputs))


@every_operator
@pytest.mark.gpu
def test_200_lengths_compile_nothing_new(example, monkeypatch):
    for tokens in (1, 16, 17, 80, 81, 2000):
        example.everything(None, example.inputs(GPU, tokens, torch.float16))
    compilations = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compilations.append(call["repr"]))
    for tokens in range(1, 1400, 7):
        example.everything(None, example.inputs(GPU, tokens, torch.float16))
    assert not compilations
