"""From the pools that Qwen4's indexer chooses to attention's output.

A *pool* is a run of consecutive real tokens, counted from the row's first. A query sees the finished pools that it
chooses, and its own unfinished one. Ids are those of `dsa_layout.py`.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from longspan.integrations.transformers.dsa_layout import SparseLayout
from longspan.ops.attention.api import attention, attention_on_runs, has_kernels_for_runs
from longspan.ops.sparse_attention.api import sparse_attention

# Dense tiles under a mask beat the gather while a query has no more keys before it than this many times those that it
# chooses. That also bounds the mask, at 2 bytes for each chosen key.
DENSE_SURPLUS = 8
DENSE_QUERIES = 1024  # fewer do not fill a GPU with such tiles


class Pools(NamedTuple):
    """Each query's finished pools. Pool `n` of row `b` has the number `b * in_a_row + n`."""

    size: int
    in_a_row: int
    starts: Tensor  # [batch, length]
    ends: Tensor

    def first_ids(self, slots: int) -> Tensor:
        """The id of each pool's first token."""
        numbers = torch.arange(self.starts.shape[0] * self.in_a_row, device=self.starts.device)
        return numbers // self.in_a_row * slots + numbers % self.in_a_row * self.size


def pools_of(layout: SparseLayout, size: int, in_a_row: int) -> Pools:
    batch, length = layout.starts.shape
    starts = (torch.arange(batch, dtype=torch.int32, device=layout.starts.device) * in_a_row)[:, None].expand(
        -1, length
    )
    return Pools(size, in_a_row, starts, starts + (layout.ends - layout.starts) // size)


def runs_of(chosen: Tensor, pools: Pools, layout: SparseLayout) -> Tensor:
    """The first ids of the `chosen` pools, then of the unfinished one, then -1: `[batch, length, count]`."""
    finished = pools.ends - pools.starts
    firsts = torch.where(chosen >= 0, chosen * pools.size + (layout.starts - pools.starts * pools.size)[..., None], -1)
    unfinished = layout.starts + finished * pools.size  # at the query's end if there is none, and so left out
    return pad(firsts, (0, 1), value=-1).scatter_(
        2, finished.clamp(max=chosen.shape[2]).long()[..., None], unfinished[..., None]
    )


def by_id(x: Tensor, layout: SparseLayout) -> Tensor:
    """From `[batch, slots, heads, dim]` to `[ids, heads, dim]`."""
    if layout.slot_of_id is None:
        return x.flatten(0, 1)
    return x[layout.slot_of_id // layout.slots, layout.slot_of_id % layout.slots]


def _slots_of(runs: Tensor, size: int, layout: SparseLayout) -> Tensor:
    """Where in its row each of a query's keys is, with -1 for padding: `[batch, length, keys]`."""
    ids = (runs[..., None] + torch.arange(size, dtype=runs.dtype, device=runs.device)).where(runs[..., None] >= 0, -1)
    ids = ids.flatten(2)
    seen = (ids >= 0) & (ids < layout.ends[..., None])
    slots = ids if layout.slot_of_id is None else layout.slot_of_id[ids.where(seen, 0)]
    return (slots % layout.slots).where(seen, -1)


def attend_in_place(
    q: Tensor, k: Tensor, v: Tensor, runs: Tensor, size: int, layout: SparseLayout, scale: float
) -> Tensor:
    """For a few queries on a cache, which is not copied: each row's key heads become groups of one call."""
    batch, groups = q.shape[0], k.shape[2]
    slots = _slots_of(runs, size, layout).repeat_interleave(groups, 0).transpose(0, 1)
    q, k, v = (x.transpose(0, 1).flatten(1, 2) for x in (q, k, v))
    return sparse_attention(q, k, v, slots, scale=scale).unflatten(1, (batch, -1)).transpose(0, 1)


def attend_to_copies(
    q: Tensor, k: Tensor, v: Tensor, runs: Tensor, size: int, layout: SparseLayout, scale: float
) -> Tensor:
    """`attend_in_place` for a batch-invariant model. The chosen keys are copied, so the heads stay as in training."""
    slots = _slots_of(runs, size, layout)
    rows = torch.arange(q.shape[0], device=q.device)[:, None, None]
    k, v = (x[rows, slots.clamp(min=0)].flatten(0, 2) for x in (k, v))
    ids = torch.arange(slots.numel(), device=q.device).view(slots.shape).where(slots >= 0, -1)
    out = sparse_attention(q.flatten(0, 1), k, v, ids.flatten(0, 1)[:, None], scale=scale, batch_invariant=True)
    return out.unflatten(0, q.shape[:2])


def attend_to_runs(
    q: Tensor, k: Tensor, v: Tensor, runs: Tensor, size: int, layout: SparseLayout, scale: float
) -> tuple[Tensor, ...]:
    """The output and `lse`. `q` is `[batch * length, heads, dim]`, and `k` and `v` are by id."""
    (batch, length, count), runs, ends = runs.shape, runs.flatten(0, 1), layout.ends.flatten()
    if (
        not layout.invariant
        and has_kernels_for_runs(q)
        and size <= 32
        and batch * length >= DENSE_QUERIES
        and layout.slots - length // 2 <= DENSE_SURPLUS * count * size
    ):
        rows = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        offsets = rows * length, rows * layout.slots
        origins = offsets[1][:-1, None].expand(-1, length).flatten()
        return attention_on_runs(
            q, k, v, runs - origins[:, None], ends - origins, length=size, offsets=offsets, longest=layout.slots,
            scale=scale,
        )  # fmt: skip
    options: dict[str, Any] = {"block_size": size, "ends": ends, "scale": scale, "batch_invariant": layout.invariant}
    return tuple(sparse_attention(q, k, v, runs[:, None], return_lse=True, **options))


def attend_to_all(q: Tensor, k: Tensor, v: Tensor, layout: SparseLayout, scale: float) -> tuple[Tensor, ...]:
    """Causal attention's output and `lse`. `q` is `[batch * length, heads, dim]`, and `k` and `v` are by id."""
    (batch, length), real = layout.starts.shape, layout.ends > layout.starts
    k, v = (x.unflatten(0, (batch, layout.slots)) for x in (k, v))
    causal = functools.partial(attention, scale=scale, causal=True, return_lse=True, batch_invariant=layout.invariant)
    if layout.slot_of_id is None:
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length
        return tuple(causal(q, k, v, cu_seqlens_q=offsets))
    order = (~real).flatten().to(torch.uint8).argsort(stable=True)  # padding goes behind the last offset
    results = causal(
        q.index_select(0, order), k, v, cu_seqlens_q=pad(real.sum(1).cumsum(0), (1, 0)),
        key_spans=pad(layout.counts[:, -1:], (1, 0)),
    )  # fmt: skip
    return tuple(torch.zeros_like(x).index_copy_(0, order, x) for x in results)
