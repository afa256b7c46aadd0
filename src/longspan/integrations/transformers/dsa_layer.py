"""A DSA model's decoder layer: the stock one, with its indexer loss collected and less of it computed twice.

transformers checkpoints `forward`, and gradients flow only through a checkpointed function's results. So `forward`
returns the loss as an extra result, which `__call__` removes. What a call needs later travels in its arguments, so
recomputing one batch cannot disturb another.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longspan.integrations.transformers.dsa_attention import Kept, Keys, checked_layout
from longspan.integrations.transformers.dsa_layout import SparseLayout
from longspan.integrations.transformers.dsa_loss import Losses, TokenLosses
from longspan.integrations.transformers.inputs import has_lora_variant
from longspan.integrations.transformers.records import replaced
from longspan.integrations.transformers.surgery import is_intercepted


class SparseDecoderLayer(nn.Module):
    """`class Layer(SparseDecoderLayer, stock.Layer)`."""

    gradient_checkpointing: bool
    attends_apart = True  # False in a family that cuts its own blocks, which `_attend_apart` does not know

    if TYPE_CHECKING:  # submodules come from the stock class

        def __getattr__(self, name: str) -> Any: ...

    def attention_input(self, hidden: Tensor) -> Tensor:
        """What the stock layer gives its attention."""
        return self.input_layernorm(hidden)

    def __call__(self, *args: Any, indexer_losses: Losses | None = None, **kwargs: Any) -> Any:
        attention = self.self_attn
        if indexer_losses is None or attention.indexer is None:
            return self._call_sparingly(args, kwargs)
        hidden, *others, by_token = self._call_sparingly(args, kwargs | {"with_indexer_loss": True})
        hidden = indexer_losses.add(attention, hidden, by_token)
        return (hidden, *others) if others else hidden

    def _call_sparingly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under transformers' checkpointing, keep the ids, and checkpoint a long input's blocks in its place."""
        checkpointed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if not checkpointed:
            return super().__call__(*args, **kwargs)
        if torch.compiler.is_compiling() or not (in_blocks := self._blocks_cover(kwargs)):
            return super().__call__(*args, kept=self._new_kept(), **kwargs)
        self.gradient_checkpointing = False
        try:
            return super().__call__(*args, in_blocks=in_blocks, **kwargs)
        finally:
            self.gradient_checkpointing = True

    def _new_kept(self) -> Kept | None:
        """None if checkpoints are offloaded or otherwise special, since the ids would stay on the GPU."""
        return Kept() if getattr(self._gradient_checkpointing_func, "func", None) is checkpoint else None

    def _blocks_cover(self, kwargs: dict[str, Any]) -> str:
        """The "layer", its "attention" or nothing. Nothing may count the calls or tokens of a module in a block."""
        if (
            getattr(kwargs.get("attention_mask"), "block_length", None) is None
            or "use_reentrant" not in getattr(self._gradient_checkpointing_func, "keywords", ())
            or kwargs.get("cache") is not None
            or any(is_intercepted(child) for child in self.children() if child is not self.mlp)
            or has_lora_variant(self, "ALora")
        ):
            return ""
        if self._records_routers(kwargs) or is_intercepted(self.mlp):
            return "attention" if self.attends_apart else ""
        return "layer"

    def _records_routers(self, kwargs: dict[str, Any]) -> bool:
        return kwargs.get("output_router_logits", getattr(self.self_attn.config, "output_router_logits", False))

    def forward(self, *args: Any, with_indexer_loss: bool = False, in_blocks: str = "", **kwargs: Any) -> Any:
        if in_blocks:
            run = self._forward_in_blocks if in_blocks == "layer" else self._attend_apart
            return run(*args, with_indexer_loss=with_indexer_loss, **kwargs)
        return self._stock_forward(*args, with_indexer_loss=with_indexer_loss, **kwargs)

    def _stock_forward(self, *args: Any, with_indexer_loss: bool, **kwargs: Any) -> Any:
        if not with_indexer_loss:
            return super().forward(*args, **kwargs)
        results = super().forward(*args, token_losses=(losses := TokenLosses()), **kwargs)
        return *(results if isinstance(results, tuple) else (results,)), losses.value

    def _make_keys(self, hidden: Tensor, embeddings: Any, layout: SparseLayout, with_loss: bool, kwargs: Any) -> Keys:
        angles = self.self_attn.make_angles(embeddings)
        keys = self.self_attn.make_keys(self.attention_input(hidden), angles, layout, with_loss, None, kwargs)
        return replaced(keys, latents=[keys.joined(keys.slot_of_id)], slot_of_id=None)

    def _forward_in_blocks(self, hidden: Tensor, **kwargs: Any) -> Any:
        return self._each_block(self._stock_forward, hidden, **kwargs)

    def _attend_apart(self, hidden: Tensor, *, with_indexer_loss: bool, **kwargs: Any) -> Any:
        """Attention goes in blocks. Its output is kept, so that recomputing the rest of the layer leaves it out."""
        attended, *others = self._each_block(
            self._attention_alone, hidden, with_indexer_loss=with_indexer_loss, **kwargs
        )

        def rest(hidden: Tensor, attended: Tensor) -> Tensor:
            results = self._stock_forward(hidden, attended=attended, with_indexer_loss=False, **kwargs)
            return results[0] if isinstance(results, tuple) else results

        hidden = self._gradient_checkpointing_func(rest, hidden, attended, use_reentrant=False)
        return (hidden, *others) if others else hidden

    def _attention_alone(self, hidden: Tensor, *, with_indexer_loss: bool, **kwargs: Any) -> tuple[Any, ...]:
        losses = TokenLosses() if with_indexer_loss else None
        out, _weights, *ids = self.self_attn(hidden_states=self.attention_input(hidden), token_losses=losses, **kwargs)
        return out, *ids, *(() if losses is None else (losses.value,))

    def _each_block(
        self, run: Callable[..., Any], hidden: Tensor, *, attention_mask: Any, position_embeddings: Any,
        with_indexer_loss: bool, **kwargs: Any,
    ) -> Any:  # fmt: skip
        """Only the keys join tokens. With those made, each block goes through `run` in its own checkpoint."""
        layout, attention = checked_layout(attention_mask), self.self_attn
        recomputed = functools.partial(self._gradient_checkpointing_func, use_reentrant=False)
        earlier_ids, positions = kwargs.pop("prev_topk_indices", None), kwargs.pop("position_ids")
        make_keys = functools.partial(self._make_keys, kwargs=kwargs)
        keys = recomputed(make_keys, hidden, position_embeddings, layout, with_indexer_loss)

        def cut(x: Tensor) -> tuple[Tensor, ...]:
            return x.split(layout.block_length, 1)

        positions = positions.split(layout.block_length, -1)
        shared_ids = cut(earlier_ids) if attention.indexer is None and earlier_ids is not None else None
        (cos, sin), kept, results = map(cut, position_embeddings), [self._new_kept() for _ in layout.plain], []
        for number, (part, own) in enumerate(zip(cut(hidden), layout.blocks(), strict=True)):
            block = functools.partial(
                run, with_indexer_loss=with_indexer_loss, attention_mask=own, keys=keys,
                position_embeddings=(cos[number], sin[number]), position_ids=positions[number], kept=kept[number],
                **kwargs, **({} if shared_ids is None else {"prev_topk_indices": shared_ids[number]}),
            )  # fmt: skip
            results.append(recomputed(block, part))
        if not isinstance(results[0], tuple):
            return torch.cat(results, 1)

        joined = [None if parts[0] is None else torch.cat(parts, 1) for parts in zip(*results, strict=True)]
        if shared_ids is not None:
            joined[1] = earlier_ids
        elif attention.returns_ids and joined[1] is not None and not torch.compiler.is_compiling():
            for holder, ids in zip(filter(None, kept), cut(joined[1]), strict=False):
                holder.ids = ids  # so that they are held only once
        return tuple(joined)
