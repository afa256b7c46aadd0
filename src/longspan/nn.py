"""Module forms of the activations. They hold no parameters or buffers."""

import torch
from torch import Tensor

from longspan.ops.swiglu.api import checked_options, swiglu

__all__ = ["SwiGLU", "SwiGLU7"]


class SwiGLU(torch.nn.Module):
    """`longspan.swiglu` with fixed options."""

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        limit: float | None = None,
        up_bias: float = 0.0,
        interleaved: bool = False,
        out_dtype: torch.dtype | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        options = checked_options(alpha, limit, up_bias, interleaved, out_dtype, backend)
        self.alpha, self.limit, self.up_bias, self.interleaved = options
        self.out_dtype = out_dtype
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return swiglu(
            x,
            alpha=self.alpha,
            limit=self.limit,
            up_bias=self.up_bias,
            interleaved=self.interleaved,
            out_dtype=self.out_dtype,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, limit={self.limit}, up_bias={self.up_bias}, interleaved={self.interleaved}"


class SwiGLU7(SwiGLU):
    """`longspan.swiglu7` with fixed options."""

    def __init__(
        self,
        alpha: float = 1.702,
        limit: float | None = 7.0,
        out_dtype: torch.dtype | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__(alpha=alpha, limit=limit, up_bias=1.0, interleaved=True, out_dtype=out_dtype, backend=backend)
