"""A DSA model's padding, cache and documents, as the selector's ranges.

Each row has `slots` places for keys, cached or new. The latents stay in their slots, padding included, but
transformers stores the index keys with the padding squeezed out. Ranges and ids follow the index keys: the `n`-th
real token of row `b` has the id `b * slots + n`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from longspan.integrations.transformers.context import Share
from longspan.integrations.transformers.dsa_plain import Plain
from longspan.integrations.transformers.records import replaced
from longspan.ops.select.api import causal_ranges


class SparseLayout(NamedTuple):
    """What the layers of a DSA model get in place of a mask."""

    counts: Tensor  # [batch, slots + 1]: transformers' running count of real tokens, which its cache reads
    starts: Tensor  # [batch, length]: each query chooses among the ids `starts <= id < ends`; padding has none
    ends: Tensor
    slot_of_id: Tensor | None  # [batch * slots]: where each id's latent is, if any slot may be padding or free
    documents: Tensor | None  # the offsets of packed documents, if there are any
    share: Share | None = None  # this process's tokens, if it has only some
    block_length: int | None = None  # of a long input's blocks, which are cut along the length
    plain: tuple[Plain | None, ...] = (None,)  # for each block
    chooses: bool = True  # False if every document is plain, so that no ids are needed
    invariant: bool = False  # `patch`'s `batch_invariant`

    @property
    def slots(self) -> int:
        return self.counts.shape[1] - 1

    def for_own_tokens(self, share: Share) -> "SparseLayout":
        """The layout for layers that get only this process's tokens."""
        return replaced(self, starts=share.own(self.starts, 0), ends=share.own(self.ends, 0), share=share)

    def whole_rows(self, keys: Tensor) -> Tensor:
        """The call's keys, `[batch, length, dim]`, from those of the tokens that this process has."""
        return keys if self.share is None else self.share.whole(keys)

    def blocks(self) -> list["SparseLayout"]:
        """The layout of each block's queries."""
        assert self.block_length is not None
        parts = zip(*(x.split(self.block_length, 1) for x in (self.starts, self.ends)), self.plain, strict=True)
        return [replaced(self, starts=a, ends=b, block_length=None, plain=(plain,)) for a, b, plain in parts]


def layout_from_counts(counts: Tensor, length: int, documents: Tensor | None, full: bool) -> SparseLayout:
    """`full` promises that every slot holds a real token."""
    batch, slots = counts.shape[0], counts.shape[1] - 1
    row_starts = torch.arange(batch, device=counts.device)[:, None] * slots
    # For each new token: the id of the next real token from it on, and from just after it on.
    next_ids = (counts[:, slots - length :] + row_starts).int()
    before, through = next_ids[:, :-1], next_ids[:, 1:]
    if documents is None:
        starts = row_starts.int().expand(-1, length)
    else:
        starts = before.flatten()[causal_ranges(documents, batch * length)[0]].view(batch, length)
    if full:
        return SparseLayout(counts, starts, through, None, documents)

    ids_in_row = torch.arange(slots, device=counts.device).repeat(batch, 1)
    # The counts begin with one negative entry for each free slot of a static cache.
    slot = torch.searchsorted(counts, ids_in_row, right=True) - 1 + counts[:, :1]
    slot_of_id = (slot.clamp(0, slots - 1) + row_starts).flatten()  # an arbitrary slot for an unused id
    return SparseLayout(counts, starts, torch.where(through > before, through, starts), slot_of_id, documents)
