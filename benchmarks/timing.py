"""Timing contenders in alternation, and the machine's ceilings."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.trial import Trial, randn
from longspan.core.memory import peak_bytes

SECONDS_PER_CONTENDER = 0.1  # as in triton.testing.do_bench; a slow one stops here, once it has LEAST_REPEATS
LEAST_REPEATS = 3
REST_SECONDS = 0.5  # before each trial, so that it does not inherit the power limit that the last one ran into


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.zeros(2**26, device="cuda")


def _enqueue(run: Callable[[], Any]) -> Callable[[], float]:
    """Queue one timed call without waiting for it. The result reads its milliseconds."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _larger_than_l2().sum()  # a read, so that no dirty line is written back inside the timed region
    torch.cuda._sleep(10**6)  # lets the host get half a millisecond ahead, as it does inside a model
    start.record()
    run()
    end.record()
    return lambda: end.synchronize() or start.elapsed_time(end)


def _wall_ms(run: Callable[[], Any], calls: int = 100) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / calls


def _captured(run: Callable[[], Any]) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def alternate(runs: dict[str, Callable[[], Any]], repeats: int, clock: str = "events") -> dict[str, list[float]]:
    """Milliseconds per call. Taking turns gives every contender the same clocks and temperature."""
    if clock == "graph":
        runs = {name: _captured(run) for name, run in runs.items()}
    if clock == "wall":
        rounds = [{name: _wall_ms(run) for name, run in runs.items()} for _ in range(repeats)]
        return {name: [times[name] for times in rounds] for name in runs}
    affordable = {name: SECONDS_PER_CONTENDER * 1e3 / _enqueue(run)() for name, run in runs.items()}
    readers: dict[str, list[Callable[[], float]]] = {name: [] for name in runs}
    for repeat in range(repeats):
        for name, run in runs.items():
            if repeat < max(LEAST_REPEATS, affordable[name]):
                readers[name].append(_enqueue(run))
    return {name: [read() for read in readers[name]] for name in runs}


def _checked_mib(trial: Trial, name: str, run: Callable[[], Any]) -> float:
    """Check a call's result. Returns its peak memory beyond the inputs and that result."""
    result, peak = peak_bytes(run, torch.device("cuda"))
    trial.check(name, result)
    return max(peak - sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor)), 0) / 2**20


def _measure_once(trial: Trial, name: str) -> dict[str, float]:
    readers, results = [], []

    def timed() -> Any:
        readers.append(_enqueue(lambda: results.append(trial.contenders[name]())))
        return results.pop()

    _larger_than_l2()
    memory = _checked_mib(trial, name, timed)
    return {"ms": readers[0](), "spread_ms": 0.0, "repeats": 1, "temporary_mib": memory}


def measure(trial: Trial, repeats: int) -> dict[str, dict[str, float]]:
    if trial.clock == "once":
        return {name: _measure_once(trial, name) for name in trial.contenders}
    for run in trial.contenders.values():
        run()  # compiles, and lets libraries take their own workspaces
    memory = {name: _checked_mib(trial, name, run) for name, run in trial.contenders.items()}
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    results = {}
    for name, times in alternate(trial.contenders, repeats, trial.clock).items():
        low, median, high = statistics.quantiles(times, method="inclusive")
        results[name] = {"ms": median, "spread_ms": high - low, "repeats": len(times), "temporary_mib": memory[name]}
    return results


def ceilings() -> dict[str, float]:
    """Bytes per second of a 2 GiB copy, and sustained FLOP/s of 8,192-cubed products of random data."""
    source = randn(2**30)
    target = torch.empty_like(source)
    a, b = randn(8192, 8192), randn(8192, 8192).T
    runs = {
        "copy": (lambda: target.copy_(source), 2 * source.nbytes),
        "bf16 matmul": (lambda: a @ b, 2 * 8192**3),
    }
    if torch.cuda.get_device_capability() >= (8, 9):
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        runs["fp8 matmul"] = (lambda: torch._scaled_mm(a8, b8, one, one, out_dtype=torch.bfloat16), 2 * 8192**3)
    rates = {}
    for name, (run, work) in runs.items():
        _wall_ms(run, 200)  # until the clocks have settled under load
        rates[name] = work / _wall_ms(run, 200) * 1e3
    return rates
