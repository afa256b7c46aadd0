"""Laying packed sequences out in pages, and the byte formats spelled out. It shares no code with longspan."""

import itertools
from typing import NamedTuple

import torch

WILD = 2**31 - 1
FP8 = torch.float8_e4m3fn


def offsets_of(site, lengths):
    return site.ints([0, *itertools.accumulate(lengths)])


class Layout(NamedTuple):
    """Shuffled pages. Unused entries of the table are wild."""

    table: torch.Tensor
    lengths: torch.Tensor
    slots: torch.Tensor  # of the packed tokens
    pages: int
    size: int

    def fill(self, tokens):
        """A cache of the packed tokens, with NaN in every other slot."""
        cache = tokens.new_full((self.pages * self.size, *tokens.shape[1:]), torch.nan, dtype=torch.float64)
        cache[self.slots] = tokens.double()
        return cache.to(tokens.dtype).unflatten(0, (self.pages, self.size))

    def slots_of(self, ids):
        return torch.cat([self.slots, self.slots.new_full((1,), -1)])[ids.long()].int()


def layout_of(site, lengths, size=16, spare_entries=2):
    counts = [-(-length // size) for length in lengths]
    pages = sum(counts) + 2
    table = torch.full((len(lengths), max(counts, default=0) + spare_entries), WILD, dtype=torch.int32)
    slots = [torch.zeros(0, dtype=torch.int64)]
    for row, length, own in zip(table, lengths, torch.randperm(pages)[:-2].split(counts), strict=True):
        row[: len(own)] = own
        slots.append((own[:, None] * size + torch.arange(size)).flatten()[:length])
    return Layout(table.to(site.device), site.ints(lengths), torch.cat(slots).to(site.device), pages, size)


def with_gaps(cache):
    """The same pages, every other one of a larger tensor, as when an engine interleaves its layers."""
    return torch.stack([cache, cache], 1)[:, 1]


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def index_bytes(codes, scales):
    """From [pages, P, 128] and [pages, P]."""
    return torch.cat([as_bytes(codes).flatten(1), as_bytes(scales)], 1).unflatten(1, (-1, 132))


def latent_bytes(codes, scales, tail):
    """From [..., 512], [..., 4] and [..., 64]."""
    return torch.cat([as_bytes(codes), as_bytes(scales), as_bytes(tail)], -1)


def random_latents(site, tokens):
    """Their three parts, with scales that are no powers of two, and their float64 values."""
    codes = (site.randn(tokens, 512) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales, tail = (site.randn(tokens, 4).abs() + 0.5) / 100, site.randn(tokens, 64, dtype=torch.bfloat16)
    values = torch.cat([codes.double() * scales.double().repeat_interleave(128, 1), tail.double()], 1)
    return (codes, scales, tail), values
