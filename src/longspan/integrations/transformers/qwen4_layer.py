"""Long inputs in Qwen4's decoder layers, of either kind.

The hidden states are several residual streams, of which stock code makes float32 copies. So under checkpointing a long
input goes through a layer one block after another, each in its own checkpoint, with a `Carry` between them.
"""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longspan.integrations.transformers import dsa_attention
from longspan.integrations.transformers.dsa_attention import Kept, checked_layout
from longspan.integrations.transformers.dsa_layer import SparseDecoderLayer
from longspan.integrations.transformers.dsa_layout import layout_from_counts
from longspan.integrations.transformers.dsa_loss import Losses
from longspan.integrations.transformers.qwen4_carry import Carry, State, even_parts
from longspan.integrations.transformers.records import replaced
from longspan.integrations.transformers.surgery import is_intercepted

PIECE_TOKENS = 4096  # of linear attention. In shorter pieces the host sets the pace


def block_length_for(batch: int, length: int) -> int | None:
    """None for an input that needs no blocks."""
    most = dsa_attention.BLOCK_TOKENS
    return None if batch * length <= most else max(most // 2 // batch, 1)


def _may_cut(module: nn.Module) -> bool:
    """Whether a call that autograd records may become several."""
    return torch.is_grad_enabled() and not (
        torch.compiler.is_compiling() or any(map(is_intercepted, module.children()))
    )


class RunDecoderLayer(SparseDecoderLayer):
    """`class Layer(RunDecoderLayer, stock.Layer)`."""

    attends_apart = False

    def __call__(self, *args: Any, indexer_losses: Losses | None = None, **kwargs: Any) -> Any:
        if self.layer_type == "linear_attention":
            return self._call_sparingly(args, kwargs)
        return super().__call__(*args, indexer_losses=indexer_losses, **kwargs)

    def _new_kept(self) -> Kept | None:
        return None if self.layer_type == "linear_attention" else super()._new_kept()

    def _records_routers(self, kwargs: dict[str, Any]) -> bool:
        """A linear layer has no config to ask. The layout has no blocks in that case."""
        return False

    def _forward_in_blocks(self, hidden: Tensor, **kwargs: Any) -> Any:
        layout, with_indexer_loss = checked_layout(kwargs.pop("attention_mask")), kwargs.pop("with_indexer_loss")
        position_embeddings = kwargs.pop("position_embeddings")
        assert layout.block_length is not None
        parts, results = even_parts(hidden.shape[1], layout.block_length), []

        def block(streams: Tensor, earlier: State, part: slice, kept: Kept | None) -> tuple[Any, State]:
            own = replaced(
                layout_from_counts(
                    layout.counts[:, : part.stop + 1].contiguous(), streams.shape[1], None, layout.slot_of_id is None
                ),
                chooses=layout.chooses,
                invariant=layout.invariant,
            )
            changes = {
                name: kwargs[name][:, part] for name in ("conv_mask", "ple_input_ids") if kwargs.get(name) is not None
            }
            changes |= {"cache": (carry := Carry(earlier)), "kept": kept}
            result = self._stock_forward(
                streams, with_indexer_loss=with_indexer_loss, attention_mask=own,
                position_embeddings=tuple(x[:, part] for x in position_embeddings), **kwargs | changes,
            )  # fmt: skip
            return result, carry.state

        state: State = {}
        for part, streams in zip(parts, hidden.split([part.stop - part.start for part in parts], 1), strict=True):
            own_block = functools.partial(block, earlier=state, part=part, kept=self._new_kept())
            result, state = self._gradient_checkpointing_func(own_block, streams, use_reentrant=False)
            results.append(result)
        if with_indexer_loss:
            return tuple(torch.cat(same, 1) for same in zip(*results, strict=True))
        return torch.cat(results, 1)


class LinearAttentionInPieces(nn.Module):
    """`class Net(LinearAttentionInPieces, stock.GatedDeltaNet)`.

    Without flash-linear-attention, stock code loops over 64 tokens at a time, and each step's backward fills buffers
    of the whole length. Pieces keep that time linear.
    """

    def forward(self, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        stock, length = super().forward, hidden_states.shape[1]
        if (
            not ((cache is None or isinstance(cache, Carry)) and _may_cut(self) and length > PIECE_TOKENS)
            or _has_fast_kernels()
        ):
            return stock(hidden_states, cache=cache, attention_mask=attention_mask, **kwargs)
        parts, carry = even_parts(length, PIECE_TOKENS), cache or Carry({})
        pieces = hidden_states.split([part.stop - part.start for part in parts], 1)
        masks = [None if attention_mask is None else attention_mask[:, part] for part in parts]
        results = [stock(x, cache=carry, attention_mask=mask, **kwargs) for x, mask in zip(pieces, masks, strict=True)]
        return torch.cat(results, 1)


@functools.cache
def _has_fast_kernels() -> bool:
    return importlib.util.find_spec("fla") is not None


class LastMixerInBlocks(nn.Module):
    """`class Mixer(LastMixerInBlocks, stock.GatedResidual)`. Only the one after the last layer changes."""

    block_inject_weight: nn.Module | None

    def forward(self, hyper_input: Tensor) -> Any:
        stock = super().forward
        if self.block_inject_weight is not None or not _may_cut(self):
            return stock(hyper_input)
        if (size := block_length_for(*hyper_input.shape[:2])) is None:
            return stock(hyper_input)
        return torch.cat([checkpoint(stock, part, use_reentrant=False) for part in hyper_input.split(size, 1)], 1)
