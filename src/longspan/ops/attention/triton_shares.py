"""Sharing out the decoding kernel's work by each sequence's own lengths, which only the device knows.

A *piece* is one tile of a sequence's queries against one split of their keys. A sequence gets pieces in proportion to
its work, so all pieces take about as long. A sequence with one split writes its results itself. The others write
partial results, which a last launch merges.

The *ledger* has a row for each sequence, -1 and B included (see `device/storage.py`), and a last row of totals.
A *lone* sequence, with neither offsets nor spans, needs none: the host knows its lengths, and applies the same rule.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch, target_of
from longspan.device.merge import TILE_ELEMENTS, merge_row, merge_splits
from longspan.device.storage import Packing, packing_of, span_of, within_offsets
from longspan.ops.attention.problem import Problem
from longspan.ops.attention.triton_tasks import COUNTS

MOST_SPLITS = 128
FEW_SPLITS = 16  # up to this many are merged by a smaller tile
LEAST_SHARE = 256  # keys; merging a shorter share would cost more time than splitting saves
BLOCK = 1024  # sequences per step
MERGERS_PER_PROCESSOR = 8

# The ledger's columns. The first three count what the sequences before this one have.
PIECES = tl.constexpr(0)
SPLIT_QUERIES = tl.constexpr(1)  # queries whose keys are split
PARTIALS = tl.constexpr(2)  # those queries, once for each split
SPLITS = tl.constexpr(3)
COLUMNS = tl.constexpr(4)


class Shares(NamedTuple):
    ledger: tl.tensor  # int32 [B + 3, COLUMNS]; None for a lone sequence
    partial_out: tl.tensor  # float32, in the order: query, head, split, feature
    partial_lse: tl.tensor


class Place(NamedTuple):
    """A number in one of the ledger's counts."""

    sequence: tl.tensor
    within: tl.tensor  # counted from the sequence's first
    splits: tl.tensor
    first_partial: tl.tensor


@triton.jit
def ledger_total(ledger: tl.tensor, sequences: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(ledger + (sequences.to(tl.int64) + 2) * COLUMNS + COLUMN)


@triton.jit
def find_in_ledger(ledger: tl.tensor, sequences: tl.tensor, number: tl.tensor, COLUMN: tl.constexpr) -> Place:
    """Bisect for the last row that begins at or before `number`, which is below the total."""
    row, highest = number * 0, sequences + 1
    while row < highest:
        middle = (row + highest + 1) >> 1
        reached = tl.load(ledger + middle.to(tl.int64) * COLUMNS + COLUMN) <= number
        row, highest = tl.where(reached, middle, row), tl.where(reached, highest, middle - 1)
    entry = ledger + row.to(tl.int64) * COLUMNS
    return Place(row - 1, number - tl.load(entry + COLUMN), tl.load(entry + SPLITS), tl.load(entry + PARTIALS))


@triton.jit
def _lengths(packing: Packing, sequence: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Of a block of sequences, which may run past the last."""
    exists = within_offsets(sequence, sequences) if packing.bounds is None else sequence <= sequences
    return tl.where(exists, span_of(packing, tl.minimum(sequence, sequences), sequences, tokens).length, 0)


@triton.jit(do_not_specialize=[*COUNTS, "wanted", "tile_queries"])
def _ledger_kernel(
    ledger: tl.tensor, wanted: tl.tensor, tile_queries: tl.tensor, query_packing: Packing, key_packing: Packing,
    sequences: tl.tensor, query_tokens: tl.tensor, key_tokens: tl.tensor, left: tl.tensor,
    LEAST_SHARE: tl.constexpr, MOST_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds up the work, and then deals out at most `wanted` pieces to the sequences that it splits."""
    work = tl.zeros((), tl.int64)
    pieces, split_queries, partials = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for dealing in tl.static_range(2):
        for first in range(0, sequences + 3, BLOCK):
            row = first + tl.arange(0, BLOCK)
            queries = _lengths(query_packing, row - 1, sequences, query_tokens)
            keys = tl.where(
                within_offsets(row - 1, sequences), _lengths(key_packing, row - 1, sequences, key_tokens), 0
            )
            reach = tl.minimum(keys, queries + left).to(tl.int64)  # the keys that any of the queries sees
            tiles = tl.cdiv(queries, tile_queries)
            if not dealing:
                work += tl.sum(tiles * reach)
            else:
                deserved = tl.minimum(reach * wanted // tl.maximum(work, 1), reach // LEAST_SHARE)
                splits = tl.maximum(tl.minimum(deserved, MOST_SPLITS), 1).to(tl.int32)
                own_pieces, own_queries = tiles * splits, tl.where(splits > 1, queries, 0)
                own_partials = own_queries * splits
                entry, real = ledger + row.to(tl.int64) * COLUMNS, row < sequences + 3
                tl.store(entry + PIECES, pieces + tl.cumsum(own_pieces) - own_pieces, real)
                tl.store(entry + SPLIT_QUERIES, split_queries + tl.cumsum(own_queries) - own_queries, real)
                tl.store(entry + PARTIALS, partials + tl.cumsum(own_partials) - own_partials, real)
                tl.store(entry + SPLITS, splits, real)
                pieces += tl.sum(own_pieces)
                split_queries += tl.sum(own_queries)
                partials += tl.sum(own_partials)


@triton.jit(do_not_specialize=COUNTS)
def _merge_kernel(
    out: tl.tensor, lse: tl.tensor, sink: tl.tensor, shares: Shares,
    query_packing: Packing, sequences: tl.tensor, query_tokens: tl.tensor, heads: tl.tensor,
    VALUE_DIM: tl.constexpr, MOST_SPLITS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """Programs stride over the split queries, their heads, and parts of their features."""
    parts = tl.cdiv(VALUE_DIM, FEATURES)
    units = ledger_total(shares.ledger, sequences, SPLIT_QUERIES) * heads * parts
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        place = find_in_ledger(shares.ledger, sequences, tl.cast(unit // (heads * parts), tl.int32), SPLIT_QUERIES)
        token = span_of(query_packing, place.sequence, sequences, query_tokens).start + place.within
        head = unit // parts % heads
        merge_row(
            out, lse, sink, shares.partial_out, shares.partial_lse, token * heads + head, head,
            partial_place(place, place.within, head, heads), place.splits, unit % parts,
            VALUE_DIM, MOST_SPLITS, FEATURES,
        )  # fmt: skip


@triton.jit
def partial_place(place: Place, query: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where the partial results begin for one head of the sequence's query."""
    return place.first_partial.to(tl.int64) * heads + (query.to(tl.int64) * heads + head) * place.splits


def share_out(problem: Problem, wanted: int, tile_queries: int) -> Shares | None:
    """Aims for `wanted` pieces in all. None if the shapes alone show that no sequence would be split."""
    q, k, (tokens, heads, _) = problem.q, problem.k, problem.q.shape
    most_splits = min(wanted, min(problem.key_tokens, tokens + problem.left) // LEAST_SHARE, MOST_SPLITS)
    lone = problem.query_offsets is None and problem.key_bounds is None
    if lone:
        most_splits = min(most_splits, wanted // ceil_div(tokens, tile_queries))
    if most_splits < 2:
        return None
    if lone:
        partial_lse = q.new_empty(tokens, heads, most_splits, dtype=torch.float32)
        return Shares(None, partial_lse.new_empty(tokens, heads, most_splits, problem.v.shape[-1]), partial_lse)
    ledger = q.new_empty((problem.sequences + 3, COLUMNS.value), dtype=torch.int32)
    launch(
        _ledger_kernel, 1, q.device, ledger, wanted, tile_queries,
        packing_of(q, problem.query_offsets), packing_of(k, problem.key_bounds),
        problem.sequences, tokens, problem.key_tokens, problem.left, LEAST_SHARE, MOST_SPLITS, BLOCK, num_warps=16,
    )  # fmt: skip
    partials = min(wanted * min(tile_queries, tokens), tokens * most_splits) * heads
    partial_lse = q.new_empty(partials, dtype=torch.float32)
    return Shares(ledger, partial_lse.new_empty(partials, problem.v.shape[-1]), partial_lse)


def merge_shares(problem: Problem, shares: Shares, out: Tensor, lse: Tensor, sink: Tensor | None) -> None:
    if shares.ledger is None:
        most_splits = FEW_SPLITS if shares.partial_lse.shape[2] <= FEW_SPLITS else MOST_SPLITS
        merge_splits(out, lse, sink, shares.partial_out, shares.partial_lse, most_splits)
        return
    (tokens, heads, value_dim), features = out.shape, TILE_ELEMENTS // MOST_SPLITS
    most = MERGERS_PER_PROCESSOR * target_of(out.device).processors
    launch(
        _merge_kernel, min(tokens * heads * ceil_div(value_dim, features), most), out.device, out, lse, sink, shares,
        packing_of(problem.q, problem.query_offsets), problem.sequences, tokens, heads,
        value_dim, MOST_SPLITS, features,
    )  # fmt: skip
