"""Sparse attention: signature and validation."""

from torch import Tensor

from longspan.core.backends import check_backend
from longspan.core.checks import FLOATS, INDICES, check_flag, check_int, check_not_empty, check_tensor, checked_float
from longspan.core.hints import TensorOrPair
from longspan.core.replay import replayed
from longspan.core.sinks import checked_sink
from longspan.ops.sparse_attention import library
from longspan.ops.sparse_attention.problem import Problem


@replayed
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    block_size: int = 1,
    ends: Tensor | None = None,
    scale: float | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """Exact softmax attention of each query over the runs of keys that its ids name.

    Args:
        q: `[S, H, D]`. Head `h` reads group `h // (H // G)`.
        k: `[Sk, G, D]`, the keys.
        v: `[Sk, G, Dv]`, the values.
        indices: `[S, G, K]` ids in any order, or `[S, 1, K]` for all groups. One outside `0..Sk-1` is padding.
            A key that is named twice counts twice.
        block_size: an id names this many consecutive keys, itself the first.
        ends: `[S]`. Query `t` leaves out the keys from `ends[t]` on. The default is `Sk`.
        scale: multiplies `q.k`. The default is `D ** -0.5`.
        sink: `[n, H]` or `[H]` extra logits, not scaled, that carry no value.
        return_lse: also return each row's log-sum-exp.
        deterministic: ask for bitwise repeatable gradients.
        batch_invariant: give a row the same bits in any batch: in training, in prefill and in decoding.
        backend: `None` (the fastest that fits), `"reference"` or `"triton"`.

    Returns:
        `out [S, H, Dv]`; with `return_lse`, also the float32 log-sum-exp `[S, H]`, sinks included.
    """
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOATS)
    check_not_empty("q", q, 1, 2)
    tokens, heads, dim = q.shape
    check_tensor("k", k, ("keys", "groups", dim), (q.dtype,), q.device)
    check_not_empty("k", k, 1)
    groups = k.shape[1]
    if heads % groups:
        raise ValueError(f"q's heads must be a multiple of k's {groups} groups, got {heads}")
    check_tensor("v", v, (k.shape[0], groups, "value dim"), (q.dtype,), q.device)
    check_not_empty("v", v, 2)
    check_tensor("indices", indices, (tokens, "groups", "ids"), INDICES, q.device)
    if indices.shape[1] != 1 and indices.shape[1] != groups:
        raise ValueError(f"indices must have size 1 or k's {groups} groups on axis 1, got shape {list(indices.shape)}")
    if ends is not None:
        check_tensor("ends", ends, (tokens,), INDICES, q.device, or_cpu=True)
    block_size = check_int("block_size", block_size, 1)
    check_backend(backend)
    return_lse = check_flag("return_lse", return_lse)
    deterministic = check_flag("deterministic", deterministic)
    batch_invariant = check_flag("batch_invariant", batch_invariant)
    sink = checked_sink(sink, heads, q.device)
    scale = dim**-0.5 if scale is None else checked_float("scale", scale)
    problem = Problem(q, k, v, indices, ends, sink, block_size, scale, deterministic, batch_invariant, backend)
    out, lse = library.sparse_attention(problem)
    return (out, lse) if return_lse else out
