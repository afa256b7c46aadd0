"""Attention on a paged cache: signature and validation."""

from torch import Tensor

from longspan.core.checks import check_flag
from longspan.core.hints import TensorOrPair
from longspan.core.pages import check_pages
from longspan.core.replay import replayed
from longspan.ops.attention import library
from longspan.ops.attention.checks import check_queries, check_values, checked_logits, checked_reach, checked_switches
from longspan.ops.attention.problem import NO_PLAN, NO_RUNS, Problem
from longspan.ops.pages.api import resolve_batch


@replayed
def attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    key_lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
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
    """`longspan.attention` on a paged cache, which is read in place. Nothing is differentiable.

    Args:
        q: `[S, H, D]`, the last tokens of each sequence. Query head `h` reads key head `h // (H // Hkv)`.
        k_pages: `[pages, P, Hkv, D]`. `P` is a power of two from 16.
        v_pages: `[pages, P, Hkv, Dv]`.
        block_table: `[B, entries]`. Token `t` of sequence `b` is in page `block_table[b, t // P]`, at `t % P`.
        key_lengths: `[B]`, each sequence's tokens, its queries included.
        cu_seqlens_q: `[B + 1]` offsets of the sequences' queries; by default each has one.
        scale: multiplies `q.k`; defaults to `D ** -0.5`.
        causal: a query sees the keys up to its own position.
        window: `(left, right)` keeps that many keys on each side of a query's position; -1 is unbounded.
        softcap: if positive, logits become `softcap * tanh(logit / softcap)`.
        sink: `[n, H]` or `[H]` extra logits, neither scaled nor capped, that carry no value.
        return_lse: also return each row's log-sum-exp.
        query_chunk_size: the query rows that the reference scores at once.
        deterministic: does nothing, since there are no gradients.
        batch_invariant: give a row the same bits in any batch, and as `longspan.attention` gives with this option.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        `out [S, H, Dv]`; with `return_lse`, also the float32 log-sum-exp `[S, H]`, sinks included.
    """
    check_queries(q)
    check_pages("k_pages", k_pages, ("heads", q.shape[2]), (q.dtype,), q.device)
    check_values(q, "k_pages", k_pages, "v_pages", v_pages)
    sink, scale, softcap = checked_logits(q, sink, scale, softcap)
    return_lse, query_chunk_size, deterministic = checked_switches(return_lse, query_chunk_size, deterministic, backend)
    left, right = checked_reach(causal, window)
    batch_invariant = check_flag("batch_invariant", batch_invariant)
    table, offsets, spans = resolve_batch(q, k_pages, block_table, key_lengths, cu_seqlens_q, left, False, backend)
    problem = Problem(
        q, k_pages, v_pages, sink, offsets, spans, table, *NO_PLAN, *NO_RUNS,
        scale, softcap, left, right, query_chunk_size, deterministic, batch_invariant, backend,
    )  # fmt: skip
    out, lse = library.paged_attention(problem)
    return (out, lse) if return_lse else out
