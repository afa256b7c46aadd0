"""Scoring a tile of queries, and what every scoring kernel does with its sums.

A score's bits depend only on its query and key, never on its place in a tile or chunk. A NaN score is stored as -inf.
That frees NaN to mark the keys and groups outside a row's range, as far as the next multiple of STEP on either side.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from longspan.device.maths import INFINITY, dot, relu
from longspan.device.storage import Paged, Strided, tokens_of_head
from longspan.device.tiles import PagedRows, Rows, is_paged, load_tile, look_up_rows, row_addresses
from longspan.ops.select.triton_tasks import (
    COUNTS,
    GROUP,
    LEDGER_ROWS,
    STEP,
    TILE_PROGRAMS,
    Chunk,
    Ranges,
    Window,
    keys_in_any,
    lanes,
    ledger,
    mark_absent,
    needs_groups,
    window_of,
)

BAND = tl.constexpr(16)  # tiles of queries that run together, and share L2


class Operands(NamedTuple):
    q: Strided
    k: Strided | Paged
    weights: Rows  # [queries, heads]


class Factors(NamedTuple):
    """What the sums over heads are multiplied by."""

    k_scale: tl.tensor  # a factor for each key, or None
    k_scale_stride: tl.tensor
    scale: tl.tensor


class PagedFactors(NamedTuple):
    """`Factors` whose `k_scale` lies in pages, as the keys do."""

    k_scale: tl.tensor
    k_scale_stride: tl.tensor
    scale: tl.tensor
    page_stride: tl.tensor
    page_bits: tl.tensor
    table: tl.tensor


@triton.jit
def _scale_rows(factors: PagedFactors) -> PagedRows:
    return PagedRows(factors.k_scale, factors.k_scale_stride, 0, factors.page_stride, factors.page_bits, factors.table)


@triton.jit
def locate_scales(factors: Factors, key: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Their addresses, and which of them exist."""
    if is_paged(factors):
        addresses, present = look_up_rows(_scale_rows(factors), key, key < keys)
    else:
        addresses, present = factors.k_scale + key.to(tl.int64) * factors.k_scale_stride, key < keys
    return addresses, present


@triton.jit
def key_scales(factors: Factors, key: tl.tensor, keys: tl.tensor) -> tl.tensor:
    addresses, present = locate_scales(factors, key, keys)
    return tl.load(addresses, present, 0.0).to(tl.float32)


@triton.jit
def store_scores(
    sums: tl.tensor, factors: Factors, first_key: tl.tensor, keys: tl.tensor, window: Window, grouped: tl.tensor
) -> None:
    """Scale the sums [rows, keys from `first_key`], and store those that lie in each row's window."""
    ROWS: tl.constexpr = sums.shape[0]
    KEYS: tl.constexpr = sums.shape[1]
    scores = sums * factors.scale
    if factors.k_scale is not None:
        scores *= key_scales(factors, first_key + tl.arange(0, KEYS), keys)[None, :]

    # As [rows, lines, LINE keys], a thread stores to few rows, and so needs few addresses and bounds.
    LINE: tl.constexpr = 32
    scores = tl.where(scores == scores, scores, -INFINITY).reshape(ROWS, KEYS // LINE, LINE)
    low, high = window.low[:, None, None], window.high[:, None, None]
    line = ((first_key - window.origin) // LINE)[:, None, None] + tl.arange(0, KEYS // LINE)[None, :, None]
    stored = (line >= 0) & (line < tl.cdiv(high, STEP) * (STEP // LINE))
    column = line * LINE + tl.arange(0, LINE)[None, None, :]
    scores = mark_absent(scores, (column - low).to(tl.uint32) < tl.maximum(high - low, 0).to(tl.uint32))
    tl.store(window.scores[:, None, None] + column, scores, stored)
    if grouped:
        group = line * (LINE // GROUP) + tl.arange(0, LINE // GROUP)[None, None, :]
        maxima = tl.max(scores.reshape(ROWS, KEYS // LINE, LINE // GROUP, GROUP), 3)  # tl.max ignores NaN
        tl.store((window.scores + window.room)[:, None, None] + group, maxima, stored)


@triton.jit
def any_needs_groups(window: Window, LIST: tl.constexpr) -> tl.tensor:
    return tl.max(needs_groups(window.low, window.high, LIST).to(tl.int32)) > 0


@triton.jit
def overlaps(window: Window, first_key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Whether any row needs one of these keys. The windows may leave gaps."""
    offset = first_key - window.origin
    return tl.max(((window.high > tl.maximum(offset, 0)) & (offset > -KEYS)).to(tl.int32)) > 0


@triton.jit
def find_task(chunk: Chunk, QUERIES: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile of queries, its rank among that tile's programs, and their count."""
    program = tl.program_id(0)
    if chunk.planned != 0:
        lane = LANES(32, 1)  # a whole warp's reduction leaves its result in a uniform register
        bounds = tl.load(ledger(chunk) + TILE_PROGRAMS + lane, lane < LEDGER_ROWS // QUERIES, tl.num_programs(0))
        tile, earlier = tl.sum((bounds <= program).to(tl.int32)), tl.max(tl.where(bounds <= program, bounds, 0))
        split, splits = program - earlier, tl.min(tl.where(bounds > program, bounds, tl.num_programs(0))) - earlier
    else:  # under causal ranges, the longest rows first
        tiles = tl.cdiv(chunk.rows, QUERIES)
        splits = tl.num_programs(0) // tiles
        left, place = tiles - program // (BAND * splits) * BAND, program % (BAND * splits)
        tile, split = left - 1 - place % tl.minimum(left, BAND), place // tl.minimum(left, BAND)
    return tile, split, splits


@triton.jit(do_not_specialize=COUNTS)
def score_kernel(
    workspace: tl.tensor, ranges: Ranges, keys: tl.tensor, topk: tl.tensor, score_all: tl.tensor, first: tl.tensor,
    rows: tl.tensor, row_words: tl.tensor, room: tl.tensor, planned: tl.tensor, turn: tl.tensor,
    operands: Operands, factors: Factors,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, LIST: tl.constexpr, KEYS: tl.constexpr,
    QUERIES: tl.constexpr, q_descriptor: tl.tensor, k_descriptor: tl.tensor,
) -> None:  # fmt: skip
    """A program scores a tile of queries on every `splits`-th tile of keys.

    For each tile of keys it loops over the heads, so their sum stays within a thread. The descriptors are for TMA, and
    are None where it cannot read the operands.
    """
    chunk = Chunk(workspace, ranges, keys, topk, score_all, first, rows, row_words, room, planned)
    tile, split, splits = find_task(chunk, QUERIES, lanes)
    if tile * QUERIES >= rows:
        return
    local = tile * QUERIES + tl.arange(0, QUERIES)
    window = window_of(chunk, local, turn)
    begin, end = keys_in_any(window)
    grouped = any_needs_groups(window, LIST)

    first_row = first + tile * QUERIES
    row_weights = row_addresses(operands.weights, first + tl.minimum(local, rows - 1))
    for key_tile_index in range(split, tl.cdiv(end - begin, KEYS), splits):
        first_key = begin + key_tile_index * KEYS
        if overlaps(window, first_key, KEYS):
            if k_descriptor is not None:
                key_tile = k_descriptor.load([first_key, 0])
            else:
                key_tile = load_tile(tokens_of_head(operands.k, 0), first_key, keys, KEYS, DIM, WIDTH)
            sums = tl.zeros((QUERIES, KEYS), tl.float32)
            for head in range(HEADS):
                if q_descriptor is not None:
                    query_tile = q_descriptor.load([first_row, head * DIM])
                else:
                    q = tokens_of_head(operands.q, head)
                    query_tile = load_tile(q, first_row, first + rows, QUERIES, DIM, WIDTH)
                dots = dot(query_tile, key_tile.T)  # comes first, so that the weight is loaded while the product runs
                weight = tl.load(row_weights + tl.cast(head, tl.int64) * operands.weights.feature_stride)
                sums = tl.fma(weight.to(tl.float32)[:, None], relu(dots), sums)
            store_scores(sums, factors, first_key, keys, window, grouped)
