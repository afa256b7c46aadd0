"""The divergence and its gradient, tile by tile.

With the target `t` and its sum `T`, a row's loss is `sum(t * (log t - score)) / T - log T + lse(score)`.
So one pass over the keys suffices. It keeps four *statistics*: the scores' maximum, the sum of their exponentials,
the *mass* `T`, and the sum of the *cross terms* `t * (log t - score)`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded
from longspan.device.maths import INFINITY
from longspan.device.softmax import shift_for
from longspan.ops.indexer_loss.problem import Results

# Gradients of at most 1 are multiplied by this before they are rounded, or float16 would lose the small ones.
LIFT = tl.constexpr(2.0**14)

STATISTICS = tl.constexpr(4)
MAXIMUM, SUM, MASS, CROSS = map(tl.constexpr, range(4))  # their order in memory
ROWS = 128  # that a program finishes


class RowResults(NamedTuple):
    """The first three of `Results`."""

    loss: tl.tensor
    score_lse: tl.tensor
    mass: tl.tensor


@triton.jit
def cross_terms(target: tl.tensor, scores: tl.tensor) -> tl.tensor:
    return tl.where(target == 0, 0.0, target * (tl.log(target) - scores))


@triton.jit
def score_gradient(softmax: tl.tensor, target: tl.tensor, mass: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """`softmax(score) - t / T`, times LIFT. `visible` must be false throughout a row whose mass is 0."""
    return tl.where(visible, (softmax - target / mass) * LIFT, 0.0)


@triton.jit
def store_loss(
    results: RowResults, row: tl.tensor, present: tl.tensor,
    top: tl.tensor, total: tl.tensor, mass: tl.tensor, cross: tl.tensor,
) -> None:  # fmt: skip
    """From the statistics of all the row's keys."""
    score_lse = top + tl.log(total)
    tl.store(results.loss + row, tl.where(mass == 0, 0.0, cross / mass - tl.log(mass) + score_lse), present)
    tl.store(results.score_lse + row, score_lse, present)
    tl.store(results.mass + row, mass, present)


@triton.jit
def load_maximum_and_sum(statistics: tl.tensor, present: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Statistics begin as zeros, so the maximum is -inf until a key has added to the sum."""
    total = tl.load(statistics + SUM, present, 0.0)
    return tl.where(total == 0, -INFINITY, tl.load(statistics + MAXIMUM, present, 0.0)), total


@triton.jit(do_not_specialize=["rows"])
def _finish_kernel(
    results: RowResults, statistics: tl.tensor, rows: tl.tensor,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, part = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    own, present = statistics + (row[:, None] * PARTS + part) * STATISTICS, (row[:, None] < rows) & (part < PARTS)
    maxima, sums = load_maximum_and_sum(own, present)
    top = tl.max(maxima, 1)
    total = tl.sum(sums * tl.exp(maxima - shift_for(top)[:, None]), 1)
    mass, cross = tl.sum(tl.load(own + MASS, present, 0.0), 1), tl.sum(tl.load(own + CROSS, present, 0.0), 1)
    store_loss(results, row, row < rows, top, total, mass, cross)


def finish_loss(statistics: Tensor, results: Results) -> None:
    """Merge `statistics` [S, parts, STATISTICS], in which each part of a row's keys has its own."""
    rows, parts, _ = statistics.shape
    launch(
        _finish_kernel, ceil_div(rows, ROWS), statistics.device,
        RowResults(*results[:3]), statistics, rows, parts, padded(parts, 1), ROWS,
    )  # fmt: skip
