"""Tile tables for the Hopper attention kernels, by the widths that they pad the head dims to."""

from typing import NamedTuple

from longspan.ops.attention.problem import Problem


class Forward(NamedTuple):
    consumers: int  # of 64 queries each
    keys: int
    query_stages: int
    key_stages: int
    value_stages: int
    early: int = 0
    ordered: bool = False


class Backward(NamedTuple):
    keys: int
    query_stages: int
    exchange_stages: int
    registers: int  # of a consumer
    summer_registers: int  # 0 where the consumers leave none, and do a summer's work themselves


FORWARD = {
    (64, 64): Forward(2, 128, 2, 4, 4),
    (128, 128): Forward(2, 128, 1, 3, 3),
    (192, 128): Forward(2, 128, 1, 2, 2),
    (256, 256): Forward(2, 64, 1, 3, 2, 1),
}
BACKWARD = {
    (64, 64): Backward(128, 4, 4, 192, 104),
    (128, 128): Backward(128, 3, 4, 208, 72),
    (192, 128): Backward(128, 2, 4, 240, 0),
    (256, 256): Backward(64, 2, 2, 200, 96),
}


def widths_for(problem: Problem) -> tuple[int, int]:
    """The narrowest tiles that hold the keys' and the values' features."""
    dim, value_dim = problem.q.shape[-1], problem.v.shape[-1]
    return next(widths for widths in FORWARD if dim <= widths[0] and value_dim <= widths[1])
