"""Checks of the arguments that the selector's flat and paged forms share."""

from torch import Tensor

from longspan.core.backends import check_backend
from longspan.core.checks import FLOATS, check_flag, check_int, check_not_empty, check_tensor, checked_float
from longspan.core.pages import FP8

WORKSPACE_BYTES = 256 * 2**20


def check_queries(q: Tensor, weights: Tensor) -> None:
    check_tensor("q", q, ("tokens", "heads", "dim"), (*FLOATS, FP8))
    check_not_empty("q", q, 1, 2)
    check_tensor("weights", weights, q.shape[:2], FLOATS, q.device)


def checked_key_scales(k_scale: Tensor | None, k: Tensor) -> Tensor | None:
    if k_scale is None:
        return None
    check_tensor("k_scale", k_scale, k.shape[:-1], FLOATS, k.device)
    return k_scale.detach()


def checked_options(
    dim: int, topk: int, scale: float | None, query_chunk_size: int | None, workspace_bytes: int, return_scores: bool,
    batch_invariant: bool, backend: str | None,
) -> tuple[int, float, int | None, int, bool, bool, str | None]:  # fmt: skip
    """The problem's fields from `topk` on."""
    check_backend(backend)
    return (
        check_int("topk", topk, 1),
        dim**-0.5 if scale is None else checked_float("scale", scale, positive=True),
        None if query_chunk_size is None else check_int("query_chunk_size", query_chunk_size, 1),
        check_int("workspace_bytes", workspace_bytes, 0),
        check_flag("return_scores", return_scores),
        check_flag("batch_invariant", batch_invariant),
        backend,
    )
