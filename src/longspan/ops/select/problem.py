"""A validated selector call, as every backend receives it, and its memory budget."""

from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    q: Tensor  # [S, H, D]
    k: Tensor  # [Sk, D]. With a table, pages [pages, P, D], which are quantised bytes until a backend runs
    weights: Tensor  # [S, H]
    starts: Tensor  # [S], not yet clamped
    ends: Tensor
    k_scale: Tensor | None  # [Sk], or [pages, P]
    table: Tensor | None  # [B, width], resolved as in `ops/pages`. Keys are numbered along its rows, laid end to end
    topk: int
    scale: float
    query_chunk_size: int | None
    workspace_bytes: int
    return_scores: bool
    batch_invariant: bool
    backend: str | None
    spent_bytes: int = 0  # of the workspace, before the backend starts
    earlier_peak: int = 0  # bytes that the call held at once before that

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def keys(self) -> int:
        return self.k.shape[0] if self.table is None else self.table.numel() * self.k.shape[1]

    @property
    def longest(self) -> int:
        """The most keys that a row's range can hold."""
        return self.k.shape[0] if self.table is None else self.table.shape[1] * self.k.shape[1]

    def chunk_rows(self, bytes_per_row: int, fixed_bytes: int = 0) -> int:
        """The most rows that a backend with these needs may take at once."""
        fixed_bytes += self.spent_bytes
        if self.workspace_bytes < (least := max(fixed_bytes + bytes_per_row, self.earlier_peak)):
            raise ValueError(
                f"workspace_bytes must be at least {least} to score one query of this call, got {self.workspace_bytes}"
            )
        rows = (self.workspace_bytes - fixed_bytes) // bytes_per_row
        return min(rows, self.query_chunk_size or rows, self.q.shape[0])


def allocated(size: int) -> int:
    """What an allocation of `size` bytes takes from torch's GPU allocator."""
    return -(-size // 512) * 512
