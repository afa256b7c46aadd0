"""DeepSeek-V3.2: every layer has an indexer, whose RoPE pairs the first half of the features with the second."""

from torch import nn
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as stock

from longspan.integrations.transformers.dsa import patch_sparse_layers
from longspan.integrations.transformers.dsa_attention import SparseAttention
from longspan.integrations.transformers.dsa_layer import SparseDecoderLayer
from longspan.integrations.transformers.experts import GroupedExperts, replace_experts
from longspan.integrations.transformers.families import Options


class DeepseekV32Attention(SparseAttention, stock.DeepseekV32Attention):
    squeeze_padding = staticmethod(stock.prepare_indexer_keys)


class DeepseekV32DecoderLayer(SparseDecoderLayer, stock.DeepseekV32DecoderLayer):
    pass


class DeepseekV32Experts(GroupedExperts, stock.DeepseekV32Experts):
    pass


def patch_layers(model: nn.Module, options: Options) -> None:
    patch_sparse_layers(model, options, DeepseekV32Attention, DeepseekV32DecoderLayer)
    replace_experts(model, DeepseekV32Experts)
