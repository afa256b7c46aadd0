"""What a process does with its shapes: first check them beside the other processes, later time them alone."""

import statistics
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import timing
from benchmarks.sweep import dense, elementwise, sparse
from benchmarks.sweep.shapes import DRAWS, Shape
from benchmarks.sweep.steps import Step
from benchmarks.trial import OURS

STEPS = {name: vars(module)[name] for module in (dense, sparse, elementwise) for name in DRAWS if name in vars(module)}
MOST_CACHED_BYTES = 2**31  # all the processes share the GPU's memory

_refused: set[tuple[str, str, str]] = set()  # (shape, step, peer)


def _steps(shape: Shape) -> Iterator[Step]:
    """The same inputs every time, without the peers that have refused them."""
    torch.manual_seed(shape.number)
    for step in STEPS[shape.operator](shape.batch, **shape.options):
        kept = {name: run for name, run in step.contenders.items() if (shape.name, step.name, name) not in _refused}
        yield step._replace(contenders=kept)


def _check(shape: Shape) -> None:
    for step in _steps(shape):
        checked = 0
        for name, run in step.contenders.items():
            try:
                result = run()
            except RuntimeError as error:
                if name == OURS or isinstance(error, torch.OutOfMemoryError):
                    raise
                print(f"{shape.name}, {step.name}: {name} refused: {error!s:.150}", flush=True)
                _refused.add((shape.name, step.name, name))
            else:
                step.check(name, result)
                checked += 1
        if checked == 1 < len(step.contenders):
            raise RuntimeError("every peer refused, which leaves nothing to check against")


def check(shapes: list[Shape]) -> dict[str, str]:
    """This also compiles kernels and builds cuDNN's plans. Returns what failed, and raises if the GPU is lost."""
    failures = {}
    for shape in shapes:
        try:
            _check(shape)
        except Exception as error:
            traceback.print_exc()
            failures[shape.name] = f"{type(error).__name__}: {error!s:.200}"
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
            torch.cuda.empty_cache()
    torch.cuda.empty_cache()
    return failures


def measure(shapes: list[Shape]) -> list[dict[str, Any]]:
    """A row for each step. The GPU is idle again when this returns."""
    rows = []
    for shape in shapes:
        for step in _steps(shape):
            clock = "graph" if shape.batch.kind == "decoding" else "events"
            times = {name: timing.briefly(run, clock) for name, run in step.contenders.items()}
            row = {"operator": "sweep", "case": shape.name, "tokens": sum(shape.batch.queries), "step": step.name}
            row |= {"shape": str(shape), "bound_ms": round(step.bound_ms, 5)}
            rows.append(row | {"ms": {name: round(statistics.median(each), 5) for name, each in times.items()}})
    torch.cuda.empty_cache()
    return rows


describe_run = timing.describe_run
