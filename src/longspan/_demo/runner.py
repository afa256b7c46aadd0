"""Runs the demo's cases and prints a verdict for each."""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from longspan._demo.cases import CASES, Case
from longspan.choice import which_kernel
from longspan.core.memory import peak_bytes


def _cost(call: Callable[[], Tensor], device: torch.device) -> str:
    times = []
    try:
        for _ in range(4):
            start = time.perf_counter()
            call().flatten()[0].item()  # waits for the device
            times.append(time.perf_counter() - start)
        peak = peak_bytes(call, device)[1]
    except torch.OutOfMemoryError:
        return "out of memory"
    return f"{statistics.median(times[1:]) * 1e3:9.2f} ms {peak / 2**20:10,.1f} MiB at peak"


def _check(case: Case, device: torch.device) -> bool:
    backend = which_kernel(case.run.func, *case.run.args, **case.run.keywords).forward.backend
    print(f"\n{case.title}\n  backend        {backend}", flush=True)
    # Where the reference is what runs, the plain expression is its independent check.
    against = "plain PyTorch" if backend == "reference" else "the reference"
    error = case.error(case.run(), case.plain() if backend == "reference" else case.run(backend="reference"))
    passed = error <= case.tolerance
    print(
        f"  error          {error:.1e} against {against} (limit {case.tolerance:.1e}): {'ok' if passed else 'MISMATCH'}"
    )
    print(f"  longspan      {_cost(case.run, device)}", flush=True)
    print(f"  plain PyTorch {_cost(case.plain, device)}", flush=True)
    return passed


def main() -> int:
    description = "Check every operator on this machine, and time it beside plain PyTorch."
    argparse.ArgumentParser(prog="python -m longspan", description=description).parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures CPU memory is talkative
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "mps":  # Apple GPUs have neither Triton nor memory statistics
        device = torch.device("cpu")
    print(f"longspan on {torch.cuda.get_device_name() if device.type == 'cuda' else device}, torch {torch.__version__}")
    torch.manual_seed(0)
    failed = [build.__name__ for build in CASES if not _check(build(device), device)]
    print(f"\nMismatch in {', '.join(failed)}." if failed else "\nEvery operator matches.")
    return 1 if failed else 0
