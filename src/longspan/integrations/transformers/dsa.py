"""Patching a model with DeepSeek Sparse Attention (DSA), and what is done once in each of its calls."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils

from longspan.integrations.transformers import context, dsa_attention, dsa_loss, inputs
from longspan.integrations.transformers.documents import NO_CACHE, check_none, document_offsets
from longspan.integrations.transformers.dsa_attention import SparseAttention
from longspan.integrations.transformers.dsa_layout import SparseLayout, layout_from_counts
from longspan.integrations.transformers.dsa_plain import OPENING, Plain, find_plain, read_ranges, whole_rows
from longspan.integrations.transformers.families import Options, decoder_of
from longspan.integrations.transformers.records import replaced
from longspan.integrations.transformers.surgery import has_call_hooks, replace_classes, run_first
from longspan.ops.attention.api import has_kernels_for_runs

LAYER_TYPE = "indexed_attention"


def patch_sparse_layers(
    model: Any, options: Options, attention: type[SparseAttention], *others: type[nn.Module]
) -> None:
    """`others` include the decoder layer. The classes keep transformers' names, by which sharding policies go."""
    replace_classes(model, attention, *others)
    for module in model.modules():
        if isinstance(module, attention):
            module.query_chunk_size = options.query_chunk_size
    run_first(base := decoder_of(model), _replace_mask)
    base.indexer_loss_weight, base.indexer_stage = options.indexer_loss_weight, options.indexer_stage
    base.trainer_step = None


def _replace_mask(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook on the base model. It hands the layers a `SparseLayout`, and asks for indexer losses if any are due."""
    given = inputs.checked_arguments(base.config, args, kwargs)
    context.check_call(base, given)
    whole = replaced(_whole_layout(base.config, given), invariant=base.batch_invariant)
    losses = dsa_loss.losses_for_call(
        base, given.get("indexer_losses"), whole.starts, whole.ends, given.get("num_items_in_batch")
    )
    layout = whole
    if base.context_group is not None:
        given, share = context.own_arguments(base, given, whole.documents, balanced=True)
        layout = whole.for_own_tokens(share)
        if losses is not None:
            losses.shares, losses.share = share.own(losses.shares, 0), share
    masks = given.pop("other_masks", {}) | {LAYER_TYPE: _with_blocks(base, layout, whole)}  # see `dots3_note.py`
    return (), given | {"attention_mask": masks, "indexer_losses": losses}


def _whole_layout(config: Any, given: dict[str, Any]) -> SparseLayout:
    tokens, mask, cache = inputs.tokens_of(given), given.get("attention_mask"), inputs.cache_of(given)
    if cache is not None:
        _check_cache(cache)
    if isinstance(mask, Tensor | None):
        counts = masking_utils.create_compression_mask(config, tokens, None if mask is None else mask.bool(), cache)
    else:  # `generate` has already turned the mask into running counts
        counts = mask.get(LAYER_TYPE) if isinstance(mask, dict) else mask
        if not isinstance(counts, Tensor) or counts.dim() != 2:
            raise inputs.unsupported_mask(counts)
        check_none(counts.diff() > 1, NO_CACHE)  # a step above 1 comes from a mask that numbers documents
    full = mask is None and (cache is None or not cache.is_compileable)
    return layout_from_counts(counts, tokens.shape[1], document_offsets(given, split_at_jumps=False), full)


def _check_cache(cache: Any) -> None:
    if not cache.layers:
        raise ValueError("the cache has no layers for index keys; make it with DynamicCache(config=model.config)")
    if (keys := getattr(cache.layers[0], "keys", None)) is not None and keys.dim() == 4 and keys.shape[1] != 1:
        raise ValueError("a DSA model's cache holds latents, not keys for each head, so prefix tuning cannot work")


def _with_blocks(base: Any, layout: SparseLayout, whole: SparseLayout) -> SparseLayout:
    """Cut a long input into even blocks, and find the plain documents in each."""
    (batch, length), dense = layout.starts.shape, base.indexer_stage == "dense"
    # The dense stage exchanges heads among processes, and that takes all of a process's tokens at once.
    if batch * length > dsa_attention.BLOCK_TOKENS and not (dense and layout.share is not None):
        count = -(-length // max(dsa_attention.BLOCK_TOKENS // 2 // batch, 1))
        size = -(-length // count)
        layout = replaced(layout, block_length=size, plain=(None,) * -(-length // size))

    longest = whole.slots if dense else _plain_length(base, layout)
    if not longest:
        return layout
    (batch, length), device = whole.starts.shape, whole.starts.device
    if whole.slot_of_id is None and whole.slots == length <= longest and layout.block_length is None:
        rows = torch.arange(batch + 1, device=device) * length
        offsets = rows if whole.documents is None else whole.documents
        return replaced(layout, plain=(Plain(offsets, offsets),), chooses=False)
    if not dense and not inputs.can_read(whole.starts):
        return layout
    opening = OPENING * longest if not dense and _masks_openings(base, device) else 0
    if dense or whole.slot_of_id is not None or whole.documents is not None:
        ranges = read_ranges(whole.starts, whole.ends)
    elif opening or length <= longest:
        ranges = whole_rows(batch, length)
    else:
        return layout
    plain = find_plain(ranges, device, longest, opening, layout.block_length or length)
    return replaced(layout, plain=plain, chooses=any(x is None or x.needs_ids for x in plain))


def _sparse_layers(base: Any) -> list[SparseAttention]:
    return [layer.self_attn for layer in base.layers if isinstance(getattr(layer, "self_attn", None), SparseAttention)]


def _masks_openings(base: Any, device: torch.device) -> bool:
    """A mask counts a key once, so the ids must be the selector's own, which are distinct."""
    layers, like = _sparse_layers(base), inputs.for_matmul(torch.empty(0, dtype=base.dtype, device=device))
    if any(type(layer).choose_keys is not SparseAttention.choose_keys for layer in layers):
        return False
    return all(has_kernels_for_runs(like.view(0, dim)) for dim in {layer.qk_head_dim for layer in layers})


def _plain_length(base: Any, layout: SparseLayout) -> int:
    """The longest document that the sparse stage takes as plain. 0 where expanding keys does not pay.

    Expanded heads round differently from absorbed ones, so a batch-invariant model has no plain documents.
    """
    batch, length = layout.starts.shape
    if layout.invariant or layout.share is not None or layout.slots != length:
        return 0
    layers = _sparse_layers(base)
    if batch > 1 and any(has_call_hooks(layer.kv_b_proj) for layer in layers):  # each row may have its own matrices
        return 0
    lengths = [layer.plain_length() for layer in layers if layer.indexer is not None]
    return min(lengths) if lengths else 0  # torch 2.11 cannot compile a `default`
