"""GLM5-Next's sparse attention. Its indexer scores pools of tokens, and it has no RoPE.

A query reads the tokens of its chosen pools, and of the pool that is not yet finished. Each row has room for the same
number of pools, so pool `n` of row `b` has the id `b * room + n`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers.models.glm5_next import modeling_glm5_next as stock

from longspan.integrations.transformers.dsa_attention import Index, SparseAttention
from longspan.integrations.transformers.dsa_heads import Angles
from longspan.integrations.transformers.dsa_layout import SparseLayout
from longspan.ops.select.api import select_topk


def no_rope(hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Position embeddings that turn no feature."""
    nothing = hidden.new_empty(1, hidden.shape[1], 0)
    return nothing, nothing


def _room(layout: SparseLayout, size: int) -> int:
    return (layout.slots + size - 1) // size


def _pool_of(ids: Tensor, layout: SparseLayout, size: int) -> Tensor:
    return ids // layout.slots * _room(layout, size) + ids % layout.slots // size


def _finished_pools(starts: Tensor, ends: Tensor, layout: SparseLayout, size: int) -> dict[str, Tensor]:
    """The ranges of pools, from those of tokens."""
    first = _pool_of(starts, layout, size)
    return {"starts": first, "ends": first + (ends - starts) // size}


class Glm5NextTextIndexer(stock.Glm5NextTextIndexer):
    def forward(self, hidden: Tensor, layout: SparseLayout, cache: Any) -> Tensor:
        """Every pool's index key, `[batch, room, dim]`: a weighted mean, with a learned softmax for each feature."""
        size, tail = self.index_kpool, None if cache is None else cache.get_compression_tail(self.layer_idx)
        states = torch.cat([self.k_norm(self.wk(hidden)), linear(hidden, self.index_kpool_compress_gate)], -1)
        groups, tail = stock.prepare_compression_groups(states, layout.counts, group_size=size, tail=tail)
        keys, gates = groups.chunk(2, -1)
        pooled = ((gates.float() + self.index_kpool_compress_ape.float()).softmax(2).to(keys.dtype) * keys).sum(2)
        if cache is None:
            return pooled
        pooled = cache.update_compressed_states(
            pooled, self.layer_idx, layout.counts, hidden.shape[1], group_size=size, tail=tail, groups=groups
        )[:, : _room(layout, size)]
        return pooled.clone() if torch.is_grad_enabled() else pooled  # the next call writes to the cache's


class Glm5NextTextAttention(SparseAttention, stock.Glm5NextTextAttention):
    returns_ids = True

    def forward(self, hidden_states: Tensor, position_embeddings: Any = None, *args: Any, **kwargs: Any) -> Any:
        out, weights, ids = super().forward(hidden_states, no_rope(hidden_states), *args, **kwargs)
        return out, weights, ids if self.next_skip_topk else None

    def rotate_index(self, x: Tensor, angles: Angles) -> Tensor:
        return x

    def make_index_keys(self, hidden: Tensor, angles: Angles) -> Tensor:
        return hidden  # the indexer projects and pools in one call, for which offloading brings in its parameters

    def pool_index_keys(self, k: Tensor, layout: SparseLayout, cache: Any) -> Tensor:
        return self.indexer(k, layout, cache)

    def choose_keys(self, index: Index, layout: SparseLayout) -> Tensor:
        size, starts, ends = self.indexer.index_kpool, layout.starts.flatten(), layout.ends.flatten()
        first, last = _finished_pools(starts, ends, layout, size).values()
        pools = select_topk(
            index.q.flatten(0, 1), index.k, index.weights.flatten(0, 1), first, last, self.indexer.index_topk // size,
            scale=self.indexer.softmax_scale, query_chunk_size=self.query_chunk_size, batch_invariant=layout.invariant,
        )[:, 0]  # fmt: skip
        pools = torch.cat([pools, last[:, None]], 1)[..., None]  # the unfinished one comes last
        ids = (starts - first * size)[:, None, None] + pools * size + torch.arange(size, device=pools.device).int()
        return ids.where((pools >= 0) & (ids < ends[:, None, None]), -1).flatten(1)[:, None]

    def scored_keys(self, layout: SparseLayout, index_keys: int, **keys: Tensor) -> dict[str, Any]:
        size, room = self.indexer.index_kpool, _room(layout, self.indexer.index_kpool)
        if (ids := keys.get("indices")) is None:
            scored = _finished_pools(keys["starts"], keys["ends"], layout, size)
        else:
            ids = ids[..., : self.indexer.index_topk : size]
            scored = {"indices": _pool_of(ids, layout, size).where(ids >= 0, -1)}
        pool = torch.arange(index_keys, device=layout.counts.device)
        return scored | {"pool_size": size, "pool_starts": pool // room * layout.slots + pool % room * size}
