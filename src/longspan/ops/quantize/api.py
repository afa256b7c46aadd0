"""fp8 quantisation for the selector: signature and validation."""

import torch
from torch import Tensor

from longspan.core.backends import check_backend
from longspan.core.checks import FLOATS, check_flag, check_tensor
from longspan.core.replay import replayed
from longspan.ops.quantize import library


@replayed
def quantize_fp8(x: Tensor, *, rotate: bool = True, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Quantise indexer queries or keys as DeepSeek-V3.2 serves them. Nothing is differentiable.

    Args:
        x: keys `[Sk, D]` or queries `[S, H, D]`.
        rotate: first apply the orthonormal Hadamard transform, which spreads outliers over a vector
            and keeps its dot products. `D` must be a power of two, and queries and keys must agree.
        backend: `None` (the fastest that fits), `"reference"` or `"triton"`.

    Returns:
        `float8_e4m3fn` values of `x`'s shape, and a float32 power-of-two scale per vector. Pass the
        keys' scales to `select_topk` as `k_scale`, and multiply its `weights` by the queries'.
    """
    keys = isinstance(x, torch.Tensor) and x.dim() == 2
    check_tensor("x", x, ("tokens", "dim") if keys else ("tokens", "heads", "dim"), FLOATS)
    rotate = check_flag("rotate", rotate)
    check_backend(backend)
    if x.shape[-1] == 0:
        raise ValueError(f"x must have a positive last size, got shape {list(x.shape)}")
    return library.quantize_fp8(library.Problem(x.detach(), rotate, backend))
