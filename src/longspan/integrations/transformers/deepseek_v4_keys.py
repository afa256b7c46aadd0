"""The keys of a DeepSeek-V4 layer: its tokens for the window, its pooled entries, and its indexer's entries.

A key is also its own value. The cache keeps transformers' format.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import compress_kv

from longspan.integrations.transformers.deepseek_v4_layout import Layout
from longspan.integrations.transformers.deepseek_v4_rope import rotated
from longspan.integrations.transformers.documents import mark_cache
from longspan.integrations.transformers.inputs import check_slots, for_matmul


class Keys(NamedTuple):
    """All that a layer's queries read."""

    table: Tensor  # [keys, 1, dim]: the window's keys, and from `first_entry` on the entries
    first_entry: int
    cached_entries: Tensor | None = None  # [entries, 1, dim], if they are read in the cache and are not in `table`
    index_keys: Tensor | None = None  # [entries, index dim]

    @property
    def entries(self) -> Tensor:
        return self.table[self.first_entry :] if self.cached_entries is None else self.cached_entries


class Stream(NamedTuple):
    """One kind of key for the call's tokens, before RoPE."""

    keys: Tensor  # [batch, count, dim]
    cos: Tensor  # [1 or batch, count, RoPE's dim]
    sin: Tensor
    unfinished: dict[str, Tensor]  # what the cache keeps to finish a pool later

    def flat(self) -> list[Tensor]:
        """The keys and the angles, `[batch * count, ...]` each."""
        return [x.expand(len(self.keys), -1, -1).flatten(0, 1) for x in (self.keys, self.cos, self.sin)]

    def after_rope(self, layout: Layout) -> Tensor:
        return rotated([self.keys[:, :, None]], self.cos, self.sin, layout.invariant).squeeze(2)


class Pooler(nn.Module):
    """Replaces the forward pass of a stock compressor or indexer. Offloading brings in its `position_bias` for that."""

    stream: str  # the name of its entries in the cache

    if TYPE_CHECKING:  # submodules and sizes come from the stock class

        def __getattr__(self, name: str) -> Any: ...

    def forward(self, hidden: Tensor, layout: Layout, cache: Any) -> Stream:
        """The new entries."""
        pools = layout.pools[self.compress_rate]
        keys, gates = (layout.whole_rows(project(hidden)) for project in (self.kv_proj, self.gate_proj))
        overlap = keys.shape[2] // self.head_dim - 1
        if overlap and pools.last_tokens is not None:  # a token's first features go into the entry after its own
            leaving = pools.last_tokens[..., None] & (torch.arange(keys.shape[2], device=keys.device) < self.head_dim)
            keys, gates = keys.masked_fill(leaving, 0), gates.masked_fill(leaving, -torch.inf)
        tail = None if cache is None else cache.get_compression_tail(self.layer_idx, name=self.stream)
        keys, positions, tail, groups = compress_kv(keys, gates, self.position_bias, pools.counts, tail, overlap)
        keys = self.kv_norm(keys)
        positions = positions if pools.positions is None else pools.positions
        cos, sin = self.rotary_emb(keys, position_ids=positions, layer_type="compress")
        return Stream(keys, cos, sin, {} if cache is None else {"tail": tail, "groups": groups})

    def store(self, new: Stream, layout: Layout, cache: Any) -> Tensor:
        """Add the new entries to the cache. Returns all of its entries, `[batch, room, dim]`."""
        pools = layout.pools[self.compress_rate]
        return cache.update_compressed_states(
            new.after_rope(layout), self.layer_idx, pools.counts, pools.starts.shape[1],
            group_size=self.compress_rate, name=self.stream, **new.unfinished,
        )[:, : pools.room]  # fmt: skip


def make_keys(
    layer: Any, hidden: Tensor, angles: Any, layout: Layout, with_loss: bool, cache: Any, kwargs: Any
) -> Keys:
    compressor, index_keys = layer.compressor, None
    tokens = layer.kv_norm(layer.kv_proj(hidden))
    cos, sin = (layout.whole_rows(x) for x in angles)
    streams = [Stream(layout.whole_rows(tokens), cos, sin, {})]
    if compressor is not None:
        streams.append(compressor(hidden, layout, cache))
    if (indexer := layer.indexer) is not None:
        # The indexer learns from its own loss only, and that loss trains nothing else.
        with torch.set_grad_enabled(torch.is_grad_enabled() and with_loss):
            stream = indexer(hidden.detach(), layout, cache)
            index_keys = stream.after_rope(layout) if cache is None else indexer.store(stream, layout, cache)
            index_keys = (index_keys.clone() if with_loss and cache is not None else index_keys).flatten(0, 1)
    first_entry = len(streams[0].keys) * layout.slots

    if cache is None:  # RoPE writes both kinds of key straight into the table
        check_slots(streams[0].keys.shape[1], layout.slots)
        parts, cosines, sines = zip(*(stream.flat() for stream in streams), strict=True)
        table = rotated([x[:, None] for x in parts], torch.cat(cosines), torch.cat(sines), layout.invariant)
        return Keys(for_matmul(table), first_entry, None, index_keys)

    window = streams[0].after_rope(layout)[:, None]
    window = cache.update(window, window, layer.layer_idx, kwargs=kwargs)[0]
    mark_cache(cache, layout.documents, hidden.shape[1])
    check_slots(window.shape[2], layout.slots)
    window = for_matmul(window.flatten(0, 2)[:, None])
    if compressor is None:
        return Keys(window, first_entry)
    entries = for_matmul(compressor.store(streams[1], layout, cache).flatten(0, 1)[:, None])
    # A decoding step reads the entries in place, and merges two outputs. Many queries' outputs are larger than the
    # entries. A backward pass needs its own entries in any case, since the next call writes to the cache's.
    # A merged output rounds differently from one softmax, which a batch-invariant model must not.
    may_merge = not (layout.invariant or torch.is_grad_enabled())
    if may_merge and len(entries) > hidden.shape[:2].numel() * layer.num_heads:
        return Keys(window, first_entry, entries, index_keys)
    return Keys(torch.cat([window, entries]), first_entry, None, index_keys)
