"""Qwen4: `sparse_attention` on pools of tokens, between layers of linear attention."""

from torch import nn
from transformers.models.qwen4 import modeling_qwen4 as stock

from longspan.integrations.transformers.families import Options
from longspan.integrations.transformers.qwen4_attention import RunAttention
from longspan.integrations.transformers.qwen4_layer import LastMixerInBlocks, LinearAttentionInPieces, RunDecoderLayer
from longspan.integrations.transformers.qwen4_model import patch_text_model


class Qwen4TextAttention(RunAttention, stock.Qwen4TextAttention):
    apply_rope = staticmethod(stock.apply_rotary_pos_emb)
    group_tokens = staticmethod(stock.prepare_compression_groups)


class Qwen4TextDecoderLayer(RunDecoderLayer, stock.Qwen4TextDecoderLayer):
    pass


class Qwen4TextGatedDeltaNet(LinearAttentionInPieces, stock.Qwen4TextGatedDeltaNet):
    pass


class Qwen4TextGatedResidual(LastMixerInBlocks, stock.Qwen4TextGatedResidual):
    pass


def patch_layers(model: nn.Module, options: Options) -> None:
    classes = Qwen4TextAttention, Qwen4TextDecoderLayer, Qwen4TextGatedDeltaNet, Qwen4TextGatedResidual
    patch_text_model(model, options, *classes)
