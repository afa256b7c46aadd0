"""The one attention layer of every family with DeepSeek Sparse Attention (DSA).

A small indexer chooses each query's keys, and attention reads only those. The layer makes the keys of the whole call,
and `dsa_block.py` attends to them.

Modules get `[batch, length, ...]`, as they do in stock code, since an adapter may treat each row differently.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from longspan.core.torch_private import is_recording
from longspan.integrations.transformers import plans
from longspan.integrations.transformers.documents import mark_cache
from longspan.integrations.transformers.dsa_block import Shared, Tokens, attend
from longspan.integrations.transformers.dsa_heads import Angles, angles_of, rotate
from longspan.integrations.transformers.dsa_layout import SparseLayout
from longspan.integrations.transformers.dsa_loss import TokenLosses
from longspan.integrations.transformers.inputs import (
    check_dropout,
    check_slots,
    for_matmul,
    has_lora_variant,
    unsupported_mask,
)
from longspan.integrations.transformers.records import replaced
from longspan.integrations.transformers.surgery import has_call_hooks, is_bare_linear, is_intercepted
from longspan.ops.select.api import select_topk

# Absorbed queries and outputs take 140 KB a token in GLM-5.2. A batch of more tokens than this goes in blocks of at
# most half as many, which the backward pass computes again.
BLOCK_TOKENS = 32_768
CHEAP_KEYS = 32_768  # copying this many takes a GPU less time than the host takes to pick out the chosen ones
_OUTSIDE = "a patched attention layer runs only inside a call of its model"


class Queries(NamedTuple):
    """The queries before their last projection, which is left until it is needed because its result is large."""

    latent: Tensor  # [batch, length, dim]: what the indexer makes its own queries from
    inputs: Tensor  # [batch, length, dim]
    # From some tokens' `inputs` to `[batch, tokens, heads * qk_head_dim]`; None if they are that already.
    projection: Callable[[Tensor], Tensor] | None


class Index(NamedTuple):
    """The indexer's view of a call's tokens."""

    q: Tensor  # [batch, length, index heads, dim]
    k: Tensor  # [entries, dim] for all rows, the cache included
    weights: Tensor  # [batch, length, index heads]


class Keys(NamedTuple):
    """All that a layer's queries read, from the call's tokens and the cache."""

    latents: list[Tensor]  # [batch * slots, dim] each: the parts of a key
    slot_of_id: Tensor | None  # None if the latents are in the order of their ids
    index_keys: Tensor | None  # `Index.k`; None if the indexer has nothing to do
    key_up: Tensor  # the two halves of `kv_b_proj`, [1 or batch, heads, dim, kv_lora_rank]
    value_up: Tensor
    head_mesh: Any  # None without tensor parallelism

    def joined(self, slots: Tensor | None) -> Tensor:
        """The whole keys in these slots, or in all."""
        parts = self.latents if slots is None else [x.index_select(0, slots) for x in self.latents]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).to(self.key_up.dtype)


class Kept:
    """Holds a checkpointed layer's ids from its forward pass, so that recomputing it does not choose them again."""

    ids: Tensor | None = None


class SparseAttention(nn.Module):
    """Replaces the forward pass of a stock attention class: `class Attention(SparseAttention, stock.Attention)`.

    The defaults are DeepSeek-V3.2's. A family sets the attributes below and overrides the steps in which it differs:

    | What differs | Override |
    | --- | --- |
    | The queries | `make_queries` |
    | The indexer's projections or RoPE | `make_index_queries`, `make_index_keys`, `rotate_index` |
    | Layers without RoPE | `make_angles` |
    | Queries that grow with their position | `scale_queries`, `scale_index_queries` |
    | Several tokens share an index key | `pool_index_keys`, `choose_keys`, `scored_keys`, `plain_length` |
    | The attention's keys | `make_latents`; `all_latents` if layers share them |
    | Sinks in the softmax | `sink_logits` |
    | A gate on the output | `gate_output` |
    | Heads divided among processes | `head_mesh` |

    Tokens divided among processes need no override: the layout says so, and `SparseLayout.whole_rows` gathers keys.
    """

    squeeze_padding: Callable[[Tensor, Tensor], Tensor]  # the family's `prepare_indexer_keys`
    interleaved_index = False  # whether the indexer's RoPE pairs neighbouring features, as the attention's does
    returns_ids = False  # whether the decoder layer expects the chosen keys as a third result, for the next layer
    query_chunk_size: int | None  # `patch`'s option

    if TYPE_CHECKING:  # submodules and sizes come from the stock class

        def __getattr__(self, name: str) -> Any: ...

    def make_angles(self, position_embeddings: tuple[Tensor, Tensor]) -> Angles:
        return angles_of(position_embeddings)

    def make_queries(self, hidden: Tensor) -> Queries:
        latent = self.q_a_layernorm(self.q_a_proj(hidden))
        return Queries(latent, latent, self.q_b_proj)

    def make_index_queries(self, hidden: Tensor, query_latent: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        """`Index.q` and `Index.weights`."""
        indexer = self.indexer
        q = self.rotate_index(indexer.wq_b(query_latent).unflatten(2, (indexer.n_heads, -1)), angles)
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float() * indexer.n_heads**-0.5
        return q, weights

    def scale_queries(self, queries: Queries, positions: Any) -> Queries:
        """`positions` are the call's `position_ids`."""
        return queries

    def scale_index_queries(self, q: Tensor, positions: Any) -> Tensor:
        return q

    def make_index_keys(self, hidden: Tensor, angles: Angles) -> Tensor:
        """`[batch, length, dim]`."""
        return self.rotate_index(self.indexer.k_norm(self.indexer.wk(hidden))[:, :, None], angles).squeeze(2)

    def rotate_index(self, x: Tensor, angles: Angles) -> Tensor:
        """RoPE on the leading features of the indexer's queries or keys, `[batch, length, heads, dim]`."""
        rotary, plain = x.split([self.qk_rope_head_dim, x.shape[-1] - self.qk_rope_head_dim], -1)
        return torch.cat([rotate(rotary, angles, self.interleaved_index).to(x.dtype), plain], -1)

    def pool_index_keys(self, k: Tensor, layout: SparseLayout, cache: Any) -> Tensor:
        """From the call's index keys to all that the indexer chooses among, `[batch, entries, dim]`.

        By default nothing is pooled: each real token is one entry, after those in the cache.
        """
        length, k = k.shape[1], k if layout.slot_of_id is None else self.squeeze_padding(k, layout.counts)
        return k if cache is None else cache.update_compressed_states(k, self.layer_idx, layout.counts, length)

    def choose_keys(self, index: Index, layout: SparseLayout) -> Tensor:
        """Each query's key ids, `[batch * length, 1, count]`. A family that pools expands its entries to tokens."""
        return select_topk(
            index.q.flatten(0, 1), index.k, index.weights.flatten(0, 1), layout.starts.flatten(), layout.ends.flatten(),
            self.indexer.index_topk, scale=self.indexer.softmax_scale, query_chunk_size=self.query_chunk_size,
            batch_invariant=layout.invariant,
        )  # fmt: skip

    def scored_keys(self, layout: SparseLayout, index_keys: int, **keys: Tensor) -> dict[str, Any]:
        """`indexer_loss`'s keywords, from attention's `indices`, or its `starts` and `ends`."""
        if index_keys != layout.counts.shape[0] * layout.slots:
            raise ValueError("the indexer loss needs an index key for each token, and this model pools them")
        return keys

    def plain_length(self) -> int:
        """The longest document in which `choose_keys` gives each query all its keys, if `attention` takes its heads."""
        return self.indexer.index_topk if max(self.qk_head_dim, self.v_head_dim) <= 256 else 0

    def make_latents(self, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        """The two parts of each token's key, `[batch, length, dim]`: the one that is also its value, and RoPE's."""
        latent, rotary = self.kv_a_proj_with_mqa(hidden).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        return self.kv_a_layernorm(latent), rotate(rotary[:, :, None], angles).squeeze(2)

    def sink_logits(self) -> Tensor | None:
        """A logit for each of this process's heads, which joins the softmax and has no value."""
        return None

    def gate_output(self, out: Tensor, hidden: Tensor, queries: Queries) -> Tensor:
        """Changes the attention's output, `[batch, length, heads * v_head_dim]`, before `o_proj`."""
        return out

    def head_mesh(self, own_heads: int) -> Any:
        """The `DeviceMesh` among whose processes the heads are divided, or None if this one has them all."""
        return None if own_heads == self.num_heads else plans.tensor_parallel_mesh(self.kv_b_proj)

    def all_latents(
        self, hidden: Tensor, angles: Angles, layout: SparseLayout, mesh: Any, cache: Any, kwargs: Any
    ) -> list[Tensor]:
        """The parts of every slot's key: the call's, the cache's and other processes'. `mesh` is `head_mesh`'s."""
        latent, rotary = self.make_latents(hidden, angles)
        if cache is not None:
            latent, rotary = cache.update(latent[:, None], rotary[:, None], self.layer_idx, kwargs=kwargs)
            mark_cache(cache, layout.documents, hidden.shape[1])
        if mesh is not None:  # stock sums this gradient at the input of kv_b_proj, which the latents skip here
            latent = plans.with_summed_gradient(latent, mesh)
        if layout.share is None:
            return [latent, rotary]
        return [layout.whole_rows(for_matmul(torch.cat([latent, rotary], -1)))]

    def make_keys(
        self, hidden: Tensor, angles: Angles, layout: SparseLayout, with_loss: bool, cache: Any, kwargs: Any
    ) -> Keys:
        """The cache keeps transformers' format."""
        key_up, value_up = _up_projections(self, hidden)
        mesh = self.head_mesh(key_up.shape[1])
        latents = self.all_latents(hidden, angles, layout, mesh, cache, kwargs)
        check_slots(latents[0].shape[-2], layout.slots)

        index, indexer = None, self.indexer
        # Under DeepSpeed and the like, every process must call the same modules, whatever its documents are.
        if indexer is not None and (layout.chooses or with_loss or cache is not None or is_intercepted(indexer)):
            # The indexer learns from its own loss only, and that loss trains nothing else.
            with torch.set_grad_enabled(torch.is_grad_enabled() and with_loss):
                index = layout.whole_rows(self.make_index_keys(hidden.detach(), _fixed(angles)))
                index = self.pool_index_keys(index, layout, cache).flatten(0, 1)
        return Keys([x.flatten(0, -2) for x in latents], layout.slot_of_id, index, key_up, value_up, mesh)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: SparseLayout,
        cache: Any = None, prev_topk_indices: Tensor | None = None, token_losses: TokenLosses | None = None,
        keys: Keys | None = None, kept: Kept | None = None, attended: Tensor | None = None, **kwargs: Any,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        """Returns what the stock layer does. If `token_losses` is given, the indexer loss is left in it.

        A decoder layer that runs in blocks passes the `keys` of all its tokens. One that has the output already
        passes it as `attended`.
        """
        if attended is not None:
            return (attended, None, None) if self.returns_ids else (attended, None)
        layout, angles = checked_layout(attention_mask), self.make_angles(position_embeddings)
        with_loss, positions = token_losses is not None, kwargs.get("position_ids")
        check_dropout(self.attention_dropout if self.training else 0)
        queries = self.scale_queries(self.make_queries(hidden_states), positions)
        keys = keys or self.make_keys(hidden_states, angles, layout, with_loss, cache, kwargs)

        ids, index = prev_topk_indices, None
        if kept is not None and kept.ids is not None and not with_loss and _may_skip(self.indexer):
            ids = kept.ids
        elif keys.index_keys is not None:
            with torch.set_grad_enabled(torch.is_grad_enabled() and with_loss):
                q, weights = self.make_index_queries(hidden_states.detach(), queries.latent.detach(), _fixed(angles))
                q = self.scale_index_queries(q, positions)
                index = Index(q, keys.index_keys.to(q.dtype), weights)
            ids = _chosen_once(self, index, layout, kept) if layout.chooses else None
            index = index if with_loss else None
            del q  # it is large
        if ids is None and layout.chooses:
            raise ValueError(f"layer {self.layer_idx} shares its ids, but no layer before it has an indexer")

        kv, kv_ids = _keys_by_id(keys, ids, may_renumber=cache is not None and not with_loss and not any(layout.plain))
        inputs, projection = queries.inputs, queries.projection
        if projection is not None and has_call_hooks(projection):
            inputs, projection = projection(inputs), None  # hooks expect whole rows, and are gone in a recomputed block
        shared = Shared(
            projection, keys.key_up, keys.value_up, kv[:, None], self.sink_logits(), self.scaling, keys.head_mesh,
            layout.share, layout.invariant,
        )  # fmt: skip
        tokens = Tokens(inputs, *angles, layout.starts, layout.ends, kv_ids)
        if index is not None:
            scored = functools.partial(self.scored_keys, layout, index.k.shape[0])
            shared = replaced(shared, index_keys=index.k, index_scale=self.indexer.softmax_scale, scored=scored)
            tokens = replaced(tokens, index_q=index.q, weights=index.weights)
        out, *losses = _in_blocks(shared, layout, tokens)
        if token_losses is not None:
            (token_losses.value,) = losses
        out = self.o_proj(self.gate_output(out, hidden_states, queries))
        return (out, None, ids) if self.returns_ids else (out, None)


def checked_layout(mask: object) -> SparseLayout:
    if not isinstance(mask, SparseLayout):
        raise unsupported_mask(mask) if mask is None else ValueError(_OUTSIDE)
    return mask


def _fixed(angles: Angles) -> Angles:
    """Some families learn their RoPE, but not from the indexer loss."""
    return (angles[0].detach(), angles[1].detach()) if angles[0].requires_grad else angles


def _may_skip(indexer: nn.Module | None) -> bool:
    """Whether a recomputation may leave it out. Without an adapter's dropout, later random numbers would shift."""
    if indexer is None or torch.compiler.is_compiling() or is_recording() or is_intercepted(indexer):
        return False
    return all(is_bare_linear(part) or type(part).__name__.endswith("Norm") for part in indexer.children())


def _saving_everything() -> Any:
    return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)


def _chosen_once(layer: SparseAttention, index: Index, layout: SparseLayout, kept: Kept | None) -> Tensor:
    """The ids, `[batch, length, count]`. Selective checkpointing decides for itself what to keep."""
    if kept is not None and torch.compiler.is_compiling():  # a graph cannot write to `kept`, but can be told to save
        choose = functools.partial(_chosen_once, layer, index, layout, None)
        return checkpoint(choose, use_reentrant=False, context_fn=_saving_everything)
    if kept is None or is_recording():
        return layer.choose_keys(index, layout).view(*layout.starts.shape, -1)
    if kept.ids is None:
        kept.ids = _chosen_once(layer, index, layout, None)
    return kept.ids


def _in_blocks(shared: Shared, layout: SparseLayout, tokens: Tokens) -> tuple[Tensor, ...]:
    if layout.block_length is None:
        return attend(shared, layout.plain[0], *tokens)
    cut = ([None] * len(layout.plain) if x is None else x.split(layout.block_length, 1) for x in tokens)
    results = [checkpoint(attend, shared, *x, use_reentrant=False) for x in zip(layout.plain, *cut, strict=True)]
    return tuple(torch.cat(parts, 1) for parts in zip(*results, strict=True))


def _up_projections(layer: SparseAttention, like: Tensor) -> tuple[Tensor, ...]:
    """`kv_b_proj` as key and value matrices, `[1 or batch, heads, dim, kv_lora_rank]`, in the dtype of its output.

    Its weight may be quantised, offloaded or changed by an adapter. Then the module is called on an identity matrix.
    """
    projection, widths = layer.kv_b_proj, [layer.qk_nope_head_dim, layer.v_head_dim]
    if is_bare_linear(projection):
        matrices = projection.weight[None]
    else:
        _check_absorbable(projection)
        identity = torch.eye(layer.kv_lora_rank, dtype=like.dtype, device=like.device)
        matrices = projection(identity.repeat(like.shape[0] if has_call_hooks(projection) else 1, 1, 1)).mT
    return for_matmul(matrices).unflatten(1, (-1, sum(widths))).split_with_sizes(widths, 2)


def _check_absorbable(projection: nn.Module) -> None:
    faults = [f"a bias, got kv_b_proj.{name}" for name, _ in projection.named_parameters() if name.endswith("bias")]
    if any(getattr(module, "activation_scheme", None) == "static" for module in projection.modules()):
        faults.append("a static fp8 scale for its inputs")
    if has_lora_variant(projection, "ALora", "Arrow"):
        faults.append("an adapter that differs from token to token, such as aLoRA or Arrow")
    if faults:
        raise ValueError(f"kv_b_proj is absorbed as a matrix and cannot have {faults[0]}")


def _keys_by_id(keys: Keys, ids: Tensor | None, may_renumber: bool) -> tuple[Tensor, Tensor | None]:
    """The whole keys, and the ids into them.

    With `may_renumber`, a call that chooses far fewer keys than there are, as in decoding, copies just those.
    """
    slots = keys.slot_of_id
    if may_renumber and ids is not None and ids.numel() + CHEAP_KEYS < keys.latents[0].shape[0]:
        slots = ids.flatten().clamp(min=0) if slots is None else slots[ids.flatten()]
        ids = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids).where(ids >= 0, -1)
    return keys.joined(slots), ids
