"""Paged caches: their checks, their byte formats, and reading them in PyTorch.

A cache is `[pages, P, ...]`. A *slot* numbers its tokens, page after page. A *table* lists the pages of a sequence.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from longspan.core.checks import check_tensor
from longspan.core.offsets import INT32_MAX

PAGE_SIZES = tuple(2**bits for bits in range(4, 31))
FP8 = torch.float8_e4m3fn

# A quantised latent: its codes, a float32 scale for each SCALED of them, and a bfloat16 tail.
CODES, SCALED, TAIL = 512, 128, 64
TAIL_BYTE = CODES + 4 * CODES // SCALED
LATENT_BYTES = TAIL_BYTE + 2 * TAIL
# A page of quantised index keys: all their codes, then a float32 scale for each.
INDEX_DIM = 128
INDEX_BYTES = INDEX_DIM + 4


def check_pages(
    name: str, pages: Tensor, token: Sequence[int | str], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """`token` is the shape of one token, as `check_tensor` takes it."""
    check_tensor(name, pages, ("pages", "page size", *token), dtypes, device)
    count, size = pages.shape[:2]
    if size not in PAGE_SIZES:
        raise ValueError(f"{name} must have a page size that is a power of two from {PAGE_SIZES[0]}, got {size}")
    if count * size > INT32_MAX:
        raise ValueError(f"{name} must have at most {INT32_MAX} slots, as those are int32, got {count * size}")


def check_vectors(name: str, pages: Tensor, source_name: str, source: Tensor, dim: int, token_bytes: int) -> None:
    """A cache of one vector a token. It is like `source`, or holds vectors of `dim` quantised into `token_bytes`."""
    if not is_quantised(pages):
        check_pages(name, pages, source.shape[-1:], (source.dtype, torch.uint8), source.device)
        return
    check_pages(name, pages, (token_bytes,), (torch.uint8,), source.device)
    if source.shape[-1] != dim:
        raise ValueError(f"{source_name} must have a last size of {dim} for uint8 {name}, got {source.shape[-1]}")


def is_quantised(pages: object) -> bool:
    return isinstance(pages, Tensor) and pages.dtype == torch.uint8


def with_whole_words(pages: Tensor, dense_pages: bool = False) -> Tensor:
    """A quantised cache whose bytes can be read as float32: itself, or a copy if its strides or address forbid that."""
    page_stride, token_stride, *_, byte_stride = pages.stride()
    suits = byte_stride == 1 and not (page_stride % 4 or token_stride % 4 or pages.data_ptr() % 4)
    if suits and (token_stride == pages.shape[-1] or not dense_pages):
        return pages
    return pages.clone(memory_format=torch.contiguous_format)


def latent_parts(latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the codes, scales and tail of `[..., LATENT_BYTES]`."""
    codes, scales, tail = latents[..., :CODES], latents[..., CODES:TAIL_BYTE], latents[..., TAIL_BYTE:]
    return codes.view(FP8), scales.view(torch.float32), tail.view(torch.bfloat16)


def dequantised(latents: Tensor, dtype: torch.dtype) -> Tensor:
    codes, scales, tail = latent_parts(latents.contiguous())
    values = codes.to(dtype).unflatten(-1, (-1, SCALED)).mul_(scales[..., None])
    return torch.cat([values.flatten(-2), tail.to(dtype)], -1)


def index_parts(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the codes `[pages, P, INDEX_DIM]` and scales `[pages, P]` of dense pages."""
    size, whole = pages.shape[1], pages.flatten(1)
    codes, scales = whole[:, : size * INDEX_DIM], whole[:, size * INDEX_DIM :]
    return codes.view(FP8).unflatten(1, (size, INDEX_DIM)), scales.view(torch.float32)


def read_tokens(pages: Tensor, table: Tensor, tokens: slice, dtype: torch.dtype) -> Tensor:
    """A copy of some of a table's tokens. Those of page -1 are zeros."""
    position = torch.arange(tokens.start, tokens.stop, device=pages.device)
    page = table[position // pages.shape[1]]
    rows = pages[page, position % pages.shape[1]].to(dtype)
    return rows.masked_fill_((page < 0).view(-1, *[1] * (rows.dim() - 1)), 0)
