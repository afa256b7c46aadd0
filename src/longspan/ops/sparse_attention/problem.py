"""A validated sparse attention call, as every backend receives it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    q: Tensor  # [S, H, D]
    k: Tensor  # [Sk, G, D]
    v: Tensor  # [Sk, G, Dv]
    indices: Tensor  # [S, G or 1, K], each the first key of a run; an id outside 0..Sk-1 is padding
    ends: Tensor | None  # [S], not clamped to 0..Sk. It may be on the CPU until a backend runs
    sink: Tensor | None  # [n, H]
    block_size: int  # keys in a run
    scale: float
    deterministic: bool
    batch_invariant: bool
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def groups(self) -> int:
        return self.k.shape[1]

    @property
    def group_heads(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def places(self) -> int:
        """The most keys that a query can name."""
        return self.indices.shape[2] * self.block_size

    def of_tokens(self, tokens: slice) -> "Problem":
        """The call for some of its queries."""
        ends = None if self.ends is None else self.ends[tokens]
        return self._replace(q=self.q[tokens], indices=self.indices[tokens], ends=ends)
