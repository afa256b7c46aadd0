"""The top-k selector on a paged cache: signature and validation."""

from torch import Tensor

from longspan.core import pages
from longspan.core.backends import MAX_TOKENS
from longspan.core.hints import TensorOrPair
from longspan.core.replay import replayed
from longspan.ops.pages.api import resolve_batch
from longspan.ops.select import library
from longspan.ops.select.checks import WORKSPACE_BYTES, check_queries, checked_key_scales, checked_options
from longspan.ops.select.problem import Problem


@replayed
def select_topk(
    q: Tensor,
    index_pages: Tensor,
    weights: Tensor,
    block_table: Tensor,
    key_lengths: Tensor,
    topk: int,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    k_scale: Tensor | None = None,
    query_chunk_size: int | None = None,
    workspace_bytes: int = WORKSPACE_BYTES,
    return_scores: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """`longspan.select_topk` on a paged cache, which is read in place. A query chooses among the keys up to its own.

    Args:
        q: `[S, H, D]`, the last tokens of each sequence. For a uint8 cache it is `float8_e4m3fn`.
        index_pages: `[pages, P, D]` in `q`'s dtype, or uint8 `[pages, P, 132]` as `write_index_keys` fills it.
        weights: `[S, H]`, of any sign. With fp8 queries, multiply them by the queries' scales.
        block_table: `[B, entries]`. Token `t` of sequence `b` is in slot `block_table[b, t // P] * P + t % P`.
        key_lengths: `[B]`, each sequence's tokens, its queries included.
        topk: how many keys a row keeps.
        cu_seqlens_q: `[B + 1]` offsets of the sequences' queries; by default each has one.
        scale: positive; defaults to `D ** -0.5`.
        k_scale: `[pages, P]`, multiplies each key's scores. A uint8 cache holds its own.
        query_chunk_size: the most rows to score at once.
        workspace_bytes: caps all temporary memory.
        return_scores: also return the chosen keys' scores.
        batch_invariant: give a row the same keys and scores in any batch, and as `longspan.select_topk` gives with
            this option.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        int32 slots `[S, 1, topk]` in the order of their positions, then -1. With `return_scores`, also their float32
        scores, `-inf` at padding.
    """
    check_queries(q, weights)
    pages.check_vectors("index_pages", index_pages, "q", q, pages.INDEX_DIM, pages.INDEX_BYTES)
    if pages.is_quantised(index_pages):
        if q.dtype != pages.FP8:
            raise TypeError(f"q must have dtype {pages.FP8} for uint8 index_pages (see quantize_fp8), got {q.dtype}")
        if k_scale is not None:
            raise ValueError("k_scale must be None for uint8 index_pages, which hold their own scales, got a value")
    k_scale = checked_key_scales(k_scale, index_pages)
    options = checked_options(
        q.shape[2], topk, scale, query_chunk_size, workspace_bytes, return_scores, batch_invariant, backend
    )
    table, _, ranges = resolve_batch(q, index_pages, block_table, key_lengths, cu_seqlens_q, MAX_TOKENS, True, backend)
    starts, ends = ranges[:, 0], ranges[:, 1]
    problem = Problem(q.detach(), index_pages.detach(), weights.detach(), starts, ends, k_scale, table, *options)
    slots, scores = library.select_topk(problem)
    return (slots, scores) if problem.return_scores else slots
