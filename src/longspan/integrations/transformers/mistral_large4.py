"""Mistral Large 4: layers share latents and ids, RoPE is learnt or absent, and queries grow with their position."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.mistral_large4 import modeling_mistral_large4 as stock

from longspan.integrations.transformers.dsa import patch_sparse_layers
from longspan.integrations.transformers.dsa_attention import Queries, SparseAttention
from longspan.integrations.transformers.dsa_heads import Angles, angles_of
from longspan.integrations.transformers.dsa_layer import SparseDecoderLayer
from longspan.integrations.transformers.dsa_layout import SparseLayout
from longspan.integrations.transformers.families import Options
from longspan.integrations.transformers.records import replaced

_NO_GRAPH = ", made without gradients"


class MistralLarge4TextAttention(SparseAttention, stock.MistralLarge4TextAttention):
    squeeze_padding = staticmethod(stock.prepare_indexer_keys)
    interleaved_index = True
    returns_ids = True
    latent_source: int | None  # the layer whose latents this one reads, if it shares any

    def make_angles(self, position_embeddings: tuple[Tensor, Tensor]) -> Angles:
        cos, sin = angles_of(position_embeddings)
        return (cos, sin) if self.use_rope else (cos.detach()[..., :0], sin.detach()[..., :0])

    def make_queries(self, hidden: Tensor) -> Queries:
        return Queries(hidden, self.q_proj(hidden), None)

    def scale_queries(self, queries: Queries, positions: Tensor) -> Queries:
        heads = queries.inputs.unflatten(2, (-1, self.qk_head_dim))
        return replaced(queries, inputs=self.softmax_scaling(heads, positions, head_dim_first=False).flatten(2))

    def make_index_queries(self, hidden: Tensor, query_latent: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        return super().make_index_queries(hidden, self.indexer.q_input_norm(hidden), angles)

    def scale_index_queries(self, q: Tensor, positions: Tensor) -> Tensor:
        return self.indexer.softmax_scaling(q, positions, head_dim_first=False)

    def pool_index_keys(self, k: Tensor, layout: SparseLayout, cache: Any) -> Tensor:
        """A cache is cropped by the length of a layer's latents, so a layer with none gets a number for each token."""
        if self.is_kv_shared_layer and cache is not None and not cache.is_compileable:
            marks = k.new_zeros(k.shape[0], 1, layout.slots - cache.layers[self.layer_idx].get_seq_length(), 1)
            cache.update(marks, marks, self.layer_idx)
        return super().pool_index_keys(k, layout, cache)

    def all_latents(
        self, hidden: Tensor, angles: Angles, layout: SparseLayout, mesh: Any, cache: Any, kwargs: Any
    ) -> list[Tensor]:
        """They are shared under their layer's number, so that a recomputed layer finds the same ones again."""
        shared, name = kwargs["shared_kv_states"], str(self.latent_source)
        if self.is_kv_shared_layer:
            if torch.is_grad_enabled() and name + _NO_GRAPH in shared:
                raise ValueError(
                    "a reentrant checkpoint loses the gradient of shared latents; pass use_reentrant=False"
                )
            return list(shared[name])
        latents = super().all_latents(hidden, angles, layout, mesh, cache, kwargs)
        if self.store_full_length_kv:
            shared[name] = tuple(latents)
            if not torch.is_grad_enabled():
                shared[name + _NO_GRAPH] = ()
        return latents


class MistralLarge4TextDecoderLayer(SparseDecoderLayer, stock.MistralLarge4TextDecoderLayer):
    pass


def patch_layers(model: nn.Module, options: Options) -> None:
    patch_sparse_layers(model, options, MistralLarge4TextAttention, MistralLarge4TextDecoderLayer)
    latest = {}  # as in stock, a layer reads the latest latents that have RoPE if it has, and none if it has not
    for module in model.modules():
        if isinstance(module, MistralLarge4TextAttention):
            if module.store_full_length_kv:
                latest[bool(module.use_rope)] = module.layer_idx
            module.latent_source = latest.get(bool(module.use_rope))
