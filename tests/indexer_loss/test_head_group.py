"""Two processes share attention's heads, unevenly, and each gets the whole loss and gradients."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from longspan.ops.indexer_loss.problem import Problem
from tests.indexer_loss.cases import TRAINED, arguments, both_stages, check, everything, indexer_loss
from tests.parallel.launch import launch
from tests.support.compare import results_and_gradients
from tests.support.operators import assert_identical
from tests.support.sites import ON_GPU, Site, everywhere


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


@everywhere
@both_stages
def test_only_the_targets_of_a_rows_own_keys_are_sent(site, stage, monkeypatch):
    """Fresh buffers hold NaN here, and so does a key that no row has. The one rank's sum is what it sends."""
    sent = []
    monkeypatch.setattr(Problem, "sum_over_ranks", lambda self, target: sent.append(target.clone()))
    monkeypatch.setattr(dist, "ProcessGroup", SimpleNamespace)
    call = arguments(site, stage)
    if stage == "dense":
        call["starts"].clamp_(min=1)
        call["ends"][0] = len(call["index_k"]) + 2
    else:
        call["indices"][call["indices"] == 0] = -1
    kv = call["kv"].clone()
    kv[0] = torch.nan
    check(site, call, kv=kv, head_group=SimpleNamespace(group_name="one rank"))
    assert sent and all(((x >= 0) & (x <= call["q"].shape[1])).all() for x in sent)


@pytest.mark.skipif(ON_GPU, reason="the interpreter runs where there is no GPU")
def test_two_ranks():
    launch(2, _rank)
