"""Packed attention and range attention: signatures and validation."""

import torch
from torch import Tensor

from longspan.core.backends import MAX_TOKENS
from longspan.core.checks import FLOATS, INDICES, check_flag, check_tensor
from longspan.core.hints import TensorOrPair
from longspan.core.offsets import check_offsets
from longspan.core.replay import replayed
from longspan.core.sinks import checked_sink
from longspan.ops.attention import library
from longspan.ops.attention.checks import check_queries, check_values, checked_logits, checked_reach, checked_switches
from longspan.ops.attention.plan import RangePlan, pieces_of, plan_ranges
from longspan.ops.attention.problem import NO_PLAN, NO_RUNS, Problem
from longspan.ops.offsets.api import ordered_pair

__all__ = ["RangePlan", "attention", "plan_ranges", "range_attention"]

_NO_BOUNDS = (None, 0, "")


@replayed
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_spans: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
    query_chunk_size: int = 512,
    deterministic: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """Exact softmax attention over packed sequences.

    Args:
        q: `[Tq, H, D]`. Query head `h` reads key head `h // (H // Hkv)`.
        k: `[Tk, Hkv, D]`, or a padded cache `[B, T, Hkv, D]`, which is read in place.
        v: like `k`, with its own last size `Dv`.
        cu_seqlens_q: `[B + 1]` offsets of the sequences. Tokens outside them see no key.
        cu_seqlens_k: the keys' offsets; defaults to `cu_seqlens_q`.
        key_spans: `[B, 2]`, the half-open part of each padded cache in use; defaults to all of it.
        scale: multiplies `q.k`; defaults to `D ** -0.5`.
        causal: query `i` of a sequence stands at key `p = i + Lk - Lq` and sees keys up to `p`.
        window: `(left, right)` keeps keys `p - left .. p + right`; -1 is unbounded.
        softcap: if positive, logits become `softcap * tanh(logit / softcap)`.
        sink: `[n, H]` or `[H]` extra logits, neither scaled nor capped, that carry no value.
        return_lse: also return each row's log-sum-exp.
        query_chunk_size: the query rows that the reference scores at once.
        deterministic: ask for bitwise repeatable gradients.
        batch_invariant: give a row the same bits in any batch: in training, in prefill and in decoding.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        `out [Tq, H, Dv]`; with `return_lse`, also the float32 log-sum-exp `[Tq, H]`, sinks included.
    """
    _check_operands(q, k, v)
    sink, scale, softcap = checked_logits(q, sink, scale, softcap)
    return_lse, query_chunk_size, deterministic = checked_switches(return_lse, query_chunk_size, deterministic, backend)
    left, right = checked_reach(causal, window)
    batch_invariant = check_flag("batch_invariant", batch_invariant)
    query_offsets, key_bounds = _sequences(q, k, cu_seqlens_q, cu_seqlens_k, key_spans, backend)
    problem = Problem(
        q, k, v, sink, query_offsets, key_bounds, None, *NO_PLAN, *NO_RUNS,
        scale, softcap, left, right, query_chunk_size, deterministic, batch_invariant, backend,
    )  # fmt: skip
    out, lse = library.attention(problem)
    return (out, lse) if return_lse else out


def range_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: RangePlan,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
    query_chunk_size: int = 512,
    deterministic: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """Exact softmax attention in which each query sees the keys that `plan` gives it.

    Args:
        q: `[Tq, H, D]`. Like `k` and `v`, it is assumed finite.
        k: `[Tk, Hkv, D]`.
        v: `[Tk, Hkv, Dv]`.
        plan: from `plan_ranges`, for `Tq` queries and `Tk` keys, on `q`'s device.
        scale: multiplies `q.k`; defaults to `D ** -0.5`.
        softcap: if positive, logits become `softcap * tanh(logit / softcap)`.
        sink: `[n, H]` or `[H]` extra logits, neither scaled nor capped, that carry no value.
        return_lse: also return each row's log-sum-exp.
        query_chunk_size: the query rows that the reference scores at once.
        deterministic: ask for bitwise repeatable gradients.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        `out [Tq, H, Dv]`; with `return_lse`, also the float32 log-sum-exp `[Tq, H]`, sinks included.
    """
    pieces = pieces_of(plan.by_key) if isinstance(plan, RangePlan) else None  # a replay sees only a tuple's items
    return _on_plan(q, k, v, plan, pieces, scale, softcap, sink, return_lse, query_chunk_size, deterministic, backend)


@replayed
def _on_plan(
    q: Tensor, k: Tensor, v: Tensor, plan: RangePlan, pieces: Tensor | None, scale: float | None, softcap: float | None,
    sink: Tensor | None, return_lse: bool, query_chunk_size: int, deterministic: bool, backend: str | None,
) -> TensorOrPair:  # fmt: skip
    check_tensor("k", k, ("tokens", "heads", "dim"), FLOATS)
    _check_operands(q, k, v)
    _check_plan(plan, pieces, q, k)
    sink, scale, softcap = checked_logits(q, sink, scale, softcap)
    return_lse, query_chunk_size, deterministic = checked_switches(return_lse, query_chunk_size, deterministic, backend)
    (tasks, entries), (key_tasks, key_entries) = plan.by_query, plan.by_key
    problem = Problem(
        q, k, v, sink, None, None, None, tasks, entries, key_tasks, key_entries, pieces, *NO_RUNS,
        scale, softcap, MAX_TOKENS, MAX_TOKENS, query_chunk_size, deterministic, False, backend,
    )  # fmt: skip
    out, lse = library.attention(problem)
    return (out, lse) if return_lse else out


def attention_on_runs(
    q: Tensor, k: Tensor, v: Tensor, runs: Tensor, ends: Tensor, *, length: int,
    offsets: tuple[Tensor, Tensor], longest: int, scale: float, sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`sparse_attention`'s output and `lse` from dense tiles under a mask, which is faster while the keys are few.

    It is for longspan's own layers, and checks little. `offsets` are the int32 ones of the queries and the keys of
    causal sequences, which have at most `longest` of each. `runs` is `[Tq, K]`, and `length` is at most 32. Runs and
    `ends` count from their sequence's first key, and a query names only keys that it may see. A key that is named twice
    counts once, and all operands are assumed finite.
    """
    problem = Problem(
        q, k, v, checked_sink(sink, q.shape[1], q.device), *offsets, None, *NO_PLAN, runs, ends, length, longest,
        scale, 0.0, MAX_TOKENS, 0, 512, False, False, None,
    )  # fmt: skip
    return library.attention(problem)


def has_kernels_for_runs(q: Tensor) -> bool:
    """Whether `attention_on_runs` is fast on these queries, with values as wide."""
    return not torch.compiler.is_compiling() and library.takes_runs(q)


def _check_plan(plan: RangePlan, pieces: Tensor | None, q: Tensor, k: Tensor) -> None:
    if not isinstance(plan, RangePlan):
        raise TypeError(f"plan must come from plan_ranges, got {type(plan).__name__}")
    if plan.query_len != q.shape[0] or plan.key_len != k.shape[0]:
        raise ValueError(
            f"plan must be for {q.shape[0]} queries and {k.shape[0]} keys, got {plan.query_len} and {plan.key_len}"
        )
    for tasks, entries in (plan.by_query, plan.by_key):
        check_tensor("plan", tasks, ("tasks", 5), (torch.int32,), q.device)
        check_tensor("plan", entries, ("entries", 2), (torch.int32,), q.device)
    if pieces is not None:
        check_tensor("plan", pieces, ("pieces", 5), (torch.int32,), q.device)


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_queries(q)
    tokens = ("batch", "slots") if isinstance(k, Tensor) and k.dim() == 4 else ("tokens",)
    check_tensor("k", k, (*tokens, "heads", q.shape[2]), (q.dtype,), q.device)
    check_values(q, "k", k, "v", v)


def _sequences(
    q: Tensor, k: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, key_spans: Tensor | None,
    backend: str | None,
) -> tuple[Tensor | None, Tensor | None]:  # fmt: skip
    """The queries' offsets, and the keys' offsets or spans, made safe to index with."""
    device = q.device
    if cu_seqlens_q is not None:
        check_offsets("cu_seqlens_q", cu_seqlens_q, device)
    keys = _key_bounds(k, cu_seqlens_q, cu_seqlens_k, key_spans)
    if cu_seqlens_q is None:
        return None, None if key_spans is None else ordered_pair(*keys, *_NO_BOUNDS, device, backend)[0]
    queries = cu_seqlens_q, q.shape[0], "cu_seqlens_q"
    if k.dim() == 3 and cu_seqlens_k is None and k.shape[0] == q.shape[0]:
        (shared,) = ordered_pair(*queries, *_NO_BOUNDS, device, backend)
        return shared, shared
    ordered = ordered_pair(*queries, *keys, device, backend)
    return ordered[0], None if keys[0] is None else ordered[1]


def _key_bounds(
    k: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, key_spans: Tensor | None
) -> tuple[Tensor | None, int, str]:
    """The argument that bounds the keys, the tokens that it counts among, and its name."""
    sequences, tokens = 1 if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1, k.shape[-3]
    if k.dim() == 4:
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_k is for packed keys; a padded k [B, T, Hkv, D] takes key_spans")
        if k.shape[0] != sequences:
            raise ValueError(
                f"k must hold one cache for each of cu_seqlens_q's {sequences} sequences, got {k.shape[0]}"
            )
        if key_spans is not None:
            check_tensor("key_spans", key_spans, (sequences, 2), INDICES, k.device, or_cpu=True)
        return key_spans, tokens, "key_spans"

    if key_spans is not None:
        raise ValueError(f"key_spans needs a padded k [B, T, Hkv, D], got shape {list(k.shape)}")
    if cu_seqlens_k is None:
        return cu_seqlens_q, tokens, "cu_seqlens_q"
    if cu_seqlens_q is None:
        raise ValueError("cu_seqlens_k needs cu_seqlens_q, got None")
    check_tensor("cu_seqlens_k", cu_seqlens_k, (sequences + 1,), INDICES, k.device, or_cpu=True)
    return cu_seqlens_k, tokens, "cu_seqlens_k"
