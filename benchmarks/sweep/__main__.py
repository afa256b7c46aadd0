"""Time seeded random shapes of each operator against the best of torch's fused attention, or against a bound."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import store
from benchmarks.sweep.processes import Group, Worker
from benchmarks.sweep.shapes import COUNT, DRAWS, draw


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--operator", nargs="+", choices=DRAWS, default=list(DRAWS))
    parser.add_argument("--shapes", type=int, default=COUNT, help="only each operator's first so many")
    parser.add_argument("--number", type=int, nargs="+", help="only the shapes with these numbers")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="each takes up to 4 GiB of GPU")
    parser.add_argument("--check-only", action="store_true", help="compile and check, and time nothing")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/<GPU>.json")
    options = parser.parse_args()
    if not 0 < options.shapes <= COUNT or not all(0 <= number < COUNT for number in options.number or ()):
        parser.error(f"there are {COUNT} shapes, numbered from 0")
    if options.jobs < 1:
        parser.error("--jobs must be positive")
    return options


def _groups(options: argparse.Namespace) -> list[Group]:
    """Shapes that share kernels stay together, so that two processes seldom compile the same one."""
    groups: dict[tuple[Any, ...], Group] = {}
    for operator in reversed(options.operator):  # they are taken from the end, and the first compile for longest
        for shape in (draw(operator, number) for number in options.number or range(options.shapes)):
            groups.setdefault((operator, shape.variant), []).append(shape)
    return list(groups.values())


def _time_all(workers: list[Worker], output: Path | None) -> tuple[Path, list[store.Row]]:
    """One process at a time, so each timing has the GPU to itself. Rows are stored as they come."""
    run = workers[0].describe_run()
    path, rows = output or store.path_for(run), []
    for worker in workers:
        for group in worker.groups:
            new = [row | {"run": run["started"]} for row in worker.call("measure", group) or ()]
            store.record(path, run, *new)
            rows += new
    return path, rows


def _report(path: Path, rows: list[store.Row]) -> None:
    from benchmarks import formats, report
    from benchmarks.sweep import tables

    print(formats.markdown(*tables.worst(rows)), formats.markdown(*tables.summary(rows)), sep="\n\n", flush=True)
    if path.resolve() == store.PUBLISHED:
        report.write_docs()


def main() -> None:
    options, start = parse(), time.perf_counter()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    waiting = _groups(options)
    workers = [Worker() for _ in waiting[: options.jobs]]
    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(lambda worker: worker.check_all(waiting), workers))
    print(f"Compiling and checking took {time.perf_counter() - start:.0f} s.", flush=True)
    if not options.check_only:
        path, rows = _time_all(workers, options.output)
        print(f"The sweep took {time.perf_counter() - start:.0f} s. Results: {path}", flush=True)
        _report(path, rows)
    if failures := [f"{name}: {cause}" for worker in workers for name, cause in worker.failures.items()]:
        raise SystemExit("\n".join(["Failed:", *failures]))


if __name__ == "__main__":
    main()
