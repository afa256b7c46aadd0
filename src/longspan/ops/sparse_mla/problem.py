"""A validated sparse MLA call, as every backend receives it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    q: Tensor  # [S, H, D]
    kv: Tensor  # [Sk, G, D]
    indices: Tensor  # [S, G, K]; an id outside 0..Sk-1 is padding
    sink: Tensor | None  # [n, H]
    scale: float
    value_dim: int
    deterministic: bool  # in the backward, also if torch's global switch is on
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def groups(self) -> int:
        return self.kv.shape[1]

    @property
    def group_heads(self) -> int:
        return self.q.shape[1] // self.kv.shape[1]
