"""The one attention layer of every family with DeepSeek Sparse Attention (DSA).

A small indexer chooses each query's keys, and attention reads only those. All heads share one compressed key for
each token, the latent. Stock code expands it into a key and a value for each head with `kv_b_proj`. Here that
matrix is absorbed: its key half is multiplied into the queries, and its value half into the attention's output.

Modules get `[batch, length, ...]`, as they do in stock code, since an adapter may treat each row differently.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longspan.core.torch_private import forward_pre_hooks
from longspan.integrations.transformers import plans
from longspan.integrations.transformers.documents import mark_cache
from longspan.integrations.transformers.dsa_layout import SparseLayout
from longspan.integrations.transformers.dsa_loss import TokenLosses
from longspan.integrations.transformers.inputs import check_dropout, check_slots, has_lora_variant, unsupported_mask
from longspan.ops.indexer_loss.api import indexer_loss
from longspan.ops.select.api import select_topk
from longspan.ops.sparse_mla.api import sparse_mla

# Absorbed queries and outputs take 140 KB a token in GLM-5.2. A batch of more tokens than this goes in blocks of
# half as many, which the backward pass computes again.
BLOCK_TOKENS = 32_768
_OUTSIDE = "a patched attention layer runs only inside a call of its model"

Rope = Callable[..., tuple[Tensor, Tensor]]  # transformers' `(q, k, cos, sin, unsqueeze_dim=) -> (q, k)`
Angles = tuple[Tensor, Tensor]  # RoPE's cosines and sines, `[batch, length, dim]` each


class Queries(NamedTuple):
    """The queries before their last projection, which is left until it is needed because its result is large."""

    latent: Tensor  # [batch, length, dim]: what the indexer makes its own queries from
    inputs: Tensor  # [batch, length, dim]
    projection: Callable[[Tensor], Tensor]  # from some tokens' `inputs` to `[batch, tokens, heads * qk_head_dim]`


class Index(NamedTuple):
    """The indexer's view of a call's tokens."""

    q: Tensor  # [batch, length, index heads, dim]
    k: Tensor  # [batch, length, dim]; after `pool_index_keys`, `[entries, dim]` for all rows, the cache included
    weights: Tensor  # [batch, length, index heads]


class _Shared(NamedTuple):
    """What every block of queries reads."""

    projection: Callable[[Tensor], Tensor] | None  # None if the queries are projected already
    key_up: Tensor
    value_up: Tensor
    kv: Tensor
    sink: Tensor | None
    index_keys: Tensor | None  # None if no indexer loss is wanted
    head_mesh: Any  # None without tensor parallelism


class SparseAttention(nn.Module):
    """Replaces the forward pass of a stock attention class: `class Attention(SparseAttention, stock.Attention)`.

    The defaults are DeepSeek-V3.2's. A family sets the functions below and overrides the steps in which it differs:

    | What differs | Override |
    | --- | --- |
    | The queries | `make_queries` |
    | The indexer's projections or RoPE | `make_index`, `rotate_index` |
    | Several tokens share an index key | `pool_index_keys`, `choose_keys` |
    | The attention's keys | `make_latents` |
    | Sinks in the softmax | `sink_logits` |
    | A gate on the output | `gate_output` |
    | Heads divided among processes | `head_mesh` |

    Tokens divided among processes need no override: the layout says so, and `SparseLayout.whole_rows` gathers keys.
    """

    rope: Rope  # for the attention's queries and keys
    index_rope: Rope  # for the indexer's
    squeeze_padding: Callable[[Tensor, Tensor], Tensor]  # the family's `prepare_indexer_keys`
    returns_ids = False  # whether the decoder layer expects the chosen keys as a third result, for the next layer
    query_chunk_size: int | None  # `patch`'s option

    if TYPE_CHECKING:  # submodules and sizes come from the stock class

        def __getattr__(self, name: str) -> Any: ...

    def make_queries(self, hidden: Tensor) -> Queries:
        latent = self.q_a_layernorm(self.q_a_proj(hidden))
        return Queries(latent, latent, self.q_b_proj)

    def make_index(self, hidden: Tensor, query_latent: Tensor, angles: Angles) -> Index:
        indexer = self.indexer
        q = self.rotate_index(indexer.wq_b(query_latent).unflatten(2, (indexer.n_heads, -1)), angles)
        k = self.rotate_index(indexer.k_norm(indexer.wk(hidden))[:, :, None], angles).squeeze(2)
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float() * indexer.n_heads**-0.5
        return Index(q, k, weights)

    def rotate_index(self, x: Tensor, angles: Angles) -> Tensor:
        """RoPE on the leading features of the indexer's queries or keys, `[batch, length, heads, dim]`."""
        rotary, plain = x.split([self.qk_rope_head_dim, x.shape[-1] - self.qk_rope_head_dim], -1)
        return torch.cat([apply_rope(self.index_rope, rotary, angles).to(x.dtype), plain], -1)

    def pool_index_keys(self, k: Tensor, layout: SparseLayout, cache: Any) -> Tensor:
        """From the call's index keys to all that the indexer chooses among, `[batch, entries, dim]`.

        By default nothing is pooled: each real token is one entry, after those in the cache.
        """
        length, k = k.shape[1], self.squeeze_padding(k, layout.counts)
        if cache is not None:
            k = cache.update_compressed_states(k, self.layer_idx, layout.counts, length)
        check_slots(k.shape[1], layout.counts.shape[1] - 1)
        return k

    def choose_keys(self, index: Index, layout: SparseLayout) -> Tensor:
        """Each query's key ids, `[batch * length, 1, count]`. A family that pools expands its entries to tokens."""
        return select_topk(
            index.q.flatten(0, 1), index.k, index.weights.flatten(0, 1), layout.starts, layout.ends,
            self.indexer.index_topk, scale=self.indexer.softmax_scale, query_chunk_size=self.query_chunk_size,
        )  # fmt: skip

    def make_latents(self, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        """The two parts of each token's key, `[batch, length, dim]`: the one that is also its value, and RoPE's."""
        latent, rotary = self.kv_a_proj_with_mqa(hidden).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        return self.kv_a_layernorm(latent), apply_rope(self.rope, rotary[:, :, None], angles).squeeze(2)

    def sink_logits(self) -> Tensor | None:
        """A logit for each of this process's heads, which joins the softmax and has no value."""
        return None

    def gate_output(self, out: Tensor, hidden: Tensor, queries: Queries) -> Tensor:
        """Changes the attention's output, `[batch, length, heads * v_head_dim]`, before `o_proj`."""
        return out

    def head_mesh(self, own_heads: int) -> Any:
        """The `DeviceMesh` among whose processes the heads are divided, or None if this one has them all."""
        return None if own_heads == self.num_heads else plans.tensor_parallel_mesh(self.kv_b_proj)

    def forward(
        self, hidden_states: Tensor, position_embeddings: Angles, attention_mask: SparseLayout, cache: Any = None,
        prev_topk_indices: Tensor | None = None, token_losses: TokenLosses | None = None, **kwargs: Any,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        """Returns what the stock layer does. If `token_losses` is given, the indexer loss is left in it."""
        if not isinstance(layout := attention_mask, SparseLayout):
            raise unsupported_mask(layout) if layout is None else ValueError(_OUTSIDE)
        check_dropout(self.attention_dropout if self.training else 0)
        batch, length, _ = hidden_states.shape
        cos, sin = (x.expand(batch, length, -1) for x in position_embeddings)
        queries = self.make_queries(hidden_states)

        ids, index_keys, index_by_token = prev_topk_indices, None, []
        if self.indexer is not None:
            # The indexer learns from its own loss only, and that loss trains nothing else.
            with torch.set_grad_enabled(torch.is_grad_enabled() and token_losses is not None):
                index = self.make_index(hidden_states.detach(), queries.latent.detach(), (cos, sin))
                index = index._replace(k=self.pool_index_keys(layout.whole_rows(index.k), layout, cache))
                index = index._replace(k=index.k.flatten(0, 1).to(index.q.dtype))
            ids = self.choose_keys(index, layout)
            if token_losses is not None:
                if index.k.shape[0] != layout.slot_of_id.shape[0]:
                    raise ValueError("the indexer loss needs an index key for each token, and this model pools them")
                index_keys, index_by_token = index.k, [index.q, index.weights]
            del index  # its queries are large
        if ids is None:
            raise ValueError(f"layer {self.layer_idx} shares its ids, but no layer before it has an indexer")

        key_up, value_up = _up_projections(self, hidden_states)
        mesh = self.head_mesh(key_up.shape[2])
        latents = _all_latents(self, hidden_states, (cos, sin), layout, cache, kwargs)
        if mesh is not None:  # stock sums this gradient at the input of kv_b_proj, which the latents skip here
            latents[0] = plans.with_summed_gradient(latents[0], mesh)
        kv, kv_ids = _keys_by_id(latents, layout.slot_of_id, ids, only_chosen=index_keys is None)
        kv = kv.to(key_up.dtype)

        shared, inputs = _Shared(None, key_up, value_up, kv, self.sink_logits(), index_keys, mesh), queries.inputs
        if _has_call_hooks(queries.projection):  # they expect whole rows, and are gone when a block is recomputed
            inputs = queries.projection(inputs)
        else:
            shared = shared._replace(projection=queries.projection)
        block = functools.partial(_attend_block, self, shared)
        out, *losses = _in_blocks(block, inputs, cos, sin, kv_ids.unflatten(0, (batch, length)), *index_by_token)
        if token_losses is not None:
            (token_losses.value,) = losses
        out = self.o_proj(self.gate_output(out, hidden_states, queries))
        return (out, None, ids) if self.returns_ids else (out, None)


def apply_rope(rope: Rope, x: Tensor, angles: Angles) -> Tensor:
    """RoPE on `x [batch, length, heads, dim]`. transformers' function also wants keys, so it gets empty ones."""
    return rope(x, x[:, :, :0].detach(), *angles, unsqueeze_dim=2)[0]


def _attend_block(
    layer: SparseAttention, shared: _Shared, queries: Tensor, cos: Tensor, sin: Tensor, ids: Tensor, *index: Tensor
) -> tuple[Tensor, ...]:
    """The output of some tokens. If `index` holds their index queries and weights, also their indexer loss."""
    if shared.projection is not None:
        queries = shared.projection(queries)
    plain, rotary = queries.unflatten(2, (-1, layer.qk_head_dim)).split(
        [layer.qk_nope_head_dim, layer.qk_rope_head_dim], -1
    )
    kv, sink = shared.kv, shared.sink
    q = torch.cat(
        [
            torch.einsum("bthd,brhd->bthr", plain, shared.key_up),
            apply_rope(layer.rope, rotary, (cos, sin)).to(kv.dtype),
        ],
        -1,
    )
    q, ids, tokens = q.flatten(0, 1), ids.flatten(0, 1), q.shape[:2]
    mixed, lse = sparse_mla(q, kv, ids, scale=layer.scaling, value_dim=layer.kv_lora_rank, sink=sink, return_lse=True)
    out = torch.einsum("bthr,brhd->bthd", mixed.unflatten(0, tokens), shared.value_up).flatten(2)
    if shared.index_keys is None:
        return (out,)
    index_q, weights = index
    return out, indexer_loss(
        index_q.flatten(0, 1), shared.index_keys, weights.flatten(0, 1), q, kv,
        scale=layer.scaling, indices=ids, index_scale=layer.indexer.softmax_scale, lse=lse, sink=sink,
        head_group=None if shared.head_mesh is None else shared.head_mesh.get_group(),
    ).view(tokens)  # fmt: skip


def _in_blocks(function: Callable[..., tuple[Tensor, ...]], *by_token: Tensor) -> tuple[Tensor, ...]:
    """`function(*by_token)`, where every argument and result is `[batch, length, ...]`. See `BLOCK_TOKENS`."""
    batch, length = by_token[0].shape[:2]
    if batch * length <= BLOCK_TOKENS:
        return function(*by_token)
    blocks = zip(*(x.split(max(BLOCK_TOKENS // 2 // batch, 1), 1) for x in by_token), strict=True)
    results = [checkpoint(function, *block, use_reentrant=False) for block in blocks]
    return tuple(torch.cat(parts, 1) for parts in zip(*results, strict=True))


def _up_projections(layer: SparseAttention, like: Tensor) -> tuple[Tensor, ...]:
    """`kv_b_proj` as key and value matrices, `[1 or batch, kv_lora_rank, heads, dim]`, in the dtype of its output.

    Its weight may be quantised, offloaded or changed by an adapter, so the module is called on an identity matrix.
    """
    projection, widths = layer.kv_b_proj, [layer.qk_nope_head_dim, layer.v_head_dim]
    _check_absorbable(projection)
    identity = torch.eye(layer.kv_lora_rank, dtype=like.dtype, device=like.device)
    matrices = projection(identity.repeat(like.shape[0] if _has_call_hooks(projection) else 1, 1, 1))
    return matrices.unflatten(2, (-1, sum(widths))).split(widths, -1)


def _has_call_hooks(projection: object) -> bool:
    """PEFT adds such hooks for the time of one call, to tell a module which rows and tokens each adapter has."""
    return isinstance(projection, nn.Module) and any(forward_pre_hooks(module) for module in projection.modules())


def _check_absorbable(projection: nn.Module) -> None:
    faults = [f"a bias, got kv_b_proj.{name}" for name, _ in projection.named_parameters() if name.endswith("bias")]
    if any(getattr(module, "activation_scheme", None) == "static" for module in projection.modules()):
        faults.append("a static fp8 scale for its inputs")
    if has_lora_variant(projection, "ALora", "Arrow"):
        faults.append("an adapter that differs from token to token, such as aLoRA or Arrow")
    if faults:
        raise ValueError(f"kv_b_proj is absorbed as a matrix and cannot have {faults[0]}")


def _all_latents(
    layer: SparseAttention, hidden: Tensor, angles: Angles, layout: SparseLayout, cache: Any, kwargs: dict[str, Any]
) -> list[Tensor]:
    """The two parts of every key, cached or new, `[batch * slots, dim]` each. The cache keeps transformers' format."""
    parts = [layout.whole_rows(x)[:, None] for x in layer.make_latents(hidden, angles)]
    if cache is not None:
        length, parts = parts[0].shape[2], cache.update(*parts, layer.layer_idx, kwargs=kwargs)
        mark_cache(cache, layout.documents, length)
    return [x.flatten(0, 2) for x in parts]


def _keys_by_id(latents: list[Tensor], slot_of_id: Tensor, ids: Tensor, only_chosen: bool) -> tuple[Tensor, Tensor]:
    """`sparse_mla`'s `kv` and the ids into it.

    With `only_chosen`, a call that chooses fewer keys than there are, as in decoding, copies and renumbers just those.
    """
    slots = slot_of_id
    if only_chosen and ids.numel() < slots.shape[0]:
        slots = slots[ids.flatten()]
        ids = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids).where(ids >= 0, -1)
    return torch.cat([x.index_select(0, slots) for x in latents], -1)[:, None], ids
