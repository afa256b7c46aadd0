"""Sparse attention over sharded tokens: queries stay where they are, and the keys, which are small, are gathered."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from longspan.core.offsets import upload
from longspan.ops.indexer_loss import api as loss_api
from longspan.ops.select import api as select_api
from longspan.ops.sparse_mla import api as mla_api
from longspan.parallel import collectives
from longspan.parallel.rehearsal import rehearsal
from longspan.parallel.sharding import Sharding, checked_peers, outside_graphs


@outside_graphs
def select_topk(
    q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, topk: int, sharding: Sharding, **options: Any
) -> Any:
    """`longspan.select_topk`, taking and returning this rank's rows, of `k_scale` too.

    The values in `starts` and `ends`, and the ids, are global.
    """
    scales = _given(options, "k_scale")
    peers = checked_peers(sharding, q=q, k=k, weights=weights, starts=starts, ends=ends, **scales)
    with rehearsal():
        select_api.select_topk(q[:0], k[:0], weights[:0], starts[:0], ends[:0], topk, **options | _no_rows(scales))
    starts, ends = upload(starts, q.device), upload(ends, q.device)
    if "workspace_bytes" in options:
        _check_workspace(q, weights, starts, topk, peers.layout.total, options)
    k, *whole_scales = collectives.gather(peers, k.detach(), *scales.values())
    options |= dict(zip(scales, whole_scales, strict=True))
    return select_api.select_topk(q, k, weights, starts, ends, topk, **options)


@outside_graphs
def sparse_mla(q: Tensor, kv: Tensor, indices: Tensor, sharding: Sharding, **options: Any) -> Any:
    """`longspan.sparse_mla`, taking and returning this rank's rows.

    Ids are global. `sink` is whole on every rank, and its gradients sum over ranks to the true one.
    """
    peers = checked_peers(sharding, q=q, kv=kv, indices=indices)
    with rehearsal():
        mla_api.sparse_mla(q[:0], kv[:0], indices[:0], **options)
    (kv,) = collectives.gather(peers, kv)
    return mla_api.sparse_mla(q, kv, indices, **options)


@outside_graphs
def indexer_loss(
    index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, kv: Tensor, sharding: Sharding, **options: Any
) -> Tensor:
    """`longspan.indexer_loss`, taking and returning this rank's rows, of `indices`, `starts`, `ends` and `lse` too.

    Ids and the values in `starts` and `ends` are global. The ranks of a `head_group` hold the same
    tokens, so each is in a different sharding's group.
    """
    by_row = _given(options, "indices", "starts", "ends", "lse")
    peers = checked_peers(sharding, index_q=index_q, index_k=index_k, weights=weights, q=q, kv=kv, **by_row)
    with rehearsal():
        loss_api.indexer_loss(index_q[:0], index_k[:0], weights[:0], q[:0], kv[:0], **options | _no_rows(by_row))
    if options.get("head_group") is not None:
        _check_head_group(options["head_group"], peers.group)
    index_k, kv = collectives.gather(peers, index_k, kv)
    return loss_api.indexer_loss(index_q, index_k, weights, q, kv, **options)


def _given(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if options.get(name) is not None}


def _no_rows(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: x[:0] for name, x in tensors.items()}


def _check_workspace(q: Tensor, weights: Tensor, starts: Tensor, topk: int, keys: int, options: dict[str, Any]) -> None:
    """The least workspace depends on the key count, so this takes one query, with an empty range, and all the keys."""
    query, nothing = q.new_zeros(1, *q.shape[1:]), starts.new_zeros(1)
    operands = (query, query[0, 0].expand(keys, -1), weights.new_zeros(query.shape[:2]), nothing, nothing)
    select_api.select_topk(*operands, topk, **{name: x for name, x in options.items() if name != "k_scale"})


def _check_head_group(head_group: "dist.ProcessGroup", group: "dist.ProcessGroup") -> None:
    shared = sorted({*dist.get_process_group_ranks(head_group)} & {*dist.get_process_group_ranks(group)})
    if len(shared) > 1:
        raise ValueError(f"head_group must share only this rank with the sharding's group, got ranks {shared} in both")
