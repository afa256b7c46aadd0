"""The selector's kernels, and the op that runs them."""

import torch
from torch import Tensor

from longspan.core import pages
from longspan.core.backends import MAX_TOKENS, limit_obstacle
from longspan.core.kernels import REFERENCE, Kernel, Table
from longspan.core.offsets import upload
from longspan.core.operator import Operator
from longspan.core.precision import compute_dtype
from longspan.device.obstacles import hopper_obstacle, triton_obstacle
from longspan.ops.pages.api import resolving_bytes
from longspan.ops.select import reference
from longspan.ops.select.problem import Problem, allocated


def _portable_limits(problem: Problem) -> str | None:
    q = problem.q
    return triton_obstacle(q) or limit_obstacle(
        ("a head count", q.shape[1], 128),
        ("a head dim", q.shape[2], 256),
        ("topk", problem.topk, 4096),
        ("a token count", max(q.shape[0], problem.keys), MAX_TOKENS - 1),
    )


# A row names the kernel that chooses. The first also scores in Gluon, where the shapes allow.
FORWARD = Table(
    "select_topk",
    __package__,
    Kernel("hopper_choose", "hopper", (_portable_limits, lambda problem: hopper_obstacle(problem.device))),
    Kernel("triton_choose", "triton", (_portable_limits,)),
)


def _outputs(problem: Problem) -> tuple[Tensor, Tensor]:
    q = problem.q
    ids = q.new_empty((q.shape[0], 1, problem.topk), dtype=torch.int32)
    return ids, q.new_empty(ids.shape if problem.return_scores else 0, dtype=compute_dtype(q.dtype))


def _with_ranges_uploaded(problem: Problem) -> Problem:
    starts, ends, device = problem.starts, problem.ends, problem.device
    spent = sum(allocated(bounds.nbytes) for bounds in (starts, ends) if bounds.device != device)
    return problem._replace(starts=upload(starts, device), ends=upload(ends, device), spent_bytes=spent)


def _with_pages_opened(problem: Problem, kernel: Kernel) -> Problem:
    """The resolved table and ranges are temporary memory too."""
    assert problem.table is not None
    k, k_scale = problem.k, problem.k_scale
    spent = sum(map(allocated, (problem.table.nbytes, 4 * len(problem.table) + 4, 2 * problem.starts.nbytes)))
    if pages.is_quantised(k):
        readable = pages.with_whole_words(k, dense_pages=True)
        spent += 0 if readable is k else allocated(k.nbytes)
        k, k_scale = pages.index_parts(readable)
    peak = resolving_bytes(problem.table, problem.q.shape[0], kernel is REFERENCE)
    return problem._replace(k=k, k_scale=k_scale, spent_bytes=spent, earlier_peak=peak)


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    kernel = FORWARD.choose(problem)
    ids, scores = _outputs(problem)
    if problem.q.shape[0] == 0 or problem.k.shape[0] == 0 or problem.keys == 0:
        return ids.fill_(-1), scores.fill_(-torch.inf)
    problem = _with_ranges_uploaded(problem) if problem.table is None else _with_pages_opened(problem, kernel)
    arguments = problem, ids, scores if problem.return_scores else None
    if kernel is REFERENCE:
        reference.select(*arguments)
    else:
        from longspan.ops.select import triton_select

        triton_select.select(*arguments, kernel.backend)
    return ids, scores


select_topk = Operator("select_topk", _forward, _outputs, FORWARD)
