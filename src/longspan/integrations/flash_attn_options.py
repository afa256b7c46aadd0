"""FlashAttention's options as longspan's, and longspan's `lse` as FlashAttention's."""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor

from longspan.core.checks import check_int, checked_float

Window = Sequence[int] | Tensor


class Options(TypedDict):
    """Keywords that the flat and the paged attention share."""

    scale: float | None
    causal: bool
    window: tuple[int, int]
    softcap: float
    deterministic: bool
    return_lse: bool


def checked_options(
    dropout_p: float, softmax_scale: float | None, causal: bool, window_size: Window, softcap: float,
    alibi_slopes: Tensor | None, deterministic: bool,
) -> Options:  # fmt: skip
    """The operators accept whatever this returns, so a cache can be written between the two."""
    if checked_float("dropout_p", dropout_p) != 0:
        raise NotImplementedError(f"dropout_p must be 0, since longspan has no attention dropout, got {dropout_p}")
    if alibi_slopes is not None:
        raise NotImplementedError("alibi_slopes must be None, since longspan has no ALiBi")
    return Options(
        scale=None if softmax_scale is None else checked_float("softmax_scale", softmax_scale),
        causal=_checked_switch("causal", causal),
        window=_checked_window(window_size),
        softcap=checked_float("softcap", softcap),
        deterministic=_checked_switch("deterministic", deterministic),
        return_lse=True,
    )


def _checked_switch(name: str, value: object) -> bool:
    """FlashAttention's bindings also take 0, 1 and None."""
    if value not in (False, True, None):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__} {value!r}")
    return bool(value)


def _checked_window(window_size: Window) -> tuple[int, int]:
    """Every negative side is unbounded."""
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"window_size must be a (left, right) pair, got {window_size!r}")
    left, right = (check_int("window_size", x.item() if isinstance(x, Tensor) else x, -(2**63)) for x in sides)
    return max(left, -1), max(right, -1)


def head_major_lse(lse: Tensor) -> Tensor:
    """`[..., tokens, heads]` as a contiguous `[..., heads, tokens]`, with +inf for a row that sees no key."""
    return lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()
