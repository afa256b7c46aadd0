"""Gathering keys that may be quantised, in the format of `core/pages.py`."""

import triton
import triton.language as tl

from longspan.core import pages
from longspan.device.tiles import Rows, gather_rows, row_addresses
from longspan.ops.sparse_mla.triton_tasks import Row

CODES, SCALED, TAIL_BYTE = tl.constexpr(pages.CODES), tl.constexpr(pages.SCALED), tl.constexpr(pages.TAIL_BYTE)


@triton.jit
def _scaled_codes(keys: Rows, ids: tl.tensor, present: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """As [keys, runs, features], so that a run's scale is loaded once."""
    RUN: tl.constexpr = min(WIDTH, SCALED)
    starts, present = row_addresses(keys, ids)[:, None, None], present[:, None, None]
    runs = first + tl.arange(0, WIDTH // RUN)[None, :, None] * RUN
    codes = tl.load(starts + runs + tl.arange(0, RUN)[None, None, :], present, 0).to(tl.float8e4nv, bitcast=True)
    scales = tl.load((starts + CODES).to(tl.pointer_type(tl.float32)) + runs // SCALED, present, 0.0)
    return (codes.to(tl.float32) * scales).reshape(ids.shape[0], WIDTH)


@triton.jit
def _tail(keys: Rows, ids: tl.tensor, present: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    starts = (row_addresses(keys, ids) + TAIL_BYTE).to(tl.pointer_type(tl.bfloat16))
    return tl.load(starts[:, None] + (tl.arange(0, WIDTH)[None, :] + first - CODES), present[:, None], 0.0)


@triton.jit
def gather_keys(
    row: Row, ids: tl.tensor, present: tl.tensor, first: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`gather_rows` of the keys, in the queries' dtype. A quantised tile lies within the codes, or within the tail."""
    if row.keys.base.dtype.element_ty != tl.uint8:
        tile = gather_rows(row.keys, ids, present, first, end, WIDTH)
    elif first < CODES:
        tile = _scaled_codes(row.keys, ids, present, first, WIDTH).to(row.queries.base.dtype.element_ty)
    else:
        tile = _tail(row.keys, ids, present, first, WIDTH).to(row.queries.base.dtype.element_ty)
    return tile
