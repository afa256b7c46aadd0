"""The selector as a torch.library op, over whichever backend fits."""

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
from longspan.core.offsets import upload
from longspan.core.operator import Operator
from longspan.core.precision import compute_dtype
from longspan.ops.select import reference
from longspan.ops.select.problem import Problem, allocated


def backend_for(q: Tensor, k: Tensor, topk: int, backend: str | None) -> str:
    if wants_reference(backend, q.device):
        return "reference"
    obstacle = triton_obstacle(q) or limit_obstacle(
        ("a head count", q.shape[1], 128),
        ("a head dim", q.shape[2], 256),
        ("topk", topk, 4096),
        ("a token count", max(q.shape[0], k.shape[0]), MAX_TOKENS - 1),
    )
    return choose_backend("select_topk", backend, {"hopper": obstacle or hopper_obstacle(q.device), "triton": obstacle})


def _forward(
    q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, k_scale: Tensor | None,
    topk: int, scale: float, query_chunk_size: int | None, workspace_bytes: int,
    return_scores: bool, backend: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    chosen = backend_for(q, k, topk, backend)
    ids, scores = _outputs(q, topk, return_scores)
    if q.shape[0] == 0 or k.shape[0] == 0:
        return ids.fill_(-1), scores.fill_(-torch.inf)
    spent = sum(allocated(bounds.nbytes) for bounds in (starts, ends) if bounds.device != q.device)
    starts, ends = upload(starts, q.device), upload(ends, q.device)
    problem = Problem(q, k, weights, starts, ends, k_scale, topk, scale, query_chunk_size, workspace_bytes, spent)
    if chosen == "reference":
        reference.select(problem, ids, scores if return_scores else None)
    else:
        from longspan.ops.select import triton_select

        triton_select.select(problem, ids, scores if return_scores else None, chosen)
    return ids, scores


def _outputs(q: Tensor, topk: int, return_scores: bool) -> tuple[Tensor, Tensor]:
    ids = q.new_empty((q.shape[0], 1, topk), dtype=torch.int32)
    return ids, q.new_empty(ids.shape if return_scores else 0, dtype=compute_dtype(q.dtype))


select_topk = Operator("select_topk", _forward, lambda *args: _outputs(args[0], args[6], args[10]))
