"""Loading and storing [rows, features] tiles, with any strides and 64-bit addresses."""

import triton
import triton.language as tl


@triton.jit
def _addresses(
    base: tl.tensor,
    row_stride: tl.tensor,
    feature_stride: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    rows = tl.arange(0, ROWS).to(tl.int64)[:, None]
    features = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    return base + tl.cast(first, tl.int64) * row_stride + (rows * row_stride + features * feature_stride)


@triton.jit
def load_tile(
    base: tl.tensor,
    row_stride: tl.tensor,
    feature_stride: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    CHECK_ROWS: tl.constexpr = True,
) -> tl.tensor:
    """[ROWS, WIDTH] from row `first`. Rows from `end` and features from FEATURES read as 0."""
    addresses = _addresses(base, row_stride, feature_stride, first, ROWS, WIDTH)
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
    base: tl.tensor,
    row_stride: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    tile: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """The inverse of `load_tile`, into a tensor with contiguous features."""
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1]
    present = (tl.arange(0, WIDTH)[None, :] < FEATURES) & (tl.arange(0, ROWS)[:, None] < end - first)
    tl.store(_addresses(base, row_stride, 1, first, ROWS, WIDTH), tile.to(base.dtype.element_ty), present)
