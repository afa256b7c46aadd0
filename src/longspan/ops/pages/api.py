"""Writing to paged caches: signatures and validation. Other operators find `resolve_batch` here."""

import torch
from torch import Tensor

from longspan.core import pages
from longspan.core.backends import check_backend
from longspan.core.checks import FLOATS, INDICES, check_flag, check_not_empty, check_tensor
from longspan.core.replay import replayed_in_place
from longspan.ops.pages import library
from longspan.ops.pages.batch import resolve_batch, resolving_bytes

__all__ = ["resolve_batch", "resolving_bytes", "write_index_keys", "write_latents"]


@replayed_in_place
def write_index_keys(
    index_pages: Tensor, k: Tensor, slots: Tensor, *, rotate: bool = True, backend: str | None = None
) -> None:
    """Store the selector's keys in a paged cache, in place.

    Args:
        index_pages: `[pages, P, D]` in `k`'s dtype, which takes copies. Or uint8 `[pages, P, 132]`, which takes what
            `quantize_fp8(k, rotate=rotate)` gives: a page has all its keys' 128 codes, then all their float32 scales.
        k: `[T, D]`.
        slots: `[T]`, where each key goes. One outside the cache is skipped. The others must be distinct.
        rotate: as for `quantize_fp8`. It does nothing unless the cache is uint8.
        backend: `None` (the fastest that fits), `"reference"` or `"triton"`.
    """
    _check_write("index_pages", index_pages, "k", k, slots, pages.INDEX_DIM, pages.INDEX_BYTES, backend)
    library.write(library.Problem(index_pages, k.detach(), slots, check_flag("rotate", rotate), backend))


@replayed_in_place
def write_latents(latent_pages: Tensor, kv: Tensor, slots: Tensor, *, backend: str | None = None) -> None:
    """Store sparse MLA's keys in a paged cache, in place.

    Args:
        latent_pages: `[pages, P, D]` in `kv`'s dtype, which takes copies. Or uint8 `[pages, P, 656]`: a token has 512
            e4m3 codes, a float32 power-of-two scale for each 128 of them, and its last 64 features in bfloat16.
        kv: `[T, D]`.
        slots: `[T]`, where each token goes. One outside the cache is skipped. The others must be distinct.
        backend: `None` (the fastest that fits), `"reference"` or `"triton"`.
    """
    _check_write("latent_pages", latent_pages, "kv", kv, slots, pages.CODES + pages.TAIL, pages.LATENT_BYTES, backend)
    library.write(library.Problem(latent_pages, kv.detach(), slots, False, backend))


def _check_write(
    name: str, cache: Tensor, rows_name: str, rows: Tensor, slots: Tensor, dim: int, token_bytes: int,
    backend: str | None,
) -> None:  # fmt: skip
    check_tensor(rows_name, rows, ("tokens", "dim"), FLOATS)
    check_not_empty(rows_name, rows, 1)
    pages.check_vectors(name, cache, rows_name, rows, dim, token_bytes)
    check_tensor("slots", slots, rows.shape[:1], INDICES, rows.device, or_cpu=True)
    check_backend(backend)
    if cache.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} must not require gradients, since a write has none")
    if any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
        raise ValueError(f"{name} must have memory for every slot, got an expanded view with strides {cache.stride()}")
