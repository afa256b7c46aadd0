"""Listing the keys that each row sees side by side, for batch invariance.

Which keys share a tile then follows from the keys and their order, and not from where a list has padding.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from longspan.device.launch import launch
from longspan.device.visits import keys_at, list_of_row

PLACES = 512  # per step
CHUNK_PLACES = 2**24  # that are listed at once. The chunk before may still be held


@triton.jit(do_not_specialize=range(1, 11))
def _compact_kernel(
    compact: tl.tensor, places: tl.tensor, lists: tl.tensor,
    id_base: tl.tensor, token_stride: tl.tensor, list_stride: tl.tensor, id_stride: tl.tensor,
    ends: tl.tensor, end_stride: tl.tensor, slots: tl.tensor, key_tokens: tl.tensor,
    BLOCK: tl.constexpr, PLACES: tl.constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0).to(tl.int64)
    listed = list_of_row(
        id_base, token_stride, list_stride, id_stride, ends, end_stride, slots, key_tokens,
        number // lists, number % lists,
    )  # fmt: skip
    compact += number * places
    written = 0
    for first in range(0, slots * BLOCK, PLACES):
        keys, present = keys_at(listed, first, PLACES, BLOCK)
        tl.store(compact + written + tl.cumsum(present.to(tl.int32), 0) - 1, keys, present)
        written += tl.sum(present.to(tl.int32))
    for first in range(written, places, PLACES):
        rest = first + tl.arange(0, PLACES)
        tl.store(compact + rest, -1, rest < places)


def compact_chunks(
    indices: Tensor, key_tokens: int, block_size: int = 1, ends: Tensor | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Some tokens, and int32 `[tokens, lists, places]`: each list's keys one by one, in order, then -1."""
    tokens, lists, slots = indices.shape
    places = slots * min(block_size, key_tokens)
    step = max(CHUNK_PLACES // max(lists * places, 1) // 16, 1) * 16  # so that every chunk is aligned as the first is
    for first in range(0, tokens, step):
        rows = slice(first, first + step)
        ids = indices[rows]
        compact = ids.new_empty((ids.shape[0], lists, places), dtype=torch.int32)
        launch(
            _compact_kernel, ids.shape[0] * lists, ids.device, compact, places, lists, ids, *ids.stride(),
            *((None, 0) if ends is None else (ends[rows], ends.stride(0))), slots, key_tokens, block_size, PLACES,
        )  # fmt: skip
        yield rows, compact
