"""GLM-5.2: interleaved RoPE in the indexer, and layers that reuse an earlier layer's ids.

The classes keep transformers' names, by which sharding policies find them.
"""

import functools
from typing import Any

from torch import Tensor
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as stock

from longspan.integrations.transformers import dsa
from longspan.integrations.transformers.dsa_attention import attend
from longspan.integrations.transformers.dsa_loss import LossLayer


class GlmMoeDsaAttention(stock.GlmMoeDsaAttention):
    rope = index_rope = staticmethod(stock.apply_rotary_pos_emb_interleave)
    squeeze_padding = staticmethod(stock.prepare_indexer_keys)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None, Tensor]:
        out, ids = attend(self, *args, **kwargs)
        return out, None, ids


class GlmMoeDsaDecoderLayer(LossLayer, stock.GlmMoeDsaDecoderLayer):
    pass


install = functools.partial(dsa.install, GlmMoeDsaAttention, GlmMoeDsaDecoderLayer)
