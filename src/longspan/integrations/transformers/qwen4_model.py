"""Patching a Qwen4 text model, and what is done once in each of its calls."""

from typing import Any

from torch import Tensor, nn
from transformers import masking_utils

from longspan.integrations.transformers import dsa_loss, inputs
from longspan.integrations.transformers.documents import check_none, document_offsets
from longspan.integrations.transformers.dsa import LAYER_TYPE
from longspan.integrations.transformers.dsa_layout import layout_from_counts
from longspan.integrations.transformers.families import Options, decoder_of
from longspan.integrations.transformers.qwen4_attention import RunAttention
from longspan.integrations.transformers.qwen4_layer import block_length_for
from longspan.integrations.transformers.records import replaced
from longspan.integrations.transformers.surgery import replace_classes, run_first

NO_PACKING = "packed documents are not supported in Qwen4, whose linear attention would mix them; pad rows instead"
_DOCUMENT_MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def patch_text_model(model: Any, options: Options, *classes: type[nn.Module]) -> None:
    """The classes must keep transformers' names, since sharding policies find layers by class name."""
    if options.context_group is not None:
        raise ValueError("context_group does not work with Qwen4, whose linear attention reads a row's tokens in order")
    replace_classes(model, *classes)
    for module in model.modules():
        if isinstance(module, RunAttention):
            module.query_chunk_size = options.query_chunk_size
    run_first(base := decoder_of(model), _replace_mask)
    base.indexer_loss_weight, base.indexer_stage = options.indexer_loss_weight, options.indexer_stage
    base.trainer_step = None


def _replace_mask(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook on the text model. It hands the layers a `SparseLayout`, and asks for indexer losses if any are due."""
    config, given = base.config, inputs.checked_arguments(base.config, args, kwargs)
    tokens, mask, cache = inputs.tokens_of(given), given.get("attention_mask"), inputs.cache_of(given)
    batch, length = tokens.shape[:2]
    _check_whole_rows(given)
    if cache is not None and not any(hasattr(layer, "update_compressed_states") for layer in cache.layers):
        raise ValueError(
            "the cache has no layers for index keys, so prefix tuning cannot work; "
            "make it with DynamicCache(config=model.config)"
        )
    if isinstance(mask, Tensor | None):
        counts = masking_utils.create_compression_mask(config, tokens, None if mask is None else mask.bool(), cache)
    else:  # `generate` has already turned the mask into running counts
        counts = mask.get(LAYER_TYPE) if isinstance(mask, dict) else mask
        if not isinstance(counts, Tensor) or counts.dim() != 2:
            raise inputs.unsupported_mask(counts)
        check_none(counts.diff() > 1, NO_PACKING)

    layout = layout_from_counts(counts, length, None, mask is None and (cache is None or not cache.is_compileable))
    records_routers = given.get("output_router_logits")
    if records_routers is None:
        records_routers = getattr(config, "output_router_logits", False)
    layout = replaced(
        layout,
        chooses=base.indexer_stage == "sparse" and (base.batch_invariant or layout.slots > config.indexer_budget),
        invariant=base.batch_invariant,
        block_length=None if records_routers or cache is not None else block_length_for(batch, length),
    )
    losses = dsa_loss.losses_for_call(
        base, given.get("indexer_losses"), layout.starts, layout.ends, given.get("num_items_in_batch")
    )
    masks = {LAYER_TYPE: layout, "linear_attention": None if mask is None else layout.ends > layout.starts}
    unmarked = {name: x for name, x in given.items() if name not in _DOCUMENT_MARKS}  # they would be wrong for a block
    return (), unmarked | {"attention_mask": masks, "indexer_losses": losses}


def _check_whole_rows(given: dict[str, Any]) -> None:
    if (numbers := given.get("seq_idx")) is not None:
        check_none(numbers.diff() != 0, NO_PACKING)
    if (documents := document_offsets(given, split_at_jumps=False)) is not None:
        check_none(documents % inputs.tokens_of(given).shape[1] != 0, NO_PACKING)
