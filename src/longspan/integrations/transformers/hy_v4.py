"""HY-V4: sinks, a gate on the output, shared ids, several residual streams, and `swiglu` in the experts."""

import torch
from torch import Tensor, nn
from transformers.models.hy_v4 import modeling_hy_v4 as stock

from longspan.integrations.transformers.dsa import patch_sparse_layers
from longspan.integrations.transformers.dsa_attention import Queries, SparseAttention
from longspan.integrations.transformers.dsa_heads import Angles, rotate
from longspan.integrations.transformers.dsa_layer import SparseDecoderLayer
from longspan.integrations.transformers.families import Options
from longspan.ops.swiglu.api import swiglu


class GatedAttention(SparseAttention):
    squeeze_padding = staticmethod(stock.prepare_indexer_keys)
    returns_ids = True

    def make_index_keys(self, hidden: Tensor, angles: Angles) -> Tensor:
        norm = self.indexer.k_norm  # it stays in float32
        k = norm(self.indexer.wk(hidden).to(norm.weight.dtype)).to(hidden.dtype)
        return self.rotate_index(k[:, :, None], angles).squeeze(2)

    def rotate_index(self, x: Tensor, angles: Angles) -> Tensor:
        plain, rotary = x.split([x.shape[-1] - self.qk_rope_head_dim, self.qk_rope_head_dim], -1)
        return torch.cat([plain, rotate(rotary, angles).to(x.dtype)], -1)

    def sink_logits(self) -> Tensor:
        return self.sinks

    def gate_output(self, out: Tensor, hidden: Tensor, queries: Queries) -> Tensor:
        return out * self.gate_proj(hidden).sigmoid()


class LayerOfStreams(SparseDecoderLayer):
    def attention_input(self, hidden: Tensor) -> Tensor:
        return self.input_layernorm(self.attn_hc(hidden)[1])


class ClampedExperts(nn.Module):
    swiglu_limit: float

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return swiglu(gate_up, limit=self.swiglu_limit)


class HYV4Attention(GatedAttention, stock.HYV4Attention):
    pass


class HYV4DecoderLayer(LayerOfStreams, stock.HYV4DecoderLayer):
    pass


class HYV4Experts(ClampedExperts, stock.HYV4Experts):
    pass


def patch_layers(model: nn.Module, options: Options) -> None:
    patch_sparse_layers(model, options, HYV4Attention, HYV4DecoderLayer, HYV4Experts)
