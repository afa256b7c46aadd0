"""What a benchmark process does on the GPU. Cases run in such processes, so that a fault ends only one case."""

import gc
import importlib
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch._functorch.config
import torch._inductor.config

from benchmarks import cache_keys, formats, headline, store, timing
from benchmarks.cases import OPERATORS
from benchmarks.measuring import measure
from benchmarks.trial import OURS


class Settings(NamedTuple):
    tokens: int | None
    repeats: int | None
    headline_only: bool
    alone: bool  # longspan without its peers


def _set_up(modules: tuple[str, ...]) -> None:
    # torch.compile's kernels are cached, but not its choice among them, which other processes would have disturbed.
    torch._inductor.config.autotune_local_cache = False
    torch._functorch.config.donated_buffer = False  # a backward pass is run many times
    cache_keys.settle()
    for module in modules:
        importlib.import_module(module)


def start(processes: int = 1, modules: tuple[str, ...] = ()) -> ProcessPoolExecutor:
    """The first process begins its imports at once. None holds GPU memory before it is given work."""
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _set_up, (modules,))
    pool.submit(int)
    return pool


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def describe_run() -> store.Run:
    return timing.describe_run() | {"ceilings": timing.ceilings()}


def _record_trials(operator: str, case: str, settings: Settings, path: Path, run: store.Run) -> list[str]:
    default_tokens, trials = OPERATORS[operator][case]
    tokens, headlines, failures = settings.tokens or default_tokens, headline.STEPS.get((operator, case), ()), []
    torch.manual_seed(0)
    for trial in trials(tokens):
        if settings.alone:
            trial.contenders = {OURS: trial.contenders[OURS]}
        outcome = measure(trial, timing.LONG if trial.step in headlines else timing.USUAL, settings.repeats)
        row = {"operator": operator, "case": case, "tokens": tokens, "step": trial.step, "run": run["started"]}
        row |= {"work": trial.work, "ceiling": trial.ceiling, "note": trial.note, "facts": trial.facts, **vars(outcome)}
        store.record(path, run, row)
        print(" | ".join([operator, *formats.cells(row, run)]), flush=True)
        failures += [f"{trial.step}: {name} failed" for name in outcome.failed]
        if settings.headline_only and trial.step == headlines[-1]:
            break
    return failures


def run_case(operator: str, case: str, settings: Settings, path: Path, run: store.Run) -> list[str]:
    """Store each of the case's rows as it comes, and return what failed. Raises if the process has lost its GPU."""
    release_memory()
    try:
        failures = _record_trials(operator, case, settings, path, run)
    except Exception as error:
        traceback.print_exc()
        failures = [f"{type(error).__name__}: {str(error)[:200]}"]
    torch.cuda.synchronize()
    return failures
