"""Clamped SwiGLU as a plain PyTorch expression."""

import torch
from torch import Tensor

from longspan.core.precision import compute_dtype


def swiglu(
    x: Tensor, alpha: float, limit: float | None, up_bias: float, interleaved: bool, out_dtype: torch.dtype
) -> Tensor:
    x = x.to(compute_dtype(x.dtype))
    width = x.shape[-1] // 2
    gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :width], x[..., width:])
    if limit is not None:
        # Not torch.clamp, whose gradient at the bound differs between torch versions.
        gate = gate.masked_fill(gate > limit, limit)
        up = up.masked_fill(up > limit, limit).masked_fill(up < -limit, -limit)
    return (gate * torch.sigmoid(alpha * gate) * (up + up_bias)).to(out_dtype).contiguous()
