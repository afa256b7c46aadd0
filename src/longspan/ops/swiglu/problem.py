"""A validated SwiGLU call, as every backend receives it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    x: Tensor  # [..., 2 * I]
    alpha: float
    limit: float | None
    up_bias: float
    interleaved: bool
    out_dtype: torch.dtype
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.x.device
