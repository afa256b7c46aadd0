"""Clamped SwiGLU as a plain PyTorch expression."""

import torch
from torch import Tensor

from longspan.core.precision import compute_dtype
from longspan.ops.swiglu.problem import Problem


def swiglu(problem: Problem) -> Tensor:
    x, limit = problem.x.to(compute_dtype(problem.x.dtype)), problem.limit
    width = x.shape[-1] // 2
    gate, up = (x[..., ::2], x[..., 1::2]) if problem.interleaved else (x[..., :width], x[..., width:])
    if limit is not None:
        # Not torch.clamp, whose gradient at the bound differs between torch versions.
        gate = gate.masked_fill(gate > limit, limit)
        up = up.masked_fill(up > limit, limit).masked_fill(up < -limit, -limit)
    return (gate * torch.sigmoid(problem.alpha * gate) * (up + problem.up_bias)).to(problem.out_dtype).contiguous()
