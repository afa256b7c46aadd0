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

from longspan.core.torch_private import forward_pre_hooks
from longspan.integrations.transformers import plans
from longspan.integrations.transformers.documents import mark_cache
from longspan.integrations.transformers.dsa_layout import Layout
from longspan.integrations.transformers.dsa_loss import TokenLosses
from longspan.integrations.transformers.inputs import check_dropout, check_slots, has_lora_variant, unsupported_mask
from longspan.ops.indexer_loss.api import indexer_loss
from longspan.ops.select.api import select_topk
from longspan.ops.sparse_mla.api import sparse_mla

# Absorbed queries and outputs take 140 KB a token in GLM-5.2. Past this many tokens they are made for
# half as many at a time, and made again in the backward pass.
BLOCK_TOKENS = 32_768
_OUTSIDE = "a patched attention layer runs only inside a call of its model"


class Index(NamedTuple):
    q: Tensor  # [batch, length, heads, dim]
    k: Tensor  # [ranks, dim]
    weights: Tensor  # [batch, length, heads]


def attend(
    layer: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Layout,
    cache: Any = None, prev_topk_indices: Tensor | None = None, token_losses: TokenLosses | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The layer's output and ids. Its indexer loss goes into `token_losses`, if that is given.

    Every module gets `[batch, length, ...]`, as in stock, since an adapter may tell the rows apart.
    """
    if not isinstance(layout := attention_mask, Layout):
        raise unsupported_mask(layout) if layout is None else ValueError(_OUTSIDE)
    check_dropout(layer.attention_dropout if layer.training else 0)
    batch, length, _ = hidden_states.shape
    cos, sin = (x.expand(batch, length, -1) for x in position_embeddings)
    query_latent = layer.q_a_layernorm(layer.q_a_proj(hidden_states))

    ids, index_keys, scorer = prev_topk_indices, None, []
    if layer.indexer is not None:
        with torch.set_grad_enabled(torch.is_grad_enabled() and token_losses is not None):
            index = _index(layer, hidden_states.detach(), query_latent.detach(), cos, sin, layout, cache)
        ids = select_topk(
            index.q.flatten(0, 1), index.k, index.weights.flatten(0, 1), layout.starts, layout.ends,
            layer.indexer.index_topk, scale=layer.indexer.softmax_scale, query_chunk_size=layer.query_chunk_size,
        )  # fmt: skip
        if token_losses is not None:
            index_keys, scorer = index.k, [index.q, index.weights]
        del index
    if ids is None:
        raise ValueError(f"layer {layer.layer_idx} shares its ids, but no layer before it has an indexer")

    key_up, value_up = _up_projections(layer, hidden_states)
    mesh = plans.head_mesh(layer.kv_b_proj) if key_up.shape[2] != layer.num_heads else None
    latents = _latents(layer, hidden_states, cos, sin, cache, kwargs)
    if cache is not None:
        mark_cache(cache, layout.documents, length)
    if mesh is not None:  # stock sums this gradient at kv_b_proj's input, where the latents never go here
        latents[0] = plans.with_summed_gradient(latents[0], mesh)
    kv, keys = _gather(latents, layout.slot_of_rank, ids, only_chosen=index_keys is None)
    project, queries = layer.q_b_proj, query_latent
    if _has_hooks(project):  # they count on whole rows, and are gone when the backward pass makes a block again
        project, queries = None, layer.q_b_proj(query_latent)
    kv = kv.to(key_up.dtype)
    block = functools.partial(_absorbed_attention, layer, project, key_up, value_up, kv, index_keys, mesh)
    out, *losses = _in_blocks(block, queries, cos, sin, keys.unflatten(0, (batch, length)), *scorer)
    if token_losses is not None:
        (token_losses.value,) = losses
    return layer.o_proj(out), ids


def _absorbed_attention(
    layer: Any, project: Any, key_up: Tensor, value_up: Tensor, kv: Tensor, index_keys: Tensor | None, mesh: Any,
    queries: Tensor, cos: Tensor, sin: Tensor, ids: Tensor, *scorer: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Some queries' output. With the indexer's keys, and its queries and weights as `scorer`, also their loss."""
    queries = (queries if project is None else project(queries)).unflatten(2, (-1, layer.qk_head_dim))
    plain, turning = queries.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], -1)
    q = torch.cat(
        [torch.einsum("bthd,brhd->bthr", plain, key_up), _turn(layer.rope, turning, cos, sin).to(kv.dtype)], -1
    )
    q, ids, tokens = q.flatten(0, 1), ids.flatten(0, 1), q.shape[:2]
    mixed, lse = sparse_mla(q, kv, ids, scale=layer.scaling, value_dim=layer.kv_lora_rank, return_lse=True)
    out = torch.einsum("bthr,brhd->bthd", mixed.unflatten(0, tokens), value_up).flatten(2)
    if index_keys is None:
        return (out,)
    return out, indexer_loss(
        scorer[0].flatten(0, 1), index_keys, scorer[1].flatten(0, 1), q, kv,
        scale=layer.scaling, indices=ids, index_scale=layer.indexer.softmax_scale, lse=lse,
        head_group=None if mesh is None else mesh.get_group(),
    ).view(tokens)  # fmt: skip


def _turn(rope: Callable[..., tuple[Tensor, Tensor]], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """transformers' RoPE takes queries and keys together; this gives it one `[batch, length, heads, dim]`."""
    return rope(x, x[:, :, :0].detach(), cos, sin, unsqueeze_dim=2)[0]


def _up_projections(layer: Any, like: Tensor) -> tuple[Tensor, ...]:
    """`kv_b_proj` as key and value matrices `[1 or batch, rank, heads, dim]`, in the dtype that the layer computes in.

    It is applied to the identity, and not read, since it may be quantised, offloaded or carry an adapter.
    """
    projection, widths = layer.kv_b_proj, [layer.qk_nope_head_dim, layer.v_head_dim]
    _check_linear(projection)
    identity = torch.eye(layer.kv_lora_rank, dtype=like.dtype, device=like.device)
    matrices = projection(identity.repeat(like.shape[0] if _has_hooks(projection) else 1, 1, 1))
    return matrices.unflatten(2, (-1, sum(widths))).split(widths, -1)


def _has_hooks(projection: Any) -> bool:
    """For the time of one call, PEFT tells a module in a hook which rows and tokens each adapter has."""
    return any(forward_pre_hooks(module) for module in projection.modules())


def _check_linear(projection: Any) -> None:
    faults = [f"a bias, got kv_b_proj.{name}" for name, _ in projection.named_parameters() if name.endswith("bias")]
    if any(getattr(module, "activation_scheme", None) == "static" for module in projection.modules()):
        faults.append("a static fp8 scale for its inputs")
    if has_lora_variant(projection, "ALora", "Arrow"):
        faults.append("an adapter that differs from token to token, such as aLoRA or Arrow")
    if faults:
        raise ValueError(f"kv_b_proj is absorbed as a matrix and cannot have {faults[0]}")


def _index(
    layer: Any, hidden: Tensor, query_latent: Tensor, cos: Tensor, sin: Tensor, layout: Layout, cache: Any
) -> Index:
    indexer = layer.indexer

    def turned(x: Tensor) -> Tensor:
        turning, plain = x.split([layer.qk_rope_head_dim, indexer.head_dim - layer.qk_rope_head_dim], -1)
        return torch.cat([_turn(layer.index_rope, turning, cos, sin).to(x.dtype), plain], -1)

    q = turned(indexer.wq_b(query_latent).unflatten(2, (indexer.n_heads, -1)))
    k = layer.squeeze_padding(turned(indexer.k_norm(indexer.wk(hidden))[:, :, None])[:, :, 0], layout.counts)
    if cache is not None:
        k = cache.update_compressed_states(k, layer.layer_idx, layout.counts, hidden.shape[1])
    check_slots(k.shape[1], layout.counts.shape[1] - 1)
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float() * indexer.n_heads**-0.5
    return Index(q, k.flatten(0, 1).to(q.dtype), weights)


def _latents(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The two parts of every slot's key, `[batch * slots, dim]` each. The cache keeps transformers' format."""
    latent, turning = layer.kv_a_proj_with_mqa(hidden).split([layer.kv_lora_rank, layer.qk_rope_head_dim], -1)
    parts = layer.kv_a_layernorm(latent)[:, None], _turn(layer.rope, turning[:, :, None], cos, sin).transpose(1, 2)
    if cache is not None:
        parts = cache.update(*parts, layer.layer_idx, kwargs=kwargs)
    return [x.flatten(0, 2) for x in parts]


def _gather(latents: list[Tensor], slot_of_rank: Tensor, ids: Tensor, only_chosen: bool) -> tuple[Tensor, Tensor]:
    """`kv` and the ids into it. Where `only_chosen` allows, a decoding step copies no more than its own keys."""
    slots = slot_of_rank
    if only_chosen and ids.numel() < slots.shape[0]:
        slots = slots[ids.flatten()]
        ids = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids).where(ids >= 0, -1)
    return torch.cat([x.index_select(0, slots) for x in latents], -1)[:, None], ids


def _in_blocks(function: Callable[..., tuple[Tensor, ...]], *by_token: Tensor) -> tuple[Tensor, ...]:
    batch, length = by_token[0].shape[:2]
    if batch * length <= BLOCK_TOKENS:
        return function(*by_token)
    blocks = zip(*(x.split(max(BLOCK_TOKENS // 2 // batch, 1), 1) for x in by_token), strict=True)
    results = [checkpoint(function, *block, use_reentrant=False) for block in blocks]
    return tuple(torch.cat(parts, 1) for parts in zip(*results, strict=True))
