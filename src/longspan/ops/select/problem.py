"""A validated selector call, as every backend receives it, and its memory budget."""

from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    q: Tensor  # [S, H, D]
    k: Tensor  # [Sk, D]
    weights: Tensor  # [S, H]
    starts: Tensor  # [S], not yet clamped
    ends: Tensor
    k_scale: Tensor | None  # [Sk]
    topk: int
    scale: float
    query_chunk_size: int | None
    workspace_bytes: int
    return_scores: bool
    backend: str | None
    spent_bytes: int = 0  # of the workspace, before the backend starts

    @property
    def device(self) -> torch.device:
        return self.q.device

    def chunk_rows(self, bytes_per_row: int, fixed_bytes: int = 0) -> int:
        """The most rows that a backend with these needs may take at once."""
        fixed_bytes += self.spent_bytes
        if self.workspace_bytes < fixed_bytes + bytes_per_row:
            raise ValueError(
                f"workspace_bytes must be at least {fixed_bytes + bytes_per_row} "
                f"to score one query of this call, got {self.workspace_bytes}"
            )
        rows = (self.workspace_bytes - fixed_bytes) // bytes_per_row
        return min(rows, self.query_chunk_size or rows, self.q.shape[0])


def allocated(size: int) -> int:
    """What an allocation of `size` bytes takes from torch's GPU allocator."""
    return -(-size // 512) * 512
