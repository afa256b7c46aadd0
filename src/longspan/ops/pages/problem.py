"""A batch of sequences in a paged cache: as the caller gave it, and resolved, as kernels read it."""

from typing import NamedTuple

from torch import Tensor

from longspan.core.offsets import INT32_MAX


class Given(NamedTuple):
    table: Tensor  # [B, entries], of any values
    lengths: Tensor  # [B], likewise
    offsets: Tensor | None  # [B + 1] of the queries, ordered and in bounds; None for one query each
    pages: int
    page_size: int
    left: int  # keys visible before a query's own position
    by_query: bool  # which form of `Resolved.bounds` is wanted

    @property
    def longest(self) -> int:
        """What a length is clamped to."""
        return min(self.table.shape[1] * self.page_size, INT32_MAX) if self.pages else 0


class Resolved(NamedTuple):
    """All are contiguous int32."""

    table: Tensor  # [B, width]. An entry is -1 unless it is in use, and a page of the cache
    offsets: Tensor  # [B + 1] of the queries
    bounds: Tensor  # each sequence's span [B, 2]; or each query's causal range [S, 2], the table's rows laid end to end
