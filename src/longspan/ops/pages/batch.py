"""Making a batch's table and lengths safe to index with: rejected when wrong on the CPU, clamped on a GPU."""

import torch
from torch import Tensor

from longspan.core import replay
from longspan.core.checks import INDICES, check_tensor
from longspan.core.kernels import wants_reference
from longspan.core.offsets import INT32_MAX, check_offsets, upload
from longspan.core.operator import Op
from longspan.device.obstacles import triton_obstacle
from longspan.ops.offsets.api import ordered_pair
from longspan.ops.pages import reference
from longspan.ops.pages.problem import Given, Resolved

WIDTH_STEP = 16  # entries. Triton compiles one variant for all multiples of 16, so no table's width needs a new one


def resolve_batch(
    q: Tensor, cache: Tensor, block_table: Tensor, key_lengths: Tensor, cu_seqlens_q: Tensor | None,
    left: int, by_query: bool, backend: str | None,
) -> Resolved:  # fmt: skip
    """Checks the arguments that every paged reader shares. `left` and `by_query` are those of `Given`."""
    queries, device = q.shape[0], q.device
    check_tensor("block_table", block_table, ("sequences", "entries"), INDICES, device, or_cpu=True)
    sequences = block_table.shape[0]
    check_tensor("key_lengths", key_lengths, (sequences,), INDICES, device, or_cpu=True)
    if cu_seqlens_q is not None:
        check_offsets("cu_seqlens_q", cu_seqlens_q, device)
        check_tensor("cu_seqlens_q", cu_seqlens_q, (sequences + 1,), INDICES)
    elif queries != sequences:
        raise ValueError(
            f"q must have one query for each of block_table's {sequences} sequences, "
            f"unless cu_seqlens_q says otherwise, got {queries}"
        )
    if by_query and (tokens := sequences * _width(block_table) * cache.shape[1]) > INT32_MAX:
        raise ValueError(
            f"block_table must have room for at most {INT32_MAX} tokens in all, got {tokens}; "
            "cut off the entries that no sequence uses"
        )
    arguments = block_table, key_lengths, cu_seqlens_q, queries, cache.shape[0], cache.shape[1], left, by_query
    return Resolved(*_resolve_batch(*arguments, device, backend))


def _width(table: Tensor) -> int:
    return ((table.shape[1] or 1) + WIDTH_STEP - 1) // WIDTH_STEP * WIDTH_STEP  # `torch.sym_max` would spoil a tape


def resolving_bytes(table: Tensor, queries: int, in_pytorch: bool) -> int:
    """A bound on the memory that `resolve_batch` held while it made this table, in PyTorch or with its kernel."""
    sequences, width = table.shape
    return 16 * (sequences + 2) * width + 64 * sequences + (64 if in_pytorch else 8) * queries + 2**13


def _check_values(given: Given, cu_seqlens_q: Tensor | None) -> None:
    """Of those that are on the CPU. Which entries are in use depends on the lengths and the offsets."""
    table, lengths = given.table, given.lengths
    if not replay.on_host(lengths):
        return
    for (place,) in ((lengths < 0) | (lengths > given.longest)).nonzero()[:1].tolist():
        raise ValueError(
            f"key_lengths must lie in 0..{given.longest}, which is all that block_table and the cache have room for, "
            f"but key_lengths[{place}] = {int(lengths[place])}"
        )
    offsets = torch.arange(len(lengths) + 1, device="cpu") if cu_seqlens_q is None else cu_seqlens_q
    if replay.on_host(table) and replay.on_host(offsets):
        outside = reference.entries_in_use(given, lengths, offsets) & ((table < 0) | (table >= given.pages))
        for place in outside.nonzero()[:1].tolist():
            raise ValueError(
                f"block_table must name one of the cache's {given.pages} pages wherever it is in use, "
                f"but block_table{place} = {int(table[tuple(place)])}"
            )


def _empty(
    table: Tensor, lengths: Tensor, cu_seqlens_q: Tensor | None, queries: int, pages: int, page_size: int, left: int,
    by_query: bool, device: torch.device, backend: str | None,
) -> list[Tensor]:  # fmt: skip
    sequences = table.shape[0]
    shapes = (sequences, _width(table)), (sequences + 1,), (queries if by_query else sequences, 2)
    return [table.new_empty(shape, dtype=torch.int32, device=device) for shape in shapes]


def _resolve(
    table: Tensor, lengths: Tensor, cu_seqlens_q: Tensor | None, queries: int, pages: int, page_size: int, left: int,
    by_query: bool, device: torch.device, backend: str | None,
) -> list[Tensor]:  # fmt: skip
    offsets = None
    if cu_seqlens_q is not None:
        (offsets,) = ordered_pair.run(cu_seqlens_q, queries, "cu_seqlens_q", None, 0, "", device, backend)
    given = Given(table, lengths, offsets, pages, page_size, left, by_query)
    _check_values(given, cu_seqlens_q)
    if device.type == "meta":
        return _empty(table, lengths, offsets, queries, pages, page_size, left, by_query, device, backend)
    given = given._replace(table=upload(table, device), lengths=upload(lengths, device))
    results = _empty(given.table, lengths, offsets, queries, pages, page_size, left, by_query, device, backend)
    if wants_reference(backend, device) or triton_obstacle(given.table) or not table.shape[0]:
        reference.resolve(given, Resolved(*results))
    else:
        from longspan.ops.pages import triton_resolve

        triton_resolve.resolve(given, Resolved(*results))
    return results


_resolve_batch = Op("resolve_batch", _resolve, _empty)
