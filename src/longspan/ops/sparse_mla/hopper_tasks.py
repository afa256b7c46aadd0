"""What the Hopper forward and backward share: their tasks, their tile shape and their arguments.

A task is up to 64 heads of one token and group. A tile is 64 rows of heads or keys. Gluon's shapes are powers of two,
so a key is held as its value, of 256 or 512 features, and a *tail* of up to 64.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longspan.device.hopper import aligned, copy_rows
from longspan.device.launch import ceil_div, launch
from longspan.device.visits import IdList, ids_at
from longspan.ops.sparse_mla.problem import Problem
from longspan.ops.sparse_mla.triton_tasks import operands_of

TILE = gl.constexpr(64)
TAIL = gl.constexpr(64)


class Task(NamedTuple):
    token: gl.tensor
    group: gl.tensor
    first_head: gl.tensor  # among all the token's heads
    heads: gl.tensor


@gluon.constexpr_function
def values_in(dim: int) -> int:
    return dim & ~127


@gluon.jit
def locate_heads(number: gl.tensor, groups: gl.tensor, group_heads: gl.tensor) -> Task:
    """The task with this number."""
    blocks = gl.cdiv(group_heads, TILE)
    row, first = number // blocks, number % blocks * TILE
    group = (row % groups).to(gl.int64)
    return Task((row // groups).to(gl.int64), group, group * group_heads + first, gl.minimum(group_heads - first, TILE))


@gluon.jit
def tile_ids(listed: IdList, tile: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return ids_at(listed, tile * TILE + gl.arange(0, TILE, LAYOUT))


@gluon.jit
def spread_ids(listed: IdList, tile: gl.tensor) -> gl.tensor:
    """A tile's ids, each in one thread, spread evenly over the warps. The other threads hold padding."""
    SPACING: gl.constexpr = 32 * gl.num_warps() // TILE
    thread = gl.arange(0, TILE * SPACING, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    slots = tile * TILE + thread // SPACING
    return gl.load(listed.base + slots * listed.stride, (slots < listed.end) & (thread % SPACING == 0), -1)


@gluon.jit
def copy_tail(tail: gl.shared_memory_descriptor, rows: gl.tensor, present: gl.tensor, DIM: gl.constexpr) -> None:
    if DIM > values_in(DIM):
        copy_rows(tail, rows + values_in(DIM), present, DIM - values_in(DIM))


@gluon.jit
def copy_with_tail(
    target: gl.shared_memory_descriptor, tail: gl.shared_memory_descriptor, rows: gl.tensor, present: gl.tensor,
    DIM: gl.constexpr,
) -> None:  # fmt: skip
    copy_rows(target, rows, present)
    copy_tail(tail, rows, present, DIM)


def task_count(problem: Problem) -> int:
    return len(problem.q) * problem.groups * ceil_div(problem.group_heads, TILE.value)


def token_chunks(problem: Problem, size: int) -> list[slice]:
    """Chunks of `size` tokens, rounded up to a multiple of four so that all are aligned and share a compiled kernel."""
    step = max(ceil_div(size, 4), 1) * 4
    return [slice(first, first + step) for first in range(0, len(problem.q), step)]


def launch_on(kernel: triton.JITFunction, programs: int, problem: Problem, *own: object, warps: int) -> None:
    """Launch a Hopper kernel, whose `own` arguments are followed by those that both share."""
    q, kv = aligned(problem.q), aligned(problem.kv)
    indices = problem.indices if problem.indices.stride(2) == 1 else problem.indices.contiguous()
    launch(
        kernel, programs, indices.device, *own, operands_of(q, kv), indices, *indices.stride()[:2],
        problem.key_tokens, problem.groups, problem.group_heads, problem.scale, problem.q.shape[2], num_warps=warps,
    )  # fmt: skip
