"""Attention over sharded tokens, by Ulysses' exchange: each rank attends over all tokens with some of the heads."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from longspan.core.checks import INDICES, check_tensor
from longspan.core.hints import TensorOrPair
from longspan.core.offsets import check_offsets, ordered_bounds
from longspan.core.torch_private import outside_graphs
from longspan.ops.attention import api
from longspan.parallel import collectives
from longspan.parallel.rehearsal import rehearsal
from longspan.parallel.sharding import Sharding, checked_peers


@outside_graphs
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sharding: Sharding,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_spans: None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
    query_chunk_size: int = 512,
    deterministic: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """`longspan.attention`, taking and returning this rank's rows.

    Args:
        q: `[T, H, D]`, this rank's `T` rows. `H` must be a multiple of the rank count.
        k: `[T, Hkv, D]`.
        v: `[T, Hkv, Dv]`.
        sharding: which tokens each rank holds.
        cu_seqlens_q: `[B + 1]` offsets of the sequences among all ranks' tokens.
        cu_seqlens_k: the keys' offsets; defaults to `cu_seqlens_q`.
        key_spans: must be `None`, since a padded cache cannot be sharded.
        scale: multiplies `q.k`; defaults to `D ** -0.5`.
        causal: a query sees the keys up to its own position.
        window: `(left, right)` keeps that many keys on each side of a query's position; -1 is unbounded.
        softcap: if positive, logits become `softcap * tanh(logit / softcap)`.
        sink: `[n, H]` or `[H]`, whole on every rank. Its gradients sum over ranks to the true one.
        return_lse: also return each row's log-sum-exp.
        query_chunk_size: the query rows that the reference scores at once.
        deterministic: ask for bitwise repeatable gradients.
        batch_invariant: give a row the same bits in any batch: in training, in prefill and in decoding.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        `out [T, H, Dv]`; with `return_lse`, also the float32 log-sum-exp `[T, H]`.
    """
    if key_spans is not None or (isinstance(k, Tensor) and k.dim() == 4):
        raise ValueError("k must be packed [tokens, heads, dim] to be sharded, got a padded cache or key_spans")
    peers = checked_peers(sharding, q=q, k=k, v=v)
    operator = partial(
        api.attention, scale=scale, causal=causal, window=window, softcap=softcap, return_lse=return_lse,
        query_chunk_size=query_chunk_size, deterministic=deterministic, batch_invariant=batch_invariant,
        backend=backend,
    )  # fmt: skip
    with rehearsal():
        operator(q[:0], k[:0], v[:0], sink=sink)
    _check_global_offsets(q, peers.layout.total, cu_seqlens_q, cu_seqlens_k)
    return by_heads(partial(operator, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k), q, k, v, sink, peers)


@outside_graphs
def range_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: api.RangePlan,
    sharding: Sharding,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
    query_chunk_size: int = 512,
    deterministic: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """`longspan.range_attention`, taking and returning this rank's rows.

    Args:
        q: `[T, H, D]`, this rank's `T` rows. `H` must be a multiple of the rank count.
        k: `[T, Hkv, D]`.
        v: `[T, Hkv, Dv]`.
        plan: from `longspan.plan_ranges`, for all ranks' tokens.
        sharding: which tokens each rank holds.
        scale: multiplies `q.k`; defaults to `D ** -0.5`.
        softcap: if positive, logits become `softcap * tanh(logit / softcap)`.
        sink: `[n, H]` or `[H]`, whole on every rank. Its gradients sum over ranks to the true one.
        return_lse: also return each row's log-sum-exp.
        query_chunk_size: the query rows that the reference scores at once.
        deterministic: ask for bitwise repeatable gradients.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        `out [T, H, Dv]`; with `return_lse`, also the float32 log-sum-exp `[T, H]`.
    """
    peers = checked_peers(sharding, q=q, k=k, v=v)
    if not isinstance(plan, api.RangePlan):
        raise TypeError(f"plan must come from plan_ranges, got {type(plan).__name__}")
    if not plan.query_len == plan.key_len == peers.layout.total:
        raise ValueError(
            f"plan must be for the sharding's {peers.layout.total} tokens, "
            f"got {plan.query_len} queries and {plan.key_len} keys"
        )
    operator = partial(
        api.range_attention, scale=scale, softcap=softcap, return_lse=return_lse,
        query_chunk_size=query_chunk_size, deterministic=deterministic, backend=backend,
    )  # fmt: skip
    with rehearsal():
        no_tasks = plan.by_query._replace(tasks=plan.by_query.tasks[:0])
        operator(q[:0], k[:0], v[:0], api.RangePlan(no_tasks, no_tasks, 0, 0), sink=sink)
    return by_heads(partial(operator, plan=plan), q, k, v, sink, peers)


def _check_global_offsets(q: Tensor, total: int, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None) -> None:
    if cu_seqlens_q is not None:
        check_offsets("cu_seqlens_q", cu_seqlens_q, q.device)
    if cu_seqlens_k is not None:
        if cu_seqlens_q is None:
            raise ValueError("cu_seqlens_k needs cu_seqlens_q, got None")
        check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDICES, q.device, or_cpu=True)
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if offsets is not None and offsets.is_cpu:
            ordered_bounds(offsets, total, name, offsets.device)


def by_heads(
    operator: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, peers: collectives.Peers
) -> TensorOrPair:
    """`operator(q, k, v, sink=)` on all tokens and this rank's heads, from and to this rank's rows."""
    ranks, heads, key_heads = peers.layout.ranks, q.shape[1], k.shape[1]
    if heads % ranks:
        raise ValueError(f"q's heads must be a multiple of the sharding's {ranks} ranks, got {heads}")
    # The fewest copies that divide among the ranks. Query heads are a multiple of both counts, so groups stay whole.
    repeats = math.lcm(key_heads, ranks) // key_heads
    if repeats > 1:
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    own_sink = None if sink is None else sink.chunk(ranks, -1)[peers.rank]
    results = operator(*collectives.to_heads(peers, q, k, v), sink=own_sink)
    if isinstance(results, Tensor):
        return collectives.to_tokens(peers, results)[0]
    return collectives.to_tokens(peers, *results)
