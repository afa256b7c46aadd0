"""Timing contenders in alternation under unbroken load, and the machine's ceilings."""

import datetime
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks import peers
from benchmarks.trial import randn
from longspan.core.replay import RECORD_AFTER

Call = Callable[[], Any]


class Span(NamedTuple):
    lead_ms: float  # of load before the first timed call, since the power controller swings after idling
    timed_ms: float  # for each contender
    turns: int  # that this time is divided into


USUAL, LONG = Span(200, 300, 2), Span(1000, 1000, 3)
WARM_UP_MS = 30  # opens each turn
BRIEF_MS, BRIEF_CALLS = 6, 8  # the most of each, after the first timed call
TINY_MS = 1  # a shorter call may take the host longer to launch than the GPU to run
CYCLES_PER_MS = 2 * 10**6


@functools.cache
def larger_than_l2() -> torch.Tensor:
    return torch.zeros(2**26, device="cuda")


def _now_ms() -> float:
    return time.perf_counter() * 1e3


def enqueue(run: Call, pause_ms: float = 0) -> Callable[[], float]:
    """Queue one timed call without waiting for it. The result reads its milliseconds."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    larger_than_l2().sum()  # a read, so that no dirty line is written back inside the timed region
    if pause_ms:
        torch.cuda._sleep(int(pause_ms * CYCLES_PER_MS))
    start.record()
    run()
    end.record()
    return lambda: end.synchronize() or start.elapsed_time(end)


def _wall_ms(run: Call, calls: int = 100) -> float:
    torch.cuda.synchronize()
    start = _now_ms()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (_now_ms() - start) / calls


def _captured(run: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def _pause_ms(run: Call) -> float:
    """How long the GPU must wait before each call for the host to stay ahead of it, as it does inside a model."""
    start = _now_ms()
    read = enqueue(run, TINY_MS)
    host_ms, gpu_ms = _now_ms() - start, read()
    return min(max(1.25 * host_ms - gpu_ms, 0), TINY_MS) if gpu_ms < TINY_MS else 0


def _turn(run: Call, span_ms: float, most: float = math.inf) -> list[float]:
    """A warm-up, then timed calls back to back for at least `span_ms`, or `most` of them."""
    start = _now_ms()
    first = enqueue(run)()
    if first >= span_ms:  # a warm-up would be lost in it
        return [first]
    period = _now_ms() - start
    pause = _pause_ms(run) if first < 3 * TINY_MS else 0
    times: list[float] = []
    for left, kept in ((WARM_UP_MS - first, False), (span_ms, True)):
        while left > 0 and len(times) < most:
            start, calls = _now_ms(), min(math.ceil(left / period), most - len(times))
            batch = [read() for read in [enqueue(run, pause) for _ in range(int(calls))]]
            times += batch if kept else []
            elapsed = _now_ms() - start
            left, period = left - elapsed, elapsed / calls
    return times


def _wall_turn(run: Call, span_ms: float, most: float = math.inf) -> list[float]:
    deadline, times = _now_ms() + span_ms, [_wall_ms(run)]
    while _now_ms() < deadline and len(times) < most:
        times.append(_wall_ms(run))
    return times


def alternate(
    runs: dict[str, Call], repeats: int | None = None, clock: str = "events", span: Span = USUAL
) -> dict[str, list[float]]:
    """Milliseconds per call, of at most `repeats` calls each.

    A turn is many calls, so that each contender runs at the clock that its own power draw allows.
    """
    if clock == "graph":
        runs = {name: _captured(run) for name, run in runs.items()}
    turn, most = _wall_turn if clock == "wall" else _turn, repeats or math.inf
    leader = next(iter(runs))
    turn(runs[leader], span.lead_ms)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(span.turns):
        for name, run in runs.items():
            least = 1 if name == leader else 2  # another's first call here may be slow only because it stalled
            if (sum(times[name]) < span.timed_ms or len(times[name]) < least) and len(times[name]) < most:
                times[name] += turn(run, span.timed_ms / span.turns, most - len(times[name]))
    return times


def briefly(run: Call, clock: str = "events") -> list[float]:
    """Milliseconds of a few calls, where there are too many contenders to give each a turn."""
    for _ in range(RECORD_AFTER + 1):  # longspan records a call that repeats, which stalls the host once
        run()
    run = _captured(run) if clock == "graph" else run
    start = _now_ms()
    enqueue(run)
    host_ms = 1.5 * (_now_ms() - start)
    first = enqueue(run, host_ms)()
    calls = min(int(BRIEF_MS / first), BRIEF_CALLS)
    return [first] + [read() for read in [enqueue(run, max(host_ms - first, 0)) for _ in range(calls)]]


def load(span_ms: float) -> None:
    """Keep the GPU busy, ahead of a call that is too slow to serve as its own lead-in."""
    a = randn(8192, 8192)
    _turn(lambda: a @ a.T, span_ms)


def describe_run() -> dict[str, Any]:
    import triton

    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    versions = {"torch": str(torch.__version__), "triton": triton.__version__, "cudnn": torch.backends.cudnn.version()}
    versions["peers"] = peers.versions()
    return {"started": started, "gpu": torch.cuda.get_device_name(), **versions, "ceilings": {}}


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
    load(LONG.lead_ms)
    rates = {}
    for name, (run, work) in runs.items():
        _wall_ms(run, 200)  # until the clocks have settled under this load
        rates[name] = work / _wall_ms(run, 200) * 1e3
    return rates
