"""Chunks and the workspace cap: they bound memory and change no id."""

import re
from functools import partial

import pytest
import torch

import longspan
from tests.select.cases import everywhere, exact_operands, operands
from tests.select.oracle import assert_best_within_rounding, dense_scores, stable_topk
from tests.support.memory import temporary_bytes
from tests.support.sites import Site

GPU = Site(None, "cuda")


def packed_call(site, make, queries=70):
    inputs = make(site, queries, 333, dtype=torch.bfloat16)
    ranges = longspan.causal_ranges(site.ints([0, 100, 290, 290, 331]), queries, query_offset=333 - queries)
    return partial(longspan.select_topk, *inputs, *ranges, 24, backend=site.backend)


@everywhere
@pytest.mark.parametrize("queries", [5, 70])
def test_ids_do_not_depend_on_the_chunk(site, queries):
    select = packed_call(site, exact_operands if site.backend == "reference" else operands, queries)
    whole = select()
    for chunk in (3, 64) if site == ("triton", "cpu") and queries == 70 else (1, 3, 64, 1000):
        assert torch.equal(select(query_chunk_size=chunk), whole)


@everywhere
def test_a_small_cap_names_the_least_that_works_and_is_kept(site):
    select = packed_call(site, exact_operands, 8)
    with pytest.raises(ValueError, match="workspace_bytes must be at least") as error:
        select(workspace_bytes=1)
    least = int(re.search(r"at least (\d+)", str(error.value))[1])
    with pytest.raises(ValueError, match=f"at least {least}"):
        select(workspace_bytes=least - 1)
    for cap in (least, 3 * least):
        assert torch.equal(select(workspace_bytes=cap), select())
        assert temporary_bytes(partial(select, workspace_bytes=cap), site.device) <= cap


@everywhere
def test_only_the_ids_are_kept(site):
    ids = packed_call(site, operands, 5)()
    assert ids.untyped_storage().nbytes() == 5 * 24 * 4


@pytest.mark.gpu
@pytest.mark.parametrize(("chunk", "mebibytes"), [(None, 1024), (8192, 512), (2048, 128)])
def test_peak_memory_follows_the_chunk_at_16k(chunk, mebibytes):
    inputs = operands(GPU, 16384, 16384, 32, 128, torch.bfloat16)
    select = partial(longspan.select_topk, *inputs, *longspan.causal_ranges(GPU.ints([0, 16384]), 16384), 2048)
    chunked = partial(select, query_chunk_size=chunk, workspace_bytes=2**31)
    assert mebibytes * 2**19 < temporary_bytes(chunked, "cuda") <= mebibytes * 2**20
    assert torch.equal(chunked(), select())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "queries", "keys"), [(None, 65_536, 65_536), (None, 1000, 300_000), ("reference", 600, 20_000)]
)
def test_model_sizes_within_the_default_workspace(backend, queries, keys):
    q, k, weights = operands(GPU, queries, keys, 32, 128, torch.bfloat16)
    starts, ends = longspan.causal_ranges(GPU.ints([0, 5001, keys]), queries, query_offset=keys - queries)
    select = partial(longspan.select_topk, q, k, weights, starts, ends, 2048, backend=backend)
    assert temporary_bytes(select, "cuda") <= 256 * 2**20
    rows = torch.linspace(0, queries - 1, 24).long()
    assert_best_within_rounding(select()[rows], dense_scores(q[rows], k, weights[rows]), starts[rows], ends[rows])


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_more_than_2_to_the_31_ids(backend):
    queries = 2**20 + 70
    q, k, weights = exact_operands(GPU, queries, 3000, dtype=torch.bfloat16)
    starts, ends = torch.zeros(2, queries, dtype=torch.int32, device="cuda")
    ends[-70:] = 3000
    ids = longspan.select_topk(q, k, weights, starts, ends, 2048, backend=backend)
    expected = stable_topk(dense_scores(q[-70:], k, weights[-70:], scale=1.0), starts[-70:], ends[-70:], 2048)
    assert torch.equal(ids[-70:], expected) and ids[:-70].max() == -1
