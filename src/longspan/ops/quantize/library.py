"""fp8 quantisation as a torch.library op, over whichever backend fits."""

from typing import Any

import torch
from torch import Tensor

from longspan.core.backends import choose_backend, limit_obstacle, triton_obstacle, wants_reference
from longspan.core.operator import Operator
from longspan.ops.quantize import reference


def _forward(x: Tensor, rotate: bool, backend: str | None) -> tuple[Tensor, Tensor]:
    dim = x.shape[-1]
    if rotate and dim & (dim - 1):
        raise ValueError(f"x's last size must be a power of two to rotate it, got {dim}")
    values, scales = _fake(x)
    if not wants_reference(backend, x.device):
        obstacle = triton_obstacle(x) or triton_obstacle(values) or limit_obstacle(("a dim", dim, 256))
        if choose_backend("quantize_fp8", backend, {"triton": obstacle}) == "triton":
            from longspan.ops.quantize import triton_kernel

            triton_kernel.quantize(x, rotate, values, scales)
            return values, scales
    reference.quantize(x, rotate, values, scales)
    return values, scales


def _fake(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(x.shape[:2], dtype=torch.float32)


quantize_fp8 = Operator("quantize_fp8", _forward, _fake)
