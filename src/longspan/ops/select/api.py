"""The top-k selector and its ranges: signatures and validation."""

import torch
from torch import Tensor

from longspan.core.backends import check_backend
from longspan.core.checks import (
    FLOATS,
    INDICES,
    check_flag,
    check_int,
    check_not_empty,
    check_tensor,
    checked_float,
)
from longspan.core.hints import TensorOrPair
from longspan.core.offsets import check_offsets, ordered_bounds
from longspan.ops.select import library
from longspan.ops.select.problem import Problem

WORKSPACE_BYTES = 256 * 2**20
_INT32_MAX = 2**31 - 1


def causal_ranges(cu_seqlens: Tensor, query_len: int, *, query_offset: int = 0) -> tuple[Tensor, Tensor]:
    """Each token's keys under a packed causal mask, for the tokens from `query_offset` on.

    Args:
        cu_seqlens: `[B + 1]` offsets of the sequences.
        query_len: how many tokens to describe.
        query_offset: the first of them.

    Returns:
        int32 `(starts, ends)` of length `query_len`, on `cu_seqlens`' device: the start of the
        token's sequence, and its own position + 1. They are equal for a token outside the offsets.
    """
    check_offsets("cu_seqlens", cu_seqlens, None)
    query_len = check_int("query_len", query_len, 0)
    query_offset = check_int("query_offset", query_offset, 0)
    if query_offset + query_len > _INT32_MAX:
        raise ValueError(f"query_offset + query_len must fit int32, got {query_offset + query_len}")
    offsets = ordered_bounds(cu_seqlens, _INT32_MAX, "cu_seqlens", cu_seqlens.device)
    position = torch.arange(query_offset, query_offset + query_len, dtype=torch.int32, device=offsets.device)
    following = torch.searchsorted(offsets, position, right=True)
    inside = (following > 0) & (following < offsets.shape[0])
    return torch.where(inside, offsets[following - 1], 0), torch.where(inside, position + 1, 0)


def select_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    topk: int,
    *,
    scale: float | None = None,
    k_scale: Tensor | None = None,
    query_chunk_size: int | None = None,
    workspace_bytes: int = WORKSPACE_BYTES,
    return_scores: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """Each query's `topk` best keys by `sum_h weights[t, h] * relu(scale * q[t, h].k[j])`, exactly.

    Of equal scores the lower id wins, and NaN ranks as `-inf`. Nothing is differentiable.

    Args:
        q: `[S, H, D]`.
        k: `[Sk, D]`, in `q`'s dtype, which may be `float8_e4m3fn`.
        weights: `[S, H]`, of any sign.
        starts: `[S]`. Row `t` chooses among keys `starts[t] <= j < ends[t]`, clamped to `0..Sk`.
        ends: `[S]`.
        topk: how many keys a row keeps.
        scale: positive; defaults to `D ** -0.5`.
        k_scale: `[Sk]`, multiplies each key's scores.
        query_chunk_size: the most rows to score at once.
        workspace_bytes: caps all temporary memory.
        return_scores: also return the chosen keys' scores.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        int32 ids `[S, 1, topk]`: `min(topk, range length)` in ascending order, then -1. With
        `return_scores`, also their float32 scores, `-inf` at padding.
    """
    check_tensor("q", q, ("tokens", "heads", "dim"), (*FLOATS, torch.float8_e4m3fn))
    check_not_empty("q", q, 1, 2)
    tokens, heads, dim = q.shape
    check_tensor("k", k, ("keys", dim), (q.dtype,), q.device)
    check_tensor("weights", weights, (tokens, heads), FLOATS, q.device)
    check_tensor("starts", starts, (tokens,), INDICES, q.device, or_cpu=True)
    check_tensor("ends", ends, (tokens,), INDICES, q.device, or_cpu=True)
    if k.shape[0] > _INT32_MAX:
        raise ValueError(f"k must have at most {_INT32_MAX} keys, as ids are int32, got {k.shape[0]}")
    if k_scale is not None:
        check_tensor("k_scale", k_scale, (k.shape[0],), FLOATS, q.device)
        k_scale = k_scale.detach()
    topk = check_int("topk", topk, 1)
    if query_chunk_size is not None:
        query_chunk_size = check_int("query_chunk_size", query_chunk_size, 1)
    workspace_bytes = check_int("workspace_bytes", workspace_bytes, 0)
    return_scores = check_flag("return_scores", return_scores)
    check_backend(backend)
    scale = dim**-0.5 if scale is None else checked_float("scale", scale, positive=True)

    problem = Problem(
        q.detach(), k.detach(), weights.detach(), starts, ends, k_scale,
        topk, scale, query_chunk_size, workspace_bytes, return_scores, backend,
    )  # fmt: skip
    ids, scores = library.select_topk(problem)
    return (ids, scores) if return_scores else ids
