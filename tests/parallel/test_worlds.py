"""Worlds of real processes. Starting one is dear, so each runs many checks."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.parallel import errors, results
from tests.parallel.harness import MODEL, Setting
from tests.parallel.launch import launch

PAGE = Path(__file__).parents[2] / "docs/parallel.md"


def run_checks(*plans):
    for setting, checks in plans:
        for check in checks:
            torch.manual_seed(0)
            check(setting)


def the_docs_example(setting):
    names = {}
    with torch.device(setting.device):
        exec(re.search(r"```py\n(.*?)```", PAGE.read_text(), re.S)[1], names)
    assert names["ids"].shape == (1024 // dist.get_world_size(), 1, 64)
    assert all(names[name].grad.count_nonzero() for name in ("q", "kv", "index_k"))


def test_two_ranks():
    checks = (*results.EVERYTHING, results.compiled, errors.wrong_arguments, errors.wrong_groups, the_docs_example)
    checks += (results.numpy_options, results.no_stale_memory_is_sent)
    launch(2, run_checks, (Setting(), checks), (Setting(dtype=torch.bfloat16), results.OPERATORS))


def test_three_ranks():
    checks = (*results.EVERYTHING, results.key_heads_that_do_not_divide, errors.wrong_arguments)
    launch(3, run_checks, (Setting(dtype=torch.float32), checks))


def test_four_ranks():
    launch(4, run_checks, (Setting(), (*results.OPERATORS, results.key_heads_that_do_not_divide, results.subgroups)))


def test_a_rank_that_dies_gives_the_others_an_error():
    launch(3, errors.a_rank_dies, 60, timeout=60)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
@pytest.mark.parametrize("setting", [Setting("cuda", torch.float32), MODEL], ids=["small", "model"])
def test_ranks_on_one_gpu(backend, ranks, setting):
    """NCCL takes one rank a GPU. Gloo lets two share it, so that the kernels see real shards."""
    checks = (*results.EVERYTHING, results.compiled, *[results.no_host_waits] * (backend == "nccl"))
    launch(ranks, run_checks, (setting, checks), backend=backend, device="cuda")
