"""GLM5-Next: sparse attention on pools of tokens, between layers of linear attention; `swiglu` in the experts."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.models.glm5_next import modeling_glm5_next as stock

from longspan.integrations.transformers import inputs
from longspan.integrations.transformers.documents import check_none
from longspan.integrations.transformers.dsa import LAYER_TYPE, patch_sparse_layers
from longspan.integrations.transformers.dsa_attention import Keys, checked_layout
from longspan.integrations.transformers.dsa_layout import SparseLayout
from longspan.integrations.transformers.families import Options, decoder_of
from longspan.integrations.transformers.glm5_next_attention import Glm5NextTextAttention, Glm5NextTextIndexer, no_rope
from longspan.integrations.transformers.hyper_layer import HyperDecoderLayer, UnweightedNorm
from longspan.integrations.transformers.qwen4_carry import Carry, State
from longspan.integrations.transformers.records import replaced
from longspan.integrations.transformers.surgery import run_first
from longspan.ops.swiglu.api import swiglu

LINEAR = "linear_attention"
NO_PACKING = "packed documents are not supported in GLM5-Next, whose linear attention would mix them; pad rows instead"


class Glm5NextTextLinearAttention(stock.Glm5NextTextLinearAttention):
    """Stock's, but it takes the layout and the keywords of a sparse layer."""

    indexer = None

    def forward(self, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        layout = checked_layout(attention_mask)
        real = None if layout.slot_of_id is None else layout.ends > layout.starts
        kwargs.pop("kept", None)
        return super().forward(hidden_states, cache, real, **kwargs)


class Glm5NextTextDecoderLayer(HyperDecoderLayer, stock.Glm5NextTextDecoderLayer):
    def keys_for_blocks(self, hidden: Tensor, with_loss: bool, arguments: dict[str, Any]) -> Keys:
        angles = self.self_attn.make_angles(no_rope(hidden))
        keys = self.self_attn.make_keys(hidden, angles, arguments["attention_mask"], with_loss, None, {})
        return replaced(keys, latents=[keys.joined(keys.slot_of_id)], slot_of_id=None)

    def cut_arguments(self, arguments: dict[str, Any], keys: Keys) -> list[dict[str, Any]]:
        layout, ids = arguments["attention_mask"], arguments.get("prev_topk_indices")
        blocks = layout.blocks()
        ids = [None] * len(blocks) if ids is None else ids.split(layout.block_length, 1)
        return [{"attention_mask": x, "keys": keys, "prev_topk_indices": y} for x, y in zip(blocks, ids, strict=True)]

    def _forward_in_blocks(self, hidden: Tensor, **arguments: Any) -> Any:
        """With linear attention, each block goes through the whole layer and hands its state to the next."""
        if self.block_type != LINEAR:
            return super()._forward_in_blocks(hidden, **arguments)

        def block(own: SparseLayout, earlier: State, streams: Tensor) -> tuple[Tensor, State]:
            carry = Carry(earlier)
            return self._stock_forward(streams, with_indexer_loss=False, attention_mask=own, cache=carry)[
                0
            ], carry.state

        layout, results = arguments["attention_mask"], []
        state: State = {}
        for own, streams in zip(layout.blocks(), hidden.split(layout.block_length, 1), strict=True):
            run = functools.partial(block, own, state)
            streams, state = self._gradient_checkpointing_func(run, streams, use_reentrant=False)
            results.append(streams)
        return torch.cat(results, 1), None


class Glm5NextTextUnweightedRMSNorm(UnweightedNorm, stock.Glm5NextTextUnweightedRMSNorm):
    pass


class Glm5NextTextExperts(stock.Glm5NextTextExperts):
    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return swiglu(gate_up, limit=self.swiglu_limit)


class Glm5NextTextMLP(stock.Glm5NextTextMLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(torch.cat([self.gate_proj(x), self.up_proj(x)], -1), limit=self.swiglu_limit))


def _for_linear_layers(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook on the text model, after the one that makes the layout."""
    layout = kwargs["attention_mask"][LAYER_TYPE]
    if layout.documents is not None:
        check_none(layout.documents % inputs.tokens_of(kwargs).shape[1] != 0, NO_PACKING)
    return args, kwargs | {"attention_mask": {LAYER_TYPE: layout, LINEAR: layout}}


def patch_layers(model: Any, options: Options) -> None:
    config = decoder_of(model).config
    if options.context_group is not None:
        raise ValueError("context_group does not work with GLM5-Next, whose linear attention reads tokens in order")
    if not config.index_kpool_always_select_tail:
        raise ValueError(
            "index_kpool_always_select_tail=False is not supported: a row's first tokens then have no key, "
            "and stock lets them read the whole row"
        )
    gated = (Glm5NextTextExperts, Glm5NextTextMLP) if config.hidden_act == "silu" and config.swiglu_limit > 0 else ()
    others = Glm5NextTextDecoderLayer, Glm5NextTextIndexer, Glm5NextTextLinearAttention, Glm5NextTextUnweightedRMSNorm
    patch_sparse_layers(model, options, Glm5NextTextAttention, *others, *gated)
    run_first(decoder_of(model), _for_linear_layers)
    for module in model.modules():
        if isinstance(module, Glm5NextTextLinearAttention):
            module.config = config  # where a decoder layer looks for `output_router_logits`
