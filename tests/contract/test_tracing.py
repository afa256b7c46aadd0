"""Calls trace whole, and a new length compiles nothing new."""

import torch
import triton

from longspan.core.operator import Op
from tests.support.operators import CLASSES, compiled, every_call, every_kernel_call


@every_call(where=lambda call: compiled(call) or call.example.name == "swiglu", brief_on=())
def test_one_dynamic_graph_serves_every_length(call):
    """In the interpreter the graph would be the reference's, one opaque op, for all but SwiGLU."""
    torch.compiler.reset()
    compiler = "inductor" if call.site == ("triton", "cuda") else "aot_eager"
    traced = torch.compile(call.example.run, fullgraph=True, dynamic=True, backend=compiler)
    # No length here equals another axis, or the compiler would assume that the two stay equal.
    for tokens, stance in ((31, "default"), (43, "fail_on_recompile")):
        inputs = call.inputs(tokens)
        with torch.compiler.set_stance(stance):
            actual = call.everything(inputs, lambda **inputs: traced(call.site.backend, **inputs))
        call.assert_repeats(actual, call.everything(inputs))


@every_call("triton")
def test_opcheck(call, monkeypatch):
    calls, dispatch = {}, Op.__call__
    with monkeypatch.context() as patch:
        patch.setattr(Op, "__call__", lambda self, *args: calls.update({self: args}) or dispatch(self, *args))
        call.everything(call.inputs(9) | ({"deterministic": True} if call.example.deterministic else {}))
    monkeypatch.undo()  # opcheck traces with real tensors, and would record the poisoning
    assert calls
    allclose = torch.allclose  # opcheck looks for writes with it, and it has no fp8
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    for operator, args in calls.items():
        needs_grad = operator.with_autograd is not None
        args = [x.detach().requires_grad_(needs_grad and x.requires_grad) if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(operator.op, args)


@every_kernel_call
def test_200_lengths_compile_nothing_new(call, monkeypatch):
    for tokens in CLASSES + call.example.classes:
        call.everything(call.inputs(tokens))
    compilations = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compilations.append(call["repr"]))
    for tokens in range(1, 1400, 7):
        call.everything(call.inputs(tokens))
    assert not compilations
