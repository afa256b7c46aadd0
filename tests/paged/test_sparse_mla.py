import pytest
import torch

import longspan
from tests.paged.cases import latent_bytes, layout_of, random_latents, with_gaps
from tests.sparse_mla.oracle import dense_sparse_mla
from tests.support.compare import assert_accurate
from tests.support.sites import Site, every_dtype, on, strided

every_backend = on("reference", "triton", "hopper")
every_layout = pytest.mark.parametrize("arrange", [torch.clone, with_gaps, strided])


def check(site, quantised, dtype, arrange=torch.clone, queries=2, count=40):
    if site.backend == "hopper" and dtype == torch.float32:
        pytest.skip("the Hopper backend takes 16 bits")
    layout, q, sink = layout_of(site, [70, 9]), site.randn(queries, 5, 576, dtype=dtype), site.randn(5)
    parts, kv = random_latents(site, 79)
    kv = kv if quantised else kv.to(dtype)
    cache = latent_bytes(*map(layout.fill, parts)) if quantised else layout.fill(kv)
    ids = torch.randint(-1, 79, (queries, 1, count), device=site.device)
    ids[0, 0, 0] = ids[-1] = -1
    slots = layout.slots_of(ids)
    slots[0, 0, 0] = layout.pages * layout.size
    options = {"scale": 0.05, "value_dim": 512, "sink": sink}
    actual = longspan.paged.sparse_mla(q, arrange(cache), slots, **options, return_lse=True, backend=site.backend)
    exact, plain = (
        dense_sparse_mla(q.to(each), kv[:, None].to(each), ids, **options) for each in (torch.float64, dtype)
    )
    for each in zip(actual, exact, plain, ("out", "lse"), strict=True):
        assert_accurate(*each, dtype)


@every_backend
@every_dtype
def test_quantised_latents(site, dtype):
    check(site, True, dtype)


@every_backend
@every_layout
@pytest.mark.parametrize("quantised", [False, True])
def test_any_layout(site, quantised, arrange):
    check(site, quantised, torch.float16, arrange)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [2, 16, 64, 300])
@pytest.mark.parametrize("quantised", [False, True])
@every_layout
def test_every_way_to_fill_the_gpu(quantised, queries, arrange):
    check(Site(None, "cuda"), quantised, torch.bfloat16, arrange, queries, 2048)
