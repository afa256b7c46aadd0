"""Measuring the peak memory of a call."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def peak_bytes(call: Callable[[], Result], device: torch.device) -> tuple[Result, int]:
    """The call's result, and the most memory that it held at once, that result included."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_stats(device)["requested_bytes.all.current"]
        result = call()
        return result, torch.accelerator.memory_stats(device)["requested_bytes.all.peak"] - before

    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        result = call()
    assert profiler.kineto_results is not None
    changes = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        live += change.nbytes()
        peak = max(peak, live)
    return result, peak
