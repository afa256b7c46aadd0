"""fp8 quantisation in PyTorch, a chunk of tokens at a time."""

import torch
from torch import Tensor

from longspan.core.precision import compute_dtype, exact_matmul

FP8_MAX = 448.0
LEAST_RANGE = 1e-4  # a vector of smaller values is scaled as if it reached this
CHUNK_TOKENS = 1024


def quantize(x: Tensor, rotate: bool, values: Tensor, scales: Tensor) -> None:
    dim = x.shape[-1]
    signs = x.new_ones((1, 1), dtype=compute_dtype(x.dtype))
    while rotate and len(signs) < dim:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    for first in range(0, len(x), CHUNK_TOKENS):
        rows = slice(first, first + CHUNK_TOKENS)
        chunk = x[rows]
        if rotate:  # the model rounds the rotated vectors to their own dtype
            chunk = (exact_matmul(chunk.to(signs.dtype), signs) * dim**-0.5).to(x.dtype)
        chunk = chunk.float()
        needed = chunk.abs().amax(-1).clamp(min=LEAST_RANGE) * (1 / FP8_MAX)
        scale = ((needed.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)  # up to a power of two
        scales[rows] = scale.where(needed.isfinite(), torch.nan)
        values[rows] = (chunk / scales[rows, ..., None]).to(values.dtype)
