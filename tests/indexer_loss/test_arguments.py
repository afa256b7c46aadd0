"""Bad arguments are refused by name."""

import pytest
import torch

import longspan
from tests.indexer_loss.cases import arguments, indexer_loss
from tests.support.sites import Site

CPU = Site(None, "cpu")
BOUNDS = torch.zeros(6, dtype=torch.int32)


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"index_q": half(6, 32)}, ValueError, "index_q must have shape"),
        ({"index_k": half(48, 16)}, ValueError, r"index_k must have shape \[keys, 32\], got \[48, 16\]"),
        ({"index_k": torch.zeros(48, 32)}, TypeError, "index_k must have dtype"),
        ({"weights": half(6, 3)}, ValueError, "weights must have shape"),
        ({"q": half(5, 2, 32)}, ValueError, "q must have shape"),
        ({"q": half(6, 0, 32)}, ValueError, "q must have a positive size"),
        ({"kv": half(47, 1, 32)}, ValueError, r"kv must have shape \[48, 1, 32\]"),
        ({"kv": half(48, 3, 32)}, ValueError, "a multiple of kv's 3 groups, got 2"),
        ({"kv": half(48, 0, 32)}, ValueError, "kv must have a positive size"),
        ({"pool_size": 0}, ValueError, "pool_size must be"),
        ({"pool_size": 4}, ValueError, "a row for each pool of 4 in kv's 48 keys"),
        ({"pool_starts": BOUNDS}, ValueError, r"pool_starts must have shape \[48\]"),
        ({"kv": half(48, 1, 32).to("meta")}, ValueError, "kv must be on device"),
        ({"indices": half(6, 1, 4)}, TypeError, "indices must have dtype"),
        ({"indices": BOUNDS[:, None]}, ValueError, "indices must have shape"),
        ({"indices": None}, ValueError, "got neither"),
        ({"starts": BOUNDS, "ends": BOUNDS}, ValueError, "got both"),
        ({"indices": None, "starts": BOUNDS}, TypeError, "ends must be a tensor"),
        ({"indices": None, "starts": BOUNDS[1:], "ends": BOUNDS}, ValueError, "starts must have shape"),
        ({"scale": None}, TypeError, "scale must be a number"),
        ({"index_scale": 0}, ValueError, "index_scale must be positive"),
        ({"lse": torch.zeros(2, 6)}, ValueError, "lse must have shape"),
        ({"sink": torch.zeros(3)}, ValueError, "sink must have shape"),
        ({"head_group": [0, 1]}, TypeError, "head_group must be None or a ProcessGroup"),
        ({"deterministic": 1}, TypeError, "deterministic must be a bool"),
        ({"backend": "hopper"}, ValueError, "cannot run on backend='hopper'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        indexer_loss(**arguments(CPU, "sparse") | change)


def test_the_parallel_form_refuses_pools():
    with pytest.raises(ValueError, match="pool_size and pool_starts are not supported here"):
        longspan.parallel.indexer_loss(**arguments(CPU, "sparse"), sharding=None, pool_size=4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_the_kernels_name_their_limits():
    with pytest.raises(ValueError, match="an indexer head dim up to 256, got 257"):
        indexer_loss(**arguments(CPU, "sparse", index=(1, 257)), backend="triton")
