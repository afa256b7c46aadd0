"""What the Hopper forward and backward share: their tile shape, row copies and argument list.

A tile is 64 rows of heads or keys. Gluon's shapes are powers of two, so 576 features are 512 and a tail.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from longspan.device.hopper import aligned, copy_rows
from longspan.device.launch import ceil_div, launch
from longspan.ops.sparse_mla.problem import Problem

TILE = gl.constexpr(64)
VALUES = gl.constexpr(512)
TAIL = gl.constexpr(64)
COUNTS = ["tasks", "token_stride", "group_stride", "count", "key_tokens", "groups", "group_heads"]


@gluon.jit
def locate(task: gl.tensor, groups: gl.tensor, group_heads: gl.tensor) -> gl.tuple:
    """A task is up to 64 heads of one token and group: (token, group, first head, head count)."""
    blocks = gl.cdiv(group_heads, TILE)
    row, first = task // blocks, task % blocks * TILE
    group = (row % groups).to(gl.int64)
    return (row // groups).to(gl.int64), group, group * group_heads + first, gl.minimum(group_heads - first, TILE)


@gluon.jit
def load_ids(row: gl.tensor, first: gl.tensor, end: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    slots = first + gl.arange(0, TILE, LAYOUT)
    return gl.load(row + slots, slots < end, -1)


@gluon.jit
def names_a_key(ids: gl.tensor, key_tokens: gl.tensor) -> gl.tensor:
    return (ids >= 0) & (ids < key_tokens)


@gluon.jit
def copy_with_tail(
    target: gl.shared_memory_descriptor, tail: gl.shared_memory_descriptor, rows: gl.tensor, present: gl.tensor,
    DIM: gl.constexpr,
) -> None:  # fmt: skip
    copy_rows(target, rows, present)
    if DIM > VALUES:
        copy_rows(tail, rows + VALUES, present)


def task_count(problem: Problem) -> int:
    return len(problem.q) * problem.groups * ceil_div(problem.group_heads, TILE.value)


def token_chunks(problem: Problem, size: int) -> list[slice]:
    """Of `size` tokens, rounded up to four so that slices stay aligned and share one compiled kernel."""
    step = max(ceil_div(size, 4), 1) * 4
    return [slice(first, first + step) for first in range(0, len(problem.q), step)]


def launch_on(kernel: triton.JITFunction, programs: int, problem: Problem, *leading: object, warps: int) -> None:
    """Launch a kernel whose own `leading` arguments are followed by those that both share."""
    q, kv = aligned(problem.q), aligned(problem.kv)
    indices = problem.indices if problem.indices.stride(2) == 1 else problem.indices.contiguous()
    launch(
        kernel, programs, indices.device, *leading,
        q, q.stride()[:2], kv, kv.stride()[:2], indices, *indices.stride()[:2],
        len(problem.kv), problem.groups, problem.group_heads, problem.scale, problem.q.shape[2], num_warps=warps,
    )  # fmt: skip
