"""A backend for Megatron-Core's fused DSA hooks.

Tensors are sequence-first, `[S, B, ...]`; ids are `[B, S, K]`; `starts` and `ends` are `[S]`, shared by the batch.
A hook declines by returning None, and Megatron then runs its own PyTorch. That holds queries x keys, so no hook
declines for want of a kernel: the operators' chunked reference runs instead.

The arguments from `use_local_indexer_varlen` to `cp_size`, the mask type and `packed_seq_params` tell other
backends how the ranges came about. The ranges themselves are all that these operators need.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from longspan.core.checks import FLOATS, INDICES, check_int, check_tensor
from longspan.ops.indexer_loss.api import indexer_loss
from longspan.ops.select.api import select_topk
from longspan.ops.sparse_mla.api import sparse_mla

__all__ = [
    "install",
    "run_fused_absorbed_sparse_attention",
    "run_fused_dsa_attention",
    "run_fused_qk_topk",
    "run_fused_qk_topk_with_loss",
]


def install() -> None:
    """Let a Megatron config say `dsa_kernel_backend="longspan"`. Configs that name another backend are unaffected."""
    hooks = import_module("megatron.core.transformer.experimental_attention_variant.dsa_kernels")
    utils: Any = import_module("megatron.core.utils")
    hooks._BACKEND_MODULE_NAME_BY_BACKEND["longspan"] = __name__
    if "longspan" not in utils._VALID_DSA_KERNEL_BACKENDS:
        utils._VALID_DSA_KERNEL_BACKENDS += ("longspan",)


def run_fused_qk_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    index_topk: int,
    starts: Tensor,
    ends: Tensor,
    block_size: int | None,
    use_relu: bool = True,
    use_local_indexer_varlen: bool = False,
    single_packed_thd_sequence: bool = False,
    local_packed_cp_rank: int = 0,
    local_packed_cp_query_start: int = 0,
    local_packed_cp_query_len: int | None = None,
    packed_seq_params: Any = None,
    cp_size: int = 1,
) -> tuple[Tensor, None]:
    """int32 ids `[B, S, min(index_topk, Sk)]`, ascending, then -1; and no lengths, since the padding tells them.

    `q` is `[S, B, H, D]`, `k` is `[Sk, B, D]`, and `weights [S, B, H]` already hold the softmax scale.
    At most `block_size` rows are scored at once.
    """
    check_int("index_topk", index_topk, 1)
    width = min(index_topk, k.shape[0])
    ids = [
        select_topk(*operands, starts, ends, max(width, 1), scale=1.0, query_chunk_size=block_size)[:, 0, :width]
        for operands in _indexer_operands(q, k, weights, use_relu)
    ]
    return torch.stack(ids), None


def run_fused_qk_topk_with_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    index_topk: int,
    starts: Tensor,
    ends: Tensor,
    block_size: int,
    query: Tensor,
    key: Tensor,
    softmax_scale: float,
    loss_coeff: float,
    pg_collection: Any,
    query_valid_rows: Tensor | None = None,
    calculate_per_token_loss: bool = False,
    use_relu: bool = True,
    config: Any = None,
    use_local_indexer_varlen: bool = False,
    single_packed_thd_sequence: bool = False,
    local_packed_cp_rank: int = 0,
    local_packed_cp_query_start: int = 0,
    local_packed_cp_query_len: int | None = None,
    packed_seq_params: Any = None,
    cp_size: int = 1,
) -> tuple[Tensor, None, Tensor] | None:
    """`run_fused_qk_topk`'s results and the sparse indexer loss. Declines a `key` that has more than one head."""
    check_tensor("key", key, ("keys", "batch", "heads", "dim"), FLOATS)
    if key.shape[2] != 1:
        return None
    ids, _ = run_fused_qk_topk(q, k, weights, index_topk, starts, ends, block_size, use_relu)
    rows = _row_losses(q, k, weights, use_relu, query, key, softmax_scale, pg_collection, ids=ids)
    return ids, None, loss_coeff * _reduced(rows, query_valid_rows, calculate_per_token_loss)


def run_fused_absorbed_sparse_attention(
    query: Tensor,
    key: Tensor,
    topk_indices: Tensor,
    softmax_scale: float,
    v_channels: int,
    topk_length: Tensor | None = None,
) -> Tensor:
    """`[S, B, H, v_channels]` from `query [S, B, H, D]` and `key [Sk, B, 1, D]`.

    `topk_length [B, S]` counts the leading ids in use; without it, all but the padding are.
    """
    _check_absorbed(query, key)
    tokens, batch, heads, _ = query.shape
    check_tensor("topk_indices", topk_indices, (batch, tokens, "topk"), INDICES, query.device)
    if topk_length is not None:
        check_tensor("topk_length", topk_length, (batch, tokens), INDICES, query.device)
        slot = torch.arange(topk_indices.shape[2], device=query.device)
        topk_indices = topk_indices.where(slot < topk_length[..., None], -1)
    # Each sample is one group of heads, with its own keys and ids.
    out = sparse_mla(
        query.flatten(1, 2), key.squeeze(2), topk_indices.transpose(0, 1), scale=softmax_scale, value_dim=v_channels
    )
    return out.unflatten(1, (batch, heads))


def run_fused_dsa_attention(
    *,
    config: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    up_v_weight: Tensor | None,
    q_indexer: Tensor,
    k_indexer: Tensor,
    indexer_weights: Tensor,
    indexer_topk: int,
    softmax_scale: float,
    loss_coeff: float,
    sparse_loss: bool,
    calculate_per_token_loss: bool,
    absorbed_mla: bool,
    cp_size: int,
    attn_mask_type: Any,
    packed_seq_params: Any,
    varlen_starts: Tensor | None,
    varlen_ends: Tensor | None,
    key_positions: Tensor | None,
    query_valid_rows: Tensor | None,
    varlen_is_plain_causal: bool = False,
    use_relu: bool,
    use_local_indexer_varlen: bool = False,
    single_packed_thd_sequence: bool = False,
    local_packed_cp_rank: int = 0,
    local_packed_cp_query_start: int = 0,
    local_packed_cp_query_len: int | None = None,
    pg_collection: Any = None,
) -> tuple[Tensor, Tensor] | None:
    """The layer's output `[S, B, H * Dv]` and the dense indexer loss, which Megatron offers to no other hook.

    Declines the rest: the other hooks serve a sparse loss or none, and Megatron serves a mask that is not ranges.
    """
    if sparse_loss or loss_coeff == 0 or not absorbed_mla or up_v_weight is None:
        return None
    if varlen_starts is None or varlen_ends is None or key_positions is not None:
        return None
    indexer = (q_indexer, k_indexer, indexer_weights)
    ids, _ = run_fused_qk_topk(*indexer, indexer_topk, varlen_starts, varlen_ends, None, use_relu)
    latent = run_fused_absorbed_sparse_attention(query, key, ids, softmax_scale, up_v_weight.shape[2])
    out = torch.einsum("tbhl,hvl->tbhv", latent, up_v_weight).flatten(2).contiguous()
    rows = _row_losses(
        *indexer, use_relu, query, key, softmax_scale, pg_collection, starts=varlen_starts, ends=varlen_ends
    )
    return out, loss_coeff * _reduced(rows, query_valid_rows, calculate_per_token_loss)


def _check_absorbed(query: Tensor, key: Tensor) -> None:
    check_tensor("query", query, ("tokens", "batch", "heads", "dim"), FLOATS)
    check_tensor("key", key, ("keys", query.shape[1], 1, query.shape[3]), (query.dtype,), query.device)


def _indexer_operands(q: Tensor, k: Tensor, weights: Tensor, use_relu: bool) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The selector's `(q, k, weights)` for each sample."""
    check_tensor("q", q, ("tokens", "batch", "heads", "dim"), FLOATS)
    check_tensor("k", k, ("keys", q.shape[1], q.shape[3]), FLOATS)
    check_tensor("weights", weights, q.shape[:3], FLOATS)
    if not use_relu:  # x = relu(x) - relu(-x), so each head gets a negated twin
        q, weights = torch.cat([q, -q], 2), torch.cat([weights, -weights], 2)
    return list(zip(q.unbind(1), k.unbind(1), weights.unbind(1), strict=True))


def _row_losses(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    use_relu: bool,
    query: Tensor,
    key: Tensor,
    softmax_scale: float,
    pg_collection: Any,
    *,
    ids: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    """`[B, S]`. The target sums the attention heads of every tensor-parallel rank."""
    _check_absorbed(query, key)
    check_tensor("query", query, (*q.shape[:2], "heads", "dim"), FLOATS)
    group = pg_collection.tp if pg_collection.tp.size() > 1 else None
    rows = [
        indexer_loss(
            *operands,
            query[:, sample],
            key[:, sample],
            scale=softmax_scale,
            indices=None if ids is None else ids[sample, :, None],
            starts=starts,
            ends=ends,
            index_scale=1.0,
            head_group=group,
        )
        for sample, operands in enumerate(_indexer_operands(q, k, weights, use_relu))
    ]
    return torch.stack(rows)


def _reduced(rows: Tensor, valid: Tensor | None, per_token: bool) -> Tensor:
    """The valid rows' mean; or, `per_token`, their sum, which Megatron divides by the step's token count."""
    valid = torch.ones_like(rows, dtype=torch.bool) if valid is None else valid.expand_as(rows)
    total = rows.where(valid, 0).sum()
    return total if per_token else total / valid.sum().clamp(min=1)
