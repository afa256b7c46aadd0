"""DeepSeek-V3.2: half-split RoPE in the indexer, which every layer has.

The classes keep transformers' names, by which sharding policies find them.
"""

import functools
from typing import Any

from torch import Tensor
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as stock

from longspan.integrations.transformers import dsa
from longspan.integrations.transformers.dsa_attention import attend
from longspan.integrations.transformers.dsa_loss import LossLayer


class DeepseekV32Attention(stock.DeepseekV32Attention):
    rope = staticmethod(stock.apply_rotary_pos_emb_interleave)
    index_rope = staticmethod(stock.apply_rotary_pos_emb)
    squeeze_padding = staticmethod(stock.prepare_indexer_keys)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return attend(self, *args, **kwargs)[0], None


class DeepseekV32DecoderLayer(LossLayer, stock.DeepseekV32DecoderLayer):
    pass


install = functools.partial(dsa.install, DeepseekV32Attention, DeepseekV32DecoderLayer)
