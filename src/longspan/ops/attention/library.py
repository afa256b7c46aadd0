"""Attention as a differentiable torch.library op, over whichever backend fits."""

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
from longspan.ops.attention import reference
from longspan.ops.attention.plan import Schedule
from longspan.ops.attention.problem import Problem

DECODING_QUERIES, DECODING_KEYS = 16, 512  # a sequence, on average: the most queries and the fewest keys
TENSORS = 10  # the op's leading arguments


def backend_for(q: Tensor, v: Tensor, scale: float, backend: str | None) -> str:
    if wants_reference(backend, q.device):
        return "reference"
    obstacle = triton_obstacle(q) or limit_obstacle(
        ("a head dim", max(q.shape[-1], v.shape[-1]), 256),
        ("a token count", max(q.shape[0], v.shape[-3]), MAX_TOKENS - 1),
    )
    hopper = obstacle or hopper_obstacle(q.device) or _hopper_obstacle(q, v, scale)
    return choose_backend("attention", backend, {"hopper": hopper, "triton": obstacle})


def _hopper_obstacle(q: Tensor, v: Tensor, scale: float) -> str | None:
    if q.element_size() != 2 or (q.shape[-1], v.shape[-1]) not in ((64, 64), (128, 128)):
        return f"it takes 16-bit inputs with head dims of 64 or 128, got {q.dtype} with {q.shape[-1]} and {v.shape[-1]}"
    if scale <= 0:
        return f"it takes a positive scale, got {scale}"
    return limit_obstacle(("a padded cache's element count", v.numel() if v.dim() == 4 else 0, 2**31 - 1))


def _hopper_wanted(problem: Problem) -> bool:
    """Narrow windows are faster on the portable kernels, whose small programs share a processor."""
    return problem.backend == "hopper" or not problem.narrow


def _is_decoding(problem: Problem) -> bool:
    """Few queries against many keys, judged by the sizes that the host knows."""
    return (
        problem.by_query is None
        and 0 < problem.q.shape[0] <= DECODING_QUERIES * problem.sequences
        and problem.k.shape[:-2].numel() >= DECODING_KEYS * problem.sequences
    )


def _schedule(tasks: Tensor | None, entries: Tensor | None) -> Schedule | None:
    return None if tasks is None or entries is None else Schedule(tasks.contiguous(), entries.contiguous())


def _forward(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None,
    query_offsets: Tensor | None, key_bounds: Tensor | None,
    query_tasks: Tensor | None, query_entries: Tensor | None, key_tasks: Tensor | None, key_entries: Tensor | None,
    scale: float, softcap: float, left: int, right: int, query_chunk_size: int,
    deterministic: bool, backend: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    problem = Problem(
        q, k, v, sink, query_offsets, key_bounds, scale, softcap, left, right, query_chunk_size, deterministic, backend,
        _schedule(query_tasks, query_entries), _schedule(key_tasks, key_entries),
    )  # fmt: skip
    chosen = backend_for(q, v, scale, backend)
    out, lse = _forward_fake(*problem)
    if chosen == "reference":
        reference.forward(problem, out, lse)
    elif _is_decoding(problem):
        from longspan.ops.attention import triton_decode

        triton_decode.forward(problem, out, lse)
    elif chosen == "hopper" and _hopper_wanted(problem) and q.numel() and k.numel():  # TMA needs elements
        from longspan.ops.attention import hopper_forward

        hopper_forward.forward(problem, out, lse)
    else:
        from longspan.ops.attention import triton_forward

        triton_forward.forward(problem, out, lse)
    return out, lse


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:2], v.shape[-1])), q.new_empty(q.shape[:2], dtype=compute_dtype(q.dtype))


def _gradients(
    grad_out: Tensor, grad_lse: Tensor, out: Tensor, lse: Tensor,
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None,
    query_offsets: Tensor | None, key_bounds: Tensor | None,
    query_tasks: Tensor | None, query_entries: Tensor | None, key_tasks: Tensor | None, key_entries: Tensor | None,
    scale: float, softcap: float, left: int, right: int, query_chunk_size: int,
    deterministic: bool, backend: str | None,
) -> list[Tensor]:  # fmt: skip
    problem = Problem(
        q, k, v, sink, query_offsets, key_bounds, scale, softcap, left, right, query_chunk_size, deterministic, backend,
        _schedule(query_tasks, query_entries), _schedule(key_tasks, key_entries),
    )  # fmt: skip
    chosen = backend_for(q, v, scale, backend)
    atomics = not (deterministic or torch.are_deterministic_algorithms_enabled())
    if chosen == "reference":
        *gradients, delta = reference.backward(problem, grad_out, grad_lse)
    elif chosen == "hopper" and _hopper_wanted(problem) and atomics and q.numel() and k.numel():
        from longspan.ops.attention import hopper_backward

        *gradients, delta = hopper_backward.backward(problem, out, lse, grad_out, grad_lse)
    else:
        from longspan.ops.attention import triton_backward

        *gradients, delta = triton_backward.backward(problem, out, lse, grad_out, grad_lse)
    return gradients if sink is None else [*gradients, sink_gradient(sink, lse, delta)]


def _gradients_fake(*args: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in args[4:8] if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[torch.Tensor | None, ...]:
    gradients = attention_backward(grad_out, grad_lse, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (TENSORS + len(ctx.options) - len(gradients))


attention_backward = Operator("attention_backward", _gradients, _gradients_fake)
attention = Operator("attention", _forward, _forward_fake, _save, _backward)
