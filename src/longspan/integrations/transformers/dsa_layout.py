"""A DSA model's padding, cache and documents, as the selector's ranges.

transformers caches index keys with the padding squeezed out: a row's `r`-th real token has rank `r`.
Ranges and ids count in ranks, with the batch's rows laid end to end, `slots` apart.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_compression_mask

from longspan.integrations.transformers import dsa_loss, inputs
from longspan.integrations.transformers.documents import NO_CACHE, check_none, document_offsets
from longspan.ops.select.api import causal_ranges

LAYER_TYPE = "indexed_attention"


class Layout(NamedTuple):
    counts: Tensor  # [batch, slots + 1]: transformers' running count of real tokens, which its cache reads
    starts: Tensor  # [batch * length]; the range of a padding token is empty
    ends: Tensor
    slot_of_rank: Tensor  # [batch * slots]: where the latent cache holds each rank; any slot for an unused rank
    documents: Tensor | None


def make_layout(counts: Tensor, length: int, documents: Tensor | None) -> Layout:
    batch, slots = counts.shape[0], counts.shape[1] - 1
    row_starts = torch.arange(batch, device=counts.device)[:, None] * slots
    before, through = counts[:, slots - length : -1] + row_starts, counts[:, slots - length + 1 :] + row_starts
    if documents is None:
        starts = row_starts.expand(-1, length).flatten()
    else:
        starts = before.flatten()[causal_ranges(documents, batch * length)[0]]
    ends = torch.where((through > before).flatten(), through.flatten(), starts)

    ranks = torch.arange(slots, device=counts.device).repeat(batch, 1)
    # The counts begin with one negative entry for each free slot of a static cache.
    slot = torch.searchsorted(counts, ranks, right=True) - 1 + counts[:, :1]
    return Layout(counts, starts.int(), ends.int(), (slot.clamp(0, slots - 1) + row_starts).flatten(), documents)


def _check_cache(cache: Any) -> None:
    if not cache.layers:
        raise ValueError("the cache has no layers for index keys; make it with DynamicCache(config=model.config)")
    if (keys := cache.layers[0].keys) is not None and keys.dim() == 4 and keys.shape[1] != 1:
        raise ValueError("a DSA model's cache holds latents, not keys for each head, so prefix tuning cannot work")


def read_call(base: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Put a `Layout` where the layers expect their mask, and ask them for their indexer losses if those are needed."""
    given = inputs.checked_arguments(base.config, args, kwargs)
    tokens, mask, cache = inputs.tokens_of(given), given.get("attention_mask"), inputs.cache_of(given)
    if cache is not None:
        _check_cache(cache)
    if isinstance(mask, Tensor | None):
        counts = create_compression_mask(base.config, tokens, None if mask is None else mask.bool(), cache)
    else:  # `generate` has counted already
        counts = mask.get(LAYER_TYPE) if isinstance(mask, dict) else mask
        if not isinstance(counts, Tensor) or counts.dim() != 2:
            raise inputs.unsupported_mask(counts)
        check_none(counts.diff() > 1, NO_CACHE)  # it has summed a mask that numbers documents
    layout = make_layout(counts, tokens.shape[1], document_offsets(given, split_at_jumps=False))
    starts, ends = (x.view(tokens.shape[:2]) for x in (layout.starts, layout.ends))
    losses = dsa_loss.prepare(base, given.get("indexer_losses"), starts, ends > starts, given.get("num_items_in_batch"))
    return (), given | {"attention_mask": {LAYER_TYPE: layout}, "indexer_losses": losses}
