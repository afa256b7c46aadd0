"""Rotating new tokens and appending them to a cache, in PyTorch calls that never wait on the host."""

import contextlib

import torch
from torch import Tensor

from longspan.core.precision import compute_dtype


def positions_from(lengths: Tensor, count: int) -> Tensor:
    """`[B, count]`."""
    return lengths[:, None] + torch.arange(count, device=lengths.device)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`x [B, L, H, D]` with its leading features turned in pairs, rounded once. `positions` is `[B, L]` or `[B, 1]`."""
    pairs, dtype = cos.shape[1], compute_dtype(x.dtype)
    positions = positions.clamp(0, cos.shape[0] - 1)
    cos, sin = (table[positions].to(dtype)[:, :, None] for table in (cos, sin))
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = x[..., : 2 * pairs].to(dtype).unflatten(-1, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)


def append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, lengths: Tensor, rows: Tensor | None,
    block_table: Tensor | None,
) -> None:  # fmt: skip
    """Store each sequence's new tokens from position `lengths` on, in its pages or its row."""
    positions = positions_from(lengths, k.shape[1])
    if block_table is not None:
        _store(k_cache, v_cache, k, v, *_places_in_pages(block_table, k_cache.shape[1], positions))
    else:
        rows = torch.arange(k.shape[0], device=k.device) if rows is None else rows
        _store(k_cache, v_cache, k, v, rows[:, None].expand_as(positions), positions)


def _places_in_pages(block_table: Tensor, page_size: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's page, or -1 if it lies outside the table, and its place in that page."""
    entries = positions // page_size
    inside = entries.clamp(0, block_table.shape[1] - 1)
    return block_table.gather(1, inside).long().where(entries == inside, -1), positions % page_size


def _store(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> None:
    """`cache[rows, columns] = tokens`, skipping places outside the cache. `rows` and `columns` are `[B, L]`.

    Leaving those out would need their count on the host. Instead each repeats the write of a token that is inside,
    and if there is none, one slot gets its own values back.
    """
    rows, columns = rows.flatten(), columns.flatten()
    safe_rows, safe_columns = rows.clamp(0, k_cache.shape[0] - 1), columns.clamp(0, k_cache.shape[1] - 1)
    inside = (rows == safe_rows) & (columns == safe_columns)
    any_inside, stand_in = inside.max(0, keepdim=True)
    source = torch.arange(inside.shape[0], device=inside.device).where(inside, stand_in)
    places = safe_rows[source], safe_columns[source]
    # A cache that was made in inference mode can be written only there.
    with contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode():
        for cache, tokens in ((k_cache, k), (v_cache, v)):
            cache[places] = tokens.flatten(0, 1)[source].where(any_inside, cache[places])
