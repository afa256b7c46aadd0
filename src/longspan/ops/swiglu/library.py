"""The fused SwiGLU kernel as a differentiable torch.library op."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from longspan.core.backends import choose_backend, triton_obstacle, wants_reference
from longspan.core.operator import Operator


def backend_for(x: Tensor, backend: str | None) -> str:
    if wants_reference(backend, x.device):
        return "reference"
    if torch.compiler.is_compiling():  # Triton is consulted when the op runs, not while tracing
        return "reference" if backend is None else choose_backend("swiglu", backend, {"triton": None})
    return choose_backend("swiglu", backend, {"triton": triton_obstacle(x, (3, 2))})


@functools.cache
def _kernels(device: torch.device, dtype: torch.dtype) -> ModuleType:
    backend_for(torch.empty(0, device=device, dtype=dtype), "triton")
    from longspan.ops.swiglu import triton_kernel

    return triton_kernel


def _forward(
    x: Tensor, alpha: float, limit: float | None, up_bias: float, interleaved: bool, out_dtype: torch.dtype
) -> Tensor:
    out = _forward_fake(x, alpha, limit, up_bias, interleaved, out_dtype)
    _kernels(x.device, x.dtype).run(x, None, out, alpha, limit, up_bias, interleaved)
    return out


def _forward_fake(x: Tensor, *options: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=options[-1])


def _gradient(
    x: Tensor, grad_out: Tensor, alpha: float, limit: float | None, up_bias: float, interleaved: bool
) -> Tensor:
    grad_x = _gradient_fake(x)
    _kernels(x.device, x.dtype).run(x, grad_out.contiguous(), grad_x, alpha, limit, up_bias, interleaved)
    return grad_x


def _gradient_fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.options = inputs[1:-1]


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return swiglu_backward(*ctx.saved_tensors, grad_out, *ctx.options), *[None] * 5


swiglu_backward = Operator("swiglu_backward", _gradient, _gradient_fake)
swiglu = Operator("swiglu", _forward, _forward_fake, _save, _backward)
