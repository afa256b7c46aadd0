"""One layer's part of continuous batching's cache, whichever way the installed transformers lays that out.

Layers of one type form a *group*, which has its own indices and block table in each step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from longspan.core.pages import PAGE_SIZES


class LayerCache(NamedTuple):
    group: int
    window: int | None  # if it is a ring that keeps only so many tokens
    pages: tuple[Tensor, ...] | None  # keys and values, `[pages, P, heads, dim]`, if `paged.attention` can read them
    trash: int  # a slot that nothing reads, to which padding is written
    # `(k, v, read_index, write_index)`: stores the new tokens, and returns a copy of all that the queries may see.
    update: Callable[[Tensor, Tensor, list[Tensor], list[Tensor]], tuple[Tensor, Tensor]]

    @property
    def layer_type(self) -> str:
        return "full_attention" if self.window is None else "sliding_attention"


def layer_cache(cache: Any, layer: int) -> LayerCache:
    return (_in_an_allocator if hasattr(cache, "layer_to_allocator") else _in_own_tensors)(cache, layer)


def _in_an_allocator(cache: Any, layer: int) -> LayerCache:
    """All layers share one tensor, of which their allocator has views."""
    allocator = cache.layer_to_allocator[layer]
    paged = allocator.supports_block_table and allocator.tokens_per_page in PAGE_SIZES

    def update(k: Tensor, v: Tensor, reads: list[Tensor], writes: list[Tensor]) -> tuple[Tensor, Tensor]:
        return allocator.update(k, v, layer, reads[allocator.index], writes[allocator.index])

    pages = allocator.get_cache_for_block_table(layer) if paged else None
    window = getattr(allocator, "sliding_window", None)
    return LayerCache(allocator.index, window, pages, allocator.write_trash_index, update)


def _in_own_tensors(cache: Any, layer: int) -> LayerCache:
    """As in transformers 5.16 and 5.17."""
    group, place = cache.layer_index_to_group_indices[layer]
    window, pages = getattr(cache.group_cache_managers[group], "sliding_window", None), None
    if window is None and cache.block_size in PAGE_SIZES:
        pages = tuple(x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
    return LayerCache(group, window, pages, cache.write_trash_index, functools.partial(_update_by_head, cache, layer))


def _update_by_head(
    cache: Any, layer: int, k: Tensor, v: Tensor, reads: list[Tensor], writes: list[Tensor]
) -> tuple[Tensor, Tensor]:
    return cache.update(k.transpose(0, 1)[None], v.transpose(0, 1)[None], layer, reads, writes)


def holds_latents(config: Any) -> bool:
    """Such a layer fills and reads the cache itself, and then expands what it has read into keys and values."""
    return getattr(config, "kv_lora_rank", None) is not None
