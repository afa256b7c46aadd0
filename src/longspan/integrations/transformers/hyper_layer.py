"""Long inputs in a model with hyper-connections, whose hidden states are several residual streams.

The streams are `[batch, length, streams, dim]`, and stock code makes several float32 copies of them. At 128K tokens
each would take 8 GiB, so whatever reads the streams sees one block of tokens at a time.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from torch.utils.checkpoint import checkpoint

from longspan.integrations.transformers import dsa_attention
from longspan.integrations.transformers.dsa_layer import SparseDecoderLayer
from longspan.integrations.transformers.dsa_loss import TokenLosses


def block_length_for(batch: int, length: int) -> int | None:
    """The length of a long input's even blocks. None for an input that needs none."""
    if batch * length <= dsa_attention.BLOCK_TOKENS:
        return None
    count = -(-length // max(dsa_attention.BLOCK_TOKENS // 2 // batch, 1))
    return -(-length // count)


class UnweightedNorm(nn.Module):
    """`class Norm(UnweightedNorm, stock.UnweightedRMSNorm)`: one call, which keeps no float32 copy."""

    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        if x.is_meta or not torch.is_autocast_enabled(x.device.type):
            return rms_norm(x, x.shape[-1:], None, self.variance_epsilon)
        with torch.autocast(x.device.type, enabled=False):  # or it may widen the result
            return rms_norm(x, x.shape[-1:], None, self.variance_epsilon)


class HeadInBlocks(nn.Module):
    """`class Head(HeadInBlocks, stock.HyperHead)`, for the module that joins the streams after the last layer."""

    def forward(self, x: Tensor) -> Tensor:
        stock = super().forward
        if (size := block_length_for(*x.shape[:2])) is None:
            return stock(x)
        return torch.cat([checkpoint(stock, part, use_reentrant=False) for part in x.split(size, 1)], 1)


def _mixed(streams: Tensor, post: Tensor, comb: Tensor, update: Tensor) -> Tensor:
    """The streams after a sublayer: each takes its share of the sublayer's `update`, and of the other streams."""
    return post.to(streams.dtype)[..., None] * update[:, :, None] + comb.to(streams.dtype).mT @ streams


class HyperDecoderLayer(SparseDecoderLayer):
    """`SparseDecoderLayer` for a stock layer whose sublayers read the streams through `attn_hc` and `ffn_hc`."""

    attends_apart = False

    def keys_for_blocks(self, hidden: Tensor, with_loss: bool, arguments: dict[str, Any]) -> Any:
        """The attention's keys, from its whole input and the layer's keywords."""
        raise NotImplementedError

    def cut_arguments(self, arguments: dict[str, Any], keys: Any) -> list[dict[str, Any]]:
        """The attention's keywords for each block."""
        raise NotImplementedError

    def feed_forward(self, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
        return self.mlp(hidden)

    def _before_attention(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        post, comb, collapsed = self.attn_hc(streams)
        return post, comb, self.input_layernorm(collapsed)

    def _from_attention_on(
        self, with_loss: bool, arguments: dict[str, Any], streams: Tensor, post: Tensor, comb: Tensor, hidden: Tensor
    ) -> tuple[Tensor | None, ...]:
        losses = TokenLosses() if with_loss else None
        update, _weights, *ids = self.self_attn(hidden_states=hidden, token_losses=losses, **arguments)
        streams = _mixed(streams, post, comb, update)
        post, comb, collapsed = self.ffn_hc(streams)
        streams = _mixed(streams, post, comb, self.feed_forward(self.post_attention_layernorm(collapsed), arguments))
        return streams, *ids, *(() if losses is None else (losses.value,))

    def _forward_in_blocks(self, hidden: Tensor, **arguments: Any) -> Any:
        """Three checkpointed steps: each block's attention input, the keys of all, and the rest of each block."""
        with_indexer_loss = arguments.pop("with_indexer_loss")
        recomputed = functools.partial(self._gradient_checkpointing_func, use_reentrant=False)
        streams = hidden.split(size := arguments["attention_mask"].block_length, 1)
        posts, combs, parts = zip(*(recomputed(self._before_attention, part) for part in streams), strict=True)
        inputs = torch.cat(parts, 1)
        del parts
        make_keys = functools.partial(self.keys_for_blocks, with_loss=with_indexer_loss, arguments=arguments)
        keys, results = recomputed(make_keys, inputs), []
        blocks = zip(self.cut_arguments(arguments, keys), streams, posts, combs, inputs.split(size, 1), strict=True)
        for own, *tensors in blocks:
            own = own | {"kept": self._new_kept()}
            results.append(recomputed(functools.partial(self._from_attention_on, with_indexer_loss, own), *tensors))
        joined = tuple(None if each[0] is None else torch.cat(each, 1) for each in zip(*results, strict=True))
        return joined[0] if len(joined) == 1 else joined
