"""FlashMLA's sparse prefill and sparse decoding, with the signatures, layouts and results of its commit 9241ae3.

A program moves over by importing them from here. Nothing is differentiable. Dense decoding raises.
"""

import dataclasses

import torch
from torch import Tensor

from longspan import paged
from longspan.core import pages
from longspan.core.checks import FLOATS, INDICES, check_int, check_not_empty, check_tensor, checked_float
from longspan.integrations.flash_mla_gather import TOKEN_BYTES, Source, attend_to_gathered, max_logits
from longspan.ops.sparse_mla.api import sparse_mla

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


@dataclasses.dataclass
class FlashMLASchedMeta:
    """Where FlashMLA keeps its schedule. longspan needs none, so this stays empty and serves any call."""

    have_initialized: bool = False
    config: None = None
    tile_scheduler_metadata: None = None
    num_splits: None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """`flash_mla_with_kvcache`'s `tile_scheduler_metadata` and `num_splits`. As in FlashMLA, no argument is read."""
    return FlashMLASchedMeta(), None


@torch.no_grad()
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill. `max_logits` takes a second pass over the keys, which `longspan.sparse_mla` does without.

    Args:
        q: `[S, H, D]`.
        kv: `[Sk, G, D]`, the keys. The values are `kv[..., :d_v]`.
        indices: `[S, G, K]`. An id outside `0..Sk-1` is padding.
        sm_scale: multiplies `q.k`.
        d_v: the leading features of a key that are also its value.
        attn_sink: `[H]`, a logit that carries no value. It changes only `out`.
        topk_length: `[S]`, how many of a query's leading ids count.

    Returns:
        `out [S, H, d_v]`, `max_logits [S, H]` and `lse [S, H]`. The last two are float32, in natural-log units.
        A row with no key has 0, -inf and +inf.
    """
    _check_queries(q, ("tokens",), "d_v", d_v, attn_sink)
    scale = checked_float("sm_scale", sm_scale)
    check_tensor("indices", indices, (q.shape[0], "groups", "ids"), INDICES, q.device)
    indices = _leading_ids(indices, "topk_length", topk_length)
    out, lse = sparse_mla(q, kv, indices, scale=scale, value_dim=d_v, return_lse=True)
    out, lse = _finished(out, lse, attn_sink)
    return out, max_logits(q, kv, indices, scale), lse


@torch.no_grad()
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sparse decoding on a quantised, paged cache.

    Args:
        q: `[B, Lq, H, D]`, where `D` is 576 or 512.
        k_cache: `[pages, P, 1, 656]` bytes for a `D` of 576, or `[pages, P, 1, 584]` for 512.
        block_table: not read, as in FlashMLA, since `indices` already name slots.
        cache_seqlens: likewise.
        head_dim_v: the leading features of a key that are also its value.
        tile_scheduler_metadata: from `get_mla_metadata`.
        num_splits: must be `None`.
        softmax_scale: multiplies `q.k`; defaults to `D ** -0.5`.
        causal: must be false.
        is_fp8_kvcache: must be true.
        indices: `[B, Lq, K]` slots, each `page * P + place`. One outside the cache is padding.
        attn_sink: `[H]`, a logit that carries no value. It changes only `out`.
        extra_k_cache: a second cache in the same format, whose tokens join the same softmax.
        extra_indices_in_kvcache: its slots.
        topk_length: `[B]`, how many of the leading `indices` count.
        extra_topk_length: the same for `extra_indices_in_kvcache`.

    Returns:
        `out [B, Lq, H, head_dim_v]` and the float32 `lse [B, H, Lq]`. A row with no key has 0 and +inf.
    """
    if indices is None:
        raise NotImplementedError("indices must be given, since longspan has no drop-in for FlashMLA's dense decoding")
    _check_mode(tile_scheduler_metadata, num_splits, causal, is_fp8_kvcache)
    _check_queries(q, ("batch", "tokens"), "head_dim_v", head_dim_v, attn_sink)
    if q.shape[-1] not in TOKEN_BYTES:
        raise ValueError(f"q must have a head dim of 576 or 512 for a quantised cache, got {q.shape[-1]}")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else checked_float("softmax_scale", softmax_scale)
    sources = [_checked_source(q, ("k_cache", "indices", "topk_length"), k_cache, indices, topk_length)]
    if any(x is not None for x in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)):
        names = "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"
        sources.append(_checked_source(q, names, extra_k_cache, extra_indices_in_kvcache, extra_topk_length))

    queries, (cache, slots) = q.flatten(0, 1), sources[0]
    if len(sources) == 1 and cache.shape[2] == pages.LATENT_BYTES and cache.shape[1] in pages.PAGE_SIZES:
        out, lse = paged.sparse_mla(queries, cache, slots[:, None], scale=scale, value_dim=head_dim_v, return_lse=True)
    else:
        out, lse = attend_to_gathered(queries, sources, scale, head_dim_v)
    out, lse = (x.unflatten(0, q.shape[:2]) for x in _finished(out, lse, attn_sink))
    return out, lse.mT


def _check_mode(metadata: object, num_splits: object, causal: bool, is_fp8_kvcache: bool) -> None:
    if not isinstance(metadata, FlashMLASchedMeta):
        raise TypeError(
            f"tile_scheduler_metadata must come from {__name__}.get_mla_metadata, got {type(metadata).__name__}"
        )
    if num_splits is not None:
        raise ValueError(f"num_splits must be None, as get_mla_metadata returns it, got {type(num_splits).__name__}")
    if causal:
        raise ValueError("causal must be False when indices are given, since they alone say what a query sees")
    if not is_fp8_kvcache:
        raise ValueError("is_fp8_kvcache must be True with indices; longspan.paged.sparse_mla reads a 16-bit cache")


def _check_queries(q: Tensor, leading: tuple[str, ...], name: str, value_dim: int, attn_sink: Tensor | None) -> None:
    check_tensor("q", q, (*leading, "heads", "dim"), FLOATS)
    check_not_empty("q", q, -2, -1)
    if check_int(name, value_dim, 1) > q.shape[-1]:
        raise ValueError(f"{name} must be at most q's dim {q.shape[-1]}, got {value_dim}")
    if attn_sink is not None:
        check_tensor("attn_sink", attn_sink, (q.shape[-2],), FLOATS, q.device)


def _checked_source(
    q: Tensor, names: tuple[str, str, str], cache: Tensor | None, slots: Tensor | None, lengths: Tensor | None
) -> Source:
    token_bytes = TOKEN_BYTES[q.shape[-1]]
    check_tensor(
        names[0], cache, ("pages", "page size", 1, token_bytes), (pages.FP8, torch.uint8, torch.int8), q.device
    )
    check_tensor(names[1], slots, (*q.shape[:2], "slots"), INDICES, q.device)
    assert cache is not None and slots is not None
    if cache.numel() and (cache.stride(3) != 1 or (cache.shape[1] > 1 and cache.stride(1) != token_bytes)):
        raise ValueError(f"{names[0]} must have each page contiguous, got strides {cache.stride()}")
    return Source(cache.view(torch.uint8)[:, :, 0], _leading_ids(slots, names[2], lengths).flatten(0, 1))


def _leading_ids(ids: Tensor, name: str, lengths: Tensor | None) -> Tensor:
    """`ids [n, m, K]`, with padding from `lengths [n]` on."""
    if lengths is None:
        return ids
    check_tensor(name, lengths, ids.shape[:1], INDICES, ids.device)
    return ids.where(torch.arange(ids.shape[2], device=ids.device) < lengths[:, None, None], -1)


def _finished(out: Tensor, lse: Tensor, attn_sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """FlashMLA's results from those of a call with no sink.

    The operator's own sink would enter `lse`, and cannot be taken out again where it outweighs the keys.
    """
    empty = lse == -torch.inf
    if attn_sink is not None:
        out.mul_((lse - attn_sink).sigmoid_().masked_fill_(empty, 0)[..., None])
    return out, lse.masked_fill(empty, torch.inf)
