"""The kernel that resolves a batch's table and lengths."""

import triton
import triton.language as tl

from longspan.device.launch import ceil_div, launch
from longspan.ops.pages.problem import Given, Resolved

BLOCK = 1024  # entries per program, or queries per step


@triton.jit(do_not_specialize=range(15))
def _resolve_kernel(
    table: tl.tensor, offsets: tl.tensor, bounds: tl.tensor, width: tl.tensor,
    given_table: tl.tensor, row_stride: tl.tensor, entry_stride: tl.tensor, lengths: tl.tensor,
    length_stride: tl.tensor, given_offsets: tl.tensor, queries: tl.tensor, longest: tl.tensor, pages: tl.tensor,
    page_size: tl.tensor, left: tl.tensor, BY_QUERY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BLOCK entries of one sequence. A sequence's first program also writes its offsets and bounds."""
    blocks = tl.cdiv(width, BLOCK)
    sequence, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence * length_stride).to(tl.int64), 0), longest)
    first, end = sequence, sequence + 1
    if given_offsets is not None:
        first, end = tl.load(given_offsets + first).to(tl.int64), tl.load(given_offsets + end).to(tl.int64)

    entry = (block * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    first_seen, end_seen = length - (end - first) - left, tl.where(end > first, length, 0)
    in_use = (entry * page_size < end_seen) & ((entry + 1) * page_size > first_seen)
    page = tl.load(given_table + sequence * row_stride + entry * entry_stride, in_use, -1)
    tl.store(table + sequence * width + entry, tl.where((page >= 0) & (page < pages), page, -1), entry < width)
    if block == 0:
        if sequence == 0:
            tl.store(offsets, first)
        tl.store(offsets + sequence + 1, end)
        if BY_QUERY:  # the first sequence and the last also give the rows outside the offsets their empty ranges
            is_last = tl.program_id(0) + blocks == tl.num_programs(0)
            low, high = tl.where(sequence == 0, 0, first), tl.where(is_last, queries, end)
            for first_row in range(low, high, BLOCK):
                row = first_row + tl.arange(0, BLOCK).to(tl.int64)
                inside = (row >= first) & (row < end)
                start = tl.where(inside, sequence * width * page_size, 0)
                seen = tl.where(inside, tl.maximum(length - (end - 1 - row), 0), 0)
                tl.store(bounds + 2 * row, start, row < high)
                tl.store(bounds + 2 * row + 1, start + seen, row < high)
        else:
            tl.store(bounds + 2 * sequence, 0)
            tl.store(bounds + 2 * sequence + 1, length)


def resolve(given: Given, resolved: Resolved) -> None:
    sequences, width = resolved.table.shape
    launch(
        _resolve_kernel, sequences * ceil_div(width, BLOCK), resolved.table.device, *resolved, width,
        given.table, *given.table.stride(), given.lengths, given.lengths.stride(0), given.offsets,
        resolved.bounds.shape[0], given.longest, given.pages, given.page_size, given.left, given.by_query, BLOCK,
    )  # fmt: skip
