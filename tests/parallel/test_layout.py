"""The assignment of tokens to ranks, which needs no processes."""

import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import longspan
from longspan.parallel import Sharding
from longspan.parallel.layout import balanced_layout, contiguous_layout

CPU, TOKENS = torch.device("cpu"), 131_072


def _mixed(seed, longest):
    lengths, bounds = random.Random(seed), [0]
    while bounds[-1] < TOKENS:
        bounds.append(min(bounds[-1] + int(longest ** lengths.random()), TOKENS))
    return bounds


BATCHES = {
    "one document": [0, TOKENS],
    "a ragged end": [0, TOKENS - 37],
    "one long among short": [*range(0, 50_000, 10), *range(53_001, TOKENS, 10), TOKENS],
    "a period of the rank count": list(range(0, TOKENS + 1, 512)),
    "mostly outside the offsets": [70_001, 75_000],
    **{f"mixed up to {longest}, {seed}": _mixed(seed, longest) for longest in (2000, 100_000) for seed in range(3)},
}


@pytest.mark.parametrize("bounds", BATCHES.values(), ids=BATCHES)
def test_eight_ranks_get_even_work_in_whole_tiles(bounds):
    offsets = torch.tensor(bounds)
    tokens = bounds[-1] if bounds[0] == 0 else TOKENS
    layout = balanced_layout(offsets, tokens, 8)
    starts, ends = longspan.causal_ranges(offsets, tokens)
    rows = [layout.positions(rank, CPU) for rank in range(8)]
    pairs = torch.stack([(ends - starts)[own].sum() for own in rows]).double()
    assert (pairs / pairs.mean() - 1).abs().max() < 0.05
    assert all(abs(len(own) / (tokens / 8) - 1) <= 0.02 for own in rows)
    for own in rows:
        jumps = (own.diff() != 1).nonzero() + 1
        assert (jumps % 64 == 0).all()


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=6), st.integers(0, 70), st.integers(1, 9))
def test_every_token_has_one_row(lengths, tail, ranks):
    offsets = torch.tensor(list(itertools.accumulate(lengths)))
    tokens = int(offsets[-1]) + tail
    for layout in (contiguous_layout(tokens, ranks), balanced_layout(offsets, tokens, ranks)):
        rows = [layout.positions(rank, CPU) for rank in range(ranks)]
        assert tuple(map(len, rows)) == layout.sizes
        for padded in (False, True):
            laid = torch.nn.utils.rnn.pad_sequence(rows, True, -1).flatten() if padded else torch.cat(rows)
            slots = layout.slots(CPU, padded=padded)
            assert torch.equal(laid if slots is None else laid[slots], torch.arange(tokens))
            assert layout.slots(CPU, padded=padded) is slots


def test_contiguous_shards_differ_by_one_token():
    assert contiguous_layout(10, 4).runs == [[range(3)], [range(3, 6)], [range(6, 8)], [range(8, 10)]]


def test_a_sharding_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        Sharding.contiguous(8)
