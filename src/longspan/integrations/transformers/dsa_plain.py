"""Finding the documents of a DSA model's call that are plain causal attention.

In a document of at most `index_topk` tokens, and in the dense stage, every query reads all the keys before it. The
dense operator does that on keys expanded for each head, at under half the FLOPs of absorbed ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from longspan.core.offsets import upload
from longspan.integrations.transformers.inputs import can_read
from longspan.integrations.transformers.records import replaced


class Plain(NamedTuple):
    """The plain documents of one block of tokens. Tokens are numbered within the block."""

    query_offsets: Tensor
    key_offsets: Tensor  # among `keys`
    keys: Tensor | None = None  # the ids that the documents read; None for all
    real: Tensor | None = None  # the tokens that are not padding, if some are and there are no `parts`
    parts: tuple[Tensor, Tensor] | None = None  # the documents' tokens and the others, if there are longer documents


@torch.compiler.disable(reason="the dense stage must read a call's padding, cache or blocks on the host")
def find_plain(starts: Tensor, ends: Tensor, longest: int, block_length: int) -> tuple[Plain | None, ...]:
    """For each block, its documents of at most `longest` tokens. It waits for the ranges, `[batch, length]`."""
    if not can_read(starts):
        raise ValueError("with padding, a cache or a long input, the dense stage needs values: no CUDA graph or meta")
    device, (starts, ends) = starts.device, torch.stack([starts, ends]).cpu().long()
    last_ends = starts.new_zeros(int(starts.max()) + 1).scatter_reduce(0, starts.flatten(), ends.flatten(), "amax")
    short = last_ends[starts] - starts <= longest
    blocks = zip(*(x.split(block_length, 1) for x in (starts, ends, short)), strict=True)
    return tuple(_in_block(device, *(x.flatten() for x in block)) for block in blocks)


def _in_block(device: torch.device, starts: Tensor, ends: Tensor, short: Tensor) -> Plain | None:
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
    plain = Plain(moved(query_offsets.int()), moved(key_offsets.int()), moved(keys))
    if mixed:
        return replaced(plain, parts=(moved(tokens), moved((~own).nonzero()[:, 0])))
    return plain if len(tokens) == len(own) else replaced(plain, real=moved(tokens))
