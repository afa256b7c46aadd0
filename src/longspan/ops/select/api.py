"""The top-k selector and its ranges: signatures and validation."""

from torch import Tensor

from longspan.core.checks import INDICES, check_tensor
from longspan.core.hints import TensorOrPair
from longspan.core.offsets import INT32_MAX
from longspan.core.replay import replayed
from longspan.ops.offsets.api import causal_ranges
from longspan.ops.select import library
from longspan.ops.select.checks import WORKSPACE_BYTES, check_queries, checked_key_scales, checked_options
from longspan.ops.select.problem import Problem

__all__ = ["WORKSPACE_BYTES", "causal_ranges", "select_topk"]


@replayed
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
    batch_invariant: bool = False,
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
        batch_invariant: give a row the same ids and scores in any batch: in training, in prefill and in decoding.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        int32 ids `[S, 1, topk]`: `min(topk, range length)` in ascending order, then -1. With
        `return_scores`, also their float32 scores, `-inf` at padding.
    """
    check_queries(q, weights)
    tokens, _, dim = q.shape
    check_tensor("k", k, ("keys", dim), (q.dtype,), q.device)
    check_tensor("starts", starts, (tokens,), INDICES, q.device, or_cpu=True)
    check_tensor("ends", ends, (tokens,), INDICES, q.device, or_cpu=True)
    if k.shape[0] > INT32_MAX:
        raise ValueError(f"k must have at most {INT32_MAX} keys, as ids are int32, got {k.shape[0]}")
    k_scale = checked_key_scales(k_scale, k)
    options = checked_options(
        dim, topk, scale, query_chunk_size, workspace_bytes, return_scores, batch_invariant, backend
    )
    problem = Problem(q.detach(), k.detach(), weights.detach(), starts, ends, k_scale, None, *options)
    ids, scores = library.select_topk(problem)
    return (ids, scores) if problem.return_scores else ids
