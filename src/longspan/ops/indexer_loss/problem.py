"""A validated indexer-loss call, as every backend receives it."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from longspan.core import tape
from longspan.core.precision import compute_dtype
from longspan.core.torch_private import group_named


class Problem(NamedTuple):
    index_q: Tensor  # [S, Hi, Di]
    index_k: Tensor  # [Sk, Di]
    weights: Tensor  # [S, Hi]
    q: Tensor  # [S, H, D]
    kv: Tensor  # [Sk, G, D]; with pools it has its own length
    indices: Tensor | None  # [S, 1, K] in the sparse stage
    starts: Tensor | None  # [S] in the dense stage
    ends: Tensor | None
    pool_starts: Tensor | None  # [Sk]. Backends get None only if each index key stands for the same row of kv
    sink: Tensor | None  # [n, H]
    lse: Tensor | None  # [S, H]
    pool_size: int
    scale: float
    index_scale: float
    head_group: str | None  # a process group's name, since an op's arguments cannot be objects
    deterministic: bool
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(torch.promote_types(self.index_q.dtype, self.q.dtype))

    @property
    def empty(self) -> bool:
        no_slots = self.indices is not None and self.indices.shape[2] == 0
        return no_slots or 0 in (len(self.q), len(self.index_k), len(self.kv))

    @property
    def group_heads(self) -> int:
        return self.q.shape[1] // self.kv.shape[1]

    def sum_over_ranks(self, target: Tensor) -> None:
        if self.head_group is not None:
            tape.spoil()
            dist.all_reduce(target, group=group_named(self.head_group))


class Results(NamedTuple):
    """The loss, and what the backward reads. The *target* is `p` before it is normalised."""

    loss: Tensor  # [S]
    score_lse: Tensor  # [S], the scores' log-sum-exp
    mass: Tensor  # [S], the target's sum; 0 marks a row that gives no loss and no gradient
    target: Tensor  # [S, K] in the sparse stage, else empty
    lse: Tensor  # [S, H] if the caller gave none, else empty


Gradients = tuple[Tensor, Tensor, Tensor]  # of index_q, index_k and weights
