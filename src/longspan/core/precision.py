"""Full-precision arithmetic for the references, whatever the program's global settings."""

import torch
from torch import Tensor


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def exact_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` with neither autocast nor TF32.

    The TF32 switch is process-wide, so flipping it would race with other threads. Where it is
    on, the product goes through float64 instead.
    """
    library = torch.backends.mkldnn if left.device.type == "cpu" else torch.backends.cuda
    if library.matmul.fp32_precision not in ("none", "ieee"):
        return torch.matmul(left.double(), right.double()).to(left.dtype)
    with torch.autocast(left.device.type, enabled=False):
        return torch.matmul(left, right)


def fresh_copy(operand: Tensor) -> Tensor:
    """For batch invariance: a library chooses its order of summing by an operand's strides and address."""
    return operand.clone(memory_format=torch.contiguous_format)
