"""Sparse MLA on a paged cache: signature and validation."""

from torch import Tensor

from longspan.core import pages
from longspan.core.checks import FLOATS, INDICES, check_flag, check_not_empty, check_tensor
from longspan.core.hints import TensorOrPair
from longspan.core.replay import replayed
from longspan.ops.sparse_mla import library
from longspan.ops.sparse_mla.api import checked_problem


@replayed
def sparse_mla(
    q: Tensor,
    latent_pages: Tensor,
    slots: Tensor,
    *,
    scale: float,
    value_dim: int,
    sink: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> TensorOrPair:
    """`longspan.sparse_mla` on a paged cache, which is read in place. Nothing is differentiable.

    Args:
        q: `[S, H, D]`.
        latent_pages: `[pages, P, D]` in `q`'s dtype, or uint8 `[pages, P, 656]` as `write_latents` fills it.
        slots: `[S, 1, K]`, as `paged.select_topk` returns them. One outside the cache is padding.
        scale: multiplies `q.k`. It has no default, because `D ** -0.5` is wrong for absorbed MLA.
        value_dim: the leading features of a key that are also its value.
        sink: `[n, H]` or `[H]` extra logits, not scaled, that carry no value.
        return_lse: also return each row's log-sum-exp.
        deterministic: does nothing, since there are no gradients.
        batch_invariant: give a row the same bits in any batch. Unless the cache is uint8, they are also those that
            `longspan.sparse_mla` gives with this option.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        `out [S, H, value_dim]`; with `return_lse`, also the float32 log-sum-exp `[S, H]`, sinks included.
    """
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOATS)
    check_not_empty("q", q, 1, 2)
    pages.check_vectors("latent_pages", latent_pages, "q", q, pages.CODES + pages.TAIL, pages.LATENT_BYTES)
    check_tensor("slots", slots, (q.shape[0], 1, "slots"), INDICES, q.device)
    kv = latent_pages[:, :, None]
    problem = checked_problem(q, kv, slots, sink, scale, value_dim, deterministic, batch_invariant, backend)
    return_lse = check_flag("return_lse", return_lse)
    out, lse = library.paged_sparse_mla(problem)
    return (out, lse) if return_lse else out
