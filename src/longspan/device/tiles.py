"""Loading and storing [rows, features] tiles, with any strides and 64-bit addresses."""

from typing import NamedTuple

import triton
import triton.language as tl


class Rows(NamedTuple):
    """A [rows, features] matrix in memory. Kernels load their operands through one; `storage.py` finds it."""

    base: tl.tensor
    row_stride: tl.tensor
    feature_stride: tl.tensor


class PagedRows(NamedTuple):
    """`Rows` that lie in pages of `2^page_bits`."""

    base: tl.tensor
    row_stride: tl.tensor
    feature_stride: tl.tensor
    page_stride: tl.tensor
    page_bits: tl.tensor
    table: tl.tensor  # the page of each run of rows, or -1 if those read as 0. Unused if rows are named by their slots


@triton.constexpr_function
def is_paged(operand: tuple[object, ...]) -> bool:
    """Inside a kernel a tuple has lost its class. Only the paged forms of an operand have more than five fields."""
    return len(operand) > 5


@triton.constexpr_function
def width_for(features: int) -> int:
    """The width of a tile that holds `features`: `launch.padded`, for use inside a kernel."""
    return max(16, 1 << (features - 1).bit_length())


@triton.jit
def _tile_addresses(rows: Rows, first: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    row = tl.arange(0, ROWS).to(tl.int64)[:, None]
    feature = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    corner = rows.base + tl.cast(first, tl.int64) * rows.row_stride
    return corner + (row * rows.row_stride + feature * rows.feature_stride)


@triton.jit
def _in_page(rows: PagedRows, page: tl.tensor, row: tl.tensor) -> tl.tensor:
    within = row & ((1 << rows.page_bits) - 1)
    return rows.base + (page.to(tl.int64) * rows.page_stride + within.to(tl.int64) * rows.row_stride)


@triton.jit
def _at_slots(rows: PagedRows, slots: tl.tensor) -> tl.tensor:
    return _in_page(rows, slots >> rows.page_bits, slots)


@triton.jit
def look_up_rows(rows: PagedRows, ids: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where each of a table's rows `ids` begins, and which of the `wanted` ones have a page."""
    page = tl.load(rows.table + (ids >> rows.page_bits), wanted, -1)
    return _in_page(rows, page, ids), page >= 0


@triton.jit
def load_tile(
    rows: Rows, first: tl.tensor, end: tl.tensor,
    ROWS: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr, CHECK_ROWS: tl.constexpr = True,
    ONE_PAGE: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """[ROWS, WIDTH] from row `first`. Rows from `end` and features from FEATURES read as 0.

    ONE_PAGE says that the rows are paged, and that one page holds the tile.
    """
    if ONE_PAGE:
        start, found = look_up_rows(rows, first, first < end)
        in_page = Rows(start, rows.row_stride, rows.feature_stride)
        tile = load_tile(in_page, 0, tl.where(found, end - first, 0), ROWS, FEATURES, WIDTH)
    elif is_paged(rows):
        ids = first + tl.arange(0, ROWS)
        starts, found = look_up_rows(rows, ids, ids < end)
        tile = load_features(starts[:, None], rows.feature_stride, found, 0, FEATURES, WIDTH, FEATURES < WIDTH)
    else:
        addresses = _tile_addresses(rows, first, ROWS, WIDTH)
        present = tl.arange(0, WIDTH)[None, :] < FEATURES
        if CHECK_ROWS:
            tile = tl.load(addresses, present & (tl.arange(0, ROWS)[:, None] < end - first), 0.0)
        elif FEATURES < WIDTH:
            tile = tl.load(addresses, present, 0.0)
        else:
            tile = tl.load(addresses)
    return tile


@triton.jit
def store_tile(
    base: tl.tensor, row_stride: tl.tensor, first: tl.tensor, end: tl.tensor, tile: tl.tensor, FEATURES: tl.constexpr,
    feature: tl.tensor = 0,
) -> None:  # fmt: skip
    """The inverse of `load_tile`, into a tensor with contiguous features. The tile begins at `feature`."""
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    present = (feature + tl.arange(0, WIDTH)[None, :] < FEATURES) & (tl.arange(0, ROWS)[:, None] < end - first)
    addresses = _tile_addresses(Rows(base + feature, row_stride, 1), first, ROWS, WIDTH)
    tl.store(addresses, tile.to(base.dtype.element_ty), present)


@triton.jit
def row_addresses(rows: Rows, ids: tl.tensor) -> tl.tensor:
    """Where each of the rows `ids` begins. In pages, those are slots."""
    if is_paged(rows):
        addresses = _at_slots(rows, ids)
    else:
        addresses = rows.base + ids.to(tl.int64) * rows.row_stride
    return addresses


@triton.jit
def load_features(
    starts: tl.tensor, feature_stride: tl.tensor, present: tl.tensor, first: tl.tensor, end: tl.tensor,
    WIDTH: tl.constexpr, CHECK_FEATURES: tl.constexpr = True,
) -> tl.tensor:  # fmt: skip
    """`gather_rows` for rows that are not evenly spaced. `starts` [rows, 1] holds the address of each."""
    features = first + tl.arange(0, WIDTH)[None, :]
    addresses = starts + features.to(tl.int64) * feature_stride
    return tl.load(addresses, present[:, None] & (features < end) if CHECK_FEATURES else present[:, None], 0.0)


@triton.jit
def gather_rows(
    rows: Rows, ids: tl.tensor, present: tl.tensor, first: tl.tensor, end: tl.tensor,
    WIDTH: tl.constexpr, CHECK_FEATURES: tl.constexpr = True,
) -> tl.tensor:  # fmt: skip
    """[ids, WIDTH] from feature `first`. Rows that are not `present`, and features from `end`, read as 0."""
    starts = row_addresses(rows, ids[:, None])
    return load_features(starts, rows.feature_stride, present, first, end, WIDTH, CHECK_FEATURES)


@triton.jit
def store_rows(
    base: tl.tensor, ids: tl.tensor, present: tl.tensor, first: tl.tensor, tile: tl.tensor, length: tl.tensor
) -> None:
    """The inverse of `gather_rows`, into contiguous rows of `length` features."""
    features = first + tl.arange(0, tile.shape[1])[None, :]
    addresses = base + ids.to(tl.int64)[:, None] * length + features
    tl.store(addresses, tile.to(base.dtype.element_ty), present[:, None] & (features < length))
