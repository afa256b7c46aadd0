"""The indexer loss and its gradients against the float64 oracle."""

import pytest
import torch

from longspan.device import cache
from longspan.ops.indexer_loss import configs, reference
from tests.indexer_loss.cases import TRAINED, arguments, both_stages, check, everything, exact_lse, indexer_loss
from tests.indexer_loss.oracle import dense_loss
from tests.support.compare import assert_accurate, assert_identical
from tests.support.memory import temporary_bytes
from tests.support.sites import Site, everywhere, on, strided


def empty_row(call, row):
    if "indices" in call:
        call["indices"][row] = -1
    else:
        call["ends"][row] = call["starts"][row] - 1


@everywhere
@both_stages
def test_several_tiles_with_and_without_lse(site, stage):
    call = arguments(site, stage, 9 if stage == "sparse" else 70, 150, 80) | {"index_scale": 0.3}
    empty_row(call, 2)
    check(site, call)
    check(site, call, lse=exact_lse(call), sink=None)


@everywhere
@both_stages
def test_float32_with_odd_shapes_strides_and_int64(site, stage):
    call = arguments(site, stage, 3, 21, 19, index=(19, 24), attention=(35, 40), dtype=torch.float32)
    call |= {"scale": -0.3, "sink": site.randn(2, 35)}
    call |= {name: x.long() for name, x in call.items() if name in ("indices", "starts", "ends")}
    call["indices" if stage == "sparse" else "ends"][0, ...].view(-1)[0] = 2**32 + 1
    check(site, {name: strided(x) if torch.is_tensor(x) else x for name, x in call.items()})


@both_stages
def test_the_reference_in_float64_over_several_chunks(stage, monkeypatch):
    monkeypatch.setattr(reference, "MOST_ROWS", 4)
    site = Site("reference", "cpu")
    call = arguments(site, stage, 9, index=(9, 8), attention=(9, 8), dtype=torch.float64)
    results = check(site, call | {"weights": call["weights"].double(), "sink": None})
    assert results["result 0"].dtype == torch.float64


@on("triton")
@pytest.mark.parametrize("with_sink", [True, False])
def test_bands_of_ids_when_the_keys_outgrow_the_cache(site, with_sink, monkeypatch):
    monkeypatch.setattr(cache, "CACHED_BYTES", 1)
    monkeypatch.setattr(cache, "BAND", 16)
    call = arguments(site, "sparse", 4, topk=40)
    call["indices"][0, 0, :16] = call["indices"][1, 0, 16:] = call["indices"][2] = -1
    check(site, call if with_sink else call | {"sink": None})


@on("triton")
def test_dense_chunks_of_queries_and_panels_of_keys(site, monkeypatch):
    monkeypatch.setattr(configs, "WORKSPACE_BYTES", 1)
    monkeypatch.setattr(configs, "PANEL", 256)
    call = arguments(site, "dense", 260, 300)
    call["starts"].clamp_(min=0).div_(4, rounding_mode="floor").add_(210)
    call["ends"].add_(100)
    call["ends"][64:250] = 0
    check(site, call)


@on("triton")
def test_uneven_teams_of_heads_share_the_dense_keys_gradient(site, monkeypatch):
    monkeypatch.setattr(configs, "TEAM_HEADS", 2)
    check(site, arguments(site, "dense", 70, 150, index=(7, 32)))


@everywhere
@both_stages
def test_the_target_follows_one_heads_sink(site, stage):
    call = arguments(site, stage)
    before = check(site, call)["result 0"]
    for value in (9.0, -torch.inf):
        call["sink"][0] = value
        assert not torch.equal(check(site, call)["result 0"], before)


@everywhere
@both_stages
def test_an_empty_row_gives_nothing_even_if_it_holds_nan(site, stage):
    call = arguments(site, stage)
    empty_row(call, -1)
    expected = everything(site, call, deterministic=True)
    for name in ("result 0", "gradient of index_q", "gradient of weights"):
        assert not expected[name][-1].any()
    for name in ("index_q", "weights", "q"):
        call[name][-1] = torch.nan
    assert_identical(everything(site, call, deterministic=True), expected)


@everywhere
@both_stages
def test_keys_that_no_row_has_affect_nothing(site, stage):
    call = arguments(site, stage)
    if stage == "sparse":
        call["indices"][(call["indices"] == 0) | (call["indices"] == 47)] = -1
    else:
        call["starts"].clamp_(min=1), call["ends"].clamp_(max=47)
    expected = everything(site, call, deterministic=True)
    call["kv"][[0, -1]] = call["index_k"][[0, -1]] = torch.nan
    assert_identical(everything(site, call, deterministic=True), expected)


@everywhere
def test_nan_stays_in_its_own_sequence(site):
    call = arguments(site, "dense") | {"starts": site.ints([0] * 3 + [20] * 3), "ends": site.ints([20] * 3 + [48] * 3)}
    expected = everything(site, call)
    call["index_k"][30] = call["index_q"][4] = torch.nan
    actual = everything(site, call)
    assert actual["result 0"][3:].isnan().all()
    for name in actual:
        first = slice(20 if name.endswith("index_k") else 3)
        assert_identical(actual[name][first], expected[name][first])


@everywhere
def test_a_first_tile_of_padding_and_repeated_ids(site):
    call = arguments(site, "sparse", 3, topk=80)
    call["indices"][0, 0, :64] = -1
    call["indices"][1, 0, :40] = 5
    check(site, call)
    check(site, call, deterministic=True)


@everywhere
@both_stages
def test_a_loss_times_zero_gives_zeros_and_attention_gets_no_gradient(site, stage):
    call = arguments(site, stage)
    for name in (*TRAINED, "q", "kv", "sink"):
        call[name].requires_grad_()
    loss = indexer_loss(**call, backend=site.backend)
    assert loss.dtype == torch.float32
    (loss.sum() * 0).backward()
    assert all(not call[name].grad.any() for name in TRAINED)
    assert all(call[name].grad is None for name in ("q", "kv", "sink"))


@everywhere
@both_stages
def test_float16_keeps_a_tiny_upstream_gradient(site, stage):
    call = arguments(site, stage)
    call["index_q"] *= 2**10
    call["index_k"] *= 2**-10
    upstream = site.randn(6)
    large, tiny = (everything(site, call, upstream * size)["gradient of index_k"] for size in (1, 2**-18))
    assert_accurate(tiny.double() * 2**18, large, large, precision=torch.float16)


@everywhere
@both_stages
def test_sinks_that_leave_the_keys_nothing_give_zero(site, stage):
    call = arguments(site, stage)
    call["sink"] += 1000
    assert not any(x.any() for x in everything(site, call).values())


@everywhere
@both_stages
@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"keys": 0}, {"keys": 0, "topk": 0}], ids=str)
def test_nothing_to_do(site, stage, sizes):
    call = arguments(site, stage, **sizes)
    results = everything(site, call)
    assert results["result 0"].shape == (len(call["q"]),)
    assert not any(x.any() for x in results.values())


@both_stages
def test_the_reference_holds_one_chunk(stage, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 2**18)
    site = Site("reference", "cpu")
    call = arguments(site, stage, 1536, 1536, index=(2, 8), attention=(2, 8))
    assert temporary_bytes(lambda: everything(site, call), "cpu") < 1536 * 1536


@everywhere
@both_stages
def test_a_selector_that_imitates_attention_has_no_loss(site, stage):
    call = arguments(site, stage)
    call["q"][:] = call["q"][:, :1].clone()
    # relu(x) - relu(-x) is x
    call |= {"index_q": call["q"] * site.ints([1, -1])[:, None], "index_k": call["kv"][:, 0]}
    call |= {"weights": site.ints([1, -1]).float().repeat(6, 1), "index_scale": call["scale"]}
    assert dense_loss(**call | {"index_q": call["index_q"].double()}).abs().max() < 1e-12
    assert indexer_loss(**call, backend=site.backend).abs().max() < 1e-5


@everywhere
@both_stages
@pytest.mark.parametrize("gain", [2.0**-14, 2.0**11])
def test_float16_with_padding_all_negative_logits_and_any_upstream_size(site, stage, gain):
    call = arguments(site, stage)
    call["q"][..., 0], call["kv"][..., 0] = -8, 8
    call["sink"] -= 20
    call["index_q"][..., 0], call["index_k"][..., 0] = 8, 8
    call["weights"] = -call["weights"].abs()
    check(site, call, gain * site.randn(6), gain)


@everywhere
def test_repeatable_sums_keep_a_small_document_beside_a_large_one(site):
    call = arguments(site, "sparse", dtype=torch.float32)
    call["indices"] = site.ints(torch.randint(24, (6, 1, 16)))
    call["indices"][3:] += 24
    upstream = site.randn(6)
    expected = everything(site, call, upstream)["gradient of index_k"][24:]
    upstream[3:] *= 2.0**-50
    actual = everything(site, call, upstream, deterministic=True)["gradient of index_k"][24:]
    assert_accurate(actual * 2.0**50, expected, expected)
