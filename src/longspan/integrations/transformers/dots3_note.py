"""Dots 3 Note: scaled latents and a gate for each head. Layers without an indexer run on `attention`."""

from typing import Any

from torch import Tensor
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.models.dots3_note import modeling_dots3_note as stock

from longspan.integrations.transformers import dense, inputs
from longspan.integrations.transformers.dsa import LAYER_TYPE, patch_sparse_layers
from longspan.integrations.transformers.dsa_attention import Queries, SparseAttention
from longspan.integrations.transformers.dsa_heads import Angles, rotate
from longspan.integrations.transformers.dsa_layer import SparseDecoderLayer
from longspan.integrations.transformers.families import Options, decoder_of
from longspan.integrations.transformers.surgery import replace_classes, run_first

_DENSE_MASKS = {"full_attention": create_causal_mask, "sliding_attention": create_sliding_window_causal_mask}


class Dots3NoteTextAttention(SparseAttention, stock.Dots3NoteTextAttention):
    squeeze_padding = staticmethod(stock.prepare_indexer_keys)
    interleaved_index = True

    def make_queries(self, hidden: Tensor) -> Queries:
        latent = self.q_a_layernorm(self.q_a_proj(hidden)) * self.q_lora_scale
        return Queries(latent, latent, self.q_b_proj)

    def make_latents(self, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        latent, rotary = self.kv_a_proj_with_mqa(hidden).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        latent, rotary = self.kv_a_layernorm(latent) * self.kv_lora_scale, self.k_rope_only_layernorm(rotary)
        return latent, rotate(rotary[:, :, None], angles).squeeze(2).to(rotary.dtype)

    def gate_output(self, out: Tensor, hidden: Tensor, queries: Queries) -> Tensor:
        return (out.unflatten(2, (-1, self.v_head_dim)) * self.g_proj(hidden).sigmoid()[..., None]).flatten(2)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.indexer is None:
            return stock.Dots3NoteTextAttention.forward(self, *args, **kwargs)
        return super().forward(*args, **kwargs)


class Dots3NoteTextDecoderLayer(SparseDecoderLayer, stock.Dots3NoteTextDecoderLayer):
    pass


def _add_dense_layouts(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook on the text model, ahead of the sparse layers' own."""
    given = inputs.checked_arguments(base.config, args, kwargs)
    if not isinstance(masks := given.get("attention_mask"), dict):  # `generate` may have made them already
        arguments = base.config, inputs.tokens_of(given), masks, inputs.cache_of(given)
        masks = {kind: make(*arguments) for kind, make in _DENSE_MASKS.items() if kind in base.config.layer_types}
    return (), given | {"other_masks": masks} | dense.dense_keywords(base, given)


def patch_layers(model: Any, options: Options) -> None:
    if LAYER_TYPE in decoder_of(model).config.layer_types:
        replace_classes(model, Dots3NoteTextAttention, Dots3NoteTextDecoderLayer)
        run_first(decoder_of(model), _add_dense_layouts)
        patch_sparse_layers(model, options, Dots3NoteTextAttention)
    elif options.indexer_loss_weight or options.query_chunk_size is not None or options.indexer_stage != "sparse":
        raise ValueError("the indexer's options are for models that have an indexer, got dots3_note with use_dsa=False")
    else:
        dense.patch_layers(model, options)
