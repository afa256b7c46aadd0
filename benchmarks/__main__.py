"""Check and time longspan beside its peers, record the results, and rebuild the docs' tables and plot."""

import argparse
import datetime
import gc
import json
import re
from importlib.metadata import version
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import report, timing
from benchmarks.cases import OPERATORS


def parse() -> tuple[argparse.Namespace, list[tuple[str, str]]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--operator", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--case", nargs="+", help="default: all of the operators' cases")
    parser.add_argument("--tokens", type=int, help="replaces each case's token count")
    parser.add_argument("--repeats", type=int, default=30, help="the most timed calls per contender")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/<GPU>.json")
    parser.add_argument("--report-only", action="store_true", help="rebuild the docs from the stored results")
    options = parser.parse_args()
    cases = [(operator, case) for operator in options.operator for case in OPERATORS[operator]]
    if unknown := set(options.case or ()) - {case for _, case in cases}:
        parser.error(f"unknown case {', '.join(sorted(unknown))}; choose from {', '.join(case for _, case in cases)}")
    if options.repeats < 2 or (options.tokens is not None and options.tokens < 1):
        parser.error("--repeats must be at least 2, and --tokens positive")
    if not options.report_only and not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and torch sees none")
    return options, [(operator, case) for operator, case in cases if case in (options.case or [case])]


def record(path: Path, run: dict[str, object], row: dict[str, object]) -> None:
    """Replace the same measurement, if it is stored, and keep all others."""
    stored = json.loads(path.read_text()) if path.exists() else {"runs": {}, "rows": []}
    rows = {report.identity(each): each for each in [*stored["rows"], row]}.values()
    runs = stored["runs"] | {row["run"]: run}
    partial = path.with_suffix(".partial")
    partial.write_text(
        json.dumps({"runs": {each["run"]: runs[each["run"]] for each in rows}, "rows": [*rows]}, indent=1)
    )
    partial.replace(path)


def benchmark(options: argparse.Namespace, cases: list[tuple[str, str]]) -> Path:
    gpu = torch.cuda.get_device_name()
    path = options.output or report.RESULTS / (re.sub(r"\W+", "-", gpu).lower() + ".json")
    path.parent.mkdir(parents=True, exist_ok=True)
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    run = {"gpu": gpu, "torch": torch.__version__, "triton": version("triton")}
    run |= {"cudnn": torch.backends.cudnn.version(), "ceilings": timing.ceilings()}
    for operator, case in (progress := tqdm(cases, unit="case")):
        progress.set_description(f"{operator} {case}")
        default_tokens, trials = OPERATORS[operator][case]
        tokens = options.tokens or default_tokens
        torch.manual_seed(0)
        trial = None
        gc.collect()  # the last case's tensors
        torch.cuda.empty_cache()
        for trial in trials(tokens):
            row = {"operator": operator, "case": case, "tokens": tokens, "step": trial.step, "run": started}
            row |= {"work": trial.work, "ceiling": trial.ceiling, "results": timing.measure(trial, options.repeats)}
            row |= {"note": trial.note}
            record(path, run, row)
            progress.write(" | ".join([operator, *report.cells(row, run)]))
    return path


def main() -> None:
    options, cases = parse()
    if options.report_only or benchmark(options, cases).resolve() == report.PUBLISHED:
        report.write_docs()


if __name__ == "__main__":
    main()
