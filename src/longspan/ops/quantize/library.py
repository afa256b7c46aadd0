"""The fp8 quantiser's kernel, and the op that runs it."""

from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core.backends import limit_obstacle
from longspan.core.kernels import Kernel, Table
from longspan.core.operator import Operator
from longspan.device.obstacles import triton_obstacle


class Problem(NamedTuple):
    x: Tensor  # [tokens, dim] or [tokens, heads, dim]
    rotate: bool
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.x.device


def _portable_limits(problem: Problem) -> str | None:
    x = problem.x
    in_fp8 = triton_obstacle(x) or triton_obstacle(x, dtype=torch.float8_e4m3fn)
    return in_fp8 or limit_obstacle(("a dim", x.shape[-1], 256))


FORWARD = Table("quantize_fp8", __package__, Kernel("triton_kernel", "triton", (_portable_limits,)))


def _outputs(problem: Problem) -> tuple[Tensor, Tensor]:
    x = problem.x
    return x.new_empty(*x.shape, dtype=torch.float8_e4m3fn), x.new_empty(*x.shape[:-1], dtype=torch.float32)


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    dim = problem.x.shape[-1]
    if problem.rotate and dim & (dim - 1):
        raise ValueError(f"x's last size must be a power of two to rotate it, got {dim}")
    kernel = FORWARD.module_for(problem)
    values, scales = _outputs(problem)
    kernel.quantize(problem.x, problem.rotate, values, scales)
    return values, scales


quantize_fp8 = Operator("quantize_fp8", _forward, _outputs, FORWARD)
