"""Two processes share attention's heads, unevenly, and each gets the whole loss and gradients."""

import datetime
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.indexer_loss.cases import TRAINED, arguments, check, everything, indexer_loss
from tests.support.compare import results_and_gradients
from tests.support.operators import assert_identical
from tests.support.sites import ON_GPU, Site


def _rank(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    heads = (slice(0, 1), slice(1, 3))[rank]
    for stage in ("sparse", "dense"):
        for site in (Site("triton", "cpu"), Site("reference", "cpu")):
            torch.manual_seed(0)
            call = arguments(site, stage, 4, attention=(3, 32))
            own = {"q": call["q"][:, heads], "sink": call["sink"][heads], "head_group": dist.group.WORLD}
            check(site, call, **own)

    fixed = {name: x for name, x in (call | own).items() if name not in TRAINED}
    compiled = torch.compile(indexer_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    traced = results_and_gradients(partial(compiled, **fixed), {name: call[name] for name in TRAINED}, None)
    assert_identical(traced, everything(site, call | own))
    dist.destroy_process_group()


@pytest.mark.skipif(ON_GPU, reason="the interpreter runs where there is no GPU")
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(_rank, (tmp_path / "store",), nprocs=2)
