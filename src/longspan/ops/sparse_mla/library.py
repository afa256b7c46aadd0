"""Sparse MLA's kernels, and the op that runs them."""

from torch import Tensor

from longspan.core import pages
from longspan.core.backends import MAX_TOKENS, limit_obstacle
from longspan.core.inference import refuse_backward
from longspan.core.kernels import Kernel, Table, is_deterministic
from longspan.core.operator import Backward, Operator
from longspan.core.precision import compute_dtype
from longspan.core.sinks import sink_gradient
from longspan.device.obstacles import hopper_obstacle, triton_obstacle
from longspan.ops.sparse_mla import reference
from longspan.ops.sparse_mla.problem import Problem


def _portable_limits(problem: Problem) -> str | None:
    q = problem.q
    return triton_obstacle(q) or limit_obstacle(
        ("value_dim", problem.value_dim, 512),
        ("dim - value_dim", q.shape[2] - problem.value_dim, 64),
        ("a count of tokens or ids", max(q.shape[0], problem.key_tokens, problem.indices.shape[2]), MAX_TOKENS - 1),
    )


def _quantised_limits(problem: Problem) -> str | None:
    if problem.quantised and problem.value_dim != pages.CODES:
        return f"kernels take a uint8 cache with a value_dim of {pages.CODES}, got {problem.value_dim}"
    return triton_obstacle(problem.q, dtype=pages.FP8) if problem.quantised else None


def _hopper_limits(problem: Problem) -> str | None:
    q = problem.q
    if obstacle := hopper_obstacle(q.device):
        return obstacle
    if q.element_size() == 2 and problem.value_dim in (256, 512) and q.shape[2] - problem.value_dim in (0, 32, 64):
        return None
    return (
        "it takes 16-bit inputs with a value_dim of 256 or 512 and 0, 32 or 64 more features, "
        f"got {q.dtype} of {q.shape[2]}/{problem.value_dim}"
    )


def _too_few_queries(problem: Problem) -> str | None:
    from longspan.ops.sparse_mla.triton_forward import tile_choices, tiles_and_splits

    if problem.backend is None and tiles_and_splits(problem)[0] is tile_choices(problem)[1]:
        return "so few queries fill the GPU only with the portable kernel's small tiles"
    return None


PORTABLE = (_portable_limits, _quantised_limits)
HOPPER = (*PORTABLE, _hopper_limits)
FORWARD = Table(
    "sparse_mla",
    __package__,
    Kernel("hopper_forward", "hopper", HOPPER, _too_few_queries),
    Kernel("triton_forward", "triton", PORTABLE),
)
BACKWARD = Table(
    "sparse_mla",
    __package__,
    Kernel("hopper_backward", "hopper", HOPPER),
    Kernel("triton_backward", "triton", PORTABLE),
)


def _outputs(problem: Problem) -> tuple[Tensor, Tensor]:
    q = problem.q
    return q.new_empty((*q.shape[:2], problem.value_dim)), q.new_empty(q.shape[:2], dtype=compute_dtype(q.dtype))


def _with_pages_opened(problem: Problem) -> Problem:
    """Pages that follow each other without a gap are flat keys."""
    kv = pages.with_whole_words(problem.kv) if problem.quantised else problem.kv
    return problem._replace(kv=kv.flatten(0, 1) if kv.stride(0) == kv.shape[1] * kv.stride(1) else kv)


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    kernel = FORWARD.module_for(problem)
    out, lse = _outputs(problem)
    if problem.kv.dim() == 4:
        problem = _with_pages_opened(problem)
    if problem.batch_invariant and kernel is not reference:
        from longspan.device.compact import compact_chunks

        for rows, ids in compact_chunks(problem.indices, problem.key_tokens):
            kernel.forward(problem._replace(q=problem.q[rows], indices=ids), out[rows], lse[rows])
    else:
        kernel.forward(problem, out, lse)
    return out, lse


def _backward(problem: Problem, grad_out: Tensor, grad_lse: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
    problem = problem._replace(deterministic=is_deterministic(problem))
    *gradients, delta = BACKWARD.module_for(problem).backward(problem, out, lse, grad_out, grad_lse)
    return gradients if problem.sink is None else [*gradients, sink_gradient(problem.sink, lse, delta)]


sparse_mla = Operator(
    "sparse_mla", _forward, _outputs, FORWARD, Backward(_backward, BACKWARD, ("q", "kv", "sink"), ("out", "lse"))
)
paged_sparse_mla = Operator("paged_sparse_mla", _forward, _outputs, FORWARD)
refuse_backward(paged_sparse_mla, "paged.sparse_mla")
