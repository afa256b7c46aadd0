"""The functions of the `flash_attn` package (FlashAttention 2), with its signatures, layouts and results.

A program moves over by importing them from here. Dropout and ALiBi raise `NotImplementedError`.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from longspan.core.checks import FLOATS, INDICES, check_int, check_tensor
from longspan.core.hints import TensorOrPair
from longspan.core.offsets import check_offsets
from longspan.integrations import flash_attn_checks as checks
from longspan.integrations import flash_attn_reading as reading
from longspan.integrations import flash_attn_writing as writing
from longspan.integrations.flash_attn_options import Window, checked_options, head_major_lse
from longspan.ops.attention.api import attention

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

if TYPE_CHECKING:  # as for `TensorOrPair`
    _Results: TypeAlias = Any
else:
    _Results = Tensor | tuple[Tensor, Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Results:
    """Attention over a batch of sequences of one length.

    Args:
        q: `[B, Lq, H, D]`. Query head `h` reads key head `h // (H // Hkv)`.
        k: `[B, Lk, Hkv, D]`.
        v: like `k`.
        dropout_p: must be 0.
        softmax_scale: multiplies `q.k`; defaults to `D ** -0.5`.
        causal: query `i` stands at key `p = i + Lk - Lq` and sees keys up to `p`.
        window_size: `(left, right)` keeps keys `p - left .. p + right`; a negative side is unbounded.
        softcap: if positive, logits become `softcap * tanh(logit / softcap)`.
        alibi_slopes: must be `None`.
        deterministic: ask for bitwise repeatable gradients.
        return_attn_probs: also return `lse`, and the empty tensor that stands for the probabilities without dropout.

    Returns:
        `out [B, Lq, H, D]`, or `(out, lse, empty)`. `lse` is float32 `[B, H, Lq]`, and +inf for a row with no key.
    """
    options = checked_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    check_tensor("q", q, ("batch", "tokens", "heads", "dim"), FLOATS)
    checks.check_keys(q, ("k", "v"), k, v, (q.shape[0], "tokens"))
    out, lse = (x.unflatten(0, q.shape[:2]) for x in reading.attend_to_batch(q, k, v, options))
    return (out, head_major_lse(lse), q.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> _Results:
    """Attention over packed sequences. The options that are not listed are `flash_attn_func`'s.

    Args:
        q: `[Tq, H, D]`.
        k: `[Tk, Hkv, D]`, or with `block_table` `[pages, P, Hkv, D]`, where `P` is a multiple of 16.
        v: like `k`.
        cu_seqlens_q: `[B + 1]` offsets of the sequences' queries.
        cu_seqlens_k: `[B + 1]` offsets of their keys. With `block_table`, only the differences count.
        max_seqlen_q: not read, since longspan sizes its launches without it.
        max_seqlen_k: likewise.
        block_table: `[B, entries]`, each sequence's pages. The call then has no backward.

    Returns:
        `out [Tq, H, D]`, or `(out, lse, empty)`. `lse` is float32 `[H, Tq]`, and +inf for a row with no key.
    """
    options = checked_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOATS)
    checks.check_keys(q, ("k", "v"), k, v, ("tokens",) if block_table is None else ("pages", "page size"))
    check_offsets("cu_seqlens_q", cu_seqlens_q, q.device)
    check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDICES, q.device, or_cpu=True)
    if block_table is None:
        out, lse = attention(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **options)
    else:
        lengths = cu_seqlens_k.long().diff()
        check_tensor("block_table", block_table, (lengths.shape[0], "entries"), INDICES, q.device, or_cpu=True)
        reading.check_page_size("k", k, v)
        room = block_table.shape[1] * k.shape[1]
        checks.check_within("cu_seqlens_k's differences", lengths, room, "which is the room in block_table")
        out, lse = reading.attend_to_pages(q, k, v, block_table, lengths, cu_seqlens_q, options)
    return (out, head_major_lse(lse), q.new_empty(0)) if return_attn_probs else out


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> TensorOrPair:
    """Append `k` and `v` to a cache, in place, and attend to it. Nothing is differentiable.

    The options that are not listed are `flash_attn_func`'s.

    Args:
        q: `[B, Lq, H, D]`.
        k_cache: `[rows, T, Hkv, D]`, or with `block_table` `[pages, P, Hkv, D]`, where `P` is a multiple of 16.
        v_cache: like `k_cache`.
        k: `[B, new, Hkv, D]`, stored from position `cache_seqlens` on.
        v: like `k`.
        rotary_cos: `[positions, rotary_dim / 2]`. Rotates `k` at its positions, and `q` from `cache_seqlens` on.
            With neither `causal` nor a window, all of a sequence's queries are rotated at `cache_seqlens`.
        rotary_sin: like `rotary_cos`.
        cache_seqlens: an int or `[B]`: where each cache ends before the call. By default it is full.
        cache_batch_idx: `[B]`, each sequence's row of the cache; by default `0..B-1`.
        cache_leftpad: `[B]`, where each cache starts.
        block_table: `[B, entries]`, each sequence's pages. It excludes the two arguments above.
        rotary_interleaved: pair features `2i` and `2i + 1`, rather than `i` and `i + rotary_dim / 2`.
        num_splits: a hint. longspan splits keys by its own rule.
        return_softmax_lse: also return `lse`.

    Returns:
        `out [B, Lq, H, D]`, or `(out, lse)`. `lse` is float32 `[B, H, Lq]`, and +inf for a row with no key.
    """
    options = checked_options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False)
    check_int("num_splits", num_splits, -(2**31))
    check_tensor("q", q, ("batch", "tokens", "heads", "dim"), FLOATS)
    checks.check_keys(q, ("k_cache", "v_cache"), k_cache, v_cache, ("rows or pages", "tokens"))
    batch, queries = q.shape[:2]
    room = _checked_room(q, k_cache, v_cache, cache_batch_idx, cache_leftpad, block_table)
    if k is not None or v is not None:
        checks.check_new_tokens(k, v, batch, k_cache, v_cache)
        if cache_seqlens is None:
            raise ValueError("cache_seqlens must say where k and v go, got None")
    new = 0 if k is None else k.shape[1]
    if new > room:
        raise ValueError(f"k must have at most the {room} tokens that a sequence has room for, got {new}")
    lengths = checks.checked_lengths(cache_seqlens, q, room, new, "k_cache" if block_table is None else "block_table")
    ends = lengths + new if new else lengths
    rows = starts = None
    if cache_batch_idx is not None:
        rows = checks.checked_by_sequence("cache_batch_idx", cache_batch_idx, q, len(k_cache) - 1, "k_cache's rows")
    if cache_leftpad is not None:
        starts = checks.checked_by_sequence("cache_leftpad", cache_leftpad, q, room, "within a row of k_cache")
        checks.check_leftpad(starts, lengths)
    if block_table is not None:
        left = options["window"][0]
        checks.check_entries(block_table, k_cache, ends, room if left < 0 else max(min(queries + left, room), new))

    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin need k and v, got None")
        checks.check_rotary(rotary_cos, rotary_sin, q, room)
        assert rotary_cos is not None and rotary_sin is not None
        steps = queries if options["causal"] or options["window"] != (-1, -1) else 1
        checks.check_within("cache_seqlens", lengths, len(rotary_cos) - steps, "for rotary_cos to cover the queries")
        q = writing.rotated(q, rotary_cos, rotary_sin, writing.positions_from(lengths, steps), rotary_interleaved)
        k = writing.rotated(k, rotary_cos, rotary_sin, writing.positions_from(lengths, new), rotary_interleaved)
    if k is not None and v is not None and k.numel():
        writing.append(k_cache, v_cache, k, v, lengths, rows, block_table)

    if block_table is not None:
        offsets = reading.even_offsets(q)
        results = reading.attend_to_pages(q.flatten(0, 1), k_cache, v_cache, block_table, ends, offsets, options)
    elif rows is not None:
        results = reading.attend_to_rows(q, k_cache, v_cache, rows, starts, ends, options)
    else:
        spans = torch.stack([torch.zeros_like(ends) if starts is None else starts, ends], 1)
        results = reading.attend_to_spans(q, k_cache[:batch], v_cache[:batch], spans, options)
    out, lse = (x.unflatten(0, (batch, queries)) for x in results)
    return (out, head_major_lse(lse)) if return_softmax_lse else out


def _checked_room(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_batch_idx: Tensor | None, cache_leftpad: Tensor | None,
    block_table: Tensor | None,
) -> int:  # fmt: skip
    """The tokens that each sequence has room for."""
    batch, (count, size) = q.shape[0], k_cache.shape[:2]
    own_rows = cache_batch_idx is None and block_table is None
    if count < (least := batch if own_rows else min(batch, 1)):
        raise ValueError(f"k_cache must have at least {least} rows or pages for q's {batch} sequences, got {count}")
    if block_table is None:
        return size
    for name, value in (("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad)):
        if value is not None:
            raise ValueError(f"{name} must be None when block_table is given")
    check_tensor("block_table", block_table, (batch, "entries"), INDICES, q.device)
    reading.check_page_size("k_cache", k_cache, v_cache)
    return block_table.shape[1] * size


def _unpacked(name: str, packed: Tensor, leading: tuple[str, ...], parts: int) -> tuple[Tensor, ...]:
    check_tensor(name, packed, (*leading, parts, "heads", "dim"), FLOATS)
    return packed.unbind(-3)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Results:
    """`flash_attn_func` on `qkv [B, L, 3, H, D]`."""
    q, k, v = _unpacked("qkv", qkv, ("batch", "tokens"), 3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Results:
    """`flash_attn_func` on `kv [B, Lk, 2, Hkv, D]`."""
    k, v = _unpacked("kv", kv, ("batch", "tokens"), 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Results:
    """`flash_attn_varlen_func` on `qkv [T, 3, H, D]`."""
    q, k, v = _unpacked("qkv", qkv, ("tokens",), 3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Results:
    """`flash_attn_varlen_func` on `kv [Tk, 2, Hkv, D]`."""
    k, v = _unpacked("kv", kv, ("tokens",), 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)
