"""Resolving a batch's table, and writing to slots, in PyTorch."""

import torch
from torch import Tensor

from longspan.ops.pages.problem import Given, Resolved


def entries_in_use(given: Given, lengths: Tensor, offsets: Tensor) -> Tensor:
    """[B, entries]: whether any query may see a token of that page."""
    first_token = torch.arange(given.table.shape[1], device=lengths.device) * given.page_size
    lengths, queries = lengths.long()[:, None], offsets.diff()[:, None]
    return (first_token < lengths) & (first_token + given.page_size > lengths - queries - given.left) & (queries > 0)


def resolve(given: Given, resolved: Resolved) -> None:
    """It never waits for the host, since a kernel backend's empty batch comes here too."""
    (table, offsets, bounds), (sequences, entries) = resolved, given.table.shape
    offsets[:] = torch.arange(sequences + 1, device=table.device) if given.offsets is None else given.offsets
    lengths = given.lengths.long().clamp(0, given.longest)
    usable = entries_in_use(given, lengths, offsets) & (given.table >= 0) & (given.table < given.pages)
    table.fill_(-1)[:, :entries].copy_(given.table).masked_fill_(~usable, -1)
    bounds.zero_()
    if not given.by_query:
        bounds[:, 1] = lengths
    elif sequences:
        rows = torch.arange(bounds.shape[0], dtype=offsets.dtype, device=table.device)
        sequence = torch.searchsorted(offsets[1:-1], rows, right=True)
        seen = (lengths[sequence] - (offsets[sequence + 1] - 1 - rows)).clamp(min=0)
        bounds[:, 0] = sequence * (table.shape[1] * given.page_size)
        bounds[:, 1] = bounds[:, 0] + seen
        bounds.masked_fill_(((rows < offsets[0]) | (rows >= offsets[-1]))[:, None], 0)


def write(parts: list[tuple[Tensor, Tensor]], slots: Tensor) -> None:
    count, size, _ = parts[0][0].shape
    slots = slots.long()
    inside = (slots >= 0) & (slots < count * size)
    for cache, rows in parts:
        cache[slots[inside] // size, slots[inside] % size] = rows[inside]
