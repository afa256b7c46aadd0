"""DeepSeek-V4's padding, cache and documents, as each query's window and its ranges of pooled keys.

A layer pools every `rate` real tokens of a document into one *entry*, which queries see once it is finished. Each row
has room for the same number of entries, so entry `n` of row `b` has the id `b * room + n`. The window's keys stay in
their slots, padding included, and have the ids `b * slots + slot`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from longspan.integrations.transformers import context, dense, dsa_loss, inputs
from longspan.integrations.transformers.context import Share
from longspan.integrations.transformers.documents import check_unnumbered, document_offsets
from longspan.integrations.transformers.dsa_layout import layout_from_counts
from longspan.integrations.transformers.hyper_layer import block_length_for
from longspan.integrations.transformers.records import replaced
from longspan.ops.select.api import causal_ranges

LAYOUT, COUNTS, SLIDING = "longspan", "compression", "sliding_attention"


class Pools(NamedTuple):
    """The entries of one rate."""

    counts: Tensor  # [batch, slots + 1]: the running count of the tokens that go into entries
    starts: Tensor  # [batch, length]: each query sees the entries `starts <= id < ends`
    ends: Tensor
    room: int
    # Only for packed documents:
    last_tokens: Tensor | None = None  # [batch, length]: whether the entry after a token's own is another document's
    positions: Tensor | None = None  # [batch, room]: where each entry begins in its document


class Layout(NamedTuple):
    """What the layers get in place of a mask."""

    window: Tensor  # [batch, length, window] ids, with -1 for padding
    slots: int  # in each row of the window's keys
    pools: dict[int, Pools]  # by rate
    documents: Tensor | None  # the offsets of packed documents, if there are any
    chooses: bool  # False in the dense stage
    invariant: bool  # `patch`'s `batch_invariant`
    share: Share | None = None  # this process's tokens, if it has only some
    block_length: int | None = None  # of a long input's blocks, which are cut along the length

    def whole_rows(self, x: Tensor) -> Tensor:
        return x if self.share is None else self.share.whole(x)

    def for_queries(self, take: Any) -> "Layout":
        """For some of the queries. `take(x, fill)` picks them from `[batch, length, ...]`."""
        pools = {rate: replaced(x, starts=take(x.starts, 0), ends=take(x.ends, 0)) for rate, x in self.pools.items()}
        return replaced(self, window=take(self.window, -1), pools=pools)

    def block(self, tokens: slice) -> "Layout":
        return replaced(self.for_queries(lambda x, _: x[:, tokens]), block_length=None)


def replace_mask(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook on the base model. It hands the layers a `Layout`, and asks for indexer losses if any are due."""
    config, given = base.config, inputs.checked_arguments(base.config, args, kwargs)
    context.check_call(base, given)
    tokens, cache = inputs.tokens_of(given), inputs.cache_of(given)
    length, counts = tokens.shape[1], _counts(config, tokens, given.get("attention_mask"), cache)
    documents = document_offsets(given, split_at_jumps=False)
    real = layout_from_counts(counts, length, documents, full=True)
    starts, ends = real.starts, real.ends.where(counts[:, -length - 1 :].diff() > 0, real.starts)
    losses = dsa_loss.losses_for_call(base, given.get("indexer_losses"), starts, ends, given.get("num_items_in_batch"))

    rates = {config.compress_rates[kind] for kind in config.layer_types if kind != SLIDING}
    pools = {rate: _pools(rate, counts, starts, ends, documents) for rate in sorted(rates)}
    # On some calls a stock window stops wherever positions jump. The entries take no notice.
    cuts = documents if given.get("position_ids") is None else dense.dense_documents(base, given)
    window, slots = _window(config.sliding_window, counts, length, cuts, cache)
    layout = Layout(window, slots, pools, documents, base.indexer_stage == "sparse", base.batch_invariant)
    if rates and given.get("position_ids") is None:  # they must count as the entries' positions do
        given["position_ids"] = (ends - starts - 1).clamp(min=0).long()
    if base.context_group is not None:
        given, share = context.own_arguments(base, given, documents, balanced=True)
        layout = replaced(layout.for_queries(share.own), share=share)
        if losses is not None:
            losses.shares, losses.share = share.own(losses.shares, 0), share
    layout = replaced(layout, block_length=block_length_for(*layout.window.shape[:2]))
    return (), given | {"attention_mask": {LAYOUT: layout}, "indexer_losses": losses}


def masks_for_generate(config: Any, inputs_embeds: Tensor, attention_mask: Any, cache: Any, **_: Any) -> dict[str, Any]:
    """With a static cache, `generate` gives the mask a fixed shape before it calls the model."""
    check_unnumbered(attention_mask)
    return {COUNTS: _counts(config, inputs_embeds, attention_mask, cache)}


def _counts(config: Any, tokens: Tensor, mask: Any, cache: Any) -> Tensor:
    """transformers' running count of real tokens, `[batch, slots + 1]`. The call's own tokens come last."""
    if not isinstance(mask, Tensor | None):
        if not isinstance(mask, dict) or list(mask) != [COUNTS]:
            raise inputs.unsupported_mask(mask)
        return mask[COUNTS]
    pooling = [index for index, kind in enumerate(config.layer_types) if kind != SLIDING]
    if pooling and cache is not None:
        if not cache.layers:
            raise ValueError("the cache has no layers for pooled keys; make it with DynamicCache(config=model.config)")
        if cache.get_seq_length() > 0 and not getattr(cache.layers[pooling[0]], "compressed_states", None):
            raise ValueError("the cache holds keys but no pooled ones, so prefix tuning cannot work")
    real = None if mask is None else mask.bool()
    return masking_utils.create_compression_mask(config, tokens, real, cache, layer_idx=min(pooling or [0]))


def _window(size: int, counts: Tensor, length: int, documents: Tensor | None, cache: Any) -> tuple[Tensor, int]:
    """`Layout.window` and `Layout.slots`. As in stock, a window counts the padding inside it."""
    batch, device = counts.shape[0], counts.device
    slots, dropped = (length, 0) if cache is None else cache.get_mask_sizes(length, 0)
    first_query = 0 if cache is None else cache.get_query_offset(0) - dropped
    size = min(size, slots)
    # A static cache's free slots have counts that rise to 0.
    real = pad((counts.diff() > 0) & (counts[:, 1:] > 0), (size - 1, 0))[:, -(length + size - 1) :]
    row_starts = torch.arange(batch, device=device)[:, None] * slots
    own = (row_starts + torch.arange(length, device=device) + first_query).int()
    lowest = row_starts if documents is None else causal_ranges(documents, batch * length)[0].view(batch, length)
    ids = own[..., None] + torch.arange(1 - size, 1, dtype=torch.int32, device=device)
    return ids.where(real.unfold(1, size, 1) & (ids >= lowest[..., None]), -1), slots


def _pools(rate: int, counts: Tensor, starts: Tensor, ends: Tensor, documents: Tensor | None) -> Pools:
    """`starts` and `ends` are each query's range of real tokens.

    A packed document's unfinished entry would take in the next document's tokens. No query sees it, so its tokens
    are counted as padding. A row's last document keeps them, for the cache.
    """
    (batch, length), room = starts.shape, (counts.shape[1] - 1 + rate - 1) // rate
    row_starts, seen = torch.arange(batch, device=counts.device)[:, None] * room, (ends - starts) // rate
    if documents is None:
        first = row_starts.int().expand(-1, length)
        return Pools(counts, first, first + seen, room)

    tokens = torch.arange(batch * length, device=counts.device)
    number = torch.searchsorted(documents, tokens, right=True).view(batch, length)
    begin, end = (documents[x] - tokens[::length, None] for x in (number - 1, number))  # within the row
    place, size = ends - starts - 1, counts.gather(1, end) - counts.gather(1, begin)  # `place` is -1 at padding
    finished, followed = size // rate * rate, end < length
    pooled = (place >= 0) & ((place < finished) | ~followed)
    counts = pad(pooled.cumsum(1), (1, 0))
    first = (row_starts + counts.gather(1, begin) // rate).int()
    positions = counts.new_zeros(batch, room + 1)  # with a spare column, for the tokens that begin no entry
    positions.scatter_(1, (counts[:, :-1] // rate).where(pooled & (place % rate == 0), room), place.long())
    return Pools(counts, first, first + seen, room, followed & (place >= finished - rate), positions[:, :room])
