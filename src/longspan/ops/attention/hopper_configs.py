"""Tile tables for the Hopper attention kernels, by the widths that they pad the head dims to."""

from typing import NamedTuple

from longspan.core.backends import MAX_TOKENS
from longspan.ops.attention.problem import Problem

SHORT_SEQUENCE = 1024  # keys, up to which reading them sets the pace
LONG_WALK = 2048  # tokens, from which little of a third consumer's work falls outside the mask


class Forward(NamedTuple):
    keys: int
    query_stages: int
    key_stages: int
    value_stages: int
    slack: int = 0  # of the running maximum, so that rows rarely rescale


class Backward(NamedTuple):
    keys: int
    query_stages: int
    exchange_stages: int
    registers: int  # of a consumer
    summer_registers: int  # 0 where the consumers leave none, and do a summer's work themselves


FORWARD = {
    (64, 64): Forward(128, 2, 4, 4, slack=4),
    (128, 128): Forward(128, 2, 3, 2),
    (192, 128): Forward(128, 1, 2, 2),
    (256, 256): Forward(64, 1, 3, 2),
}
BACKWARD = {
    (64, 64): Backward(128, 4, 4, 208, 72),
    (128, 128): Backward(128, 3, 4, 208, 72),
    (192, 128): Backward(128, 2, 4, 240, 0),
    (256, 256): Backward(64, 2, 2, 200, 96),
}


def widths_for(problem: Problem) -> tuple[int, int]:
    """The narrowest tiles that hold the keys' and the values' features."""
    dim, value_dim = problem.q.shape[-1], problem.v.shape[-1]
    return next(widths for widths in FORWARD if dim <= widths[0] and value_dim <= widths[1])


def consumers_for(problem: Problem) -> int:
    """Of the forward, 64 queries each. With 64 features the softmax sets the pace, and registers allow a third."""
    walk = min(len(problem.q) // max(problem.sequences, 1), problem.left + problem.right)
    return 3 if widths_for(problem) == (64, 64) and problem.by_query is None and walk >= LONG_WALK else 2


def heads_together(problem: Problem) -> int:
    """Those of one key head, whose keys then stay in L2. Short sequences take all, which lie together in memory."""
    heads, keys = problem.q.shape[1], problem.k.shape[:-2].numel()
    short = keys <= SHORT_SEQUENCE * problem.sequences
    return heads if short or problem.by_query is not None else heads // problem.k.shape[-2]


def matched_forward(problem: Problem) -> Forward | None:
    """The forward's tiles, if the portable batch-invariant kernel can give their bits. No length has a say in that."""
    if problem.q.element_size() != 2 or problem.left < MAX_TOKENS or problem.softcap or problem.scale <= 0:
        return None
    widths = widths_for(problem)
    return FORWARD[widths] if widths[0] == widths[1] else None
