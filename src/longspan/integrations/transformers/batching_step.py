"""Attention in one step of transformers' continuous batching: many requests' tokens as one row, on a paged cache.

A step that only decodes comes with a block table. Any other lists the slot of each token that it writes or reads.

The step may be captured in a CUDA graph, so shapes and `longest` decide everything, and no value is read. It is then
padded: tokens past the last offset belong to no request, and spare requests have no queries and no keys.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from longspan import paged
from longspan.core.torch_private import outside_graphs
from longspan.integrations.transformers.batching_cache import LayerCache, layer_cache
from longspan.ops.attention.api import attention


class Places(NamedTuple):
    """Where a group of layers has the step's keys."""

    table: Tensor  # [requests, pages]
    lengths: Tensor  # [requests]
    new_slots: Tensor  # [tokens]


class Step(NamedTuple):
    cache: Any
    query_offsets: Tensor
    key_offsets: Any  # this and the next are by layer type, or bare if there is one type
    longest: Any  # at least any request's keys. A graph is replayed only for the same value
    reads: list[Tensor]  # this and the rest are by group. A step of whole prompts reads nothing
    writes: list[Tensor]
    tables: Tensor | None
    places: dict[int, Places]  # filled by each group's first layer


def step_of(given: dict[str, Any]) -> Step | None:
    """None unless continuous batching has made the call."""
    if "write_index" not in given:
        return None
    longest = given["max_length_k"] if "max_length_k" in given else given["max_seqlen_k"]
    return Step(
        given["cache"], given["cu_seq_lens_q"], given["cu_seq_lens_k"], longest, given["read_index"],
        given["write_index"], given["block_table"], {},
    )  # fmt: skip


@outside_graphs  # a compiler cannot follow writes through the cache's views
def attend(step: Step, layer: int, q: Tensor, k: Tensor, v: Tensor, stored: bool, options: dict[str, Any]) -> Tensor:
    """Tensors are `[tokens, heads, dim]`. If the keys are `stored` already, they are all that the step reads."""
    own, window = layer_cache(step.cache, layer), options["window"]
    if own.window is not None and (window is None or window[0] >= own.window):
        raise ValueError(
            f"continuous batching keeps {own.window} tokens for layer {layer}, which attends to more; "
            "the config's sliding_window or layer_types do not describe the model"
        )
    options = options | {"cu_seqlens_q": step.query_offsets, "causal": True}
    if not stored:
        q, k, v = (x.to(step.cache.dtype) for x in (q, k, v))
        if own.pages is not None and (step.tables is not None or step.reads[own.group].numel()):
            return _on_pages(step, own, q, k, v, options)
        k, v = own.update(k, v, step.reads, step.writes)
    return attention(q, k, v, cu_seqlens_k=_of_layer(step.key_offsets, own), **options)


def _of_layer(by_type: Any, own: LayerCache) -> Any:
    return by_type[own.layer_type] if isinstance(by_type, dict) else by_type


def _on_pages(step: Step, own: LayerCache, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    assert own.pages is not None
    (k_pages, v_pages), places = own.pages, step.places.get(own.group)
    if places is None:
        places = step.places[own.group] = _find_places(step, own, k_pages.shape[1], q.shape[0])
    k_pages.flatten(0, 1).index_copy_(0, places.new_slots, k)
    v_pages.flatten(0, 1).index_copy_(0, places.new_slots, v)
    return paged.attention(q, k_pages, v_pages, places.table, places.lengths, **options)


def _find_places(step: Step, own: LayerCache, page_size: int, tokens: int) -> Places:
    """The block table follows from the slots, or the slots from the block table."""
    key_offsets = _of_layer(step.key_offsets, own)
    lengths, device = key_offsets.diff(), key_offsets.device
    if step.tables is None:
        reads = step.reads[own.group]
        firsts = key_offsets[:-1, None] + torch.arange(0, _of_layer(step.longest, own), page_size, device=device)
        # Entries past a request's end name other requests' pages, and are not used.
        return Places(reads[firsts.clamp(max=len(reads) - 1)] // page_size, lengths, step.writes[own.group])

    table, ends = step.tables[own.group], step.query_offsets[1:]
    token = torch.arange(tokens, dtype=ends.dtype, device=device)
    real = token < ends[-1]
    request = torch.searchsorted(ends, token, right=True).where(real, 0)
    position = (lengths[request] - (ends[request] - token)).where(real, 0)
    slots = table[request, position // page_size].long() * page_size + position % page_size
    return Places(table, lengths, slots.where(real, own.trash))
