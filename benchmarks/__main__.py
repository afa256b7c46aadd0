"""Check and time longspan beside its peers, record the results, and rebuild the docs' tables and plots."""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import compiling, headline, report, store, worker
from benchmarks.cases import EXPENSIVE, OPERATORS

Case = tuple[str, str]


def parse() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--operator", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--case", nargs="+", help="default: all of the operators' cases")
    parser.add_argument("--headline", action="store_true", help="only the README's rows")
    parser.add_argument("--alone", action="store_true", help="longspan without its peers; stored apart from other rows")
    parser.add_argument("--tokens", type=int, help="replaces each case's token count")
    parser.add_argument("--repeats", type=int, help="the most timed calls per contender; default: no limit")
    parser.add_argument("--jobs", type=int, default=0, help="first compile the kernels in this many processes")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/<GPU>.json")
    parser.add_argument("--report-only", action="store_true", help="rebuild the docs from the stored results")
    options = parser.parse_args()
    cases = [(operator, case) for operator in options.operator for case in OPERATORS[operator]]
    cases = [key for key in cases if key in headline.STEPS or not options.headline]
    if unknown := set(options.case or ()) - {case for _, case in cases}:
        parser.error(f"unknown case {', '.join(sorted(unknown))}; choose from {', '.join(case for _, case in cases)}")
    if not cases:
        parser.error("these operators have no headline row")
    if (options.repeats is not None and options.repeats < 2) or (options.tokens is not None and options.tokens < 1):
        parser.error("--repeats must be at least 2, and --tokens positive")
    if options.jobs < 0:
        parser.error("--jobs must not be negative")
    if not options.report_only and not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and torch sees none")
    return options, [(operator, case) for operator, case in cases if case in (options.case or [case])]


def _stages(cases: list[Case]) -> list[list[Case]]:
    """Each gets a process of its own, so that a model has all of the GPU's memory."""
    models, expensive = [key for key in cases if key[0] == "models"], [key for key in EXPENSIVE if key in cases]
    return [stage for stage in ([key for key in cases if key not in models + expensive], models, expensive) if stage]


def _process_for(stage: list[Case]) -> ProcessPoolExecutor:
    return worker.start(modules=("transformers.modeling_utils",) if stage[0][0] == "models" else ())


def _run_stage(stage: list[Case], process: ProcessPoolExecutor, *arguments: object) -> list[str]:
    failures = []
    for operator, case in stage:
        start = time.perf_counter()
        try:
            failed = process.submit(worker.run_case, operator, case, *arguments).result()
        except Exception as error:
            failed = [f"its process was lost: {error!r:.200}"]
            process.shutdown()
            process = _process_for(stage)
        failures += [f"{operator} {case}: {each}" for each in failed]
        print(f"{operator} {case}: {time.perf_counter() - start:.1f} s{', FAILED' * bool(failed)}", flush=True)
    process.shutdown()
    return failures


def benchmark(options: argparse.Namespace, cases: list[Case]) -> tuple[Path, list[str]]:
    """Returns the results file, and what failed."""
    import triton

    start = time.perf_counter()
    settings = worker.Settings(options.tokens, options.repeats, options.headline, options.alone)
    if options.jobs:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each process would start a pool of its own
    stages = [(stage, _process_for(stage)) for stage in _stages(cases)]
    if options.jobs:
        compiling.compile_all(cases, settings, options.jobs)
        print(f"Compiling took {time.perf_counter() - start:.0f} s.", flush=True)
    run = stages[0][1].submit(worker.describe_run).result() | {"alone": options.alone}
    path = options.output or store.path_for(run)
    failures = [each for stage, process in stages for each in _run_stage(stage, process, settings, path, run)]
    print(f"The run took {time.perf_counter() - start:.0f} s, under Triton {triton.__version__}. Results: {path}")
    return path, failures


def main() -> None:
    options, cases = parse()
    path, failures = (store.PUBLISHED, []) if options.report_only else benchmark(options, cases)
    if path.resolve() == store.PUBLISHED:
        report.write_docs()
    if failures:
        raise SystemExit("\n".join(["Failed:", *failures]))


if __name__ == "__main__":
    main()
