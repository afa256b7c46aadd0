"""Calls repeat, whatever mode or thread they are made in."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.compare import assert_identical
from tests.support.operators import compiled, every_call, every_kernel_call, on_gpu, wavy


def results_of(call):
    return tuple(x for name, x in call.expected().items() if name.startswith("result"))


@every_call()
def test_gradients_repeat_bitwise_by_the_keyword_and_by_the_global_switch(call):
    inputs = call.inputs(2000 if on_gpu(call) else None)  # on a GPU, many programs then add to each sum
    keyword = {"deterministic": True} if call.example.deterministic else {}
    expected = call.everything(inputs | keyword)
    for _ in range(3 if on_gpu(call) else 0):
        assert_identical(call.everything(inputs | keyword), expected)
    torch.use_deterministic_algorithms(True)
    try:
        switched = [call.everything(inputs) for _ in range(3 if on_gpu(call) else 1)]
    finally:
        torch.use_deterministic_algorithms(False)
    for actual in switched:
        assert_identical(actual, expected)


@every_call()
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad], ids=["inference_mode", "no_grad"])
def test_without_gradients(call, mode):
    expected = results_of(call)
    with mode():
        inputs = call.inputs()
        actual = call.run(**inputs | call.leaves(inputs))
    assert not any(x.requires_grad for x in actual)
    assert_identical(tuple(actual), expected)


@every_call()
def test_autocast_changes_nothing(call):
    inputs, expected = call.inputs(), call.expected()
    with torch.autocast(call.site.device, torch.bfloat16):
        call.assert_repeats(call.everything(inputs), expected)


@every_call(where=lambda call: call.example.trained and compiled(call))
@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_passes_then_both_backwards(call, reentrant):
    def forward(seed):
        inputs = call.inputs(seed=seed)
        leaves = call.leaves(inputs)

        def run(*values):
            return call.run(**inputs | dict(zip(leaves, values, strict=True)))

        return leaves, checkpoint(run, *leaves.values(), use_reentrant=reentrant)

    for seed, (leaves, results) in enumerate([forward(0), forward(1)]):
        torch.autograd.backward(results, [wavy(x) for x in results])
        actual = {f"result {i}": x.detach() for i, x in enumerate(results)}
        call.assert_repeats(actual | {f"gradient of {name}": x.grad for name, x in leaves.items()}, call.expected(seed))


@every_kernel_call
def test_a_new_threads_first_gpu_work_is_a_call_or_its_backward(call):
    """With every allocation served from torch's cache, nothing else gives the thread a CUDA context."""
    inputs, expected = call.inputs(), call.expected()
    leaves = call.leaves(inputs)
    upstream = [wavy(x) for x in results_of(call)]
    call.everything(inputs)  # fills the cache

    def in_new_thread(function):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    def backward():
        with torch.autograd.set_multithreading_enabled(False):  # or autograd's own, older thread would run it
            return torch.autograd.grad(results, list(leaves.values()), upstream)

    results = in_new_thread(lambda: call.run(**inputs | leaves))
    actual = {f"result {i}": x.detach() for i, x in enumerate(results)}
    if leaves:
        actual |= {f"gradient of {name}": x for name, x in zip(leaves, in_new_thread(backward), strict=True)}
    call.assert_repeats(actual, expected)


@every_call(where=compiled, brief_on=())
def test_two_threads_at_once(call):
    inputs, expected = [call.inputs(seed=seed) for seed in (0, 1)], [call.expected(seed) for seed in (0, 1)]
    start = threading.Barrier(2, timeout=60)

    def work(own):
        with torch.cuda.stream(torch.cuda.Stream() if on_gpu(call) else None):
            start.wait()
            return [call.everything(own) for _ in range(10)]

    if on_gpu(call):
        torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(work, inputs))
    if on_gpu(call):
        torch.cuda.synchronize()
    for repeats, wanted in zip(outcomes, expected, strict=True):
        for actual in repeats:
            call.assert_repeats(actual, wanted)
