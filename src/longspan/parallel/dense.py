"""Attention over sharded tokens, by Ulysses' exchange: each rank attends over all tokens with some of the heads."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from longspan.core.checks import INDICES, check_tensor
from longspan.core.offsets import check_offsets, ordered_bounds
from longspan.ops.attention import api
from longspan.parallel import collectives
from longspan.parallel.rehearsal import rehearsal
from longspan.parallel.sharding import Sharding, checked_peers, outside_graphs


@outside_graphs
def attention(q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, **options: Any) -> Any:
    """`longspan.attention`, taking and returning this rank's rows.

    Offsets are global. `sink` is whole on every rank, and its gradients sum over ranks to the true one.
    The query heads must be a multiple of the rank count. Padded caches cannot be sharded.
    """
    if options.get("key_spans") is not None or (isinstance(k, Tensor) and k.dim() == 4):
        raise ValueError("k must be packed [tokens, heads, dim] to be sharded, got a padded cache or key_spans")
    peers = checked_peers(sharding, q=q, k=k, v=v)
    offsets = {name: options.pop(name, None) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    with rehearsal():
        api.attention(q[:0], k[:0], v[:0], **options)
    _check_offsets(q, peers.layout.total, **offsets)
    return _by_heads(api.attention, q, k, v, peers, options | offsets)


@outside_graphs
def range_attention(q: Tensor, k: Tensor, v: Tensor, plan: api.RangePlan, sharding: Sharding, **options: Any) -> Any:
    """`longspan.range_attention`, taking and returning this rank's rows. `plan` is global; see `attention`."""
    peers = checked_peers(sharding, q=q, k=k, v=v)
    if not isinstance(plan, api.RangePlan):
        raise TypeError(f"plan must come from plan_ranges, got {type(plan).__name__}")
    if not plan.query_len == plan.key_len == peers.layout.total:
        raise ValueError(
            f"plan must be for the sharding's {peers.layout.total} tokens, "
            f"got {plan.query_len} queries and {plan.key_len} keys"
        )
    with rehearsal():
        by_query, by_key = (schedule._replace(tasks=schedule.tasks[:0]) for schedule in plan[:2])
        api.range_attention(q[:0], k[:0], v[:0], api.RangePlan(by_query, by_key, 0, 0), **options)
    return _by_heads(partial(api.range_attention, plan=plan), q, k, v, peers, options)


def _check_offsets(q: Tensor, total: int, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None) -> None:
    if cu_seqlens_q is not None:
        check_offsets("cu_seqlens_q", cu_seqlens_q, q.device)
    if cu_seqlens_k is not None:
        if cu_seqlens_q is None:
            raise ValueError("cu_seqlens_k needs cu_seqlens_q, got None")
        check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDICES, q.device, or_cpu=True)
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if offsets is not None and offsets.is_cpu:
            ordered_bounds(offsets, total, name, offsets.device)


def _by_heads(
    operator: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, peers: collectives.Peers, options: dict[str, Any]
) -> Any:
    ranks, heads, key_heads = peers.layout.ranks, q.shape[1], k.shape[1]
    if heads % ranks:
        raise ValueError(f"q's heads must be a multiple of the sharding's {ranks} ranks, got {heads}")
    # The fewest copies that divide among the ranks. Query heads are a multiple of both counts, so groups stay whole.
    repeats = math.lcm(key_heads, ranks) // key_heads
    if repeats > 1:
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    if options.get("sink") is not None:
        options = options | {"sink": options["sink"].chunk(ranks, -1)[peers.rank]}
    results = operator(*collectives.to_heads(peers, q, k, v), **options)
    if isinstance(results, Tensor):
        return collectives.to_tokens(peers, results)[0]
    return collectives.to_tokens(peers, *results)
