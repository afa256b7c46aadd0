"""The fused SwiGLU kernel, and the op that runs it. The reference needs no op: autograd differentiates it."""

import torch
from torch import Tensor

from longspan.core.kernels import REFERENCE, Kernel, Table
from longspan.core.operator import Backward, Operator
from longspan.device.obstacles import triton_obstacle
from longspan.ops.swiglu import reference
from longspan.ops.swiglu.problem import Problem

# One kernel serves both directions.
KERNELS = Table(
    "swiglu", __package__, Kernel("triton_kernel", "triton", (lambda problem: triton_obstacle(problem.x, (3, 2)),))
)


def swiglu(problem: Problem) -> Tensor:
    fused.answer_if_asked(problem)
    if torch.compiler.is_compiling():  # a named backend is checked when the op runs: Triton cannot be traced
        plain = problem.backend in (None, "reference")
    else:
        plain = KERNELS.choose(problem) is REFERENCE
    return reference.swiglu(problem) if plain else fused(problem)


def _fill(problem: Problem, grad_out: Tensor | None, result: Tensor) -> Tensor:
    options = problem.alpha, problem.limit, problem.up_bias, problem.interleaved
    KERNELS.module_for(problem).run(problem.x, grad_out, result, *options)
    return result


def _output(problem: Problem) -> Tensor:
    x = problem.x
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=problem.out_dtype)


def _forward(problem: Problem) -> Tensor:
    return _fill(problem, None, _output(problem))


def _backward(problem: Problem, grad_out: Tensor) -> list[Tensor]:
    return [_fill(problem, grad_out.contiguous(), problem.x.new_empty(problem.x.shape))]


fused = Operator("swiglu", _forward, _output, KERNELS, Backward(_backward, KERNELS, ("x",), ("out",)))
