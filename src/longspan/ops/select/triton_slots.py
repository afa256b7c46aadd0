"""Turning the ids that a paged call chose into slots."""

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch

BLOCK = 512


@triton.jit(do_not_specialize=["count", "page_bits"])
def _slots_kernel(
    ids: tl.tensor, count: tl.tensor, table: tl.tensor, page_bits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(ids + place, place < count, -1)
    page = tl.load(table + (key >> page_bits), key >= 0, -1)
    slot = (page << page_bits) + (key & ((1 << page_bits) - 1))
    tl.store(ids + place, tl.where(page >= 0, slot, -1), place < count)


def ids_to_slots(ids: Tensor, table: Tensor, page_size: int) -> None:
    """In place. A key that has no page becomes padding."""
    count = ids.numel()
    launch(_slots_kernel, ceil_div(count, BLOCK), ids.device, ids, count, table, page_size.bit_length() - 1, BLOCK)
