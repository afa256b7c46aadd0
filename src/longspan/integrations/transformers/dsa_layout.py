"""A DSA model's padding, cache and documents, as the selector's ranges.

Each row has `slots` places for keys, cached or new. The latents stay in their slots, padding included, but
transformers stores the index keys with the padding squeezed out. Ranges and ids follow the index keys: the `n`-th
real token of row `b` has the id `b * slots + n`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import masking_utils

from longspan.integrations.transformers import dsa_loss, inputs
from longspan.integrations.transformers.documents import NO_CACHE, check_none, document_offsets
from longspan.ops.select.api import causal_ranges
from longspan.parallel import Sharding

LAYER_TYPE = "indexed_attention"


class SparseLayout(NamedTuple):
    """What the layers of a DSA model get in place of a mask."""

    counts: Tensor  # [batch, slots + 1]: transformers' running count of real tokens, which its cache reads
    starts: Tensor  # [batch * length]: each query chooses among the ids `starts <= id < ends`; padding has none
    ends: Tensor
    slot_of_id: Tensor  # [batch * slots]: where each id's latent is; an arbitrary slot for an unused id
    documents: Tensor | None  # the offsets of packed documents, if there are any
    sharding: Sharding | None = None  # how the `batch * length` tokens are divided among processes, if they are

    def for_own_tokens(self, sharding: Sharding) -> "SparseLayout":
        """The layout for layers that get only this process's tokens, as one row: `[1, own tokens, ...]`."""
        return self._replace(starts=sharding.split(self.starts), ends=sharding.split(self.ends), sharding=sharding)

    def whole_rows(self, keys: Tensor) -> Tensor:
        """The call's keys, `[batch, length, dim]`, from those of the tokens that this process has."""
        if self.sharding is None:
            return keys
        return self.sharding.gather(keys.flatten(0, 1)).unflatten(0, (self.counts.shape[0], -1))


def layout_from_counts(counts: Tensor, length: int, documents: Tensor | None) -> SparseLayout:
    batch, slots = counts.shape[0], counts.shape[1] - 1
    row_starts = torch.arange(batch, device=counts.device)[:, None] * slots
    # For each new token: the id of the next real token from it on, and from just after it on.
    before, through = counts[:, slots - length : -1] + row_starts, counts[:, slots - length + 1 :] + row_starts
    if documents is None:
        starts = row_starts.expand(-1, length).flatten()
    else:
        starts = before.flatten()[causal_ranges(documents, batch * length)[0]]
    ends = torch.where((through > before).flatten(), through.flatten(), starts)

    ids_in_row = torch.arange(slots, device=counts.device).repeat(batch, 1)
    # The counts begin with one negative entry for each free slot of a static cache.
    slot = torch.searchsorted(counts, ids_in_row, right=True) - 1 + counts[:, :1]
    return SparseLayout(counts, starts.int(), ends.int(), (slot.clamp(0, slots - 1) + row_starts).flatten(), documents)


def _check_cache(cache: Any) -> None:
    if not cache.layers:
        raise ValueError("the cache has no layers for index keys; make it with DynamicCache(config=model.config)")
    if (keys := cache.layers[0].keys) is not None and keys.dim() == 4 and keys.shape[1] != 1:
        raise ValueError("a DSA model's cache holds latents, not keys for each head, so prefix tuning cannot work")


def replace_mask(base: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook on the base model. It hands the layers a `SparseLayout`, and asks for indexer losses if any are due."""
    given = inputs.checked_arguments(base.config, args, kwargs)
    tokens, mask, cache = inputs.tokens_of(given), given.get("attention_mask"), inputs.cache_of(given)
    if cache is not None:
        _check_cache(cache)
    if isinstance(mask, Tensor | None):
        real = None if mask is None else mask.bool()
        counts = masking_utils.create_compression_mask(base.config, tokens, real, cache)
    else:  # `generate` has already turned the mask into running counts
        counts = mask.get(LAYER_TYPE) if isinstance(mask, dict) else mask
        if not isinstance(counts, Tensor) or counts.dim() != 2:
            raise inputs.unsupported_mask(counts)
        check_none(counts.diff() > 1, NO_CACHE)  # a step above 1 comes from a mask that numbers documents
    layout = layout_from_counts(counts, tokens.shape[1], document_offsets(given, split_at_jumps=False))
    starts, ends = (x.view(tokens.shape[:2]) for x in (layout.starts, layout.ends))
    losses = dsa_loss.losses_for_call(
        base, given.get("indexer_losses"), starts, ends > starts, given.get("num_items_in_batch")
    )
    return (), given | {"attention_mask": {LAYER_TYPE: layout}, "indexer_losses": losses}
