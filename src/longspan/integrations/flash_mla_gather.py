"""What FlashMLA's calls need beyond the operators. Keys are gathered in PyTorch, one chunk of queries at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core import pages
from longspan.core.precision import compute_dtype, exact_matmul
from longspan.ops.sparse_mla.api import sparse_mla

CHUNK_ELEMENTS = 2**24  # of a chunk's gathered keys, logits and queries together

# The format for a head dim of 512. A page has all its tokens' codes and bfloat16 tails first. Then each token has a
# power-of-two scale for every NARROW_SCALED codes, as a biased exponent, and one spare byte.
NARROW_CODES, NARROW_SCALED, NARROW_SCALE_BYTES = 448, 64, 8
NARROW_VALUE_BYTES = NARROW_CODES + 2 * pages.TAIL
TOKEN_BYTES = {
    pages.CODES + pages.TAIL: pages.LATENT_BYTES,
    NARROW_CODES + pages.TAIL: NARROW_VALUE_BYTES + NARROW_SCALE_BYTES,
}  # by head dim


class Source(NamedTuple):
    """A quantised cache, and the tokens that each query reads from it."""

    cache: Tensor  # uint8 [pages, P, bytes]
    slots: Tensor  # [S, K]; one outside the cache is padding


def _chunks(q: Tensor, ids: int, groups: int = 1) -> Iterator[slice]:
    tokens, heads, dim = q.shape
    step = max(CHUNK_ELEMENTS // (ids * (groups * dim + heads) + heads * dim), 1)
    return (slice(first, first + step) for first in range(0, tokens, step))


def _wide_products(left: Tensor, right: Tensor) -> Tensor:
    """A batched product that is summed and returned in float32 at least."""
    if left.device.type in ("cuda", "meta") and torch.version.hip is None and left.element_size() == 2:
        return torch.bmm(left, right, out_dtype=torch.float32)
    dtype = compute_dtype(left.dtype)
    return exact_matmul(left.to(dtype), right.to(dtype))


def max_logits(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """`[S, H]`: each row's largest logit, or -inf if it has no key. The arguments are `sparse_mla`'s."""
    (keys, groups, _), count = kv.shape, indices.shape[2]
    largest = q.new_full(q.shape[:2], -torch.inf, dtype=compute_dtype(q.dtype))
    if keys == 0 or count == 0:
        return largest
    group = torch.arange(groups, device=q.device)[:, None]
    for rows in _chunks(q, count, groups):
        ids = indices[rows].long()
        inside = ids.clamp(0, keys - 1)
        queries = q[rows].unflatten(1, (groups, -1)).flatten(0, 1)
        logits = _wide_products(queries, kv[inside, group].flatten(0, 1).mT).mul_(scale)
        logits.masked_fill_((ids != inside).flatten(0, 1)[:, None], -torch.inf)
        largest[rows] = logits.amax(-1).view(-1, q.shape[1])
    return largest


def _latents_at(cache: Tensor, slots: Tensor) -> Tensor:
    """float32 `[*slots.shape, D]`."""
    size = cache.shape[1]
    page, place = slots // size, slots % size
    if cache.shape[2] == pages.LATENT_BYTES:
        return pages.dequantised(cache[page, place], torch.float32)
    parts = cache.flatten(1).split([size * NARROW_VALUE_BYTES, size * NARROW_SCALE_BYTES], 1)
    values, exponents = (part.unflatten(1, (size, -1))[page, place].contiguous() for part in parts)
    scales = exponents[..., : NARROW_CODES // NARROW_SCALED, None].view(torch.float8_e8m0fnu).float()
    front = values[..., :NARROW_CODES].view(pages.FP8).float().unflatten(-1, (-1, NARROW_SCALED)).mul_(scales)
    return torch.cat([front.flatten(-2), values[..., NARROW_CODES:].view(torch.bfloat16).float()], -1)


def attend_to_gathered(q: Tensor, sources: list[Source], scale: float, value_dim: int) -> tuple[Tensor, Tensor]:
    """`sparse_mla`'s `out` and `lse`, with one softmax over the tokens of all the sources."""
    sources = [source for source in sources if source.cache.numel() and source.slots.numel()]
    out = q.new_zeros((*q.shape[:2], value_dim))
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=compute_dtype(q.dtype))
    if not sources:
        return out, lse
    for rows in _chunks(q, sum(source.slots.shape[1] for source in sources)):
        latents, padding = [], []
        for cache, slots in sources:
            inside = slots[rows].long().clamp(0, cache.shape[0] * cache.shape[1] - 1)
            latents.append(_latents_at(cache, inside).to(q.dtype))
            padding.append(inside != slots[rows])
        kv, absent = torch.cat(latents, 1).flatten(0, 1), torch.cat(padding, 1)
        ids = torch.arange(absent.numel(), dtype=torch.int32, device=q.device).view_as(absent).masked_fill(absent, -1)
        out[rows], lse[rows] = sparse_mla(
            q[rows], kv[:, None], ids[:, None], scale=scale, value_dim=value_dim, return_lse=True
        )
    return out, lse
