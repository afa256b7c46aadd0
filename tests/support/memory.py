"""Peak memory of a call, beyond what it returns."""

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves


def _cpu_peak(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return result, peak


def _gpu_peak(call):
    call()  # libraries take their own workspaces on first use
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = call()
    return result, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def temporary_bytes(call, device):
    result, peak = _cpu_peak(call) if device == "cpu" else _gpu_peak(call)
    return peak - sum(tensor.nbytes for tensor in tree_leaves(result))
