"""Sparse MLA: signature and validation."""

from torch import Tensor

from longspan.core.backends import check_backend
from longspan.core.checks import FLOATS, INDICES, check_flag, check_int, check_not_empty, check_tensor, checked_float
from longspan.core.hints import TensorOrPair
from longspan.core.replay import replayed
from longspan.core.sinks import checked_sink
from longspan.ops.sparse_mla import library
from longspan.ops.sparse_mla.problem import Problem


@replayed
def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float,
    value_dim: int,
    sink: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """Exact softmax attention of each query over the keys that its ids name.

    Args:
        q: `[S, H, D]`. Head `h` reads group `h // (H // G)`.
        kv: `[Sk, G, D]`, the keys. The values are `kv[..., :value_dim]`.
        indices: `[S, G, K]` ids in any order. One outside `0..Sk-1` is padding; a repeated one counts each time.
        scale: multiplies `q.k`. It has no default, because `D ** -0.5` is wrong for absorbed MLA.
        value_dim: the leading features of a key that are also its value.
        sink: `[n, H]` or `[H]` extra logits, not scaled, that carry no value.
        return_lse: also return each row's log-sum-exp.
        deterministic: ask for bitwise repeatable gradients.
        batch_invariant: give a row the same bits in any batch: in training, in prefill and in decoding.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        `out [S, H, value_dim]`; with `return_lse`, also the float32 log-sum-exp `[S, H]`, sinks included.
    """
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOATS)
    check_not_empty("q", q, 1, 2)
    check_tensor("kv", kv, ("keys", "groups", q.shape[2]), (q.dtype,), q.device)
    check_not_empty("kv", kv, 1)
    if q.shape[1] % kv.shape[1]:
        raise ValueError(f"q's heads must be a multiple of kv's {kv.shape[1]} groups, got {q.shape[1]}")
    check_tensor("indices", indices, (q.shape[0], kv.shape[1], "ids"), INDICES, q.device)
    problem = checked_problem(q, kv, indices, sink, scale, value_dim, deterministic, batch_invariant, backend)
    return_lse = check_flag("return_lse", return_lse)
    out, lse = library.sparse_mla(problem)
    return (out, lse) if return_lse else out


def checked_problem(
    q: Tensor, kv: Tensor, indices: Tensor, sink: Tensor | None, scale: float, value_dim: int, deterministic: bool,
    batch_invariant: bool, backend: str | None,
) -> Problem:  # fmt: skip
    """Checks the arguments from `sink` on."""
    value_dim = check_int("value_dim", value_dim, 1)
    if value_dim > q.shape[2]:
        raise ValueError(f"value_dim must be at most kv's dim {q.shape[2]}, got {value_dim}")
    check_backend(backend)
    return Problem(
        q, kv, indices, checked_sink(sink, q.shape[1], q.device), checked_float("scale", scale), value_dim,
        check_flag("deterministic", deterministic), check_flag("batch_invariant", batch_invariant), backend,
    )  # fmt: skip
