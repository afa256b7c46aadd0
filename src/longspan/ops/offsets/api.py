"""Operations on offsets. Torch would need several launches for each, so on a GPU they have kernels."""

import torch
from torch import Tensor

from longspan.core import replay
from longspan.core.checks import check_int
from longspan.core.offsets import INT32_MAX, check_offsets, empty_bounds, in_order
from longspan.core.operator import Op
from longspan.device.obstacles import triton_obstacle


@replay.replayed
def causal_ranges(cu_seqlens: Tensor, query_len: int, *, query_offset: int = 0) -> tuple[Tensor, Tensor]:
    """Each token's keys under a packed causal mask, for the tokens from `query_offset` on.

    Args:
        cu_seqlens: `[B + 1]` offsets of the sequences.
        query_len: how many tokens to describe.
        query_offset: the first of them.

    Returns:
        int32 `(starts, ends)` of length `query_len`, on `cu_seqlens`' device: the start of the
        token's sequence, and its own position + 1. They are equal for a token outside the offsets.
    """
    check_offsets("cu_seqlens", cu_seqlens, None)
    query_len = check_int("query_len", query_len, 0)
    query_offset = check_int("query_offset", query_offset, 0)
    if query_offset + query_len > INT32_MAX:
        raise ValueError(f"query_offset + query_len must fit int32, got {query_offset + query_len}")
    return _causal_ranges(cu_seqlens, query_len, query_offset)


def _suits_a_kernel(bounds: Tensor) -> bool:
    return not replay.on_host(bounds) and triton_obstacle(bounds) is None


def _empty_ranges(cu_seqlens: Tensor, query_len: int, query_offset: int) -> tuple[Tensor, Tensor]:
    return cu_seqlens.new_empty(query_len, dtype=torch.int32), cu_seqlens.new_empty(query_len, dtype=torch.int32)


def _find_ranges(cu_seqlens: Tensor, query_len: int, query_offset: int) -> tuple[Tensor, Tensor]:
    (ordered,) = _order_both(cu_seqlens, INT32_MAX, "cu_seqlens", None, 0, "", cu_seqlens.device, None)
    if _suits_a_kernel(cu_seqlens):
        from longspan.ops.offsets import triton_kernels

        starts, ends = _empty_ranges(cu_seqlens, query_len, query_offset)
        triton_kernels.fill_ranges(starts, ends, ordered, query_offset)
        return starts, ends
    position = torch.arange(query_offset, query_offset + query_len, dtype=torch.int32, device=ordered.device)
    following = torch.searchsorted(ordered, position, right=True)
    inside = (following > 0) & (following < ordered.shape[0])
    return torch.where(inside, ordered[following - 1], 0), torch.where(inside, position + 1, 0)


def _order_both(
    first: Tensor, first_total: int, first_name: str, second: Tensor | None, second_total: int, second_name: str,
    device: torch.device, backend: str | None,
) -> list[Tensor]:  # fmt: skip
    """`core.offsets.ordered_bounds` of one tensor or two, in one launch."""
    if backend != "reference" and _suits_a_kernel(first) and (second is None or _suits_a_kernel(second)):
        from longspan.ops.offsets import triton_kernels

        ordered = _empty_both(first, first_total, first_name, second, second_total, second_name, device, backend)
        triton_kernels.fill_ordered(ordered, first, first_total, second, second_total)
        return ordered
    ordered = [in_order(first, first_total, first_name, device)]
    return ordered if second is None else [*ordered, in_order(second, second_total, second_name, device)]


def _empty_both(
    first: Tensor, first_total: int, first_name: str, second: Tensor | None, second_total: int, second_name: str,
    device: torch.device, backend: str | None,
) -> list[Tensor]:  # fmt: skip
    return [empty_bounds(bounds, device) for bounds in (first, second) if bounds is not None]


_causal_ranges = Op("causal_ranges", _find_ranges, _empty_ranges)
ordered_pair = Op("ordered_pair", _order_both, _empty_both)
