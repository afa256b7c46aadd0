"""The divergence and its gradient, tile by tile.

With the target `t` and its sum `T`, a row's loss is `sum(t * (log t - score)) / T - log T + lse(score)`.
So one pass suffices, which keeps four statistics: the scores' maximum and sum, `T`, and that first sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.maths import INFINITY
from longspan.ops.indexer_loss.problem import Results

# Gradients of at most 1 are multiplied by this before they are rounded, or float16 would lose the small ones.
LIFT = tl.constexpr(2.0**14)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def cross_terms(target: tl.tensor, scores: tl.tensor) -> tl.tensor:
    return tl.where(target == 0, 0.0, target * (tl.log(target) - scores))


@triton.jit
def shift_for(running_max: tl.tensor) -> tl.tensor:
    return tl.where(running_max == -INFINITY, 0.0, running_max)


@triton.jit
def score_gradient(softmax: tl.tensor, target: tl.tensor, mass: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """`softmax(score) - p`, times LIFT. Nothing may be `visible` in a row without mass."""
    return tl.where(visible, (softmax - target / mass) * LIFT, 0.0)


def new_statistics(like: Tensor, parts: int) -> Tensor:
    """[S, parts, 4], as they stand before any key."""
    statistics = like.new_zeros((len(like), parts, 4), dtype=torch.float32)
    statistics[..., 0] = -torch.inf
    return statistics


def finish(statistics: Tensor, results: Results) -> None:
    """Merge each row's parts."""
    maxima, sums, masses, crosses = statistics.unbind(2)
    score_lse = torch.logsumexp(sums.log().add_(maxima), 1, out=results.score_lse)
    mass = torch.sum(masses, 1, out=results.mass)
    torch.add(crosses.sum(1).div_(mass).sub_(mass.log()), score_lse, out=results.loss).masked_fill_(mass == 0, 0)
