import pytest
import torch

from tests.paged.cases import with_gaps
from tests.paged.checks import check_sparse_mla
from tests.support.sites import Site, every_dtype, on, strided

every_backend = on("reference", "triton", "hopper")
every_layout = pytest.mark.parametrize("arrange", [torch.clone, with_gaps, strided])


@every_backend
@every_dtype
def test_quantised_latents(site, dtype):
    check_sparse_mla(site, True, dtype)


@every_backend
@every_layout
@pytest.mark.parametrize("quantised", [False, True])
def test_any_layout(site, quantised, arrange):
    check_sparse_mla(site, quantised, torch.float16, arrange)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [2, 16, 64, 300])
@pytest.mark.parametrize("quantised", [False, True])
@every_layout
def test_every_way_to_fill_the_gpu(quantised, queries, arrange):
    check_sparse_mla(Site(None, "cuda"), quantised, torch.bfloat16, arrange, queries, 2048)
