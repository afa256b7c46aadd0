"""A call that repeats is run from a tape, and nobody can tell."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import longspan
from longspan.core import replay, tape
from longspan.core.offsets import in_order
from tests.compile.offline import python_output
from tests.support.compare import assert_identical
from tests.support.memory import temporary_bytes
from tests.support.operators import every_kernel_call
from tests.support.sites import strided

OFTEN = 2 * replay.RECORD_AFTER + 3  # an op's calls are counted once the public function has its tape


def repeat(function, *args, **kwargs):
    for _ in range(OFTEN):
        result = function(*args, **kwargs)
    return result


@pytest.fixture
def counted(monkeypatch):
    """Makes a replayed function that takes CPU tensors, and counts the runs of its Python."""
    monkeypatch.setattr(replay, "on_host", lambda tensor: False)

    def make(function):
        def body(*args, **kwargs):
            call.runs += 1
            return function(*args, **kwargs)

        call = replay.replayed(body)
        call.runs = 0
        return call

    return make


def test_a_tape_runs_on_new_tensors_though_it_was_recorded_with_one_given_twice(counted):
    call = counted(lambda a, *, b, n: (a[:n].mul(2).add_(other=b[:n]), torch.cat([a.contiguous(), b])))
    a, b = torch.randn(2, 8)
    repeat(call, a, b=a, n=3)
    assert_identical(call(b, b=a, n=3), (2 * b[:3] + a[:3], torch.cat([b, a])))
    assert call.runs == replay.RECORD_AFTER + 1


def test_gradients_flow_through_recorded_and_replayed_calls(counted):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + b, a - b

        @staticmethod
        def backward(ctx, by_sum, by_difference):
            return by_sum + by_difference, by_sum - by_difference

    both = tape.one_step(Both.apply)
    call = counted(lambda a, b: both(a[None], 3 * b)[1] + a.detach().max(0).values)
    for _ in range(OFTEN):
        a, b, upstream = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True), torch.randn(1, 4)
        result = call(a, b)
        assert_identical(result.detach(), (a[None] - 3 * b + a.max()).detach())
        assert_identical(torch.autograd.grad(result, (a, b), upstream), (upstream[0], -3 * upstream[0]))
    assert call.runs < OFTEN


X = torch.randn(4, 4)
OTHERS = {
    "shape": (X[:3], 1),
    "strides": (X.T, 1),
    "dtype": (X.double(), 1),
    "alignment": (torch.randn(17)[1:].view(4, 4), 1),
    "negated": (torch._neg_view(X), 1),
    "requires_grad": (X.clone().requires_grad_(), 1),
    "sparse": (X.to_sparse(), 1),
    "value": (X, 2),
    "True": (X, True),
    "1.0": (X, 1.0),
    "tuple": (X, (1,)),
}


@pytest.mark.parametrize("other", OTHERS)
def test_a_call_that_differs_in_anything_takes_the_long_way(counted, other):
    call = counted(lambda x, option: x.clone())
    repeat(call, X, 1)
    runs = call.runs
    call(X.clone(), 1)
    assert call.runs == runs
    call(*OTHERS[other])
    assert call.runs == runs + 1


@pytest.mark.parametrize("mode", ["no_grad", "deterministic", "autocast", "forward_ad", "tracing", "suspended"])
def test_another_mode_takes_the_long_way(counted, mode):
    call = counted(lambda x: x + 1)
    repeat(call, X)
    runs = call.runs
    if mode == "tracing":
        make_fx(call)(X)
    elif context := {"no_grad": torch.no_grad, "forward_ad": forward_ad.dual_level, "suspended": replay.suspended}.get(
        mode
    ):
        with context():
            call(X)
    else:
        switch = torch.use_deterministic_algorithms if mode == "deterministic" else torch.set_autocast_enabled
        switch(True)
        try:
            call(X)
        finally:
            switch(False)
    assert call.runs == runs + 1


UNFIT = {
    "reads a value": lambda x: x + x[0, 0].item(),
    "reads a list": lambda x: x + x.tolist()[0][0],
    "branches on a value": lambda x: x + 1 if x[0, 0] > 0 else x - 1,
    "asks for the offset": lambda x: x + x.storage_offset(),
    "uses a tensor of its own": lambda x: x + X,
    "returns its input": lambda x: x.contiguous(),
    "is long": lambda x: sum([x] * tape.MOST_LINES),
    "runs a reference": lambda x: longspan.swiglu(x, backend="reference"),
}


@pytest.mark.parametrize("name", UNFIT)
def test_what_a_tape_cannot_hold_is_never_replayed(counted, name):
    call, other = counted(UNFIT[name]), torch.randn(4, 4)
    repeat(call, -other)
    assert_identical(call(other), UNFIT[name](other))
    assert call.runs == OFTEN + 1


def test_a_tape_frees_what_it_no_longer_needs(counted):
    def chain(x):
        for _ in range(6):
            x = x + 1
        return x

    call, x = counted(chain), torch.zeros(2**16)
    repeat(call, x)
    assert temporary_bytes(lambda: call(x), "cpu") <= temporary_bytes(lambda: chain(x), "cpu") < 2 * x.nbytes
    assert call.runs < OFTEN


def launch_on_addresses(launcher, *tensors):
    launcher(None, *(x.data_ptr() for x in tensors))
    tape.note_launch(lambda device, run, *inputs: run(None, *inputs), launcher, (), tensors)


@pytest.mark.parametrize("frees", [False, True])
def test_buffers_that_only_kernels_read_share_an_allocation_unless_that_takes_more_memory(counted, monkeypatch, frees):
    monkeypatch.delattr(torch.Tensor, "new_empty")  # the poisoning reads them too
    addresses = []

    def work(x):
        if frees:
            launch_on_addresses(lambda *_: None, x.new_empty(5000))
        first, second = x.new_empty(1001), x.new_empty(3, 1000, dtype=torch.int64)
        launch_on_addresses(lambda _, *given: addresses.append(given), first, second, second[1:, 2], x[1])
        return x.new_empty(1)

    call = counted(work)
    repeat(call, X)
    peak = temporary_bytes(lambda: call(X), "cpu")
    first, second, view, row = addresses[-1]
    assert (view - second, row, first % 16, second % 16) == (8016, X[1].data_ptr(), 0, 0)
    assert first + 4004 <= second or second + 24000 <= first
    assert peak < 28004 + (1 if frees else 512) and (frees or first - second == 24064)
    assert call.runs < OFTEN


def test_a_step_that_reads_values_is_run_each_time(counted):
    call = counted(lambda x, offsets: x[0, :3] + in_order(offsets, 5, "offsets", x.device))
    repeat(call, X, torch.tensor([0, 3, 5]))
    assert_identical(call(X, torch.tensor([1, 1, 4])), X[0, :3] + torch.tensor([1, 1, 4]))
    with pytest.raises(ValueError, match=r"offsets\[2\] = 2 is decreasing"):
        call(X, torch.tensor([0, 3, 2]))
    assert call.runs < OFTEN


def test_a_launch_inside_a_step_is_not_recorded_as_well(counted):
    launched = []
    step = tape.one_step(lambda x: launch_on_addresses(lambda *_: launched.append(1), x) or x + 1)
    call = counted(step)
    repeat(call, X)
    assert call.runs < len(launched) == OFTEN


def test_layers_that_repeat_each_new_length_record_it_at_once(counted):
    call = counted(lambda x: x + 1)
    for length in range(1, 11):
        for _ in range(8):
            call(torch.zeros(length))
    assert call.runs == replay.RECORD_AFTER + 10


def test_new_lengths_take_bounded_memory(counted, monkeypatch):
    monkeypatch.setattr(replay, "MOST_SIGNATURES", 5)
    call = counted(lambda x: x + 1)
    for length in range(1, 30):
        call(torch.zeros(length))
        assert 0 < len(replay._calls) <= 5


@pytest.mark.gpu
def test_offsets_on_the_cpu_are_read_every_time():
    q = torch.randn(9, 2, 64, device="cuda")
    attend, offsets = functools.partial(longspan.attention, q, q, q), torch.tensor([0, 3, 9])
    expected = attend(cu_seqlens_q=offsets)
    repeat(attend, cu_seqlens_q=torch.tensor([1, 7, 8]))
    assert any(signature[0] is longspan.attention.__wrapped__ for signature in replay._tapes)
    assert_identical(attend(cu_seqlens_q=offsets), expected)
    with pytest.raises(ValueError, match="is decreasing"):
        attend(cu_seqlens_q=offsets.flip(0))


@pytest.mark.slow
def test_every_way_to_launch_hands_the_driver_the_same():
    assert python_output("-m", "tests.compile.launching") == ""


@every_kernel_call
@pytest.mark.parametrize("layout", [torch.clone, strided])
def test_replayed_results_and_gradients(call, layout, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "new_empty")  # the poisoning would keep buffers out of the pool

    def inputs(seed):
        return {name: layout(x) if x.is_floating_point() else x for name, x in call.inputs(seed=seed).items()}

    first, second = inputs(0), inputs(1)
    expected = call.everything(second)
    replay.forget()
    repeat(call.everything, first)
    repeat(call.run, **first)
    assert replay._tapes
    call.assert_repeats(call.everything(second), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call.run(**second)
    graph.replay()
    for results in (call.run(**second), captured):
        assert_identical(tuple(results), tuple(expected[f"result {i}"] for i in range(len(results))))


@pytest.mark.gpu
def test_which_kernel_answers_for_a_call_that_has_a_tape():
    x = torch.randn(4, 8, device="cuda")
    repeat(longspan.swiglu, x)
    assert longspan.which_kernel(longspan.swiglu, x).forward.backend == "triton"
