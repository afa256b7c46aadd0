"""What a shape hands to the timer, the bound on its time, and the inputs that several operators need."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.sweep.shapes import Batch

# An H100's ceilings, a second. They are fixed, so that a slow card or run cannot loosen a bound.
MEMORY, GATHER, ATOMICS, MATMUL, FP8_MATMUL = 3e12, 7.6e12, 3.2e12, 700e12, 1100e12
OVERHEAD_MS = 0.025


class Step(NamedTuple):
    name: str
    contenders: dict[str, Callable[[], Any]]  # longspan first
    check: Callable[[str, Any], None]  # raises if the named contender's result is wrong
    bound_ms: float


def bound_ms(moved: float, flops: float = 0, gathered: float = 0, added: float = 0, fp8: bool = False) -> float:
    """The slowest of four limits. All but `flops` are bytes: to or from memory, fetched by id, and added atomically."""
    seconds = max(moved / MEMORY, flops / (FP8_MATMUL if fp8 else MATMUL), gathered / GATHER, added / ATOMICS)
    return 1e3 * seconds + OVERHEAD_MS


def nbytes(*tensors: Tensor) -> int:
    return sum(x.nbytes for x in tensors)


def offsets(lengths: tuple[int, ...]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")


def causal_ranges(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each query's first key, and one past its last."""
    queries, keys, tokens = torch.tensor(batch.queries), torch.tensor(batch.keys), sum(batch.queries)
    starts = (keys.cumsum(0) - keys).repeat_interleave(queries)
    ends = (keys.cumsum(0) - queries.cumsum(0)).repeat_interleave(queries) + torch.arange(1, tokens + 1)
    return starts.int().to("cuda"), ends.int().to("cuda")


def random_ids(batch: Batch, topk: int) -> Tensor:
    """As the selector writes them: ascending, then -1. Each is drawn from its own equal part of the row's range."""
    starts, ends = (x[:, None].long() for x in causal_ranges(batch))
    counts, slots = (ends - starts).clamp(max=topk), torch.arange(topk + 1, device="cuda")
    edges = starts + slots * (ends - starts) // counts
    ids = edges[:, :-1] + torch.randint(2**30, (len(starts), topk), device="cuda") % edges.diff()
    return ids.masked_fill_(slots[:-1] >= counts, -1).int()[:, None]


def named_keys(ids: Tensor, keys: int) -> int:
    """How many distinct keys the ids name."""
    named = torch.zeros(keys + 1, dtype=torch.bool, device="cuda")
    return int(named.index_fill_(0, ids.flatten().long() + 1, True)[1:].sum())


def sample_rows(tokens: int, count: int = 8) -> list[int]:
    return sorted({(tokens - 1) * place // (count - 1) for place in range(count)})


def only_rows(x: Tensor, rows: list[int]) -> Tensor:
    kept = torch.zeros_like(x)
    kept[rows] = x[rows]
    return kept
