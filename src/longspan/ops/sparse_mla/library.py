"""Sparse MLA as a differentiable torch.library op, over whichever backend fits."""

from typing import Any

import torch
from torch import Tensor

from longspan.core.backends import (
    MAX_TOKENS,
    choose_backend,
    hopper_obstacle,
    limit_obstacle,
    triton_obstacle,
    wants_reference,
)
from longspan.core.operator import Operator
from longspan.core.precision import compute_dtype
from longspan.core.sinks import sink_gradient
from longspan.ops.sparse_mla import reference
from longspan.ops.sparse_mla.problem import Problem


def backend_for(q: Tensor, kv: Tensor, indices: Tensor, value_dim: int, backend: str | None) -> str:
    if wants_reference(backend, q.device):
        return "reference"
    obstacle = triton_obstacle(q) or limit_obstacle(
        ("value_dim", value_dim, 512),
        ("dim - value_dim", q.shape[2] - value_dim, 64),
        ("a count of tokens or ids", max(q.shape[0], kv.shape[0], indices.shape[2]), MAX_TOKENS - 1),
    )
    hopper = obstacle or hopper_obstacle(q.device)
    if hopper is None and not (q.element_size() == 2 and value_dim == 512 and q.shape[2] in (512, 576)):
        hopper = f"it takes 16-bit inputs of 576/512 or 512/512, got {q.dtype} of {q.shape[2]}/{value_dim}"
    return choose_backend("sparse_mla", backend, {"hopper": hopper, "triton": obstacle})


def _forward(
    q: Tensor, kv: Tensor, indices: Tensor, sink: Tensor | None,
    scale: float, value_dim: int, deterministic: bool, backend: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    problem = Problem(q, kv, indices, sink, scale, value_dim, deterministic, backend)
    chosen = backend_for(q, kv, indices, value_dim, backend)
    out, lse = _forward_fake(*problem)
    if chosen == "reference":
        reference.forward(problem, out, lse)
    else:
        from longspan.ops.sparse_mla import triton_forward

        # A few queries fill the GPU only if their ids are split, as the portable kernel does.
        if chosen == "triton" or (backend is None and triton_forward.split_count(problem) > 1):
            triton_forward.forward(problem, out, lse)
        else:
            from longspan.ops.sparse_mla import hopper_forward

            hopper_forward.forward(problem, out, lse)
    return out, lse


def _forward_fake(
    q: Tensor, kv: Tensor, indices: Tensor, sink: Tensor | None, scale: float, value_dim: int, *_: Any
) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:2], value_dim)), q.new_empty(q.shape[:2], dtype=compute_dtype(q.dtype))


def _gradients(
    grad_out: Tensor, grad_lse: Tensor, out: Tensor, lse: Tensor,
    q: Tensor, kv: Tensor, indices: Tensor, sink: Tensor | None,
    scale: float, value_dim: int, deterministic: bool, backend: str | None,
) -> list[Tensor]:  # fmt: skip
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    problem = Problem(q, kv, indices, sink, scale, value_dim, deterministic, backend)
    chosen = backend_for(q, kv, indices, value_dim, backend)
    if chosen == "reference":
        *gradients, delta = reference.backward(problem, grad_out, grad_lse)
    elif chosen == "hopper" and not deterministic:
        from longspan.ops.sparse_mla import hopper_backward

        *gradients, delta = hopper_backward.backward(problem, out, lse, grad_out, grad_lse)
    else:
        from longspan.ops.sparse_mla import triton_backward

        *gradients, delta = triton_backward.backward(problem, out, lse, grad_out, grad_lse)
    return gradients if sink is None else [*gradients, sink_gradient(sink, lse, delta)]


def _gradients_fake(*args: Any) -> list[Tensor]:
    q, kv, _, sink = args[4:8]
    return [tensor.new_empty(tensor.shape) for tensor in (q, kv, sink) if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    grad_q, grad_kv, *grad_sink = sparse_mla_backward(grad_out, grad_lse, *ctx.saved_tensors, *ctx.options)
    return grad_q, grad_kv, None, grad_sink[0] if grad_sink else None, *[None] * len(ctx.options)


sparse_mla_backward = Operator("sparse_mla_backward", _gradients, _gradients_fake)
sparse_mla = Operator("sparse_mla", _forward, _forward_fake, _save, _backward)
