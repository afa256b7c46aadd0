"""GLM-5.2: the indexer's RoPE is interleaved, and a layer without an indexer reuses an earlier layer's chosen keys."""

from torch import nn
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as stock

from longspan.integrations.transformers.dsa import patch_sparse_layers
from longspan.integrations.transformers.dsa_attention import SparseAttention
from longspan.integrations.transformers.dsa_layer import SparseDecoderLayer
from longspan.integrations.transformers.experts import GroupedExperts, replace_experts
from longspan.integrations.transformers.families import Options


class GlmMoeDsaAttention(SparseAttention, stock.GlmMoeDsaAttention):
    squeeze_padding = staticmethod(stock.prepare_indexer_keys)
    interleaved_index = True
    returns_ids = True


class GlmMoeDsaDecoderLayer(SparseDecoderLayer, stock.GlmMoeDsaDecoderLayer):
    pass


class GlmMoeDsaExperts(GroupedExperts, stock.GlmMoeDsaExperts):
    pass


def patch_layers(model: nn.Module, options: Options) -> None:
    patch_sparse_layers(model, options, GlmMoeDsaAttention, GlmMoeDsaDecoderLayer)
    replace_experts(model, GlmMoeDsaExperts)
