"""`which_kernel` names what a call would run, and runs nothing."""

import threading

import pytest
import torch

import longspan
from longspan.device import obstacles
from tests.compile.offline import python_output
from tests.support.kernels import launches
from tests.support.operators import compiled, every_call, every_kernel_call

OPERATORS = (
    "attention",
    "range_attention",
    "select_topk",
    "sparse_mla",
    "sparse_attention",
    "indexer_loss",
    "quantize_fp8",
    "swiglu7",
)
ON_HOPPER = """
import torch, longspan
from tests.compile.offline import pretend

compiled = pretend("sm_90")
new = lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta")

def show(operator, *args, **options):
    print(*(choice.kernel for choice in longspan.which_kernel(operator, *args, **options) if choice))

q, wide, ids = new(1024, 4, 64), new(1024, 4, 100), new(1024, 1, 2048).int()
show(longspan.attention, q, q, q)
show(longspan.attention, q, q, q, backend="triton")
show(longspan.attention, wide, wide, wide)
show(longspan.attention, q, q, q, deterministic=True, backend="hopper")
show(longspan.attention, q[:1], q, q, backend="hopper")
show(longspan.attention, q, q, q, window=(127, 0))
show(longspan.attention, q, q, q, window=(127, 0), backend="hopper")
show(longspan.attention, *[new(8, 1, 320)] * 3)
for queries, backend in ((1024, None), (1, None), (16, None), (32, None), (1, "hopper")):
    operands = new(queries, 64, 576), new(9, 1, 576), ids[:queries]
    show(longspan.sparse_mla, *operands, scale=1.0, value_dim=512, backend=backend)
show(longspan.select_topk, q, q[:, 0], q[..., 0], ids[:, 0, 0], ids[:, 0, 0], 8)
for queries, softcap in ((q, None), (q[:1], None), (q, 9.0)):
    show(longspan.attention, queries, q, q, softcap=softcap, batch_invariant=True)
show(longspan.sparse_mla, *operands, scale=1.0, value_dim=512, batch_invariant=True)
pages, batch, latents = new(9, 16, 4, 64), (ids[:, 0], ids[:, 0, 0]), new(9, 16, 656).byte()
on_cpu = [torch.zeros_like(x, device="cpu") for x in batch]
show(longspan.paged.attention, q, pages, pages, *batch, backend="hopper")
show(longspan.paged.attention, q, pages, pages, *on_cpu, batch_invariant=True)
show(longspan.paged.select_topk, q, pages[:, :, 0], q[..., 0], *batch, 8)
for cache, value_dim in ((new(9, 16, 576), 512), (latents, 512), (latents, 576)):
    show(longspan.paged.sparse_mla, new(1024, 64, 576), cache, ids, scale=1.0, value_dim=value_dim)
show(longspan.paged.write_latents, latents, new(1024, 576), ids[:, 0, 0])
print(len(compiled), longspan.which_kernel(longspan.attention, wide, wide, wide).forward.passed_over["hopper_forward"])
"""


def choices_of(call, monkeypatch):
    """Of the operator that the example calls."""
    found = []
    for module, name in [(longspan, x) for x in OPERATORS] + [(longspan.paged, x) for x in longspan.paged.__all__]:
        operator = getattr(module, name)

        def asked_first(*args, operator=operator, **options):
            found.append(longspan.which_kernel(operator, *args, **options))
            return operator(*args, **options)

        monkeypatch.setattr(module, name, asked_first)
    call.everything(call.inputs())
    return found[0]


def test_the_choices_on_an_h100():
    assert python_output("-c", ON_HOPPER).splitlines() == [
        "hopper_forward hopper_backward",
        "triton_forward triton_backward",
        "triton_forward triton_backward",
        "hopper_forward hopper_backward",
        "triton_decode hopper_backward",
        "triton_forward triton_backward",
        "hopper_forward hopper_backward",
        "reference reference",
        "hopper_forward hopper_backward",
        "triton_forward hopper_backward",
        "hopper_forward hopper_backward",
        "hopper_forward hopper_backward",
        "hopper_forward hopper_backward",
        "hopper_choose",
        "hopper_forward hopper_backward",
        "triton_invariant hopper_backward",
        "triton_invariant hopper_backward",
        "hopper_forward hopper_backward",
        "triton_decode",
        "triton_invariant",
        "hopper_choose",
        "hopper_forward",
        "hopper_forward",
        "reference",
        "triton_write",
        "0 it takes 16-bit inputs whose head dims are multiples of 8, got torch.bfloat16 with 100 and 100",
    ]


@every_call(where=compiled)
def test_every_operator_answers(call, monkeypatch):
    forward, backward = choices_of(call, monkeypatch)
    portable_only = call.example.name in ("decoding", "invariant_attention") and call.site.backend == "hopper"
    assert forward.backend == ("triton" if portable_only else call.site.backend)
    assert (backward is not None) == bool(call.example.trained)


@every_kernel_call
def test_the_named_kernels_are_launched(call, monkeypatch):
    with launches() as launched:
        choices = choices_of(call, monkeypatch)
    assert {choice.kernel for choice in choices if choice} <= {name.split(".")[-2] for name in launched}


def test_a_call_that_would_raise_does_and_later_calls_run():
    x = torch.ones(2, 4)
    with pytest.raises(ValueError, match="even last size"):
        longspan.which_kernel(longspan.swiglu, x[:, :3])
    with pytest.raises(ValueError, match="backend='triton': kernels do not take float64"):
        longspan.which_kernel(longspan.swiglu, x.double(), backend="triton")
    with pytest.raises(TypeError, match="operator must be one of longspan's attention, "):
        longspan.which_kernel(longspan.nn.SwiGLU(), x)
    assert longspan.swiglu(x).shape == (2, 2)


def test_asking_about_a_write_writes_nothing():
    cache = torch.zeros(1, 16, 4)
    choices = longspan.which_kernel(longspan.paged.write_latents, cache, torch.ones(1, 4), torch.tensor([3]))
    assert choices.forward.kernel == "reference" and not cache.any()


def test_a_fall_back_is_explained_without_a_warning(monkeypatch, recwarn):
    monkeypatch.setattr(obstacles, "_kernel_obstacle", lambda *_: "no driver")
    choice = longspan.which_kernel(longspan.swiglu, torch.empty(2, 4, device="meta")).forward
    assert choice == ("reference", "reference", {"triton_kernel": "no driver"})
    assert not recwarn


def test_another_thread_calls_while_one_asks():
    results = []

    class Scale(float):
        def __float__(self):  # read while the question is being answered
            thread = threading.Thread(target=lambda: results.append(longspan.swiglu(torch.ones(2, 4))))
            thread.start()
            thread.join()
            return 1.0

    longspan.which_kernel(longspan.swiglu, torch.ones(2, 4), alpha=Scale(1))
    assert [x.shape for x in results] == [(2, 2)]
