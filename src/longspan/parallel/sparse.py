"""Sparse attention over sharded tokens: queries stay where they are, and the keys, which are small, are gathered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from longspan.core.hints import TensorOrPair
from longspan.core.offsets import upload
from longspan.core.torch_private import outside_graphs
from longspan.ops.indexer_loss import api as loss_api
from longspan.ops.select import api as select_api
from longspan.ops.sparse_mla import api as mla_api
from longspan.parallel import collectives
from longspan.parallel.rehearsal import rehearsal
from longspan.parallel.sharding import Sharding, checked_peers


@outside_graphs
def select_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    topk: int,
    sharding: Sharding,
    *,
    scale: float | None = None,
    k_scale: Tensor | None = None,
    query_chunk_size: int | None = None,
    workspace_bytes: int = select_api.WORKSPACE_BYTES,
    return_scores: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """`longspan.select_topk`, taking and returning this rank's rows.

    Args:
        q: `[T, H, D]`, this rank's `T` rows.
        k: `[T, D]`.
        weights: `[T, H]`, of any sign.
        starts: `[T]`. Row `t` chooses among keys `starts[t] <= j < ends[t]`, counted over all ranks.
        ends: `[T]`.
        topk: how many keys a row keeps.
        sharding: which tokens each rank holds.
        scale: positive; defaults to `D ** -0.5`.
        k_scale: `[T]`, multiplies each key's scores.
        query_chunk_size: the most rows to score at once.
        workspace_bytes: caps the selector's temporary memory. The gathered keys come on top.
        return_scores: also return the chosen keys' scores.
        batch_invariant: give a row the same bits in any batch: in training, in prefill and in decoding.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        int32 ids `[T, 1, topk]`, counted over all ranks; with `return_scores`, also their float32 scores.
    """
    scales = _given(k_scale=k_scale)
    peers = checked_peers(sharding, q=q, k=k, weights=weights, starts=starts, ends=ends, **scales)
    operator = partial(
        select_api.select_topk, topk=topk, scale=scale, query_chunk_size=query_chunk_size,
        workspace_bytes=workspace_bytes, return_scores=return_scores, batch_invariant=batch_invariant, backend=backend,
    )  # fmt: skip
    with rehearsal():
        operator(q[:0], k[:0], weights[:0], starts[:0], ends[:0], **_no_rows(scales))
    starts, ends = upload(starts, q.device), upload(ends, q.device)
    if workspace_bytes != select_api.WORKSPACE_BYTES:
        _check_workspace(operator, q, weights, starts, peers.layout.total)
    k, *whole_scales = collectives.gather(peers, k.detach(), *scales.values())
    return operator(q, k, weights, starts, ends, k_scale=whole_scales[0] if scales else None)


@outside_graphs
def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sharding: Sharding,
    *,
    scale: float,
    value_dim: int,
    sink: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """`longspan.sparse_mla`, taking and returning this rank's rows.

    Args:
        q: `[T, H, D]`, this rank's `T` rows.
        kv: `[T, G, D]`, the keys. The values are `kv[..., :value_dim]`.
        indices: `[T, G, K]` ids, counted over all ranks.
        sharding: which tokens each rank holds.
        scale: multiplies `q.k`.
        value_dim: the leading features of a key that are also its value.
        sink: `[n, H]` or `[H]`, whole on every rank. Its gradients sum over ranks to the true one.
        return_lse: also return each row's log-sum-exp.
        deterministic: ask for bitwise repeatable gradients.
        batch_invariant: give a row the same bits in any batch: in training, in prefill and in decoding.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        `out [T, H, value_dim]`; with `return_lse`, also the float32 log-sum-exp `[T, H]`.
    """
    peers = checked_peers(sharding, q=q, kv=kv, indices=indices)
    operator = partial(
        mla_api.sparse_mla, scale=scale, value_dim=value_dim, sink=sink, return_lse=return_lse,
        deterministic=deterministic, batch_invariant=batch_invariant, backend=backend,
    )  # fmt: skip
    with rehearsal():
        operator(q[:0], kv[:0], indices[:0])
    (kv,) = collectives.gather(peers, kv)
    return operator(q, kv, indices)


@outside_graphs
def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    sharding: Sharding,
    *,
    scale: float,
    indices: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    pool_size: int = 1,
    pool_starts: Tensor | None = None,
    index_scale: float | None = None,
    lse: Tensor | None = None,
    sink: Tensor | None = None,
    head_group: "dist.ProcessGroup | None" = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`longspan.indexer_loss`, taking and returning this rank's rows.

    Args:
        index_q: `[T, Hi, Di]`, the selector's queries for this rank's `T` rows.
        index_k: `[T, Di]`.
        weights: `[T, Hi]`, of any sign.
        q: `[T, H, D]`, attention's queries.
        kv: `[T, 1, D]`.
        sharding: which tokens each rank holds.
        scale: multiplies `q.kv`.
        indices: `[T, 1, K]` ids, counted over all ranks, for the sparse stage.
        starts: `[T]`, for the dense stage. Row `t` has keys `starts[t] <= j < ends[t]`, counted over all ranks.
        ends: `[T]`.
        pool_size: must be 1. Index keys share the tokens' sharding, so they cannot be pooled.
        pool_starts: must be `None`.
        index_scale: the selector's scale, positive; defaults to `Di ** -0.5`.
        lse: `[T, H]`, attention's own log-sum-exp, sinks included. It saves a pass, and replaces `sink`.
        sink: `[n, H]` or `[H]` extra logits in attention's denominator.
        head_group: the ranks that share attention's heads. They hold the same tokens, so each of them is in
            the group of a different sharding.
        deterministic: ask for bitwise repeatable gradients.
        backend: `None` (the fastest that fits), `"reference"` or `"triton"`.

    Returns:
        float32 `[T]`; 0 for a row without keys.
    """
    if pool_size != 1 or pool_starts is not None:
        raise ValueError(
            "pool_size and pool_starts are not supported here, since index keys share the tokens' sharding; "
            "gather the keys, and call longspan.indexer_loss"
        )
    by_row = _given(indices=indices, starts=starts, ends=ends, lse=lse)
    peers = checked_peers(sharding, index_q=index_q, index_k=index_k, weights=weights, q=q, kv=kv, **by_row)
    operator = partial(
        loss_api.indexer_loss, scale=scale, index_scale=index_scale, sink=sink, head_group=head_group,
        deterministic=deterministic, backend=backend,
    )  # fmt: skip
    with rehearsal():
        operator(index_q[:0], index_k[:0], weights[:0], q[:0], kv[:0], **_no_rows(by_row))
    if head_group is not None:
        _check_head_group(head_group, peers.group)
    index_k, kv = collectives.gather(peers, index_k, kv)
    return operator(index_q, index_k, weights, q, kv, **by_row)


def _given(**tensors: Tensor | None) -> dict[str, Any]:
    return {name: x for name, x in tensors.items() if x is not None}


def _no_rows(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: x[:0] for name, x in tensors.items()}


def _check_workspace(select: Callable[..., Any], q: Tensor, weights: Tensor, starts: Tensor, keys: int) -> None:
    """The least workspace depends on the key count, so this takes one query, with an empty range, and all the keys."""
    query, nothing = q.new_zeros(1, *q.shape[1:]), starts.new_zeros(1)
    select(query, query[0, 0].expand(keys, -1), weights.new_zeros(query.shape[:2]), nothing, nothing)


def _check_head_group(head_group: "dist.ProcessGroup", group: "dist.ProcessGroup") -> None:
    shared = sorted({*dist.get_process_group_ranks(head_group)} & {*dist.get_process_group_ranks(group)})
    if len(shared) > 1:
        raise ValueError(f"head_group must share only this rank with the sharding's group, got ranks {shared} in both")
