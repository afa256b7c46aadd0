"""A few queries against many keys, which programs take a share of each."""

import itertools
from unittest import mock

import pytest
import torch

from longspan.device.launch import Target
from longspan.ops.attention import configs, triton_decode, triton_shares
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
    with mock.patch.object(triton_decode, "merge_shares", wraps=triton_decode.merge_shares) as spy:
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


def offsets_of(site, lengths, lead=0):
    return site.ints([*itertools.accumulate(lengths, initial=lead)])


def splits_of(merges):
    """Of sequences 0..B-1, in the last call."""
    ledger, _, partial_lse = merges.call_args.args[1]
    return [partial_lse.shape[2]] if ledger is None else ledger[1:-2, triton_shares.SPLITS.value].tolist()


@on("triton")
@pytest.mark.parametrize(("queries", "keys"), [(1, 4500), (70, 1100), (3, (1, 777))], ids=str)
@pytest.mark.parametrize("mask", [{"causal": True}, {"window": (600, 1)}], ids=str)
def test_a_lone_sequence_is_split_without_a_ledger(site, merges, queries, keys, mask):
    inputs = operands(site, queries, keys, 2, 1, sinks=1, dtype=torch.float16)
    check(site, inputs | {"sink": inputs["sink"].half() + 6}, **mask)
    assert merges.call_args.args[1].ledger is None and splits_of(merges)[0] > 1


@on("triton")
@pytest.mark.parametrize("block", [4, triton_shares.BLOCK])
def test_only_the_long_caches_of_a_ragged_batch_are_split(site, merges, monkeypatch, block):
    monkeypatch.setattr(triton_shares, "BLOCK", block)
    queries, keys = [1, 1, 0, 1, 1, 1, 1], [40, 2100, 3000, 0, 300, 800, 17]
    inputs = operands(site, sum(queries) + 3, sum(keys) + 9, 2, 1, dtype=torch.float16)
    check(site, inputs, cu_seqlens_q=offsets_of(site, queries, 2), cu_seqlens_k=offsets_of(site, keys, 5), causal=True)
    splits = splits_of(merges)
    assert splits[1] > splits[5] > 1 and splits[0] == splits[3] == splits[4] == splits[6] == 1


@on("triton")
@pytest.mark.parametrize("mask", [{"causal": True}, {"window": (700, 2)}], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_a_prefill_among_decoders(site, merges, monkeypatch, mask, padded):
    if site.device == "cpu":
        tiles = (configs.Decoding(128, 128, 4, 1, mask_all=False),)
        monkeypatch.setattr(configs, "decoding_for", lambda *_: tiles)
    queries, keys = [1, 150, 2, 70], [1100, 900, 30, 70]
    inputs = operands(site, sum(queries), (4, 1100) if padded else sum(keys), 2, 1, 64, dtype=torch.float16)
    spans = site.ints([[1100 - length, 1100] for length in keys])
    bounds = {"key_spans": spans} if padded else {"cu_seqlens_k": offsets_of(site, keys)}
    check(site, inputs, cu_seqlens_q=offsets_of(site, queries), **bounds, **mask)
    assert splits_of(merges)[1] > 1 == splits_of(merges)[3]


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "queries"), [(64, 128), (128, 3), (128, 17), (128, 128), (256, 1), (256, 100)])
def test_each_tile_on_a_long_cache(merges, dim, queries):
    site = Site(None, "cuda")
    check(site, operands(site, queries, 9001, 8, 2, dim, dtype=torch.bfloat16), causal=True)
    assert splits_of(merges)[0] > 1


@pytest.mark.gpu
def test_a_captured_graph_shares_out_its_work_afresh(merges):
    site = Site(None, "cuda")
    inputs = operands(site, 3, (3, 4000), dtype=torch.bfloat16)
    options = {"cu_seqlens_q": site.ints([0, 1, 2, 3]), "key_spans": site.ints([[0, 4000], [0, 10], [0, 10]])}
    check(site, inputs, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = attend(site, **options)(**inputs)
    options["key_spans"].copy_(site.ints([[0, 5], [7, 3000], [0, 1000]]))
    graph.replay()
    assert splits_of(merges)[0] == 1 < splits_of(merges)[1]
    assert_identical(captured, check(site, inputs, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "hopper"])
def test_one_query_against_a_long_cache_repeats_in_bounded_memory(backend, merges):
    site = Site(backend, "cuda")
    inputs = operands(site, 1, 32_771, 64, 8, 64, dtype=torch.bfloat16)
    assert_identical(check(site, inputs), attend(site)(**inputs))
    assert merges.called
    assert temporary_bytes(lambda: attend(site)(**inputs), site.device) <= 4 * 2**20
