"""DeepSeek-V4: attention on a window and on pooled keys, hyper-connections, and `swiglu` in the experts."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from longspan.integrations.transformers.deepseek_v4_attention import PooledAttention
from longspan.integrations.transformers.deepseek_v4_keys import Keys, Pooler, make_keys
from longspan.integrations.transformers.deepseek_v4_layout import LAYOUT, masks_for_generate, replace_mask
from longspan.integrations.transformers.families import Options
from longspan.integrations.transformers.hyper_layer import HeadInBlocks, HyperDecoderLayer, UnweightedNorm
from longspan.integrations.transformers.inputs import unsupported_mask
from longspan.integrations.transformers.surgery import replace_classes, run_first
from longspan.ops.swiglu.api import swiglu


class DeepseekV4Attention(PooledAttention, stock.DeepseekV4Attention):
    pass


class DeepseekV4Compressor(Pooler, stock.DeepseekV4Compressor):
    stream = "compressor"


class DeepseekV4Indexer(Pooler, stock.DeepseekV4Indexer):
    stream = "indexer"


class DeepseekV4DecoderLayer(HyperDecoderLayer, stock.DeepseekV4DecoderLayer):
    def __call__(self, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        if not isinstance(attention_mask, dict) or LAYOUT not in attention_mask:
            raise unsupported_mask(attention_mask)
        return super().__call__(*args, attention_mask=attention_mask[LAYOUT], **kwargs)

    def keys_for_blocks(self, hidden: Tensor, with_loss: bool, arguments: dict[str, Any]) -> Keys:
        angles = arguments["position_embeddings"][self.self_attn.rope_layer_type]
        return make_keys(self.self_attn, hidden, angles, arguments["attention_mask"], with_loss, None, {})

    def cut_arguments(self, arguments: dict[str, Any], keys: Keys) -> list[dict[str, Any]]:
        layout, ids, angles = (arguments[name] for name in ("attention_mask", "input_ids", "position_embeddings"))

        def of_block(tokens: slice) -> dict[str, Any]:
            return arguments | {
                "attention_mask": layout.block(tokens),
                "keys": keys,
                "input_ids": None if ids is None else ids[:, tokens],
                "position_embeddings": {kind: [x[:, tokens] for x in pair] for kind, pair in angles.items()},
            }

        size = layout.block_length
        return [of_block(slice(first, first + size)) for first in range(0, layout.window.shape[1], size)]

    def feed_forward(self, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        return self.mlp(hidden, input_ids=arguments["input_ids"])


class DeepseekV4HyperHead(HeadInBlocks, stock.DeepseekV4HyperHead):
    pass


class DeepseekV4UnweightedRMSNorm(UnweightedNorm, stock.DeepseekV4UnweightedRMSNorm):
    pass


class DeepseekV4Experts(stock.DeepseekV4Experts):
    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return swiglu(gate_up, limit=self.limit)


class DeepseekV4MLP(stock.DeepseekV4MLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(torch.cat([self.gate_proj(x), self.up_proj(x)], -1), limit=self.limit))


def patch_layers(model: Any, options: Options) -> None:
    config, base = model.config, model.base_model
    _check_fits(config, options)
    gated = (DeepseekV4Experts, DeepseekV4MLP) if config.hidden_act == "silu" and config.swiglu_limit > 0 else ()
    layers = DeepseekV4Attention, DeepseekV4DecoderLayer, DeepseekV4HyperHead, DeepseekV4UnweightedRMSNorm
    replace_classes(model, DeepseekV4Compressor, DeepseekV4Indexer, *layers, *gated)
    for module in model.modules():
        if isinstance(module, PooledAttention):
            module.query_chunk_size = options.query_chunk_size
    run_first(base, replace_mask)
    base.indexer_loss_weight, base.indexer_stage = options.indexer_loss_weight, options.indexer_stage
    base.trainer_step = None
    model.create_masks_for_generate = masks_for_generate


def _check_fits(config: Any, options: Options) -> None:
    if (kind := config.rope_parameters["compress"]["rope_type"]) == "longrope" or "dynamic" in kind:
        raise ValueError(f"deepseek_v4's pooled keys need RoPE that does not follow the length, got rope_type {kind!r}")
    if options.indexer_loss_weight and "compressed_sparse_attention" not in config.layer_types:
        raise ValueError("indexer_loss_weight needs an indexer, and no layer is compressed_sparse_attention")
