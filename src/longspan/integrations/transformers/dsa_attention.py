"""A DSA model's attention: the selector, then absorbed attention on the latent cache.

Keys and values are never expanded by head. `kv_b_proj`'s key half is folded into the queries, and its
value half is applied to the attention's output. `layer` is a family's attention module.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longspan.integrations.transformers.dsa_layout import Layout
from longspan.integrations.transformers.dsa_loss import Losses
from longspan.integrations.transformers.inputs import check_dropout, check_slots
from longspan.ops.indexer_loss.api import indexer_loss
from longspan.ops.select.api import select_topk
from longspan.ops.sparse_mla.api import sparse_mla

# Absorbed queries and outputs take 140 KB a token in GLM-5.2. Past this many tokens they are made a
# block at a time, and made again in the backward pass.
BLOCK_TOKENS = 32_768


class Index(NamedTuple):
    q: Tensor  # [tokens, heads, dim]
    k: Tensor  # [ranks, dim]
    weights: Tensor  # [tokens, heads]


def attend(
    layer: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Layout,
    cache: Any = None, prev_topk_indices: Tensor | None = None, indexer_losses: Losses | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The layer's output and ids. Its summed indexer loss is appended to `indexer_losses`, if that is given."""
    if not isinstance(layout := attention_mask, Layout):
        raise ValueError("a patched attention layer runs only inside a call of its model")
    check_dropout(layer.attention_dropout if layer.training else 0)
    batch, length, _ = hidden_states.shape
    cos, sin = (x.expand(batch, length, -1).flatten(0, 1) for x in position_embeddings)
    hidden = hidden_states.flatten(0, 1)
    query_latent = layer.q_a_layernorm(layer.q_a_proj(hidden))

    ids, index_keys, scorer = prev_topk_indices, None, []
    if layer.indexer is not None:
        with torch.set_grad_enabled(torch.is_grad_enabled() and indexer_losses is not None):
            index = _index(layer, hidden.detach(), query_latent.detach(), cos, sin, layout, cache)
        ids = select_topk(
            *index, layout.starts, layout.ends, layer.indexer.index_topk,
            scale=layer.indexer.softmax_scale, query_chunk_size=layer.query_chunk_size,
        )  # fmt: skip
        if indexer_losses is not None:
            index_keys, scorer = index.k, [index.q, index.weights]
        del index
    if ids is None:
        raise ValueError(f"layer {layer.layer_idx} shares its ids, but no layer before it has an indexer")

    key_up, value_up = _up_projections(layer, hidden)
    latents = _latents(layer, hidden, cos, sin, batch, cache, kwargs)
    kv, keys = _gather(latents, layout.slot_of_rank, ids, only_chosen=index_keys is None)
    block = functools.partial(_absorbed_attention, layer, key_up, value_up, kv.to(key_up.dtype), index_keys)
    out, *losses = _in_blocks(block, query_latent, cos, sin, keys, *scorer)
    if indexer_losses is not None:
        indexer_losses.each.extend(loss.sum() for loss in losses)
    return layer.o_proj(out.unflatten(0, (batch, length))), ids


def _absorbed_attention(
    layer: Any, key_up: Tensor, value_up: Tensor, kv: Tensor, index_keys: Tensor | None,
    query_latent: Tensor, cos: Tensor, sin: Tensor, ids: Tensor, *scorer: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Some queries' output. With the indexer's keys, and its queries and weights as `scorer`, also their loss."""
    queries = layer.q_b_proj(query_latent).unflatten(1, (-1, layer.qk_head_dim))
    plain, turning = queries.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], -1)
    q = torch.cat([torch.einsum("thd,rhd->thr", plain, key_up), _turn(layer.rope, turning, cos, sin).to(kv.dtype)], -1)
    mixed, lse = sparse_mla(q, kv, ids, scale=layer.scaling, value_dim=layer.kv_lora_rank, return_lse=True)
    out = torch.einsum("thr,rhd->thd", mixed, value_up).flatten(1)
    if index_keys is None:
        return (out,)
    if q.shape[1] != layer.num_heads:
        raise ValueError("the indexer loss does not support tensor parallelism over attention heads")
    return out, indexer_loss(
        scorer[0], index_keys, scorer[1], q, kv,
        scale=layer.scaling, indices=ids, index_scale=layer.indexer.softmax_scale, lse=lse,
    )  # fmt: skip


def _turn(rope: Callable[..., tuple[Tensor, Tensor]], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """transformers' RoPE takes queries and keys together; this gives it one `[tokens, heads, dim]`."""
    return rope(x, x[:, :0].detach(), cos, sin)[0]


def _up_projections(layer: Any, like: Tensor) -> tuple[Tensor, ...]:
    """`kv_b_proj` as a key and a value matrix `[rank, heads, dim]`, in the dtype that the layer computes in.

    It is applied to the identity, and not read, since it may be quantised, offloaded or carry an adapter.
    """
    if biases := [name for name, _ in layer.kv_b_proj.named_parameters() if name.endswith("bias")]:
        raise ValueError(f"kv_b_proj is absorbed as a matrix and cannot have a bias, got kv_b_proj.{biases[0]}")
    widths = [layer.qk_nope_head_dim, layer.v_head_dim]
    identity = torch.eye(layer.kv_lora_rank, dtype=like.dtype, device=like.device)
    return layer.kv_b_proj(identity).unflatten(1, (-1, sum(widths))).split(widths, -1)


def _index(
    layer: Any, hidden: Tensor, query_latent: Tensor, cos: Tensor, sin: Tensor, layout: Layout, cache: Any
) -> Index:
    indexer, batch = layer.indexer, layout.counts.shape[0]

    def turned(x: Tensor) -> Tensor:
        turning, plain = x.split([layer.qk_rope_head_dim, indexer.head_dim - layer.qk_rope_head_dim], -1)
        return torch.cat([_turn(layer.index_rope, turning, cos, sin).to(x.dtype), plain], -1)

    q = turned(indexer.wq_b(query_latent).unflatten(1, (indexer.n_heads, -1)))
    k = turned(indexer.k_norm(indexer.wk(hidden))[:, None]).view(batch, -1, indexer.head_dim)
    length = k.shape[1]
    k = layer.squeeze_padding(k, layout.counts)
    if cache is not None:
        k = cache.update_compressed_states(k, layer.layer_idx, layout.counts, length)
    check_slots(k.shape[1], layout.counts.shape[1] - 1)
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float() * indexer.n_heads**-0.5
    return Index(q, k.flatten(0, 1).to(q.dtype), weights)


def _latents(
    layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, batch: int, cache: Any, kwargs: dict[str, Any]
) -> list[Tensor]:
    """The two parts of every slot's key, `[batch * slots, dim]` each. The cache keeps transformers' format."""
    latent, turning = layer.kv_a_proj_with_mqa(hidden).split([layer.kv_lora_rank, layer.qk_rope_head_dim], -1)
    parts = [layer.kv_a_layernorm(latent), _turn(layer.rope, turning[:, None], cos, sin)[:, 0]]
    if cache is None:
        return parts
    cached = cache.update(*(x.unflatten(0, (batch, 1, -1)) for x in parts), layer.layer_idx, kwargs=kwargs)
    return [x.flatten(0, 2) for x in cached]


def _gather(latents: list[Tensor], slot_of_rank: Tensor, ids: Tensor, only_chosen: bool) -> tuple[Tensor, Tensor]:
    """`kv` and the ids into it. Where `only_chosen` allows, a decoding step copies no more than its own keys."""
    slots = slot_of_rank
    if only_chosen and ids.numel() < slots.shape[0]:
        slots = slots[ids.flatten()]
        ids = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids).where(ids >= 0, -1)
    return torch.cat([x.index_select(0, slots) for x in latents], -1)[:, None], ids


def _in_blocks(function: Callable[..., tuple[Tensor, ...]], *by_token: Tensor) -> tuple[Tensor, ...]:
    if by_token[0].shape[0] <= BLOCK_TOKENS:
        return function(*by_token)
    blocks = zip(*(x.split(BLOCK_TOKENS) for x in by_token), strict=True)
    results = [checkpoint(function, *block, use_reentrant=False) for block in blocks]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
