"""One trial: each contender's result checked, its memory weighed and its calls timed."""

import gc
import statistics
import traceback
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import timing
from benchmarks.trial import OURS, Trial
from longspan.core.memory import peak_bytes


@dataclass
class Outcome:
    results: dict[str, dict[str, float]] = field(default_factory=dict)
    unfit: list[str] = field(default_factory=list)  # peers that ran out of memory, which is a result too
    failed: list[str] = field(default_factory=list)  # peers that raised, or were wrong


class _Contender:
    """A call that remembers whether it raised, and can measure its peak memory beyond its inputs and result."""

    def __init__(self, run: timing.Call) -> None:
        self.run, self.raised, self.weigh_next, self.mib = run, False, False, 0.0

    def __call__(self) -> Any:
        self.raised = True
        if self.weigh_next:
            result, peak = peak_bytes(self.run, torch.device("cuda"))
            kept = sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            self.mib, self.weigh_next = max(peak - kept, 0) / 2**20, False
        else:
            result = self.run()
        self.raised = False
        return result


def _summary(times: list[float], mib: float) -> dict[str, float]:
    low, median, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return {"ms": median, "spread_ms": high - low, "repeats": len(times), "temporary_mib": mib}


def _once(trial: Trial, name: str, contender: _Contender, span: timing.Span) -> list[float]:
    results = []
    contender.weigh_next = True
    timing.load(span.lead_ms)
    ms = timing.enqueue(lambda: results.append(contender()))()
    trial.check(name, results.pop())
    return [ms]


def _in_turns(
    trial: Trial, contenders: dict[str, _Contender], span: timing.Span, repeats: int | None
) -> dict[str, list[float]]:
    for contender in contenders.values():
        contender.weigh_next = True  # not the first call, in which libraries tune and take their own workspaces
        if trial.clock != "events":
            contender()
    return timing.alternate(contenders, repeats, trial.clock, span)


def measure(trial: Trial, span: timing.Span, repeats: int | None) -> Outcome:
    """A peer that fails is set aside. If longspan does, this raises."""
    outcome, times = Outcome(), {}
    contenders = {name: _Contender(run) for name, run in trial.contenders.items()}
    timing.larger_than_l2()

    def succeeds(action: timing.Call, suspect: str | None = None) -> bool:
        try:
            action()
        except Exception as error:
            name = suspect or next((name for name, each in contenders.items() if each.raised), OURS)
            if name == OURS:
                raise
            if isinstance(error, torch.OutOfMemoryError) and not name.startswith(OURS):
                outcome.unfit.append(name)
            else:
                traceback.print_exc()
                outcome.failed.append(name)
            del contenders[name]
        else:
            return True
        gc.collect()
        return False

    def first_call(name: str) -> None:
        if trial.clock == "once":
            times[name] = _once(trial, name, contenders[name], span)
        else:
            trial.check(name, contenders[name]())

    for name in trial.contenders:
        succeeds(partial(first_call, name), name)
    while not times:  # a peer that only just fitted may not fit again
        succeeds(lambda: times.update(_in_turns(trial, contenders, span, repeats)))
    outcome.results = {name: _summary(times[name], each.mib) for name, each in contenders.items()}
    return outcome
