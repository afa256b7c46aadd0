"""What the sparse MLA kernels share: reading ids, gathering rows, and the operands of a launch."""

import triton
import triton.language as tl

from longspan.device.launch import ceil_div, launch, padded, target_of
from longspan.ops.sparse_mla import configs
from longspan.ops.sparse_mla.problem import Problem

# Counts that change from call to call must not select a compiled variant.
COUNTS = ["token_stride", "group_stride", "count", "key_tokens", "groups", "group_heads"]
SCAN = tl.constexpr(1024)  # ids per step of a pass over a row's ids alone


@triton.jit
def divide(number: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return number // size, number % size


@triton.jit
def load_ids(
    ids: tl.tensor, id_stride: tl.tensor, first: tl.tensor, end: tl.tensor, key_tokens: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The ids in slots `first..first + KEYS`, and which of them name a key."""
    slots = first + tl.arange(0, KEYS)
    loaded = tl.load(ids + slots.to(tl.int64) * id_stride, slots < end, -1)
    return loaded, (loaded >= 0) & (loaded < key_tokens)


@triton.jit
def used_slots(
    ids: tl.tensor, id_stride: tl.tensor, first: tl.tensor, end: tl.tensor, key_tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """One past the last slot in `first..end` that names a key, or 0; and how many name one."""
    ends = tl.zeros((SCAN,), tl.int32)
    counts = ends
    for start in range(first, end, SCAN):
        _, valid = load_ids(ids, id_stride, start, end, key_tokens, SCAN)
        ends = tl.where(valid, start + 1 + tl.arange(0, SCAN), ends)
        counts += valid.to(tl.int32)
    return tl.max(ends), tl.sum(counts)


@triton.jit
def gather(
    base: tl.tensor, row_stride: tl.tensor, feature_stride: tl.tensor, rows: tl.tensor, valid: tl.tensor,
    first: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, WIDTH] from feature `first`. Rows that are not `valid`, and features from `end`, read as 0."""
    features = first + tl.arange(0, WIDTH)[None, :]
    addresses = base + rows.to(tl.int64)[:, None] * row_stride + features.to(tl.int64) * feature_stride
    return tl.load(addresses, valid[:, None] & (features < end), 0.0)


@triton.jit
def store_rows(
    base: tl.tensor, rows: tl.tensor, valid: tl.tensor, first: tl.tensor, tile: tl.tensor, length: tl.tensor
) -> None:
    """The inverse of `gather`, into contiguous rows of `length` features."""
    features = first + tl.arange(0, tile.shape[1])[None, :]
    addresses = base + rows.to(tl.int64)[:, None] * length + features
    tl.store(addresses, tile.to(base.dtype.element_ty), valid[:, None] & (features < length))


def config_of(problem: Problem) -> configs.Config:
    return configs.config_for(target_of(problem.q.device).architecture, problem.q.element_size(), problem.value_dim)


def head_tile(problem: Problem, tiles: configs.Tiles) -> int:
    return min(tiles.heads, padded(problem.group_heads))


def head_tiles(problem: Problem, tiles: configs.Tiles) -> int:
    """Tiles of heads per token, over all groups."""
    return problem.groups * ceil_div(problem.group_heads, head_tile(problem, tiles))


def launch_on(
    kernel: triton.JITFunction,
    programs: int,
    problem: Problem,
    tiles: configs.Tiles,
    *leading: object,
    **constants: object,
) -> None:
    """Launch a kernel whose own `leading` arguments are followed by those that all share."""
    q, kv, indices = problem.q, problem.kv, problem.indices
    launch(
        kernel, programs, q.device, *leading,
        q, kv, indices, q.stride(), kv.stride(), *indices.stride(),
        indices.shape[2], kv.shape[0], problem.groups, problem.group_heads, problem.scale,
        q.shape[2], problem.value_dim, head_tile(problem, tiles), tiles.keys, min(tiles.features, padded(q.shape[2])),
        num_warps=tiles.warps, num_stages=tiles.stages, **constants,
    )  # fmt: skip
