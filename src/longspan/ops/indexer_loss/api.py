"""The indexer loss: signature and validation."""

import torch.distributed as dist
from torch import Tensor

from longspan.core.backends import check_backend
from longspan.core.checks import FLOATS, INDICES, check_flag, check_int, check_not_empty, check_tensor, checked_float
from longspan.core.replay import replayed
from longspan.core.sinks import checked_sink
from longspan.core.torch_private import name_of_group
from longspan.ops.indexer_loss import library
from longspan.ops.indexer_loss.problem import Problem


@replayed
def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    *,
    scale: float,
    indices: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    pool_size: int = 1,
    pool_starts: Tensor | None = None,
    index_scale: float | None = None,
    lse: Tensor | None = None,
    sink: Tensor | None = None,
    head_group: "dist.ProcessGroup | None" = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Per row, `KL(p || softmax(score))` over the row's keys.

    `score` is `select_topk`'s. `p` is attention's probability on those keys, summed over heads and
    normalised to 1. Gradients reach `index_q`, `index_k` and `weights` only.

    An index key may stand for a pool of attention's keys, and `p` is then summed over the pool too. Ids and
    ranges always count index keys.

    Args:
        index_q: `[S, Hi, Di]`, the selector's queries.
        index_k: `[Sk, Di]`.
        weights: `[S, Hi]`, of any sign.
        q: `[S, H, D]`, attention's queries.
        kv: `[Sk, G, D]`, attention's keys. Head `h` reads group `h // (H // G)`. With pools, it has its own length.
        scale: multiplies `q.kv`.
        indices: `[S, 1, K]`, for the sparse stage. An id outside `0..Sk-1` is padding; a repeat counts each time.
        starts: `[S]`, for the dense stage. Row `t` has keys `starts[t] <= j < ends[t]`, clamped to `0..Sk`.
        ends: `[S]`.
        pool_size: how many consecutive rows of `kv` each index key stands for. Rows outside `kv` are left out.
        pool_starts: `[Sk]`, the first row of each pool. By default pool `j` starts at `j * pool_size`.
        index_scale: the selector's scale, positive; defaults to `Di ** -0.5`.
        lse: `[S, H]`, attention's own log-sum-exp, sinks included. It saves a pass, and replaces `sink`.
            Pass it if attention also reads other keys, such as a window or an unfinished pool.
        sink: `[n, H]` or `[H]` extra logits in attention's denominator.
        head_group: the ranks that share attention's heads. Each passes its own `q`, `lse` and `sink`,
            and the same other tensors, and gets the whole loss and gradients.
        deterministic: ask for bitwise repeatable gradients.
        backend: `None` (the fastest that fits), `"reference"`, `"triton"` or `"hopper"`.

    Returns:
        float32 `[S]`; 0 for a row without keys.
    """
    _check_operands(index_q, index_k, weights, q, kv)
    pool_size = check_int("pool_size", pool_size, 1)
    _check_pools(index_k, kv, pool_size, pool_starts)
    _check_keys(q, indices, starts, ends)
    deterministic = check_flag("deterministic", deterministic)
    check_backend(backend)
    scale = checked_float("scale", scale)
    if index_scale is None:
        index_scale = index_q.shape[2] ** -0.5
    else:
        index_scale = checked_float("index_scale", index_scale, positive=True)
    sink = checked_sink(sink, q.shape[1], q.device)
    if lse is not None:
        check_tensor("lse", lse, q.shape[:2], FLOATS, q.device)
    if head_group is not None and not (dist.is_available() and isinstance(head_group, dist.ProcessGroup)):
        raise TypeError(f"head_group must be None or a ProcessGroup that holds this rank, got {head_group!r}")

    problem = Problem(
        index_q, index_k, weights, q.detach(), kv.detach(), indices, starts, ends, pool_starts,
        None if sink is None else sink.detach(), None if lse is None else lse.detach(),
        pool_size, scale, index_scale, None if head_group is None else name_of_group(head_group), deterministic,
        backend,
    )  # fmt: skip
    return library.indexer_loss(problem)[0]


def _check_operands(index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, kv: Tensor) -> None:
    check_tensor("index_q", index_q, ("tokens", "heads", "dim"), FLOATS)
    check_not_empty("index_q", index_q, 1, 2)
    (tokens, heads, dim), device = index_q.shape, index_q.device
    check_tensor("index_k", index_k, ("keys", dim), (index_q.dtype,), device)
    check_tensor("weights", weights, (tokens, heads), FLOATS, device)
    check_tensor("q", q, (tokens, "heads", "dim"), FLOATS, device)
    check_not_empty("q", q, 1, 2)
    check_tensor("kv", kv, ("keys", "groups", q.shape[2]), (q.dtype,), device)
    check_not_empty("kv", kv, 1)
    if q.shape[1] % kv.shape[1]:
        raise ValueError(f"q's heads must be a multiple of kv's {kv.shape[1]} groups, got {q.shape[1]}")


def _check_pools(index_k: Tensor, kv: Tensor, pool_size: int, pool_starts: Tensor | None) -> None:
    pools, keys = index_k.shape[0], kv.shape[0]
    if pool_starts is not None:
        check_tensor("pool_starts", pool_starts, (pools,), INDICES, kv.device)
    elif pool_size == 1:
        check_tensor("kv", kv, (pools, *kv.shape[1:]), (kv.dtype,))
    elif not (pools - 1) * pool_size < keys < (pools + 1) * pool_size:
        raise ValueError(
            f"without pool_starts, index_k must have a row for each pool of {pool_size} in kv's {keys} keys "
            f"(an unfinished last pool is optional), got {pools}"
        )


def _check_keys(q: Tensor, indices: Tensor | None, starts: Tensor | None, ends: Tensor | None) -> None:
    if indices is not None:
        if starts is not None or ends is not None:
            raise ValueError("give either indices (sparse) or starts and ends (dense), got both")
        check_tensor("indices", indices, (q.shape[0], 1, "topk"), INDICES, q.device)
    elif starts is None and ends is None:
        raise ValueError("give either indices (sparse) or starts and ends (dense), got neither")
    else:
        check_tensor("starts", starts, (q.shape[0],), INDICES, q.device, or_cpu=True)
        check_tensor("ends", ends, (q.shape[0],), INDICES, q.device, or_cpu=True)
