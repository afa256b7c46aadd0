"""A validated sparse MLA call, as every backend receives it."""

from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core.pages import is_quantised


class Problem(NamedTuple):
    q: Tensor  # [S, H, D]
    kv: Tensor  # [Sk, G, D]. Or pages [pages, P, 1, D], whose slots are the ids; those may be quantised bytes
    indices: Tensor  # [S, G, K]; an id outside 0..Sk-1 is padding
    sink: Tensor | None  # [n, H]
    scale: float
    value_dim: int
    deterministic: bool  # in the backward, also if torch's global switch is on
    batch_invariant: bool
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def groups(self) -> int:
        return self.kv.shape[-2]

    @property
    def key_tokens(self) -> int:
        return self.kv.shape[:-2].numel()

    @property
    def quantised(self) -> bool:
        return is_quantised(self.kv)

    @property
    def group_heads(self) -> int:
        return self.q.shape[1] // self.kv.shape[-2]
