"""The kernels that stand in for torch on offsets that are on a GPU."""

import itertools

import pytest
import torch

import longspan
from longspan.core import replay
from longspan.ops.offsets import triton_kernels
from longspan.ops.offsets.api import ordered_pair
from tests.support.sites import garbage, on, strided


@pytest.fixture(autouse=True)
def kernels_with_small_blocks(monkeypatch):
    monkeypatch.setattr(replay, "on_host", lambda tensor: False)
    monkeypatch.setattr(triton_kernels, "BLOCK", 32)


def clamped(bounds, total):
    """Each value within 0..total, and raised to its predecessor."""
    if bounds.dim() == 2:
        return [clamped(span, total) for span in bounds]
    return [*itertools.accumulate((min(max(x, 0), total) for x in bounds.tolist()), max)]


def rising_with_dips(site, count, dtype):
    return site.ints(torch.arange(count) * 5 + torch.randint(-9, 9, (count,)), dtype)


@on("triton")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("count", [1, 32, 71])
def test_offsets_and_spans_are_put_in_order(site, dtype, count):
    offsets, device = rising_with_dips(site, count, dtype), torch.device(site.device)
    spans = garbage(site.ints(torch.zeros(count - 1, 2), dtype), 300)
    for first, second in ((offsets, spans), (strided(spans), None), (garbage(offsets, 300), strided(offsets))):
        ordered = ordered_pair(first, 300, "first", second, 200, "second", device, None)
        assert all(x.dtype == torch.int32 and x.is_contiguous() for x in ordered)
        assert [x.tolist() for x in ordered] == [clamped(first, 300)] + (
            [] if second is None else [clamped(second, 200)]
        )


@on("triton")
@pytest.mark.parametrize("count", [1, 2, 4, 7, 40])
@pytest.mark.parametrize(("tokens", "first"), [(0, 0), (210, 0), (33, 9), (40, 2**31 - 41)])
def test_causal_ranges(site, count, tokens, first):
    offsets = rising_with_dips(site, count, torch.int64) + first + 2
    pairs = [*itertools.pairwise(clamped(offsets, 2**31 - 1))]
    expected = [next(([a, t + 1] for a, b in pairs if a <= t < b), [0, 0]) for t in range(first, first + tokens)]
    ranges = torch.stack(longspan.causal_ranges(offsets, tokens, query_offset=first), 1)
    assert ranges.dtype == torch.int32 and ranges.tolist() == expected
