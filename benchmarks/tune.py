"""Rank candidate tiles on this GPU. The winners go into the operators' configs.py by hand."""

import argparse
import dataclasses
import itertools
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

import longspan
from benchmarks.timing import alternate
from benchmarks.trial import backward_of, randn
from longspan.core import replay
from longspan.ops.attention import configs as attention_configs
from longspan.ops.select import configs as select_configs


class Sweep(NamedTuple):
    title: str
    configs: Any  # the operator's configs module
    field: str  # the part of its Config to vary
    candidates: list[Any]
    prepare: Callable[[], Callable[[], Any]]  # makes inputs, returns the call to time


def attention() -> Iterator[Sweep]:
    shapes = {
        "forward": [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)],
        "query_gradient": [(64, 64, 4), (128, 32, 8), (128, 64, 8), (128, 128, 8)],
        "key_gradient": [(32, 64, 4), (64, 64, 4), (32, 128, 8), (64, 128, 8)],
    }
    for (heads, key_heads, dim, causal), field in itertools.product([(24, 24, 128, False), (64, 8, 64, True)], shapes):

        def prepare(sizes: tuple[int, ...] = (heads, key_heads, key_heads), dim: int = dim, causal: bool = causal,
                    field: str = field) -> Callable[[], Any]:  # fmt: skip
            inputs = [randn(16_384, count, dim, grad=True) for count in sizes]
            if field == "forward":
                return lambda: longspan.attention(*inputs, causal=causal, backend="triton")
            out = longspan.attention(*inputs, causal=causal, backend="triton")
            return backward_of(out, inputs, torch.randn_like(out))

        candidates = [attention_configs.Tiles(*shape, stages) for shape in shapes[field] for stages in (2, 3, 4)]
        yield Sweep(f"{field}, dim {dim}", attention_configs, field, candidates, prepare)


def select() -> Iterator[Sweep]:
    def prepare(dtype: torch.dtype, queries: int, keys: int) -> Callable[[], Any]:
        ranges = longspan.causal_ranges(torch.tensor([0, keys], device="cuda"), queries, query_offset=keys - queries)
        q, k, weights = randn(queries, 32, 128).to(dtype), randn(keys, 128).to(dtype), randn(queries, 32).float()
        k_scale = torch.ones(keys, device="cuda") if dtype.itemsize == 1 else None
        return lambda: longspan.select_topk(q, k, weights, *ranges, 2048, k_scale=k_scale)

    tiles = select_configs.Tiles
    score = [tiles(64, 128, 4, stages, depth, 168) for stages in (2, 3) for depth in (12, 32, 64)]
    score += [tiles(64, 128, 4, 3), tiles(128, 128, 8, 3)]
    decode = [tiles(1, keys, 4, stages, depth) for keys in (64, 128) for stages, depth in ((1, 16), (3, 2), (3, 4))]
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        yield Sweep(f"score, {dtype}", select_configs, "score", score, partial(prepare, dtype, 65_536, 65_536))
        yield Sweep(f"decode, {dtype}", select_configs, "decode", decode, partial(prepare, dtype, 1, 131_072))


OPERATORS = {sweeps.__name__: sweeps for sweeps in (attention, select)}


def _under(sweep: Sweep, candidate: Any, run: Callable[[], Any]) -> Callable[[], Any]:
    def patched() -> Any:
        shipped = sweep.configs.config_for
        changed = {sweep.field: candidate}
        replay.forget()  # a tape would keep another candidate's tiles
        with mock.patch.object(sweep.configs, "config_for", lambda *key: dataclasses.replace(shipped(*key), **changed)):
            return run()

    return patched


def _fits(run: Callable[[], Any]) -> bool:
    try:
        run()
    except OutOfResources:
        return False
    return True


def _compile(operator: str, index: int, candidate: Any) -> None:
    sweep = list(OPERATORS[operator]())[index]
    _fits(_under(sweep, candidate, sweep.prepare()))


def compile_all(operator: str) -> None:
    """Fill Triton's cache from several processes."""
    jobs = [(operator, i, tiles) for i, sweep in enumerate(OPERATORS[operator]()) for tiles in sweep.candidates]
    with multiprocessing.get_context("spawn").Pool(6) as pool:
        pool.starmap(_compile, jobs, chunksize=1)


def rank(sweep: Sweep) -> None:
    run = sweep.prepare()
    runs = {str(tiles): _under(sweep, tiles, run) for tiles in sweep.candidates}
    times = alternate({name: run for name, run in runs.items() if _fits(run)}, 5)
    print(sweep.title)
    for ms, name in sorted((statistics.median(each), name) for name, each in times.items()):
        print(f"{ms:9.3f} ms  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("operator", choices=OPERATORS)
    operator = parser.parse_args().operator
    compile_all(operator)
    for sweep in OPERATORS[operator]():
        rank(sweep)


if __name__ == "__main__":
    main()
