"""Two processes share attention's heads, unevenly, and each gets the whole loss and gradients."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.indexer_loss.cases import TRAINED, arguments, check, everything, indexer_loss
from tests.parallel.launch import launch
from tests.support.compare import results_and_gradients
from tests.support.operators import assert_identical
from tests.support.sites import ON_GPU, Site


def _rank():
    heads = (slice(0, 1), slice(1, 3))[dist.get_rank()]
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


@pytest.mark.skipif(ON_GPU, reason="the interpreter runs where there is no GPU")
def test_two_ranks():
    launch(2, _rank)
