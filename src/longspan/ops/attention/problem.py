"""A validated attention call, as every backend receives it."""

from typing import NamedTuple

import torch
from torch import Tensor

from longspan.ops.attention.plan import Schedule

NARROW_WINDOW = 512  # a window of fewer keys gets smaller tiles
NO_PLAN = (None, None, None, None, None)
NO_RUNS = (None, None, 0, 0)


class Problem(NamedTuple):
    q: Tensor  # [Tq, H, D]
    k: Tensor  # packed [Tk, Hkv, D], padded [B, T, Hkv, D], or with a table paged [pages, P, Hkv, D]
    v: Tensor
    sink: Tensor | None  # [n, H]
    query_offsets: Tensor | None  # [B + 1], ordered and in bounds; None for one sequence
    key_bounds: Tensor | None  # packed: offsets [B + 1]; padded or paged: spans [B, 2]; None for all keys
    table: Tensor | None  # [B, width], resolved as in `ops/pages`
    query_tasks: Tensor | None  # these five are a plan, which excludes offsets, padded keys and windows
    query_entries: Tensor | None
    key_tasks: Tensor | None
    key_entries: Tensor | None
    key_pieces: Tensor | None
    runs: Tensor | None  # these four narrow a causal mask, as in `attention_on_runs`
    run_ends: Tensor | None
    run_length: int
    longest: int
    scale: float
    softcap: float  # 0 is off
    left: int  # keys visible before and after a query's own position
    right: int
    query_chunk_size: int
    deterministic: bool
    batch_invariant: bool
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def by_query(self) -> Schedule | None:
        return _as_schedule(self.query_tasks, self.query_entries)

    @property
    def by_key(self) -> Schedule | None:
        return _as_schedule(self.key_tasks, self.key_entries)

    @property
    def padded(self) -> bool:
        return self.k.dim() == 4

    @property
    def key_tokens(self) -> int:
        """All of them if they are packed, and otherwise the room that each sequence has."""
        return self.k.shape[-3] * (1 if self.table is None else self.table.shape[1])

    @property
    def narrow(self) -> bool:
        return self.left + self.right < NARROW_WINDOW

    @property
    def sequences(self) -> int:
        return 1 if self.query_offsets is None else self.query_offsets.shape[0] - 1


def _as_schedule(tasks: Tensor | None, entries: Tensor | None) -> Schedule | None:
    return None if tasks is None or entries is None else Schedule(tasks.contiguous(), entries.contiguous())
