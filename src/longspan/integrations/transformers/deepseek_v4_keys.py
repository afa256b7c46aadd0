"""The keys of a DeepSeek-V4 layer: its tokens for the window, its pooled entries, and its indexer's entries.

A key is also its own value. The cache keeps transformers' format.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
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

    def after_rope(self) -> Tensor:
        return rotated([self.keys[:, :, None]], self.cos, self.sin).squeeze(2)


def make_keys(
    layer: Any, hidden: Tensor, angles: Any, layout: Layout, with_loss: bool, cache: Any, kwargs: Any
) -> Keys:
    compressor, index_keys = layer.compressor, None
    tokens = layer.kv_norm(layer.kv_proj(hidden))
    cos, sin = (layout.whole_rows(x) for x in angles)
    streams = [Stream(layout.whole_rows(tokens), cos, sin, {})]
    if compressor is not None:
        streams.append(_pooled(compressor, "compressor", hidden, layout, cache))
    if (indexer := layer.indexer) is not None:
        # The indexer learns from its own loss only, and that loss trains nothing else.
        with torch.set_grad_enabled(torch.is_grad_enabled() and with_loss):
            stream = _pooled(indexer, "indexer", hidden.detach(), layout, cache)
            index_keys = stream.after_rope() if cache is None else _stored(indexer, "indexer", stream, layout, cache)
            index_keys = (index_keys.clone() if with_loss and cache is not None else index_keys).flatten(0, 1)
    batch = len(streams[0].keys)
    first_entry = batch * layout.slots

    if cache is None:  # RoPE writes both kinds of key straight into the table
        check_slots(streams[0].keys.shape[1], layout.slots)
        cos, sin = (torch.cat([x[i].expand(batch, -1, -1).flatten(0, 1) for x in streams]) for i in (1, 2))
        table = rotated([x.keys.flatten(0, 1)[:, None] for x in streams], cos, sin)
        return Keys(for_matmul(table), first_entry, None, index_keys)

    window = streams[0].after_rope()[:, None]
    window = cache.update(window, window, layer.layer_idx, kwargs=kwargs)[0]
    mark_cache(cache, layout.documents, hidden.shape[1])
    check_slots(window.shape[2], layout.slots)
    window = for_matmul(window.flatten(0, 2)[:, None])
    if compressor is None:
        return Keys(window, first_entry)
    entries = for_matmul(_stored(compressor, "compressor", streams[1], layout, cache).flatten(0, 1)[:, None])
    # A decoding step reads the entries in place, and merges two outputs. Many queries' outputs are larger than the
    # entries. A backward pass needs its own entries in any case, since the next call writes to the cache's.
    if not torch.is_grad_enabled() and len(entries) > hidden.shape[:2].numel() * layer.num_heads:
        return Keys(window, first_entry, entries, index_keys)
    return Keys(torch.cat([window, entries]), first_entry, None, index_keys)


def _pooled(module: Any, name: str, hidden: Tensor, layout: Layout, cache: Any) -> Stream:
    """The new entries of a compressor or an indexer. `name` is that of their stream in the cache."""
    pools = layout.pools[module.compress_rate]
    keys, gates = (layout.whole_rows(project(hidden)) for project in (module.kv_proj, module.gate_proj))
    overlap = keys.shape[2] // module.head_dim - 1
    if overlap and pools.last_tokens is not None:  # a token's first features go into the entry after its own
        leaving = pools.last_tokens[..., None] & (torch.arange(keys.shape[2], device=keys.device) < module.head_dim)
        keys, gates = keys.masked_fill(leaving, 0), gates.masked_fill(leaving, -torch.inf)
    tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name=name)
    keys, positions, tail, groups = compress_kv(keys, gates, module.position_bias, pools.counts, tail, overlap)
    keys = module.kv_norm(keys)
    positions = positions if pools.positions is None else pools.positions
    cos, sin = module.rotary_emb(keys, position_ids=positions, layer_type="compress")
    return Stream(keys, cos, sin, {"tail": tail, "groups": groups})


def _stored(module: Any, name: str, stream: Stream, layout: Layout, cache: Any) -> Tensor:
    """Add the new entries to the cache. Returns all of its entries, `[batch, room, dim]`."""
    pools = layout.pools[module.compress_rate]
    return cache.update_compressed_states(
        stream.after_rope(), module.layer_idx, pools.counts, pools.starts.shape[1],
        group_size=module.compress_rate, name=name, **stream.unfinished,
    )[:, : pools.room]  # fmt: skip
