"""A few queries against many keys, which programs take a share of each."""

from unittest import mock

import pytest
import torch

from longspan.device.launch import Target
from longspan.ops.attention import triton_decode
from tests.attention.cases import attend, operands
from tests.attention.oracle import dense_attention
from tests.support.compare import assert_accurate, assert_identical
from tests.support.memory import temporary_bytes
from tests.support.sites import Site, on, strided


@pytest.fixture(autouse=True)
def merges(monkeypatch):
    """Records the merges. The interpreter gets enough processors for keys to be split."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(triton_decode, "target_of", lambda device: Target("interpreter", 12))
    with mock.patch.object(triton_decode, "merge_splits", wraps=triton_decode.merge_splits) as spy:
        yield spy


def check(site, inputs, **options):
    actual = attend(site, **options)(**inputs)
    exact = dense_attention(**{name: x.double() for name, x in inputs.items()}, **options)
    for results in zip(actual, exact, dense_attention(**inputs, **options), ("out", "lse"), strict=True):
        assert_accurate(*results, inputs["q"].dtype)
    return actual


@on("triton")
@pytest.mark.parametrize(
    ("mask", "split"),
    [({}, True), ({"causal": True}, True), ({"window": (600, 1)}, True), ({"window": (127, 0)}, False)],
    ids=str,
)
def test_packed_keys_with_empty_sequences_and_a_sink_counted_once(site, merges, mask, split):
    inputs = operands(site, 9, 2100, 3, 1, dtype=torch.float16)
    inputs["sink"] += 6  # comparable to the keys' total, and beyond the cap
    offsets = {"cu_seqlens_q": site.ints([1, 2, 3, 8]), "cu_seqlens_k": site.ints([5, 1400, 1400, 2090])}
    check(site, inputs, softcap=3.0, **offsets, **mask)
    assert merges.called == split


@on("triton")
def test_padded_caches_ignore_slots_outside_their_spans(site, merges):
    inputs = operands(site, 3, (3, 800), sinks=None, dtype=torch.float16)
    options = {"cu_seqlens_q": site.ints([0, 1, 2, 3]), "key_spans": site.ints([[7, 790], [20, 23], [9, 9]])}
    clean = check(site, inputs, **options)
    for cache in (inputs["k"], inputs["v"]):
        cache[0, :7] = cache[0, 790:] = cache[1, :20] = cache[1, 23:] = cache[2] = torch.nan
    assert_identical(attend(site, **options)(**inputs), clean)
    assert merges.called


@on("triton")
def test_a_group_wider_than_a_tile_with_odd_dims_and_strides(site, merges):
    inputs = operands(site, 2, 530, 36, 2, dim=24, value_dim=40)
    check(site, {name: strided(x) for name, x in inputs.items()}, causal=True, scale=-0.3)
    assert merges.called


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "hopper"])
def test_one_query_against_a_long_cache_repeats_in_bounded_memory(backend, merges):
    site = Site(backend, "cuda")
    inputs = operands(site, 1, 32_771, 64, 8, 64, dtype=torch.bfloat16)
    assert_identical(check(site, inputs), attend(site)(**inputs))
    assert merges.called
    assert temporary_bytes(lambda: attend(site)(**inputs), site.device) <= 4 * 2**20
