"""Sparse attention's kernels, and the op that runs them."""

from torch import Tensor

from longspan.core.backends import MAX_TOKENS, limit_obstacle
from longspan.core.kernels import Kernel, Table, adds_in_any_order, is_deterministic
from longspan.core.offsets import upload
from longspan.core.operator import Backward, Operator
from longspan.core.precision import compute_dtype
from longspan.core.sinks import sink_gradient
from longspan.device.obstacles import triton_obstacle
from longspan.ops.sparse_attention.problem import Problem

# For each run, one backward adds `block_size` float32 rows atomically, and the other reads a 16-bit row for each of
# the group's heads. A byte read from L2 costs less than half of a byte added.
HEADS_READ_PER_KEY_ADDED = 4


def _limits(problem: Problem) -> str | None:
    q = problem.q
    return triton_obstacle(q) or limit_obstacle(
        ("a head dim", max(q.shape[2], problem.v.shape[2]), 256),
        ("a count of tokens", max(q.shape[0], problem.k.shape[0]), MAX_TOKENS - 1),
        ("heads x ids x block_size", q.shape[1] * max(problem.places, problem.block_size), MAX_TOKENS - 1),
    )


def _summing_by_key_is_better(problem: Problem) -> str | None:
    if problem.group_heads <= HEADS_READ_PER_KEY_ADDED * problem.block_size:
        return "with so few heads for each key of a run, reading the queries costs less than atomic adds"
    return adds_in_any_order(problem)


FORWARD = Table("sparse_attention", __package__, Kernel("triton_forward", "triton", (_limits,)))
BACKWARD = Table(
    "sparse_attention",
    __package__,
    Kernel("triton_by_query", "triton", (_limits,), _summing_by_key_is_better),
    Kernel("triton_by_key", "triton", (_limits,)),
)


def _outputs(problem: Problem) -> tuple[Tensor, Tensor]:
    q = problem.q
    return q.new_empty((*q.shape[:2], problem.v.shape[2])), q.new_empty(q.shape[:2], dtype=compute_dtype(q.dtype))


def _on_device(problem: Problem) -> Problem:
    return problem if problem.ends is None else problem._replace(ends=upload(problem.ends, problem.device))


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    kernel = FORWARD.module_for(problem)
    out, lse = _outputs(problem)
    kernel.forward(_on_device(problem), out, lse)
    return out, lse


def _backward(problem: Problem, grad_out: Tensor, grad_lse: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
    problem = _on_device(problem)._replace(deterministic=is_deterministic(problem))
    *gradients, delta = BACKWARD.module_for(problem).backward(problem, out, lse, grad_out, grad_lse)
    return gradients if problem.sink is None else [*gradients, sink_gradient(problem.sink, lse, delta)]


sparse_attention = Operator(
    "sparse_attention",
    _forward,
    _outputs,
    FORWARD,
    Backward(_backward, BACKWARD, ("q", "k", "v", "sink"), ("out", "lse")),
)
