"""How every sparse MLA kernel starts: the arguments that all take, and finding a row's ids, queries and keys.

A *row* is one (token, group) pair. It has one list of ids, which all the group's heads share.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, padded, target_of
from longspan.device.storage import Paged, Strided, heads_of_token, paged, strided, tokens_of_head
from longspan.device.tiles import Rows
from longspan.device.visits import IdList
from longspan.ops.sparse_mla import configs
from longspan.ops.sparse_mla.problem import Problem


class Operands(NamedTuple):
    q: Strided
    kv: Strided | Paged


class Indices(NamedTuple):
    """Every row's ids. Kernels take the fields one by one, since `do_not_specialize` does not reach into a tuple."""

    base: tl.tensor
    token_stride: tl.tensor
    group_stride: tl.tensor
    id_stride: tl.tensor
    slots: tl.tensor  # in each row
    key_tokens: tl.tensor


class Row(NamedTuple):
    token: tl.tensor
    group: tl.tensor
    listed: IdList
    queries: Rows  # the group's heads
    keys: Rows


# These change from call to call, and must not select a compiled variant.
COUNTS = ["token_stride", "group_stride", "slots", "key_tokens", "groups", "group_heads"]


@triton.jit
def divide(number: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return number // size, number % size


@triton.jit
def ids_of_row(indices: Indices, token: tl.tensor, group: tl.tensor) -> IdList:
    base = indices.base + (token * indices.token_stride + group * indices.group_stride)
    return IdList(base, indices.id_stride, indices.slots, indices.key_tokens)


@triton.jit
def locate_row(operands: Operands, indices: Indices, row: tl.tensor, groups: tl.tensor, group_heads: tl.tensor) -> Row:
    """`row` is int64."""
    token, group = divide(row, groups)
    queries, keys = heads_of_token(operands.q, token, group * group_heads), tokens_of_head(operands.kv, group)
    return Row(token, group, ids_of_row(indices, token, group), queries, keys)


def operands_of(q: Tensor, kv: Tensor) -> Operands:
    return Operands(strided(q), strided(kv) if kv.dim() == 3 else paged(kv))


def config_of(problem: Problem) -> configs.Config:
    return configs.config_for(target_of(problem.q.device).architecture, problem.q.element_size(), problem.value_dim)


def heads_per_tile(problem: Problem, tiles: configs.Tiles) -> int:
    return min(tiles.heads, padded(problem.group_heads))


def head_tiles(problem: Problem, tiles: configs.Tiles) -> int:
    """Tiles of heads per token, over all groups."""
    return problem.groups * ceil_div(problem.group_heads, heads_per_tile(problem, tiles))


def launch_on(
    kernel: triton.JITFunction, programs: int, problem: Problem, tiles: configs.Tiles, *own: object, **constants: object
) -> None:
    """Launch a portable kernel, whose `own` arguments are followed by those that all share."""
    q, indices = problem.q, problem.indices
    launch(
        kernel, programs, q.device, *own, operands_of(q, problem.kv), indices, *indices.stride(), indices.shape[2],
        problem.key_tokens, problem.groups, problem.group_heads, problem.scale, q.shape[2], problem.value_dim,
        heads_per_tile(problem, tiles), tiles.keys, min(tiles.features, padded(q.shape[2])),
        num_warps=tiles.warps, num_stages=tiles.stages, **constants,
    )  # fmt: skip
