"""Sparse attention at Qwen4's size, and its memory."""

import pytest
import torch

from longspan.ops.sparse_attention import reference, triton_backward
from tests.sparse_attention.cases import attend, check, operands, random_ids, upstream_for
from tests.support.compare import assert_identical, results_and_gradients
from tests.support.memory import temporary_bytes
from tests.support.sites import Site

MIB = 2**20
GPU = Site("triton", "cuda")
QWEN4 = {"heads": 16, "groups": 2, "dims": (256, 256)}


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(1, 4096), (5, 4096), (140, 30_000)])
def test_decoding_and_prefill(queries, keys):
    inputs = operands(GPU, queries, keys, **QWEN4)
    ends = torch.arange(keys - queries, keys, device="cuda") + 1
    check(GPU, inputs, random_ids(GPU, inputs, 513, lists=1, padding=0.01), block_size=4, ends=ends)


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [1, 4])
def test_crowded_keys_get_repeatable_gradients(block_size):
    inputs = operands(GPU, 600, 100)
    ids, upstream = random_ids(GPU, inputs, 64), upstream_for(GPU, inputs)
    expected = check(GPU, inputs, ids, upstream, deterministic=True, block_size=block_size)
    run = attend(GPU, ids, deterministic=True, block_size=block_size)
    for _ in range(3):
        assert_identical(results_and_gradients(run, inputs, upstream), expected)


@pytest.mark.gpu
def test_16k_needs_its_sums_row_statistics_and_the_workspace():
    inputs = operands(GPU, 16_384, 16_384, **QWEN4)
    ends, upstream = torch.arange(16_384, device="cuda") + 1, upstream_for(GPU, inputs)
    run = attend(GPU, random_ids(GPU, inputs, 513, lists=1), block_size=4, ends=ends)
    sums = 4 * (inputs["k"].numel() + inputs["v"].numel())
    used = temporary_bytes(lambda: results_and_gradients(run, inputs, upstream), "cuda")
    assert used < sums + 4 * upstream[1].nbytes + triton_backward.WORKSPACE_BYTES


def test_the_reference_holds_one_chunk(monkeypatch):
    site = Site("reference", "cpu")
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 2**17)
    inputs = operands(site, 256, 1024, heads=8, dims=(4, 4))
    run, upstream = attend(site, random_ids(site, inputs, 128), block_size=4), upstream_for(site, inputs)
    assert temporary_bytes(lambda: results_and_gradients(run, inputs, upstream), "cpu") < 2 * MIB  # all logits: 4
