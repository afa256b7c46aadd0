"""The portable kernels, where several programs share a tile of keys, or a result's features."""

import pytest
import torch

from longspan.ops.attention import configs, triton_backward
from tests.attention import test_ranges
from tests.attention.cases import attend, check, operands, upstream_for
from tests.support.compare import assert_identical, results_and_gradients
from tests.support.sites import on


@pytest.fixture(params=[(2, 1), (3, 2)], ids=str)
def parts(request, monkeypatch):
    """Of three heads, and of the queries."""
    monkeypatch.setattr(triton_backward, "_parts_for", lambda *_: request.param)


@on("triton")
@pytest.mark.usefixtures("parts")
@pytest.mark.parametrize("layout", ["packed", "padded", "plan"])
def test_parts_add_up(site, layout):
    if layout == "plan":
        inputs = operands(site, 140, 70, 3, 1, dtype=torch.float16)
        test_ranges.check(site, inputs, [(0, 140, 3, 40), (130, 135, 50, 60)])
        return
    inputs = operands(site, 130, (2, 40) if layout == "padded" else 75, 6, 2, 32, 16, dtype=torch.float16)
    keys = {"key_spans": [[3, 9], [2, 37]]} if layout == "padded" else {"cu_seqlens_k": [1, 5, 72]}
    bounds = {name: site.ints(x) for name, x in ({"cu_seqlens_q": [2, 9, 128]} | keys).items()}
    check(site, inputs, window=(20, 70), **bounds)


@pytest.mark.gpu
@on("triton")
@pytest.mark.parametrize(("queries", "keys", "heads"), [(2000, 2000, 32), (9000, 77, 1), (3000, 3000, 7)])
def test_few_programs_are_split_and_repeat(site, queries, keys, heads):
    inputs = operands(site, queries, keys, heads, 1, 128, dtype=torch.bfloat16)
    check(site, inputs, causal=queries == keys)
    upstream = upstream_for(site, inputs)
    assert_identical(*(results_and_gradients(attend(site), inputs, upstream) for _ in range(2)))


@on("triton")
@pytest.mark.parametrize(("dim", "value_dim"), [(72, 100), (100, 20), (20, 72)])
def test_slices_of_features(site, dim, value_dim, monkeypatch):
    tiles = configs.Tiles(32, 32, 4, 1, features=64)
    monkeypatch.setattr(configs, "config_for", lambda *_: configs.Config(tiles, tiles, tiles))
    check(site, operands(site, 35, 40, 2, 1, dim, value_dim), causal=True)
