"""Sparse MLA at the models' sizes, and its memory."""

import pytest

from longspan.device import cache
from longspan.ops.sparse_mla import reference
from tests.sparse_mla.cases import SCALE, attend, check, everywhere, operands, random_ids, upstream_for
from tests.sparse_mla.oracle import dense_sparse_mla
from tests.support.compare import assert_accurate, assert_identical, results_and_gradients
from tests.support.memory import temporary_bytes
from tests.support.sites import Site, on

MIB = 2**20


@pytest.fixture
def gpu_kernels(site):
    if site.device == "cpu" or site.backend == "reference":
        pytest.skip("a size for kernels on a GPU")


@everywhere
@pytest.mark.parametrize("queries", [1, 5, 300])
def test_glm_decoding_and_prefill(site, gpu_kernels, queries):
    inputs = operands(site, queries, 4096, heads=64)
    check(site, inputs, random_ids(site, inputs, 2048, padding=0.01))


@on("hopper")
@pytest.mark.parametrize("groups", [1, 3])
def test_keys_that_outgrow_the_cache(site, groups, monkeypatch):
    """The forward takes several launches, and the backward meets cold rows."""
    inputs = operands(site, 4501 // groups, 24_000 // groups, heads=groups, groups=groups)
    ids = random_ids(site, inputs, 200)
    in_one_launch = attend(site, ids)(**inputs)
    monkeypatch.setattr(cache, "CACHED_BYTES", 1)
    actual = check(site, inputs, ids)
    assert_identical((actual["result 0"], actual["result 1"]), in_one_launch)


@everywhere
def test_crowded_keys_get_repeatable_gradients(site):
    if site.device == "cpu":
        pytest.skip("only a GPU adds in no fixed order")
    inputs = operands(site, 600, 100, heads=64)
    ids, upstream = random_ids(site, inputs, 256), upstream_for(site, inputs)
    expected = check(site, inputs, ids, upstream=upstream, deterministic=True)
    for _ in range(3):
        assert_identical(results_and_gradients(attend(site, ids, deterministic=True), inputs, upstream), expected)


@everywhere
@pytest.mark.parametrize("deterministic", [False, True])
def test_16k_needs_one_accumulator_row_statistics_and_256_mib(site, gpu_kernels, much_gpu_memory, deterministic):
    inputs = operands(site, 16_384, 16_384, heads=64)
    ids, upstream = random_ids(site, inputs, 2048, padding=0), upstream_for(site, inputs)
    run = attend(site, ids, deterministic=deterministic)
    accumulator = inputs["kv"].numel() * (8 if deterministic else 4)
    used = temporary_bytes(lambda: results_and_gradients(run, inputs, upstream), "cuda")
    assert used < accumulator + 4 * upstream[1].nbytes + 256 * MIB

    sample = inputs | {"q": inputs["q"][-8:]}
    options = {"indices": ids[-8:], "scale": SCALE, "value_dim": 512}
    exact = dense_sparse_mla(**{name: x.double() for name, x in sample.items()}, **options)[0]
    assert_accurate(run(**inputs)[0][-8:], exact, dense_sparse_mla(**sample, **options)[0])


def test_the_reference_holds_one_chunk(monkeypatch):
    site = Site("reference", "cpu")
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 2**16)
    inputs = operands(site, 1024, 1024, heads=2, dim=8)
    run, upstream = attend(site, random_ids(site, inputs, 512), value_dim=8), upstream_for(site, inputs, 8)
    assert temporary_bytes(lambda: results_and_gradients(run, inputs, upstream), "cpu") < 2 * MIB  # all logits: 4
