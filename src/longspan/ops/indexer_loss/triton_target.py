"""Attention's side of the loss: its `lse`, and its probabilities summed over heads.

Keys lie along a tile's rows and (query, head) pairs along its columns, so the sum over heads stays
within a warp and needs no second accumulator. A sparse tile has one query; a dense one has several.

A tile's heads belong to one group, and its keys have the same place in their pools. So a slot's target may be the sum
of several *passes*: one for each tile of heads and each place.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.core.sinks import merged_sink
from longspan.device.cache import band_width
from longspan.device.launch import ceil_div, launch, padded, target_of
from longspan.device.maths import INFINITY, LOG2_E, dot
from longspan.device.softmax import advance_softmax, base2_lse, finish_softmax
from longspan.device.storage import Strided, pair_addresses, strided, tokens_of_head
from longspan.device.tiles import Rows, load_features, row_addresses
from longspan.device.visits import cut_at, load_ids, used_slots
from longspan.ops.indexer_loss import configs
from longspan.ops.indexer_loss.problem import Problem
from longspan.ops.indexer_loss.triton_tasks import COUNTS, Ranges, id_rows, panel_ranges, row_ids

MASK_ELEMENTS = 2**24  # `_clear_outside` takes this many at a time, which bounds the memory of its masks


@triton.jit(do_not_specialize=[*COUNTS, "key_tokens", "splits", "earlier_stride"])
def _target_kernel(
    q: Strided, kv: Strided, scale: tl.tensor, indices: Rows, slots: tl.tensor, ranges: Ranges,
    rows: tl.tensor, first_key: tl.tensor, keys: tl.tensor, splits: tl.tensor,
    pool_starts: tl.tensor, key_tokens: tl.tensor,
    lse: tl.tensor, earlier: tl.tensor, earlier_stride: tl.tensor, target: tl.tensor, target_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, QUERIES: tl.constexpr, HEAD_TILE: tl.constexpr, KEYS: tl.constexpr,
    STEP: tl.constexpr, GROUPS: tl.constexpr, POOL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `target`, given attention's `lse`. If `target` is None, it writes `lse` instead: that of these keys and
    of `earlier`, which is None, the sinks, or the `lse` of earlier bands.

    The sparse stage passes `indices`, and the dense stage `ranges`. The other is None. Both count index keys, which
    are also the rows of `kv` if `pool_starts` is None.
    """
    RAGGED: tl.constexpr = DIM % STEP != 0
    GROUP_HEADS: tl.constexpr = HEADS // GROUPS
    GROUP_TILES: tl.constexpr = (GROUP_HEADS + HEAD_TILE - 1) // HEAD_TILE
    PASSES: tl.constexpr = GROUPS * GROUP_TILES * POOL
    first_row = ((tl.cdiv(rows, QUERIES) - 1 - tl.program_id(0) // splits) * QUERIES).to(tl.int64)
    column = tl.arange(0, QUERIES * HEAD_TILE)
    row = first_row + column // HEAD_TILE
    if indices is not None:
        listed = row_ids(indices, first_row, slots, keys)
        end, _used = used_slots(listed, 0)
        first_tile = 0
    else:
        low, high = panel_ranges(ranges, row, rows, first_key, keys)
        first_tile, end = tl.min(low) // KEYS + tl.program_id(0) % splits, tl.max(high)

    for head_tile in range(GROUPS * GROUP_TILES):
        group = head_tile // GROUP_TILES if GROUPS > 1 else 0
        in_group = (head_tile - group * GROUP_TILES) * HEAD_TILE + column % HEAD_TILE
        head, live = (group * GROUP_HEADS + in_group).to(tl.int64), (row < rows) & (in_group < GROUP_HEADS)
        query_rows = pair_addresses(q, row, head)[:, None]
        if target is None:
            running_max = tl.full(column.shape, -INFINITY, tl.float32)
            running_sum = tl.zeros(column.shape, tl.float32)

        for place in range(POOL):
            for tile in range(first_tile, tl.cdiv(end, KEYS), splits):
                slot = tile * KEYS + tl.arange(0, KEYS)
                if indices is not None:
                    ids, used = load_ids(cut_at(listed, end), tile * KEYS, KEYS)
                else:
                    ids, used = slot, slot < end
                present = used
                if pool_starts is not None:
                    ids = tl.load(pool_starts + ids, used, 0).to(tl.int64) + place
                    present &= (ids >= 0) & (ids < key_tokens)
                key_rows = row_addresses(tokens_of_head(kv, group), ids)[:, None]
                dots = tl.zeros((KEYS, QUERIES * HEAD_TILE), tl.float32)
                for first in range(0, DIM, STEP):
                    key_part = load_features(key_rows, kv.feature_stride, present, first, DIM, STEP, RAGGED)
                    query_part = load_features(query_rows, q.feature_stride, live, first, DIM, STEP, RAGGED)
                    dots = dot(key_part, query_part.T, dots)

                logits = dots * (scale * LOG2_E)
                if target is None:
                    if indices is not None:
                        visible = present[:, None]
                    else:
                        visible = (slot[:, None] >= low[None, :]) & (slot[:, None] < high[None, :])
                        if pool_starts is not None:
                            visible &= present[:, None]
                    logits = tl.where(visible, logits, -INFINITY).T
                    _, _, running_max, running_sum = advance_softmax(logits, 1.0, running_max, running_sum)
                else:
                    # Loaded afresh, so that it takes no registers during the products.
                    shift = base2_lse(tl.load(lse + row * HEADS + head, live, INFINITY))
                    sums = tl.sum(tl.exp2(logits - shift[None, :]).reshape(KEYS, QUERIES, HEAD_TILE), 2)
                    if pool_starts is not None:
                        sums = tl.where(present[:, None], sums, 0.0)
                    out_row = first_row + tl.arange(0, QUERIES)[None, :]
                    places, stored = target + out_row * target_stride + slot[:, None], used[:, None] & (out_row < rows)
                    if PASSES > 1:
                        sums += tl.load(places, stored & (head_tile + place > 0), 0.0)
                    tl.store(places, sums, stored)
            if target is not None and PASSES > 1:
                tl.debug_barrier()  # the next pass adds to sums that other threads stored

        if target is None:
            others = -INFINITY if earlier is None else tl.load(earlier + row * earlier_stride + head, live, 0.0)
            tl.store(lse + row * HEADS + head, finish_softmax(running_max, running_sum, others)[1], live)


def _launch_target(
    problem: Problem, lse: Tensor, earlier: Tensor | None, target: Tensor | None, first_key: int
) -> None:
    q, kv, indices = problem.q, problem.kv, problem.indices
    (rows, heads, dim), index_keys = q.shape, len(problem.index_k)
    config = configs.target_config_for(target_of(q.device).architecture, q.element_size())
    tiles = config.dense if indices is None else config.sparse
    if problem.pool_starts is not None or kv.shape[1] > 1:
        tiles = configs.for_pools_or_groups(tiles)
    head_tile = min(padded(problem.group_heads, 1 if indices is None else 16), tiles.rows)
    queries = tiles.rows // head_tile if indices is None else 1
    keys = tiles.keys if target is not None else min(tiles.keys, 64)  # the running statistics need registers
    splits = min(tiles.splits, ceil_div(index_keys, keys)) if indices is None and target is not None else 1
    own_keys: tuple[Rows | None, int, Ranges | None]
    if indices is None:
        own_keys = None, 0, Ranges(problem.starts, problem.ends)
    else:
        own_keys = id_rows(indices), indices.shape[2], None
    launch(
        _target_kernel, ceil_div(rows, queries) * splits, q.device,
        strided(q), strided(kv), problem.scale, *own_keys, rows, first_key, index_keys, splits,
        problem.pool_starts, len(kv),
        lse, earlier, heads if earlier is lse else 0, target, 0 if target is None else target.stride(0),
        heads, dim, queries, head_tile, keys, min(tiles.step, padded(dim)), kv.shape[1], problem.pool_size,
        **tiles.options,
    )  # fmt: skip


def bands(problem: Problem) -> Iterator[tuple[Problem, slice]]:
    """The sparse stage takes a launch for each band of slots, so that its keys stay in L2 (see `device/cache.py`)."""
    indices = problem.indices
    if indices is None or (width := band_width(indices.shape[2], problem.kv)) == indices.shape[2]:
        yield problem, slice(None)
        return
    for slots in (slice(first, first + width) for first in range(0, indices.shape[2], width)):
        yield problem._replace(indices=indices[..., slots]), slots


def with_lse(problem: Problem, room: Tensor) -> Problem:
    """If the caller gave no `lse`, compute it into `room`."""
    if problem.lse is not None:
        return problem
    for band, slots in bands(problem):
        _launch_target(band, room, room if slots.start else merged_sink(problem.sink, problem.dtype), None, 0)
    return problem._replace(lse=room)


def _clear_outside(target: Tensor, starts: Tensor, ends: Tensor, first_key: int) -> None:
    """Zero the target outside each row's range, where the kernel leaves stale memory or meaningless sums."""
    key = torch.arange(first_key, first_key + target.shape[1], dtype=torch.int32, device=target.device)
    step = max(MASK_ELEMENTS // len(key), 1)
    for rows in (slice(first, first + step) for first in range(0, len(target), step)):
        target[rows].masked_fill_((key < starts[rows, None]).logical_or_(key >= ends[rows, None]), 0)


def fill_target(problem: Problem, target: Tensor, first_key: int = 0) -> None:
    """Sum over heads and ranks. Only the slots of a row's own keys are meaningful afterwards."""
    assert problem.lse is not None
    for band, slots in bands(problem):
        _launch_target(band, problem.lse, None, target if band is problem else target[:, slots], first_key)
    if problem.head_group is not None and problem.starts is not None and problem.ends is not None:
        ends = problem.ends.clamp(max=first_key + len(problem.index_k))  # the target may be wider than the keys
        _clear_outside(target, problem.starts, ends, first_key)  # NCCL can be set to abort on a NaN
    problem.sum_over_ranks(target)
