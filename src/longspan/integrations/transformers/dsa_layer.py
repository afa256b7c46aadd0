"""A DSA model's decoder layer: the stock one, with its indexer loss collected and less of it computed twice.

transformers checkpoints `forward`, and gradients flow only through a checkpointed function's results. So `forward`
returns the loss as an extra result, which `__call__` removes. What a call needs later travels in its arguments, so
recomputing one batch cannot disturb another.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longspan.integrations.transformers.dsa_attention import Kept, Keys, checked_layout
from longspan.integrations.transformers.dsa_layout import SparseLayout
from longspan.integrations.transformers.dsa_loss import Losses, TokenLosses
from longspan.integrations.transformers.inputs import has_lora_variant
from longspan.integrations.transformers.surgery import is_intercepted


class SparseDecoderLayer(nn.Module):
    """`class Layer(SparseDecoderLayer, stock.Layer)`."""

    gradient_checkpointing: bool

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
        if not checkpointed or torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)
        if not self._can_run_in_blocks(kwargs):
            return super().__call__(*args, kept=self._new_kept(), **kwargs)
        self.gradient_checkpointing = False
        try:
            return super().__call__(*args, in_blocks=True, **kwargs)
        finally:
            self.gradient_checkpointing = True

    def _new_kept(self) -> Kept | None:
        """None if checkpoints are offloaded or otherwise special, since the ids would stay on the GPU."""
        return Kept() if getattr(self._gradient_checkpointing_func, "func", None) is checkpoint else None

    def _can_run_in_blocks(self, kwargs: dict[str, Any]) -> bool:
        """The submodules are then called once for each block, so nothing may count their calls or their tokens."""
        return (
            getattr(kwargs.get("attention_mask"), "block_length", None) is not None
            and "use_reentrant" in getattr(self._gradient_checkpointing_func, "keywords", ())
            and kwargs.get("cache") is None
            and not self._records_routers(kwargs)
            and not any(is_intercepted(child) for child in self.children())
            and not has_lora_variant(self, "ALora")
        )

    def _records_routers(self, kwargs: dict[str, Any]) -> bool:
        return kwargs.get("output_router_logits", getattr(self.self_attn.config, "output_router_logits", False))

    def forward(self, *args: Any, with_indexer_loss: bool = False, in_blocks: bool = False, **kwargs: Any) -> Any:
        if in_blocks:
            return self._forward_in_blocks(*args, with_indexer_loss=with_indexer_loss, **kwargs)
        return self._stock_forward(*args, with_indexer_loss=with_indexer_loss, **kwargs)

    def _stock_forward(self, *args: Any, with_indexer_loss: bool, **kwargs: Any) -> Any:
        if not with_indexer_loss:
            return super().forward(*args, **kwargs)
        results = super().forward(*args, token_losses=(losses := TokenLosses()), **kwargs)
        return *(results if isinstance(results, tuple) else (results,)), losses.value

    def _make_keys(self, hidden: Tensor, embeddings: Any, layout: SparseLayout, with_loss: bool, kwargs: Any) -> Keys:
        angles = self.self_attn.make_angles(embeddings)
        keys = self.self_attn.make_keys(self.attention_input(hidden), angles, layout, with_loss, None, kwargs)
        return keys._replace(latents=[keys.joined(keys.slot_of_id)], slot_of_id=None)

    def _forward_in_blocks(
        self, hidden: Tensor, *, attention_mask: Any, position_embeddings: Any, with_indexer_loss: bool, **kwargs: Any
    ) -> Any:
        """Only the keys join tokens. With those made, each block goes through the whole layer in its own checkpoint."""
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
                self._stock_forward, with_indexer_loss=with_indexer_loss, attention_mask=own, keys=keys,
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
