"""The divergence and its gradient, tile by tile.

With the target `t` and its sum `T`, a row's loss is `sum(t * (log t - score)) / T - log T + lse(score)`.
So one pass over the keys suffices. It keeps four *statistics*: the scores' maximum, the sum of their exponentials,
the *mass* `T`, and the sum of the *cross terms* `t * (log t - score)`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.ops.indexer_loss.problem import Results

# Gradients of at most 1 are multiplied by this before they are rounded, or float16 would lose the small ones.
LIFT = tl.constexpr(2.0**14)

STATISTICS = tl.constexpr(4)
MAXIMUM, SUM, MASS, CROSS = map(tl.constexpr, range(4))  # their order in memory


@triton.jit
def cross_terms(target: tl.tensor, scores: tl.tensor) -> tl.tensor:
    return tl.where(target == 0, 0.0, target * (tl.log(target) - scores))


@triton.jit
def score_gradient(softmax: tl.tensor, target: tl.tensor, mass: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """`softmax(score) - t / T`, times LIFT. `visible` must be false throughout a row whose mass is 0."""
    return tl.where(visible, (softmax - target / mass) * LIFT, 0.0)


def new_statistics(like: Tensor, parts: int) -> Tensor:
    """[S, parts, STATISTICS], as they stand before any key. Each part of a row's keys has its own."""
    statistics = like.new_zeros((len(like), parts, STATISTICS.value), dtype=torch.float32)
    statistics[..., MAXIMUM.value] = -torch.inf
    return statistics


def finish_loss(statistics: Tensor, results: Results) -> None:
    """Merge each row's parts, and fill in `loss`, `score_lse` and `mass`."""
    maxima, sums, masses, crosses = statistics.unbind(2)
    score_lse = torch.logsumexp(sums.log().add_(maxima), 1, out=results.score_lse)
    mass = torch.sum(masses, 1, out=results.mass)
    torch.add(crosses.sum(1).div_(mass).sub_(mass.log()), score_lse, out=results.loss).masked_fill_(mass == 0, 0)
