"""Finding the documents of a DSA model's call that are plain causal attention.

In a document of at most `index_topk` tokens, and in the dense stage, every query reads all the keys before it. The
dense operator does that on keys expanded for each head, at under half the FLOPs of absorbed ones.

In a longer document's *opening*, a query still chooses at least half of its keys. Where there are kernels for it, the
dense operator takes those queries too, under a mask.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from longspan.core.offsets import upload
from longspan.integrations.transformers.inputs import can_read
from longspan.integrations.transformers.records import replaced

OPENING = 2  # times `index_topk`. About there, one more query costs the dense and the sparse kernels the same


class Plain(NamedTuple):
    """The plain documents of one block of tokens. Tokens are numbered within the block."""

    query_offsets: Tensor
    key_offsets: Tensor  # among `keys`
    keys: Tensor | None = None  # the ids that the documents read; None for all
    real: Tensor | None = None  # the tokens that are not padding, if some are and there are no `parts`
    parts: tuple[Tensor, Tensor] | None = None  # the documents' tokens and the others, if there are longer documents
    leading: bool = False  # whether the first of the `parts` comes before the second
    masked: int = 0  # if some of these queries choose their keys: the length of an opening

    @property
    def needs_ids(self) -> bool:
        return self.parts is not None or self.masked > 0


@torch.compiler.disable(reason="the dense stage must read a call's padding, cache or blocks on the host")
def read_ranges(starts: Tensor, ends: Tensor) -> Tensor:
    """Both, on the host. It waits for them."""
    if not can_read(starts):
        raise ValueError("with padding, a cache or a long input, the dense stage needs values: no CUDA graph or meta")
    return torch.stack([starts, ends]).cpu().long()


def whole_rows(batch: int, length: int) -> Tensor:
    """What `read_ranges` would give for rows without padding, cache or documents."""
    ids = torch.arange(batch * length, device="cpu").view(batch, length)
    return torch.stack([ids[:, :1].expand_as(ids), ids + 1])


@torch.compiler.disable
def find_plain(
    ranges: Tensor, device: torch.device, longest: int, opening: int, block_length: int
) -> tuple[Plain | None, ...]:
    """For each block, its documents of at most `longest` tokens, and the first `opening` tokens of the others."""
    starts, ends = ranges
    last_ends = starts.new_zeros(int(starts.max()) + 1).scatter_reduce(0, starts.flatten(), ends.flatten(), "amax")
    short = (last_ends[starts] - starts <= longest) | (ends - starts <= opening)
    blocks = zip(*(x.split(block_length, 1) for x in (starts, ends, short)), strict=True)
    return tuple(_in_block(device, longest, opening, *(x.flatten() for x in block)) for block in blocks)


def _in_block(
    device: torch.device, longest: int, opening: int, starts: Tensor, ends: Tensor, short: Tensor
) -> Plain | None:
    def moved(x: Tensor) -> Tensor:
        return upload(x, device)

    real = ends > starts
    own, mixed = real & short, bool((real & ~short).any())
    tokens = own.nonzero()[:, 0]
    if mixed and not len(tokens):
        return None
    firsts, counts = starts[tokens].unique_consecutive(return_counts=True)
    query_offsets = pad(counts.cumsum(0), (1, 0))
    lengths = ends[tokens[query_offsets[1:] - 1]] - firsts  # a document may have begun before the block
    key_offsets = pad(lengths.cumsum(0), (1, 0))
    keys = torch.arange(int(key_offsets[-1]), device="cpu") + (firsts - key_offsets[:-1]).repeat_interleave(lengths)
    masked = opening if (lengths > longest).any() else 0
    plain = Plain(moved(query_offsets.int()), moved(key_offsets.int()), moved(keys), masked=masked)
    if len(tokens) == len(own):
        return plain
    if mixed or masked:
        leading = bool(own[: len(tokens)].all())
        return replaced(plain, parts=(moved(tokens), moved((~own).nonzero()[:, 0])), leading=leading)
    return replaced(plain, real=moved(tokens))
