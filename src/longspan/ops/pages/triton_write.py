"""The kernel that copies rows to their slots."""

import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import ceil_div, launch
from longspan.device.storage import paged, strided, tokens_of_head
from longspan.device.tiles import gather_rows, row_addresses

ROWS, STEP = 4, 512  # of a tile


@triton.jit(do_not_specialize=["slot_stride", "tokens", "capacity"])
def _write_kernel(
    caches: tl.tuple, sources: tl.tuple, widths: tl.tuple,
    slots: tl.tensor, slot_stride: tl.tensor, tokens: tl.tensor, capacity: tl.tensor,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes every part of ROWS tokens. The tuples hold a `Paged`, a `Strided` and a width for each part."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot = tl.load(slots + token * slot_stride, token < tokens, -1)
    inside = (slot >= 0) & (slot < capacity)
    for part in tl.static_range(len(caches)):
        cache, source = tokens_of_head(caches[part], 0), tokens_of_head(sources[part], 0)
        for first in range(0, widths[part], STEP):
            features = (first + tl.arange(0, STEP)).to(tl.int64)[None, :]
            tile = gather_rows(source, token, inside, first, widths[part], STEP)
            addresses = row_addresses(cache, slot[:, None]) + features * cache.feature_stride
            tl.store(addresses, tile, inside[:, None] & (features < widths[part]))


def write(parts: list[tuple[Tensor, Tensor]], slots: Tensor) -> None:
    caches, sources = zip(*parts, strict=True)
    tokens, (count, size, _) = slots.shape[0], caches[0].shape
    launch(
        _write_kernel, ceil_div(tokens, ROWS), slots.device,
        tuple(map(paged, caches)), tuple(map(strided, sources)), tuple(x.shape[1] for x in sources),
        slots, slots.stride(0), tokens, count * size, ROWS, STEP,
    )  # fmt: skip
