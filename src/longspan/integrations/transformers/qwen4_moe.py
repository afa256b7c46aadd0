"""Qwen4 with experts and n-gram embeddings."""

from torch import nn
from transformers.models.qwen4_moe import modeling_qwen4_moe as stock

from longspan.integrations.transformers.families import Options
from longspan.integrations.transformers.qwen4_attention import RunAttention
from longspan.integrations.transformers.qwen4_layer import LastMixerInBlocks, LinearAttentionInPieces, RunDecoderLayer
from longspan.integrations.transformers.qwen4_model import patch_text_model


class Qwen4MoeTextAttention(RunAttention, stock.Qwen4MoeTextAttention):
    apply_rope = staticmethod(stock.apply_rotary_pos_emb)
    group_tokens = staticmethod(stock.prepare_compression_groups)


class Qwen4MoeTextDecoderLayer(RunDecoderLayer, stock.Qwen4MoeTextDecoderLayer):
    pass


class Qwen4MoeTextGatedDeltaNet(LinearAttentionInPieces, stock.Qwen4MoeTextGatedDeltaNet):
    pass


class Qwen4MoeTextGatedResidual(LastMixerInBlocks, stock.Qwen4MoeTextGatedResidual):
    pass


def patch_layers(model: nn.Module, options: Options) -> None:
    classes = Qwen4MoeTextAttention, Qwen4MoeTextDecoderLayer, Qwen4MoeTextGatedDeltaNet, Qwen4MoeTextGatedResidual
    patch_text_model(model, options, *classes)
