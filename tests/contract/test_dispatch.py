"""What torch's dispatcher would see to, had eager calls not bypassed it."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support.operators import assert_alike, compiled, every_call, on_gpu, wavy


def quick(call):
    """Every operator takes the same route, so three stand for all in the interpreter."""
    return compiled(call) or call.example.name in ("sparse_mla", "swiglu", "write_latents")


trained = every_call(where=lambda call: call.example.trained and quick(call), brief_on=())


def plain_expression(call):
    return call.example.name == "swiglu" and call.site.backend == "reference"


@trained
def test_selective_checkpointing_that_keeps_products(call):
    keep = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]
    )
    run = functools.partial(checkpoint, call.run, use_reentrant=False, context_fn=keep)
    call.assert_repeats(call.everything(call.inputs(), run), call.expected())


@trained
def test_a_second_derivative_raises_rather_than_vanish(call):
    inputs = call.inputs()
    leaves = call.leaves(inputs)
    results = call.run(**inputs | leaves)
    gradients = torch.autograd.grad(results, list(leaves.values()), [wavy(x) for x in results], create_graph=True)
    named = {f"gradient of {name}": x.detach() for name, x in zip(leaves, gradients, strict=True)}
    call.assert_repeats(named, {name: call.expected()[name] for name in named})
    if not plain_expression(call):
        with pytest.raises(RuntimeError, match=r"longspan.*_backward.* no autograd formula"):
            torch.autograd.grad(gradients[0].sum(), list(leaves.values()))


@trained
def test_a_tangent_is_right_or_refused(call):
    inputs = call.inputs(dtype=torch.float16 if call.site.backend != "reference" else torch.float64)
    name = call.example.trained[0]
    with forward_ad.dual_level():
        dual = inputs | {name: forward_ad.make_dual(inputs[name], wavy(inputs[name]))}
        if call.site.backend != "reference":
            with pytest.raises(NotImplementedError, match="forward-mode derivative only with backend='reference'"):
                call.run(**dual)
            return
        along = sum((forward_ad.unpack_dual(x).tangent * wavy(x)).nan_to_num().sum() for x in call.run(**dual))
    torch.testing.assert_close(along, (call.everything(inputs)[f"gradient of {name}"] * wavy(inputs[name])).sum())


@every_call("triton", "hopper", where=quick)
def test_a_later_tensor_whose_memory_does_not_hold_its_values(call):
    inputs = call.inputs()
    halves = [name for name, x in inputs.items() if x.dtype == torch.float16]
    name = halves[0 if call.example.writes else -1]  # the dispatcher refuses such a write to a negated view
    expected = {key: x for key, x in call.expected().items() if key.startswith("result")}
    negated = call.run(**inputs | {name: torch._neg_view(-inputs[name])})
    wrapped = [getattr(x, "a", x) for x in call.run(**inputs | {name: TwoTensor(inputs[name], inputs[name].clone())})]
    for results in (negated, wrapped):
        assert_alike(dict(zip(expected, results, strict=True)), expected)


@every_call("triton", where=lambda call: call.example.trained and quick(call))
def test_an_upstream_gradient_of_zeros_that_has_no_memory(call):
    def zeros(x):
        return torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)

    results = call.everything(call.inputs(), upstream=zeros)
    assert not any(x.any() for name, x in results.items() if name.startswith("gradient"))


@every_call("triton", where=quick)
def test_a_trace_of_real_tensors_holds_the_kernels(call):
    traced = make_fx(lambda inputs: call.run(**inputs))(call.inputs())
    actual = {f"result {i}": x for i, x in enumerate(traced(call.inputs(seed=1)))}
    call.assert_repeats(actual, {name: call.expected(1)[name] for name in actual})


@every_call(where=quick)
def test_the_default_device_changes_nothing(call):
    inputs, expected = call.inputs(), call.expected()
    if on_gpu(call):
        inputs |= call.on_the_cpu(inputs)
    with torch.device("cuda" if on_gpu(call) else "meta"):
        actual = call.everything(inputs)
    call.assert_repeats(actual, expected)


def shapes_of(results):
    return {name: (x.shape, x.dtype) for name, x in results.items()}


@every_call("reference", where=lambda call: not on_gpu(call))
def test_meta_tensors_with_offsets_on_the_cpu(call):
    inputs = call.inputs()
    meta = {name: x.to("meta") for name, x in inputs.items()}
    for each in (meta, meta | call.on_the_cpu(inputs)):
        assert shapes_of(call.everything(each)) == shapes_of(call.expected())


@every_call("reference", where=lambda call: not on_gpu(call) and not call.example.invariant)
def test_fake_tensors(call):
    inputs, expected = call.inputs(), shapes_of(call.expected())
    with FakeTensorMode() as mode:
        assert shapes_of(call.everything({name: mode.from_tensor(x) for name, x in inputs.items()})) == expected
