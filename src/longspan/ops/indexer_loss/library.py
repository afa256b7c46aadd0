"""The indexer loss's kernels, and the op that runs them."""

import torch
from torch import Tensor

from longspan.core.backends import MAX_TOKENS, limit_obstacle
from longspan.core.kernels import Kernel, Table, adds_in_any_order, is_deterministic
from longspan.core.offsets import upload
from longspan.core.operator import Backward, Operator
from longspan.device.obstacles import hopper_obstacle, triton_obstacle
from longspan.ops.indexer_loss import reference
from longspan.ops.indexer_loss.problem import Problem, Results

TRAINED = ("index_q", "index_k", "weights")


def _portable_limits(problem: Problem) -> str | None:
    index_q, kv = problem.index_q, problem.kv
    too_large = limit_obstacle(
        ("an indexer head count", index_q.shape[1], 128),
        ("an indexer head dim", index_q.shape[2], 256),
        ("a token count", max(index_q.shape[0], problem.index_k.shape[0], kv.shape[0]), MAX_TOKENS - 1),
    )
    return triton_obstacle(index_q) or triton_obstacle(kv) or too_large


def _without_ids(problem: Problem) -> str | None:
    return "it needs ids" if problem.indices is None else None


def _hopper_limits(problem: Problem) -> str | None:
    return hopper_obstacle(problem.device) or _without_ids(problem)


def _target_limits(problem: Problem) -> str | None:
    q, (_, heads, dim) = problem.q, problem.q.shape
    if problem.pool_starts is not None or problem.pool_size > 1 or problem.kv.shape[1] > 1:
        return "it takes one key head, and no pools"
    if q.element_size() == 2 and heads <= 128 and dim <= 576 and dim % 16 == 0:
        return None
    return f"it takes a 16-bit q of up to 128 x 576 whose dim is a multiple of 16, got {q.dtype} of {heads} x {dim}"


def _gradient_limits(problem: Problem) -> str | None:
    q, (_, heads, dim) = problem.index_q, problem.index_q.shape
    if q.element_size() == 2 and heads <= 64 and dim == 128:
        return None
    return f"it takes a 16-bit index_q of up to 64 heads of 128, got {q.dtype} of {heads} x {dim}"


PORTABLE = (
    Kernel("triton_sparse", "triton", (_portable_limits,), _without_ids),
    Kernel("triton_dense", "triton", (_portable_limits,)),
)
HOPPER = (_portable_limits, _hopper_limits)
FORWARD = Table("indexer_loss", __package__, Kernel("hopper_target", "hopper", (*HOPPER, _target_limits)), *PORTABLE)
BACKWARD = Table(
    "indexer_loss",
    __package__,
    Kernel("hopper_gradient", "hopper", (*HOPPER, _gradient_limits), adds_in_any_order),
    *PORTABLE,
    also={"hopper": HOPPER},
)


def _prepared(problem: Problem) -> Problem:
    """With ranges and pools contiguous and on the tensors' device, and `lse` in the compute dtype."""
    if problem.pool_starts is not None:
        problem = problem._replace(pool_starts=problem.pool_starts.contiguous())
    elif (size := problem.pool_size) > 1:
        problem = problem._replace(pool_starts=torch.arange(len(problem.index_k), device=problem.device) * size)
    if problem.starts is not None and problem.ends is not None:
        starts, ends = (upload(bound, problem.device).contiguous() for bound in (problem.starts, problem.ends))
        problem = problem._replace(starts=starts, ends=ends)
    return problem if problem.lse is None else problem._replace(lse=problem.lse.to(problem.dtype).contiguous())


def _outputs(problem: Problem, zeroed: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Kernels write all but the target's padding."""
    q, dtype, (tokens, heads, _) = problem.q, problem.dtype, problem.q.shape
    new = q.new_zeros if zeroed else q.new_empty
    loss, score_lse, mass = (new(tokens, dtype=dtype) for _ in range(3))
    indices = problem.indices
    target = new(0, dtype=dtype) if indices is None else q.new_zeros(tokens, indices.shape[2], dtype=dtype)
    return (
        loss,
        score_lse,
        mass,
        target,
        new(tokens, heads, dtype=dtype) if problem.lse is None else new(0, dtype=dtype),
    )


def _forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    kernel = FORWARD.module_for(problem)
    results = _outputs(problem, zeroed=problem.empty or kernel is reference)
    if not problem.empty:
        kernel.forward(_prepared(problem), Results(*results))
    return results


def _backward(
    problem: Problem, grad_loss: Tensor, score_lse: Tensor, mass: Tensor, target: Tensor, own_lse: Tensor
) -> list[Tensor]:
    if problem.empty:
        return [x.new_zeros(x.shape) for x in (problem.index_q, problem.index_k, problem.weights)]
    lse = own_lse if problem.lse is None else problem.lse
    problem = _prepared(problem._replace(lse=lse, deterministic=is_deterministic(problem)))
    upstream = (grad_loss * problem.index_scale).masked_fill_(mass == 0, 0).contiguous()
    return list(BACKWARD.module_for(problem).backward(problem, upstream, score_lse, mass, target))


OUTPUTS = ("loss", "score_lse", "mass", "target", "own_lse")  # those of `Results`
indexer_loss = Operator("indexer_loss", _forward, _outputs, FORWARD, Backward(_backward, BACKWARD, TRAINED, OUTPUTS))
