"""How the indexer loss's kernels start: the arguments that they share, and finding a row's keys.

A *row* is one query. In the sparse stage it has a list of ids. In the dense stage it has a range of keys, and a launch
covers one *panel* of consecutive keys. A *slot* is a place in the list, or in the panel.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.storage import Strided, strided
from longspan.device.tiles import Rows
from longspan.device.visits import IdList
from longspan.ops.indexer_loss.problem import Problem

# These change from call to call, and must not select a compiled variant.
COUNTS = ["rows", "slots", "first_key", "keys"]


class Indexer(NamedTuple):
    """The operands of the scores."""

    q: Strided
    k: Strided
    weights: Rows  # [rows, heads]


class Ranges(NamedTuple):
    """Each row's keys in the dense stage. Both are contiguous, not yet clamped, and count from the call's first key."""

    starts: tl.tensor
    ends: tl.tensor


def indexer_of(problem: Problem) -> Indexer:
    weights = Rows(problem.weights, *problem.weights.stride())
    return Indexer(strided(problem.index_q), strided(problem.index_k), weights)


def id_rows(indices: Tensor) -> Rows:
    """The [rows, 1, slots] ids as a matrix."""
    return Rows(indices, indices.stride(0), indices.stride(2))


@triton.jit
def row_ids(indices: Rows, row: tl.tensor, slots: tl.tensor, keys: tl.tensor) -> IdList:
    """`row` is int64."""
    return IdList(indices.base + row * indices.row_stride, indices.feature_stride, slots, keys)


@triton.jit
def _slot_of(key: tl.tensor, first_key: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Any integer, clamped to the panel's ends."""
    return tl.minimum(tl.maximum(key, first_key) - first_key, keys).to(tl.int32)


@triton.jit
def panel_ranges(
    ranges: Ranges, row: tl.tensor, rows: tl.tensor, first_key: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's slots `low..high` in the panel of `keys` keys from `first_key`.

    A row without any gets `keys..0`, so it affects neither the least `low` nor the greatest `high` of a tile of rows.
    """
    low = _slot_of(tl.load(ranges.starts + row, row < rows, 0), first_key, keys)
    high = _slot_of(tl.load(ranges.ends + row, row < rows, 0), first_key, keys)
    return tl.where(low < high, low, keys), tl.where(low < high, high, 0)
