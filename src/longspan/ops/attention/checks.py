"""Checks of the options that attention's flat, ranged and paged forms share."""

from torch import Tensor

from longspan.core.backends import MAX_TOKENS, check_backend
from longspan.core.checks import FLOATS, check_flag, check_int, check_not_empty, check_tensor, checked_float
from longspan.core.sinks import checked_sink


def check_queries(q: Tensor) -> None:
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOATS)
    check_not_empty("q", q, 1, 2)


def check_values(q: Tensor, key_name: str, k: Tensor, value_name: str, v: Tensor) -> None:
    """And the keys' heads. The rest of `q` and `k` has been checked."""
    *leading, key_heads, _ = k.shape
    check_tensor(value_name, v, (*leading, key_heads, "dim"), (q.dtype,), q.device)
    check_not_empty(key_name, k, -2)
    check_not_empty(value_name, v, -1)
    if q.shape[1] % key_heads:
        raise ValueError(f"q's heads must be a multiple of {key_name}'s {key_heads} heads, got {q.shape[1]}")


def checked_logits(
    q: Tensor, sink: Tensor | None, scale: float | None, softcap: float | None
) -> tuple[Tensor | None, float, float]:
    """Kernels divide by scale and softcap in float32, so an extreme value is replaced by a safe one that acts alike."""
    sink = checked_sink(sink, q.shape[1], q.device)
    scale = q.shape[2] ** -0.5 if scale is None else checked_float("scale", scale)
    softcap = 0.0 if softcap is None else checked_float("softcap", softcap)
    return sink, 0.0 if -1e-37 < scale < 1e-37 else scale, max(softcap, 1e-20) if 0 < softcap < 1e20 else 0.0


def checked_switches(
    return_lse: bool, query_chunk_size: int, deterministic: bool, backend: str | None
) -> tuple[bool, int, bool]:
    check_backend(backend)
    query_chunk_size = check_int("query_chunk_size", query_chunk_size, 1)
    return check_flag("return_lse", return_lse), query_chunk_size, check_flag("deterministic", deterministic)


def checked_reach(causal: bool, window: tuple[int, int] | None) -> tuple[int, int]:
    """How far a query sees to the left and right of its own position."""
    causal = check_flag("causal", causal)
    if window is None:
        return MAX_TOKENS, 0 if causal else MAX_TOKENS
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be None or a (left, right) pair, got {window!r}")
    window = check_int("window[0]", window[0], -1), check_int("window[1]", window[1], -1)
    left, right = (MAX_TOKENS if side == -1 else min(side, MAX_TOKENS) for side in window)
    return left, 0 if causal else right
