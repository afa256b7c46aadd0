"""Qwen4's sparse attention layer: grouped keys and values, chosen a pool at a time, and a gate on the output."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from longspan.core.torch_private import is_recording
from longspan.integrations.transformers import qwen4_runs
from longspan.integrations.transformers.dsa_attention import Kept, checked_layout
from longspan.integrations.transformers.dsa_layout import SparseLayout
from longspan.integrations.transformers.dsa_loss import TokenLosses
from longspan.integrations.transformers.inputs import check_dropout, check_slots, for_matmul
from longspan.integrations.transformers.qwen4_carry import Carry
from longspan.integrations.transformers.qwen4_runs import Pools
from longspan.ops.indexer_loss.api import indexer_loss
from longspan.ops.select.api import select_topk

Embeddings = tuple[Tensor, Tensor]  # RoPE's cosines and sines, `[1 or batch, length, dim]`


class RunAttention(nn.Module):
    """`class Attention(RunAttention, stock.Attention)`. The cache keeps transformers' format."""

    # The family's own functions.
    apply_rope: Callable[..., Tensor]
    group_tokens: Callable[..., tuple[Tensor, Tensor]]
    query_chunk_size: int | None  # `patch`'s option

    if TYPE_CHECKING:  # submodules and sizes come from the stock class

        def __getattr__(self, name: str) -> Any: ...

    def _heads(self, x: Tensor, norm: nn.Module, embeddings: Embeddings) -> Tensor:
        return self.apply_rope(norm(x), cos=embeddings[0], sin=embeddings[1], unsqueeze_dim=2)

    def _project_index(self, hidden: Tensor, embeddings: Embeddings) -> tuple[Tensor, Tensor]:
        """The indexer's queries before their norm; and each token's index key with its RoPE, which a pool may take."""
        indexer = self.indexer
        both = indexer.index_qk_proj(hidden).unflatten(2, (-1, indexer.index_head_dim))
        q, k = both.split([indexer.index_n_heads, 1], 2)
        return q, torch.cat([k.squeeze(2), *(x.expand(hidden.shape[0], -1, -1) for x in embeddings)], -1)

    def _pool(self, states: Tensor, dtype: torch.dtype, layout: SparseLayout, cache: Any) -> Tensor:
        """Every pool's index key, `[batch, pools, dim]`: its tokens' mean, normed, at its first token's position."""
        indexer, size = self.indexer, self.indexer.compress_ratio
        tail = None if cache is None else cache.get_compression_tail(self.layer_idx)
        groups, tail = self.group_tokens(states, layout.counts, group_size=size, tail=tail)
        means = groups[..., : indexer.index_head_dim].float().mean(2).to(dtype)
        cos, sin = groups[:, :, 0, indexer.index_head_dim :].chunk(2, -1)
        pooled = self._heads(means[:, :, None], indexer.k_layernorm, (cos, sin)).squeeze(2)
        if cache is None:
            return pooled
        return cache.update_compressed_states(
            pooled, self.layer_idx, layout.counts, states.shape[1], group_size=size, tail=tail, groups=groups
        )

    def _choose(self, index: tuple[Tensor, Tensor, Tensor], pools: Pools, kept: Kept | None, invariant: bool) -> Tensor:
        """Pool numbers, `[batch, length, count]`. A compiler or selective checkpointing decides itself what to keep."""
        keeps = kept is not None and not torch.compiler.is_compiling() and not is_recording()
        if keeps and kept is not None and kept.ids is not None:
            return kept.ids
        count = self.indexer.token_budget // pools.size
        ranges = pools.starts.flatten(), pools.ends.flatten()
        chosen = select_topk(*index, *ranges, count, query_chunk_size=self.query_chunk_size, batch_invariant=invariant)
        chosen = chosen.view(*pools.starts.shape, count)
        if keeps and kept is not None:
            kept.ids = chosen
        return chosen

    def forward(
        self, hidden_states: Tensor, position_embeddings: Embeddings, attention_mask: SparseLayout | None = None,
        cache: Any = None, token_losses: TokenLosses | None = None, kept: Kept | None = None, **kwargs: Any,
    ) -> tuple[Tensor, None]:  # fmt: skip
        """If `token_losses` is given, the indexer loss is left in it."""
        layout, shape, with_loss = checked_layout(attention_mask), hidden_states.shape[:2], token_losses is not None
        check_dropout(self.attention_dropout if self.training else 0)
        q, gate = self.q_proj(hidden_states).unflatten(2, (-1, 2 * self.head_dim)).chunk(2, -1)
        k, v = (
            projection(hidden_states).unflatten(2, (-1, self.head_dim)) for projection in (self.k_proj, self.v_proj)
        )
        q, k = self._heads(q, self.q_norm, position_embeddings), self._heads(k, self.k_norm, position_embeddings)

        # The indexer learns from its own loss only, and that loss trains nothing else.
        learns = torch.is_grad_enabled() and with_loss
        with torch.set_grad_enabled(learns):
            index_q, states = self._project_index(hidden_states.detach(), position_embeddings)
        if isinstance(cache, Carry):
            (k, v, states), cache = cache.after_earlier(k, v, states), None
        elif cache is not None:
            both = cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx, kwargs=kwargs)
            k, v = (x.transpose(1, 2) for x in both)
        check_slots(k.shape[1], layout.slots)
        with torch.set_grad_enabled(learns):
            pooled = for_matmul(self._pool(states, index_q.dtype, layout, cache))
            index_q = for_matmul(self._heads(index_q, self.indexer.q_layernorm, position_embeddings)).flatten(0, 1)
            index = index_q, pooled.flatten(0, 1), index_q.new_ones(index_q.shape[:2], dtype=torch.float32)
        pools = qwen4_runs.pools_of(layout, self.indexer.compress_ratio, pooled.shape[1])
        chosen = self._choose(index, pools, kept, layout.invariant) if layout.chooses else None

        runs = None if chosen is None else qwen4_runs.runs_of(chosen, pools, layout)
        q, k, v = map(for_matmul, (q, k, v))
        decoding = cache is not None and not with_loss and shape[1] * self.indexer.token_budget < layout.slots
        if runs is not None and decoding:
            attend = qwen4_runs.attend_to_copies if layout.invariant else qwen4_runs.attend_in_place
            out = attend(q, k, v, runs, pools.size, layout, self.scaling)
            return self.o_proj((out * gate.sigmoid()).flatten(2)), None

        q, k, v = q.flatten(0, 1), qwen4_runs.by_id(k, layout), qwen4_runs.by_id(v, layout)
        if runs is None:
            out, lse = qwen4_runs.attend_to_all(q, k, v, layout, self.scaling)
        else:
            out, lse = qwen4_runs.attend_to_runs(q, k, v, runs, pools.size, layout, self.scaling)
        if token_losses is not None:
            scored: dict[str, Any] = {"starts": pools.starts.flatten(), "ends": pools.ends.flatten()}
            token_losses.value = indexer_loss(
                *index, q, k, scale=self.scaling, pool_size=pools.size, pool_starts=pools.first_ids(layout.slots),
                lse=lse, **scored if chosen is None else {"indices": chosen.flatten(0, 1)[:, None]},
            ).view(shape)  # fmt: skip
        return self.o_proj((out.unflatten(0, shape) * gate.sigmoid()).flatten(2)), None
