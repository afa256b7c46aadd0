"""DeepSeek-V4's attention: one softmax over a query's window, its pooled entries and its head's sink.

A layer has no entries, or reads all that are finished, or reads those that its indexer chooses. To `sparse_mla`, each
of these is a list of ids into one table of keys.
"""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longspan.core.torch_private import is_recording
from longspan.integrations.transformers.deepseek_v4_keys import Keys, make_keys
from longspan.integrations.transformers.deepseek_v4_layout import Layout
from longspan.integrations.transformers.deepseek_v4_rope import rotated
from longspan.integrations.transformers.dsa_attention import Kept
from longspan.integrations.transformers.dsa_loss import TokenLosses
from longspan.integrations.transformers.inputs import check_dropout
from longspan.integrations.transformers.records import replaced
from longspan.integrations.transformers.surgery import has_call_hooks
from longspan.ops.indexer_loss.api import indexer_loss
from longspan.ops.select.api import select_topk
from longspan.ops.sparse_mla.api import sparse_mla

FEWEST_ROWS = 256  # in a chunk of queries whose ranges are spelled out as ids


class Tokens(NamedTuple):
    """What each query brings, `[batch, length, ...]`."""

    latent: Tensor  # the queries before their last projection
    cos: Tensor  # these two may have one row for the whole batch
    sin: Tensor
    window: Tensor
    starts: Any = None  # its range of entries, if the layer has any
    ends: Any = None
    ids: Any = None  # the chosen ones, if it chooses
    index_q: Any = None  # for the indexer loss
    weights: Any = None


class PooledAttention(nn.Module):
    """Replaces the forward pass of the stock class."""

    query_chunk_size: int | None  # `patch`'s option

    if TYPE_CHECKING:  # submodules and sizes come from the stock class

        def __getattr__(self, name: str) -> Any: ...

    @property
    def indexer(self) -> Any:
        return None if self.compressor is None else self.compressor.indexer

    def forward(
        self, hidden_states: Tensor, position_embeddings: dict[str, tuple[Tensor, Tensor]], position_ids: Any,
        attention_mask: Layout, cache: Any = None, token_losses: TokenLosses | None = None,
        keys: Keys | None = None, kept: Kept | None = None, **kwargs: Any,
    ) -> tuple[Tensor, None]:  # fmt: skip
        """If `token_losses` is given, the indexer loss is left in it. A layer that runs in blocks passes its `keys`."""
        if not isinstance(layout := attention_mask, Layout):
            raise ValueError("a patched attention layer runs only inside a call of its model")
        check_dropout(self.attention_dropout if self.training else 0)
        angles, with_loss = position_embeddings[self.rope_layer_type], token_losses is not None
        keys = keys or make_keys(self, hidden_states, angles, layout, with_loss, cache, kwargs)
        tokens = Tokens(self.q_a_norm(self.q_a_proj(hidden_states)), *angles, layout.window)
        if self.compressor is not None:
            pools = layout.pools[self.compressor.compress_rate]
            tokens = replaced(tokens, starts=pools.starts, ends=pools.ends)
        if self.indexer is not None and (layout.chooses or with_loss):
            tokens = self._with_index(tokens, hidden_states, keys, layout, with_loss, kept)

        attend = functools.partial(self._attend, keys, layout)
        # Hooks expect whole rows, and are gone when a block is recomputed.
        if layout.block_length is None or any(map(has_call_hooks, (self.q_b_proj, self.o_a_proj))):
            out, *losses = attend(*tokens)
        else:
            count = -(-hidden_states.shape[1] // layout.block_length)
            cut = ([None] * count if x is None else x.split(layout.block_length, 1) for x in tokens)
            results = [checkpoint(attend, *block, use_reentrant=False) for block in zip(*cut, strict=True)]
            out, *losses = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
        if token_losses is not None:
            (token_losses.value,) = losses
        return self.o_b_proj(out), None

    def _with_index(
        self, tokens: Tokens, hidden: Tensor, keys: Keys, layout: Layout, with_loss: bool, kept: Kept | None
    ) -> Tokens:
        """Add the chosen ids, and what the indexer loss needs."""
        indexer, scorer = self.indexer, self.indexer.scorer
        with torch.set_grad_enabled(torch.is_grad_enabled() and with_loss):
            q = indexer.q_b_proj(tokens.latent.detach()).unflatten(2, (indexer.num_heads, -1))
            q = rotated([q], tokens.cos, tokens.sin, layout.invariant)
            weights = scorer.weights_proj(hidden.detach()).float() * scorer.weights_scaling
        if layout.chooses:
            # A compiler or selective checkpointing decides for itself what to keep.
            kept = Kept() if kept is None or torch.compiler.is_compiling() or is_recording() else kept
            if kept.ids is None:
                assert keys.index_keys is not None
                kept.ids = select_topk(
                    q.flatten(0, 1), keys.index_keys.to(q.dtype), weights.flatten(0, 1), tokens.starts.flatten(),
                    tokens.ends.flatten(), indexer.index_topk, scale=scorer.softmax_scale,
                    query_chunk_size=self.query_chunk_size, batch_invariant=layout.invariant,
                ).view(*q.shape[:2], -1)  # fmt: skip
            tokens = replaced(tokens, ids=kept.ids)
        return replaced(tokens, index_q=q, weights=weights) if with_loss else tokens

    def _attend(self, keys: Keys, layout: Layout, *by_token: Any) -> tuple[Tensor, ...]:
        """The input of `o_b_proj`, and each token's indexer loss if that is wanted."""
        tokens = Tokens(*by_token)
        shape, cos, sin = tokens.latent.shape[:2], tokens.cos, tokens.sin
        q = self.q_b_norm(self.q_b_proj(tokens.latent).unflatten(2, (-1, self.head_dim)))
        q = rotated([q], cos, sin, layout.invariant).flatten(0, 1).to(keys.table.dtype)
        flat: list[Any] = [x if x is None else x.flatten(0, 1) for x in by_token[3:]]
        window, starts, ends, ids, index_q, weights = flat
        if ids is not None or starts is None:
            out, lse = self._on_ids(keys, layout, q, window, ids)
        else:
            out, lse = self._on_ranges(keys, layout, q, window, starts, ends)
        # The values were turned, since they are the keys.
        out = rotated([out.unflatten(0, shape)], cos, -sin, layout.invariant)
        out = self.o_a_proj(out.view(*shape, self.config.o_groups, -1)).flatten(2)
        if index_q is None:
            return (out,)
        assert keys.index_keys is not None
        own: dict[str, Any] = {"starts": starts, "ends": ends} if ids is None else {"indices": ids[:, None]}
        loss = indexer_loss(
            index_q, keys.index_keys.to(index_q.dtype), weights, q, keys.entries,
            scale=self.scaling, index_scale=self.indexer.scorer.softmax_scale, lse=lse, **own,
        )  # fmt: skip
        return out, loss.view(shape)

    def _on_ids(
        self, keys: Keys, layout: Layout, q: Tensor, window: Tensor, entries: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output and `lse`. The window's ids come first, so that the ids ascend and most padding is at the end."""
        attend = functools.partial(
            sparse_mla,
            q,
            scale=self.scaling,
            value_dim=self.head_dim,
            return_lse=True,
            batch_invariant=layout.invariant,
        )
        if entries is not None and keys.cached_entries is None:
            window = torch.cat([window, (entries + keys.first_entry).where(entries >= 0, -1)], 1)
        out, lse = attend(keys.table, window[:, None], sink=self.sinks)
        if entries is None or keys.cached_entries is None:
            return out, lse
        far_out, far_lse = attend(keys.cached_entries, entries[:, None])
        far_share = (far_lse - lse).sigmoid().nan_to_num(0)[..., None]
        return (out * (1 - far_share)).addcmul(far_out, far_share).to(out.dtype), lse.logaddexp(far_lse)

    def _on_ranges(
        self, keys: Keys, layout: Layout, q: Tensor, window: Tensor, starts: Tensor, ends: Tensor
    ) -> tuple[Tensor, ...]:
        """`_on_ids` for all the entries in each query's range.

        Their ids are spelled out for one chunk of queries at a time, and again in the backward pass. A chunk has no
        more ids than an indexer would choose for all the queries.
        """
        room = layout.pools[self.compressor.compress_rate].room

        def on_chunk(q: Tensor, window: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
            ids = starts[:, None] + torch.arange(room, dtype=starts.dtype, device=starts.device)
            return self._on_ids(keys, layout, q, window, ids.where(ids < ends[:, None], -1))

        rows = max(len(q) * self.config.index_topk // room, FEWEST_ROWS)
        if rows >= len(q):
            return on_chunk(q, window, starts, ends)
        chunks = zip(*(x.split(rows) for x in (q, window, starts, ends)), strict=True)
        results = [checkpoint(on_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
