"""Attention on FlashAttention's batches and caches, through views that the operators read in place.

Each function returns the operators' own `out [tokens, H, Dv]` and `lse [tokens, H]`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from longspan import paged
from longspan.core.offsets import INT32_MAX
from longspan.core.pages import PAGE_SIZES
from longspan.integrations.flash_attn_options import Options
from longspan.ops.attention.api import attention

PAGE = PAGE_SIZES[0]


class PageView(NamedTuple):
    """Caches `[rows, T, Hkv, D]` seen as overlapping pages of PAGE tokens, so that a page starts at every token."""

    k: Tensor
    v: Tensor
    row_step: int  # the page that starts at token `t` of row `r` is number `r * row_step + t * token_step`
    token_step: int

    def table(self, rows: Tensor, starts: Tensor | int, tokens: int) -> Tensor:
        """`[*rows.shape, entries]`: the pages of `tokens` tokens from `starts` on."""
        first = rows * self.row_step + starts * self.token_step
        return first[..., None] + torch.arange(0, tokens, PAGE, device=rows.device) * self.token_step


def page_view(k: Tensor, v: Tensor) -> PageView | None:
    """None if the caches are smaller than a page, are laid out unlike each other, or would have too many slots."""
    rows, tokens = k.shape[:2]
    k_unit, v_unit = (math.gcd(*x.stride()[:2]) or 1 for x in (k, v))
    row_step, token_step = k.stride(0) // k_unit, k.stride(1) // k_unit
    count = (rows - 1) * row_step + (tokens - PAGE) * token_step + 1
    alike = v.stride()[:2] == (row_step * v_unit, token_step * v_unit)
    if not rows or tokens < PAGE or not alike or count * PAGE > INT32_MAX:
        return None
    k_pages = k.as_strided((count, PAGE, *k.shape[2:]), (k_unit, *k.stride()[1:]))
    v_pages = v.as_strided((count, PAGE, *v.shape[2:]), (v_unit, *v.stride()[1:]))
    return PageView(k_pages, v_pages, row_step, token_step)


def even_offsets(batch: Tensor) -> Tensor:
    """Those of `[B, length, ...]`, once its first two axes are flattened."""
    return torch.arange(batch.shape[0] + 1, dtype=torch.int32, device=batch.device) * batch.shape[1]


def attend_to_batch(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Keys go as packed sequences where that is a view, and otherwise as padded ones."""
    if q.shape[0] == 1:
        return attention(q.squeeze(0), k.squeeze(0), v.squeeze(0), **options)
    if any(x.stride(0) != x.shape[1] * x.stride(1) for x in (k, v)):
        return attend_to_spans(q, k, v, None, options)
    key_offsets = None if k.shape[1] == q.shape[1] else even_offsets(k)
    packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    return attention(*packed, cu_seqlens_q=even_offsets(q), cu_seqlens_k=key_offsets, **options)


def attend_to_spans(q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    return attention(q.flatten(0, 1), k, v, cu_seqlens_q=even_offsets(q), key_spans=spans, **options)


def attend_to_rows(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor, starts: Tensor | None, ends: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """Sequence `b` reads tokens `starts[b]..ends[b]` of row `rows[b]`. Rows may repeat. All three are int64."""
    count, tokens = k.shape[:2]
    whole_pages = starts is None and tokens % PAGE == 0
    starts = torch.zeros_like(ends) if starts is None else starts.clamp(0, tokens)
    ends = ends.clamp(0, tokens).maximum(starts).where((rows >= 0) & (rows < count), starts)
    rows, view = rows.clamp(0, count - 1), page_view(k, v)

    # A sequence's last page may run past its row. The view has that page only if the next row covers the excess.
    if view is None or not (whole_pages or view.row_step >= (PAGE - 1) * view.token_step):
        return attend_to_spans(q, k[rows], v[rows], torch.stack([starts, ends], 1), options)
    table = view.table(rows, starts, tokens)
    if whole_pages:
        return attend_to_pages(q.flatten(0, 1), view.k, view.v, table, ends, even_offsets(q), options)

    # No row follows the last, so its sequences read it as a padded cache, in a call of their own.
    last = rows == count - 1
    lengths, spans = (ends - starts).masked_fill(last, 0), torch.stack([starts, ends], 1) * last[:, None]
    out, lse = attend_to_pages(q.flatten(0, 1), view.k, view.v, table, lengths, even_offsets(q), options)
    last_k, last_v = (x[-1:].expand(q.shape[0], -1, -1, -1) for x in (k, v))
    last_out, last_lse = attend_to_spans(q, last_k, last_v, spans, options)
    by_query = last[:, None].expand(q.shape[:2]).reshape(-1, 1)
    return last_out.where(by_query[..., None], out), last_lse.where(by_query, lse)


def check_page_size(name: str, k: Tensor, v: Tensor) -> None:
    size = k.shape[1]
    if size == 0 or size % PAGE:
        raise ValueError(f"{name} must have a page size that is a multiple of {PAGE}, got {size}")
    if size in PAGE_SIZES and k.shape[0] * size <= INT32_MAX:
        return
    if page_view(k, v) is None:
        raise ValueError(
            f"{name} must have a page size that is a power of two and at most {INT32_MAX} slots, or else be laid out "
            f"like its values and have 1 to {INT32_MAX // PAGE} slots, got shape {list(k.shape)}"
        )


def attend_to_pages(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, offsets: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """`q` is packed. Pages whose size is no power of two are cut into smaller ones."""
    count, size = k.shape[:2]
    if size not in PAGE_SIZES and (view := page_view(k, v)) is not None:
        pages = table.long()
        parts = view.table(pages, 0, size).where(((pages >= 0) & (pages < count))[..., None], -1)
        k, v, table = view.k, view.v, parts.flatten(1)
    return paged.attention(q, k, v, table, lengths, cu_seqlens_q=offsets, **options)
