"""What the sparse attention kernels share: their arguments, and the walk through a row's keys.

A *row* is one (token, group) pair, whose heads share one list of ids. The id in slot `s` names a *run* of BLOCK keys,
which fill the row's *places* from `s * BLOCK` on.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from longspan.device.launch import ceil_div, launch, target_of
from longspan.device.products import fast_dot
from longspan.device.storage import Strided, strided
from longspan.device.tiles import Rows, gather_rows
from longspan.device.visits import SCAN, IdList, load_ids
from longspan.ops.sparse_attention import configs
from longspan.ops.sparse_attention.problem import Problem


class Operands(NamedTuple):
    q: Strided
    k: Strided
    v: Strided


# These change from call to call, and must not select a compiled variant.
ID_COUNTS = ["token_stride", "list_stride", "end_stride", "slots", "key_tokens", "tokens"]


@triton.jit
def divide(number: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return number // size, number % size


@triton.jit
def survey(listed: IdList, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first place that holds no key, rounded down to a run; and the end of the last run that holds one."""
    first_gap, used = tl.zeros((SCAN,), tl.int32) + listed.end, tl.zeros((SCAN,), tl.int32)
    for start in range(0, listed.end, SCAN):
        slots = start + tl.arange(0, SCAN)
        ids, present = load_ids(listed, start, SCAN)
        first_gap = tl.where(present & (ids <= listed.key_tokens - BLOCK), first_gap, tl.minimum(first_gap, slots))
        used = tl.where(present, slots + 1, used)
    return tl.min(first_gap) * BLOCK, tl.max(used) * BLOCK


@triton.jit
def products_in_steps(
    left: Rows, heads: tl.tensor, real: tl.tensor, right: Rows, keys: tl.tensor, present: tl.tensor,
    DIM: tl.constexpr, FEATURES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[heads, keys] dot products, for operands too large to hold whole."""
    products = tl.zeros((heads.shape[0], keys.shape[0]), tl.float32)
    for feature in range(0, DIM, FEATURES):
        left_part = gather_rows(left, heads, real, feature, DIM, FEATURES)
        products = fast_dot(left_part, gather_rows(right, keys, present, feature, DIM, FEATURES).T, products)
    return products


def config_of(problem: Problem) -> configs.Config:
    head_dim = max(problem.k.shape[2], problem.v.shape[2])
    return configs.config_for(target_of(problem.device).architecture, problem.q.element_size(), head_dim)


def id_arguments(problem: Problem) -> tuple[object, ...]:
    """Those of `list_of_row`, then the count of tokens. They are flat, for `do_not_specialize`."""
    indices, ends = problem.indices, problem.ends
    token_stride, list_stride, id_stride = indices.stride()
    return (
        indices, token_stride, list_stride if indices.shape[1] > 1 else 0, id_stride,
        ends, 0 if ends is None else ends.stride(0), indices.shape[2], problem.k.shape[0], indices.shape[0],
    )  # fmt: skip


def task_count(problem: Problem, tiles: configs.Tiles) -> int:
    """A *task* is one tile of a row's heads."""
    return problem.q.shape[0] * problem.groups * ceil_div(problem.group_heads, tiles.heads)


def launch_tasks(
    kernel: triton.JITFunction, problem: Problem, tiles: configs.Tiles, *own: object, splits: int = 1
) -> None:
    """`splits` programs for each task. The kernel's `own` arguments are followed by those that all share."""
    q, k, v = problem.q, problem.k, problem.v
    launch(
        kernel, task_count(problem, tiles) * splits, q.device, *own,
        Operands(strided(q), strided(k), strided(v)), *id_arguments(problem), problem.groups, problem.scale,
        problem.group_heads, problem.block_size, k.shape[2], v.shape[2], tiles.heads, tiles.keys, tiles.features,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
