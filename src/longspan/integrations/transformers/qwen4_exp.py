"""Qwen4's experimental release, which has the layers of qwen4_moe under other names."""

from torch import nn
from transformers.models.qwen4_exp import modeling_qwen4_exp as stock

from longspan.integrations.transformers.families import Options
from longspan.integrations.transformers.qwen4_attention import RunAttention
from longspan.integrations.transformers.qwen4_layer import LastMixerInBlocks, LinearAttentionInPieces, RunDecoderLayer
from longspan.integrations.transformers.qwen4_model import patch_text_model


class Qwen4ExpTextAttention(RunAttention, stock.Qwen4ExpTextAttention):
    apply_rope = staticmethod(stock.apply_rotary_pos_emb)
    group_tokens = staticmethod(stock.prepare_compression_groups)


class Qwen4ExpTextDecoderLayer(RunDecoderLayer, stock.Qwen4ExpTextDecoderLayer):
    pass


class Qwen4ExpTextGatedDeltaNet(LinearAttentionInPieces, stock.Qwen4ExpTextGatedDeltaNet):
    pass


class Qwen4ExpTextGatedResidual(LastMixerInBlocks, stock.Qwen4ExpTextGatedResidual):
    pass


def patch_layers(model: nn.Module, options: Options) -> None:
    classes = Qwen4ExpTextAttention, Qwen4ExpTextDecoderLayer, Qwen4ExpTextGatedDeltaNet, Qwen4ExpTextGatedResidual
    patch_text_model(model, options, *classes)
