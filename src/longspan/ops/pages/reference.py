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
    (table, offsets, bounds), (sequences, entries) = resolved, given.table.shape
    offsets[:] = torch.arange(sequences + 1, device=table.device) if given.offsets is None else given.offsets
    lengths = given.lengths.long().clamp(0, given.longest)
    pages = given.table.long()
    table.fill_(-1)
    table[:, :entries] = pages.where(entries_in_use(given, lengths, offsets) & (pages >= 0) & (pages < given.pages), -1)
    bounds.zero_()
    if not given.by_query:
        bounds[:, 1] = lengths
        return
    rows = torch.arange(int(offsets[0]), int(offsets[-1]), dtype=offsets.dtype, device=table.device)
    sequence = torch.searchsorted(offsets, rows, right=True) - 1
    start = sequence * (table.shape[1] * given.page_size)
    seen = (lengths[sequence] - (offsets[sequence + 1] - 1 - rows)).clamp(min=0)
    bounds[rows] = torch.stack([start, start + seen], 1).int()


def write(parts: list[tuple[Tensor, Tensor]], slots: Tensor) -> None:
    count, size, _ = parts[0][0].shape
    slots = slots.long()
    inside = (slots >= 0) & (slots < count * size)
    for cache, rows in parts:
        cache[slots[inside] // size, slots[inside] % size] = rows[inside]
