"""A.X-K2: one projection makes the queries and a gate on the output."""

import torch
from torch import Tensor, nn
from transformers.models.axk2 import modeling_axk2 as stock

from longspan.integrations.transformers.dsa import patch_sparse_layers
from longspan.integrations.transformers.dsa_attention import Queries, SparseAttention
from longspan.integrations.transformers.dsa_layer import SparseDecoderLayer
from longspan.integrations.transformers.families import Options


class AXK2Attention(SparseAttention, stock.AXK2Attention):
    squeeze_padding = staticmethod(stock.prepare_indexer_keys)

    def make_queries(self, hidden: Tensor) -> Queries:
        latent = self.q_a_layernorm(raw := self.q_a_proj(hidden))
        both = self.q_gate_proj(torch.cat([latent, raw], -1)).unflatten(2, (-1, self.qk_head_dim + self.v_head_dim))
        return Queries(latent, both, self._without_gates)

    def _without_gates(self, both: Tensor) -> Tensor:
        return both[..., : self.qk_head_dim].flatten(2)

    def gate_output(self, out: Tensor, hidden: Tensor, queries: Queries) -> Tensor:
        return (out * queries.inputs[..., self.qk_head_dim :].float().sigmoid().flatten(2)).to(out.dtype)


class AXK2DecoderLayer(SparseDecoderLayer, stock.AXK2DecoderLayer):
    pass


def patch_layers(model: nn.Module, options: Options) -> None:
    patch_sparse_layers(model, options, AXK2Attention, AXK2DecoderLayer)
