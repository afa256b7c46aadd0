"""Index keys that stand for pools of attention's keys, and attention with several groups of keys."""

import pytest
import torch

from longspan.device import cache
from longspan.ops.indexer_loss import configs
from tests.indexer_loss.cases import arguments, both_stages, check, everything, exact_lse, pooled_arguments
from tests.support.compare import assert_identical
from tests.support.sites import everywhere, on, strided


@everywhere
@both_stages
def test_pools_anywhere_with_groups_of_odd_size(site, stage):
    call = pooled_arguments(site, stage, 3, 2, 4, 70, 20, attention=(6, 24))
    check(site, call | {name: strided(call[name]) for name in ("kv", "pool_starts")})


@everywhere
@both_stages
def test_groups_of_more_heads_than_a_tile_without_pools(site, stage):
    call = arguments(site, stage, 2, 20, attention=(70, 16), dtype=torch.float32)
    check(site, call | {"kv": site.randn(20, 2, 16)})


@everywhere
@pytest.mark.parametrize("keys", [94, 97])
def test_default_pools_are_side_by_side_and_the_last_may_be_unfinished(site, keys):
    call = arguments(site, "dense", 3, 24) | {"kv": site.randn(keys, 1, 32, dtype=torch.float16), "pool_size": 4}
    call["ends"][0] = 24
    check(site, call | {"pool_starts": site.ints(torch.arange(24) * 4)}, pool_starts=None)


@everywhere
@both_stages
def test_lse_brings_other_keys_into_the_denominator(site, stage):
    """A key that every row reads, at a logit that is the same for every row, is a sink."""
    call = pooled_arguments(site, stage, 2, 1, 3)
    call["sink"] += site.ints([6, 0])
    with_other_keys = check(site, call, lse=exact_lse(call), sink=None)["result 0"]
    assert (with_other_keys - everything(site, call | {"sink": None})["result 0"][:, None]).abs().min() > 1e-3


@everywhere
@both_stages
def test_keys_outside_the_pools_and_wild_starts_affect_nothing(site, stage):
    call = pooled_arguments(site, stage, 2, 1, 3)
    call["pool_starts"] = call["pool_starts"].long().clamp(1, len(call["kv"]) - 3)
    call["pool_starts"][22:25] = -5
    expected = everything(site, call, upstream := site.randn(3), deterministic=True)
    call["kv"][[0, -1]] = torch.nan
    call["pool_starts"][22:25] = torch.tensor([2**63 - 1, 2**32 + 1, -(2**63)])
    assert_identical(everything(site, call, upstream, deterministic=True), expected)


@on("triton")
@both_stages
def test_pools_in_bands_and_panels(site, stage, monkeypatch):
    call = pooled_arguments(site, stage, 2, 1, 2, 270, 20)
    if stage == "dense":
        call |= {"starts": site.ints([240, 258]), "ends": site.ints([270, 265])}
    monkeypatch.setattr(cache, "CACHED_BYTES", 1)
    monkeypatch.setattr(cache, "BAND", 16)
    monkeypatch.setattr(configs, "PANEL", 256)
    check(site, call)
