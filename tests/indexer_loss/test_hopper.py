"""The sparse stage's Hopper kernels, at the shapes and ids that take each of their paths."""

import pytest
import torch

from longspan import indexer_loss
from longspan.device import cache
from tests.indexer_loss.cases import arguments, check, everything, exact_lse, pooled_arguments
from tests.support.compare import assert_identical
from tests.support.sites import Site, strided

pytestmark = pytest.mark.gpu
HOPPER = Site("hopper", "cuda")


def call_of(attention, tokens=300, keys=500, topk=200, dtype=torch.bfloat16, index_heads=32):
    """More rows than programs. Their lists end anywhere, and in eighths the indexer's dots are exact."""
    call = arguments(HOPPER, "sparse", tokens, keys, topk, (index_heads, 128), attention, dtype)
    ends = torch.randint(topk // 8, topk + 1, (tokens, 1, 1), device="cuda")
    call["indices"].masked_fill_(torch.arange(topk, device="cuda") >= ends, -1)
    call["indices"][5::7] = -1
    return call | {name: (call[name] * 8).round() / 8 for name in ("index_q", "index_k")}


@pytest.mark.parametrize(
    ("attention", "index_heads", "dtype"),
    [
        ((64, 576), 32, torch.bfloat16),
        ((128, 576), 64, torch.bfloat16),
        ((5, 288), 3, torch.float16),
        ((72, 16), 41, torch.float16),
    ],
    ids=str,
)
def test_heads_and_dims_with_and_without_lse(attention, index_heads, dtype):
    call = call_of(attention, dtype=dtype, index_heads=index_heads)
    check(HOPPER, call)
    check(HOPPER, call, lse=exact_lse(call), sink=None)


def test_long_lists_of_int64_ids_and_odd_strides():
    call = call_of((64, 576), 9, 3000, 2100)
    call["indices"] = call["indices"].long()
    call["indices"][0, 0, 0], call["indices"][1, 0, :1100] = 2**32 + 1, -1
    check(HOPPER, {name: strided(x) if torch.is_tensor(x) else x for name, x in call.items()})


@pytest.mark.parametrize("heads", [64, 128])
def test_bands_of_ids_when_the_keys_outgrow_the_cache(heads, monkeypatch):
    monkeypatch.setattr(cache, "CACHED_BYTES", 1)
    monkeypatch.setattr(cache, "BAND", 80)
    check(HOPPER, call_of((heads, 576)))


@pytest.mark.parametrize("heads", [64, 128])
def test_results_repeat_and_unread_nan_affects_nothing(heads):
    call = call_of((heads, 576), 2000)
    call["indices"][(call["indices"] == 0) | (call["indices"] == 499)] = -1
    expected = everything(HOPPER, call, deterministic=True)
    call["kv"][[0, -1]] = call["q"][5::7] = torch.nan
    for _ in range(20):
        assert_identical(everything(HOPPER, call, deterministic=True), expected)


def test_nan_reaches_only_the_rows_that_read_it_and_their_keys():
    call = call_of((64, 576), 40)
    call["indices"][(call["indices"] == 0) | (call["indices"] == 499)] = -1
    call["index_k"][[0, -1]] = call["index_q"][3] = call["index_q"][5] = call["weights"][5] = torch.nan
    actual, expected = everything(HOPPER, call), everything(Site("triton", "cuda"), call)
    assert not actual["gradient of index_q"][5].any()
    for name in ("result 0", "gradient of index_k", "gradient of weights"):
        assert torch.equal(actual[name].isnan(), expected[name].isnan())


def test_small_weights_and_upstream_gradients_survive_float16():
    call = call_of((64, 576), 40, dtype=torch.float16)
    call["weights"][::2] *= 1e-6
    call["weights"][1] = 0
    check(HOPPER, call, HOPPER.randn(40) * 1e3)


def test_what_it_cannot_take_is_refused_by_name():
    for call, cause in (
        (arguments(HOPPER, "dense"), "it needs ids"),
        (pooled_arguments(HOPPER, "sparse", 4, 1), "no pools"),
        (arguments(HOPPER, "sparse", dtype=torch.float32), "torch.float32 of 2 x 32"),
        (arguments(HOPPER, "sparse", attention=(129, 32)), "129 x 32"),
        (arguments(HOPPER, "sparse", attention=(2, 40)), "2 x 40"),
        (arguments(HOPPER, "sparse", attention=(2, 592)), "2 x 592"),
    ):
        with pytest.raises(ValueError, match=cause):
            indexer_loss(**call, backend="hopper")
