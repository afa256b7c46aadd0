"""The indexer loss as a differentiable torch.library op, over whichever backend fits."""

from typing import Any

import torch
from torch import Tensor

from longspan.core.backends import MAX_TOKENS, choose_backend, limit_obstacle, triton_obstacle, wants_reference
from longspan.core.offsets import upload
from longspan.core.operator import Operator
from longspan.ops.indexer_loss import reference
from longspan.ops.indexer_loss.problem import Problem, Results


def backend_for(index_q: Tensor, kv: Tensor, backend: str | None) -> str:
    if wants_reference(backend, kv.device):
        return "reference"
    too_large = limit_obstacle(
        ("an indexer head count", index_q.shape[1], 128),
        ("an indexer head dim", index_q.shape[2], 256),
        ("a token count", max(index_q.shape[0], kv.shape[0]), MAX_TOKENS - 1),
    )
    obstacle = triton_obstacle(index_q) or triton_obstacle(kv) or too_large
    return choose_backend("indexer_loss", backend, {"triton": obstacle})


def _implementation(problem: Problem) -> Any:
    """The module whose `forward` and `backward` run this call."""
    if backend_for(problem.index_q, problem.kv, problem.backend) == "reference":
        return reference
    from longspan.ops.indexer_loss import triton_dense, triton_sparse

    return triton_dense if problem.indices is None else triton_sparse


def _prepared(problem: Problem) -> Problem:
    """With ranges as contiguous int32 within 0..Sk on the tensors' device, and `lse` in the compute dtype."""
    if problem.starts is not None and problem.ends is not None:
        starts, ends = (
            upload(bound, problem.q.device).clamp(0, len(problem.kv)).to(torch.int32).contiguous()
            for bound in (problem.starts, problem.ends)
        )
        problem = problem._replace(starts=starts, ends=ends)
    return problem if problem.lse is None else problem._replace(lse=problem.lse.to(problem.dtype).contiguous())


def _forward(
    index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, kv: Tensor,
    indices: Tensor | None, starts: Tensor | None, ends: Tensor | None, sink: Tensor | None, lse: Tensor | None,
    scale: float, index_scale: float, head_group: str | None, deterministic: bool, backend: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    problem = Problem(
        index_q, index_k, weights, q, kv, indices, starts, ends, sink, lse,
        scale, index_scale, head_group, deterministic, backend,
    )  # fmt: skip
    implementation = _implementation(problem)
    results = _zeros(*problem)
    if not problem.empty:
        implementation.forward(_prepared(problem), Results(*results))
    return results


def _zeros(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    problem = Problem(*args)
    tokens, heads, _ = problem.q.shape

    def zeros(*shape: int) -> Tensor:
        return problem.q.new_zeros(shape, dtype=problem.dtype)

    target = zeros(0) if problem.indices is None else zeros(tokens, problem.indices.shape[2])
    lse = zeros(tokens, heads) if problem.lse is None else zeros(0)
    return zeros(tokens), zeros(tokens), zeros(tokens), target, lse


def _gradients(
    grad_loss: Tensor, score_lse: Tensor, mass: Tensor, target: Tensor, own_lse: Tensor,
    index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, kv: Tensor,
    indices: Tensor | None, starts: Tensor | None, ends: Tensor | None, sink: Tensor | None, lse: Tensor | None,
    scale: float, index_scale: float, head_group: str | None, deterministic: bool, backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    problem = Problem(
        index_q, index_k, weights, q, kv, indices, starts, ends, sink, own_lse if lse is None else lse,
        scale, index_scale, head_group, deterministic or torch.are_deterministic_algorithms_enabled(), backend,
    )  # fmt: skip
    if problem.empty:
        return index_q.new_zeros(index_q.shape), index_k.new_zeros(index_k.shape), weights.new_zeros(weights.shape)
    upstream = (grad_loss * index_scale).masked_fill_(mass == 0, 0).contiguous()
    return _implementation(problem).backward(_prepared(problem), upstream, score_lse, mass, target)


def _gradients_fake(*args: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in args[5:8])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:], *inputs[:10])
    ctx.options = inputs[10:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill a second [S, K] with zeros


def _backward(ctx: Any, grad_loss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    gradients = () if grad_loss is None else indexer_loss_backward(grad_loss, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (len(Problem._fields) - len(gradients))


indexer_loss_backward = Operator("indexer_loss_backward", _gradients, _gradients_fake)
indexer_loss = Operator("indexer_loss", _forward, _zeros, _save, _backward)
