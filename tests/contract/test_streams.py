"""Kernels run on their tensors' device and the current stream, and never wait on the host."""

import pytest
import torch

from tests.support.operators import OFFSETS, TABLES, every_call, every_kernel_call, on_gpu, takes, wavy


def move_last_bounds(inputs):
    for name in inputs.keys() & (*OFFSETS, "ends", "key_lengths"):
        inputs[name][..., -1] -= 1
    return inputs


@every_kernel_call
def test_graph_capture_and_replay_with_new_values(call):
    inputs, fresh = call.inputs(), move_last_bounds(call.inputs(seed=1))
    expected = call.everything(fresh, upstream=lambda x: -2 * wavy(x))
    gain = torch.ones((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call.everything(inputs, upstream=lambda x: gain * wavy(x))
    graph.replay()  # counters and sums must start afresh in the next one
    gain.fill_(-2)
    for name in inputs:
        inputs[name].copy_(fresh[name])
    graph.replay()
    call.assert_repeats(captured, expected)


@every_call("triton", "hopper", where=lambda call: on_gpu(call) and takes(*OFFSETS)(call))
def test_a_graph_keeps_the_cpu_offsets_that_it_was_captured_with(call):
    inputs = {name: x.cpu() if name in OFFSETS + TABLES else x for name, x in call.inputs().items()}
    expected = call.everything(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call.everything(inputs)
    call.everything(move_last_bounds(inputs))  # must not reuse the graph's staging
    graph.replay()
    call.assert_repeats(captured, expected)


@every_kernel_call
def test_a_side_stream_orders_the_work_and_the_host_never_waits(call):
    inputs, fresh, expected = call.inputs(), call.inputs(seed=1), call.expected(1)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a launch on another stream would overtake the copies
            for name in inputs:
                inputs[name].copy_(fresh[name])
            actual = call.everything(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    call.assert_repeats(actual, expected)


@every_call("triton", where=lambda call: on_gpu(call) and takes(*TABLES)(call))
def test_a_batch_of_no_sequences_is_captured(call):
    inputs = call.inputs()
    inputs |= {name: inputs[name][:0] for name in TABLES} | {"cu_seqlens_q": inputs["cu_seqlens_q"][:1]}
    expected = call.everything(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call.everything(inputs)
    graph.replay()
    call.assert_repeats(captured, expected)


@every_call(where=on_gpu)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one(call):
    actual = call.everything({name: x.to("cuda:1") for name, x in call.inputs().items()})
    call.assert_repeats({name: x.to("cuda:0") for name, x in actual.items()}, call.expected())
