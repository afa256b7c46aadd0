"""Clamped SwiGLU: signatures and validation."""

import torch
from torch import Tensor

from longspan.core.backends import check_backend
from longspan.core.checks import FLOATS, check_flag, check_tensor, checked_float, plain
from longspan.core.replay import replayed
from longspan.ops.swiglu import library
from longspan.ops.swiglu.problem import Problem


def checked_options(
    alpha: float,
    limit: float | None,
    up_bias: float,
    interleaved: bool,
    out_dtype: torch.dtype | None,
    backend: str | None,
) -> tuple[float, float | None, float, bool]:
    """(alpha, limit, up_bias, interleaved), with the numbers as floats."""
    check_backend(backend)
    interleaved = check_flag("interleaved", interleaved)
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be None or one of {FLOATS}, got {out_dtype!r}")
    if limit is not None:
        limit = plain("limit", limit, torch.float64)
        limit = None if limit == torch.inf else checked_float("limit", limit, positive=True)
    return checked_float("alpha", alpha), limit, checked_float("up_bias", up_bias), interleaved


@replayed
def swiglu(
    x: Tensor,
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`gate * sigmoid(alpha * gate) * (up + up_bias)`, computed in float32 and cast once.

    Args:
        x: `[..., 2 * I]`, holding gate and up.
        alpha: multiplies the gate inside the sigmoid.
        limit: if given, gate is clamped from above and up from both sides. The gradient passes
            at the limit and is zero beyond it.
        up_bias: added to up after the clamp.
        interleaved: gate is the even columns and up the odd ones; otherwise gate is the first half.
        out_dtype: defaults to `x`'s.
        backend: `None` is the fused kernel in eager mode on a GPU, and the plain expression on
            the CPU and under `torch.compile`, which can fuse it with its neighbours.

    Returns:
        `[..., I]`.
    """
    check_tensor("x", x, None, FLOATS)
    if x.dim() == 0 or x.shape[-1] % 2:
        raise ValueError(f"x must have shape [..., 2 * I], with an even last size, got {list(x.shape)}")
    options = checked_options(alpha, limit, up_bias, interleaved, out_dtype, backend)
    return library.swiglu(Problem(x, *options, out_dtype or x.dtype, backend))


def swiglu7(
    x: Tensor,
    alpha: float = 1.702,
    limit: float | None = 7.0,
    out_dtype: torch.dtype | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """The activation of GPT-OSS and MAGI-2: `swiglu` with interleaved columns and `up_bias=1.0`.

    Args:
        x: `[..., 2 * I]`. Gate is the even columns, and up the odd ones.
        alpha: multiplies the gate inside the sigmoid.
        limit: gate is clamped from above and up from both sides; `None` for no clamp.
        out_dtype: defaults to `x`'s.
        backend: `None`, `"reference"` or `"triton"`, as for `swiglu`.

    Returns:
        `[..., I]`.
    """
    return swiglu(x, alpha=alpha, limit=limit, up_bias=1.0, interleaved=True, out_dtype=out_dtype, backend=backend)
