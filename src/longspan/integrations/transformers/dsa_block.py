"""The attention and the indexer loss of one block of a DSA layer's queries.

All heads share one compressed key for each token, the latent. Stock code expands it into a key and a value for each
head with `kv_b_proj`, and so do plain documents here. For the others that matrix is absorbed: its key half is
multiplied into the queries, and its value half into the attention's output.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from longspan.integrations.transformers.context import Share
from longspan.integrations.transformers.dsa_heads import map_heads
from longspan.integrations.transformers.dsa_plain import Plain
from longspan.ops.attention.api import attention, attention_on_runs
from longspan.ops.indexer_loss.api import indexer_loss
from longspan.ops.sparse_mla.api import sparse_mla


class Shared(NamedTuple):
    """What every block reads."""

    projection: Callable[[Tensor], Tensor] | None  # None if the queries are projected already
    key_up: Tensor  # [1 or batch, heads, dim, kv_lora_rank]
    value_up: Tensor
    kv: Tensor  # [ids, 1, dim]
    sink: Tensor | None
    scale: float
    head_mesh: Any  # None without tensor parallelism
    share: Share | None
    invariant: bool
    index_keys: Tensor | None = None  # if the indexer loss is wanted
    index_scale: float | None = None
    scored: Callable[..., dict[str, Any]] = dict  # `SparseAttention.scored_keys`, for its layout


class Tokens(NamedTuple):
    """What each query brings, `[batch, length, ...]`."""

    queries: Tensor
    cos: Tensor  # these two may have one row for the whole batch
    sin: Tensor
    starts: Tensor
    ends: Tensor
    ids: Tensor | None  # None if every document is plain
    index_q: Any = None  # for the indexer loss
    weights: Any = None

    def divided(self, parts: tuple[Tensor, Tensor], leading: bool) -> list["Tokens"]:
        """Each of `Plain.parts`, as one row."""
        batch, sizes = self.queries.shape[0], [part.shape[0] for part in parts]

        def divide(x: Tensor) -> Any:
            row = x.expand(batch, *x.shape[1:]).flatten(0, 1)[None]
            return row.split(sizes, 1) if leading else [row.index_select(1, part) for part in parts]

        pairs: list[Any] = [(None, None) if x is None else divide(x) for x in self]
        return [Tokens(*[pair[side] for pair in pairs]) for side in range(2)]


def _merged(first: Tensor, second: Tensor, first_places: Tensor, second_places: Tensor) -> Tensor:
    """One row from the results of both parts."""
    row = first.new_empty(1, first.shape[1] + second.shape[1], *first.shape[2:])
    return row.index_copy_(1, first_places, first).index_copy_(1, second_places, second)


class _Merged(torch.autograd.Function):
    """Autograd's own backward would copy the whole gradient twice."""

    forward = staticmethod(_merged)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first_places, second_places = ctx.saved_tensors
        return grad.index_select(1, first_places), grad.index_select(1, second_places), None, None


def attend(shared: Shared, plain: Plain | None, *by_token: Any) -> tuple[Tensor, ...]:
    """The output, `[batch, length, heads * dim]`, and each token's indexer loss if that is wanted."""
    tokens = Tokens(*by_token)
    if plain is None:
        return _absorbed(shared, tokens)
    if plain.parts is None:
        return _expanded(shared, plain, tokens)
    short, others = tokens.divided(plain.parts, plain.leading)
    first = _expanded(shared, plain, short)
    if plain.leading:
        out, *losses = _absorbed(shared, others, ahead=first[0])
        rows = [out, *(torch.cat(pair, 1) for pair in zip(first[1:], losses, strict=True))]
    else:
        # Torch 2.11 compiles a function that returns what it wrote in place, and then loses its gradient.
        merge = _merged if torch.compiler.is_compiling() else _Merged.apply
        rows = [merge(*pair, *plain.parts) for pair in zip(first, _absorbed(shared, others), strict=True)]
    return tuple(row.view(*tokens.queries.shape[:2], *row.shape[2:]) for row in rows)


def _queries(shared: Shared, tokens: Tokens) -> Tensor:
    queries = tokens.queries if shared.projection is None else shared.projection(tokens.queries)
    return queries.to(shared.kv.dtype).unflatten(2, (shared.key_up.shape[1], -1))


def _absorbed(shared: Shared, tokens: Tokens, ahead: Tensor | None = None) -> tuple[Tensor, ...]:
    """The output begins with `ahead`, that of earlier tokens."""
    assert tokens.ids is not None
    q = map_heads(_queries(shared, tokens), shared.key_up, (tokens.cos, tokens.sin), invariant=shared.invariant)
    shape, q, ids = q.shape[:2], q.flatten(0, 1), tokens.ids.reshape(-1, 1, tokens.ids.shape[2])
    mixed, lse = sparse_mla(
        q, shared.kv, ids, scale=shared.scale, value_dim=shared.key_up.shape[3], sink=shared.sink, return_lse=True,
        batch_invariant=shared.invariant,
    )  # fmt: skip
    ahead = None if ahead is None else ahead.unflatten(2, (q.shape[1], -1))
    out = map_heads(mixed.unflatten(0, shape), shared.value_up.mT, invariant=shared.invariant, ahead=ahead).flatten(2)
    return (out,) if shared.index_keys is None else (out, _loss(shared, tokens, q, lse, indices=ids))


def _expanded(shared: Shared, plain: Plain, tokens: Tokens) -> tuple[Tensor, ...]:
    queries, angles = _queries(shared, tokens), (tokens.cos, tokens.sin)
    q = map_heads(queries, None, angles, invariant=shared.invariant)
    keys = {"starts": tokens.starts.flatten(), "ends": tokens.ends.flatten()}
    if plain.masked:
        assert tokens.ids is not None
        starts, ids, (k, v) = keys["starts"], tokens.ids.flatten(0, 1), _keys_and_values(shared, plain.keys)
        out, lse = attention_on_runs(
            q.flatten(0, 1), k, v, ids - starts[:, None], keys["ends"] - starts,
            length=1, offsets=(plain.query_offsets, plain.key_offsets), longest=plain.masked, scale=shared.scale,
            sink=shared.sink,
        )  # fmt: skip
        keys = {"indices": ids[:, None]}
    elif shared.share is None:
        k, v = _keys_and_values(shared, plain.keys)
        out, lse = _causal(shared, plain, q.flatten(0, 1), k, v, shared.sink)
    else:  # a token's own key is the last in its range
        k, v = _keys_and_values(shared, (tokens.ends[0] - 1).clamp(min=0))
        whole = functools.partial(_causal_by_slot, shared, plain)
        out, lse = (x[0] for x in shared.share.by_heads(whole, q, k[None], v[None], shared.sink))
    out = out.unflatten(0, q.shape[:2]).flatten(2)
    if shared.index_keys is None:
        return (out,)
    with torch.no_grad():
        absorbed = map_heads(queries, shared.key_up, angles, invariant=shared.invariant).flatten(0, 1)
    return out, _loss(shared, tokens, absorbed, lse, **keys)


def _keys_and_values(shared: Shared, ids: Tensor | None) -> list[Tensor]:
    """`[keys, heads, dim]` each. An identity in the keys' matrix copies RoPE's features to every head."""
    kv, (rows, heads, plain_dim, rank) = shared.kv[:, 0], shared.key_up.shape
    if ids is not None and rows == 1:
        kv, ids = kv.index_select(0, ids), None
    width = kv.shape[1] - rank
    identity = pad(torch.eye(width, dtype=kv.dtype, device=kv.device), (rank, 0, plain_dim, 0))
    key_up, kv = pad(shared.key_up, (0, width, 0, width)) + identity, kv.view(rows, len(kv) // rows, kv.shape[1])
    both = kv @ key_up.flatten(1, 2).mT, kv[..., :rank] @ shared.value_up.flatten(1, 2).mT
    return [
        (x if ids is None else x.index_select(0, ids)).unflatten(1, (heads, -1))
        for x in (y.flatten(0, 1) for y in both)
    ]


def _causal(shared: Shared, plain: Plain, q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None) -> tuple[Tensor, ...]:
    results = attention(
        q if plain.real is None else q.index_select(0, plain.real), k, v, cu_seqlens_q=plain.query_offsets,
        cu_seqlens_k=plain.key_offsets, scale=shared.scale, causal=True, sink=sink, return_lse=True,
        batch_invariant=shared.invariant,
    )  # fmt: skip
    if plain.real is None:
        return tuple(results)
    return tuple(x.new_zeros(len(q), *x.shape[1:]).index_copy_(0, plain.real, x) for x in results)


def _causal_by_slot(shared: Shared, plain: Plain, q: Tensor, k: Tensor, v: Tensor, sink: Any) -> tuple[Tensor, ...]:
    """`_causal` on whole rows that have a key in every slot, padding included."""
    batch, length = q.shape[:2]
    k, v = (x.flatten(0, 1) if plain.real is None else x.flatten(0, 1).index_select(0, plain.real) for x in (k, v))
    return tuple(x.unflatten(0, (batch, length)) for x in _causal(shared, plain, q.flatten(0, 1), k, v, sink))


def _loss(shared: Shared, tokens: Tokens, q: Tensor, lse: Tensor, **keys: Any) -> Tensor:
    assert shared.index_keys is not None
    return indexer_loss(
        tokens.index_q.flatten(0, 1), shared.index_keys, tokens.weights.flatten(0, 1), q, shared.kv,
        scale=shared.scale, index_scale=shared.index_scale, lse=lse, sink=shared.sink,
        head_group=None if shared.head_mesh is None else shared.head_mesh.get_group(), **shared.scored(**keys),
    ).view(tokens.queries.shape[:2])  # fmt: skip
