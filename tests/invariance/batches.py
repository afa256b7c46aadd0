"""Serving some sequences in random batches, as an engine does."""

import random
from typing import NamedTuple

import torch

from tests.paged.cases import offsets_of


def sized(site, on_cpu, on_gpu):
    return on_gpu if site.device == "cuda" else on_cpu


class Step(NamedTuple):
    sequences: torch.Tensor
    rows: torch.Tensor  # the step's queries, among the packed tokens
    offsets: torch.Tensor  # of those
    lengths: torch.Tensor  # of each sequence so far
    starts: torch.Tensor  # of each sequence, among the packed tokens

    def of_rows(self, values):
        return values.repeat_interleave(self.offsets.diff())


def steps(site, lengths, most, count, seed=0):
    """Each takes up to `most` consecutive tokens, from anywhere, of some of the sequences in any order."""
    generator, starts = random.Random(seed), offsets_of(site, lengths).tolist()
    for _ in range(count):
        sequences = generator.sample(range(len(lengths)), generator.randint(1, len(lengths)))
        reached = [generator.randint(1, lengths[b]) for b in sequences]
        counts = [generator.randint(1, min(most, length)) for length in reached]
        rows = [
            starts[b] + t for b, end, n in zip(sequences, reached, counts, strict=True) for t in range(end - n, end)
        ]
        own_starts = site.ints([starts[b] for b in sequences])
        yield Step(site.ints(sequences), site.ints(rows), offsets_of(site, counts), site.ints(reached), own_starts)


def prefills_and_decoding(site, lengths):
    yield from steps(site, lengths, max(lengths) // 3, sized(site, 1, 6))
    yield from steps(site, lengths, 1, sized(site, 2, 40), seed=1)


def assert_same_bits(actual, whole, rows):
    for got, wanted in zip(actual, whole, strict=True):
        assert got.dtype == wanted.dtype
        assert torch.equal(got.contiguous().view(torch.uint8), wanted.detach()[rows].view(torch.uint8))
