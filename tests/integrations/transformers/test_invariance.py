"""`batch_invariant`: a token's logits are the same bits however it is computed, and are still stock's."""

import copy

import pytest
import torch
from torch.nn.functional import pad

import longspan
from longspan.integrations.transformers import dsa_attention
from longspan.integrations.transformers.families import FAMILIES
from tests.integrations.transformers.invariant import (
    decoded,
    go_token_by_token,
    invariant_layers,
    positions_of,
    watched_operators,
)
from tests.integrations.transformers.models import assert_same, padding_mask, random_ids, stock_model, with_gradients
from tests.integrations.transformers.packing import packed, results

GLM = "glm_moe_dsa"
MAIN = ["mistral_large4", "dots3_note", "deepseek_v4", "glm5_next", "qwen4", "gpt_oss"]
CHANGES = {"deepseek_v4": {"num_attention_heads": 2}}  # with few heads, its decoding steps would merge outputs
LONG, SHORT = 13, 3  # on either side of every window and top-k


def check_same_bits(family, monkeypatch, device="cpu", thorough=False, **options):
    stock = stock_model(family, device, **CHANGES.get(family, {}))
    stock.set_experts_implementation("eager")
    go_token_by_token(stock, monkeypatch)
    model = longspan.patch(stock, batch_invariant=True, **options)
    long, short = random_ids(device, 1, LONG), random_ids(device, 1, SHORT)
    ids = torch.cat([pad(short, (LONG - SHORT, 0)), long])
    mask = torch.ones_like(ids)
    mask[0, :-SHORT] = 0
    real = mask.bool()
    monkeypatch.setattr(dsa_attention, "CHEAP_KEYS", 0)

    with invariant_layers():
        expected = torch.cat([model.train()(x, use_cache=False).logits[0] for x in (short, long)])
        found = {}
        if not FAMILIES[family].recurrent:
            row = packed([[SHORT, -2, LONG]], device)
            used = row["attention_mask"].bool()
            row |= {"input_ids": row["input_ids"].masked_scatter(used, ids[real]), "labels": None}
            found["packed"] = model(**row, use_cache=False).logits[used]
        with monkeypatch.context() as patches:
            patches.setattr(dsa_attention, "BLOCK_TOKENS", 24)
            model.activation_checkpointing_enable({"use_reentrant": False})
            found["in blocks"] = model(ids, attention_mask=mask, position_ids=positions_of(mask)).logits[real]
        found["padded"] = decoded(model, ids, mask, [7, 11, 12])[real]
        found["alone"] = torch.cat([decoded(model, short, None, [1])[0], decoded(model, long, None, [12])[0]])
        if thorough:
            found["static"] = decoded(model, ids, mask, [12], static=True)[real]
            twice = (decoded(model, x.repeat(2, 1), None, range(1, x.shape[1]))[1] for x in (short, long))
            found["token by token"] = torch.cat(list(twice))
    assert [name for name, logits in found.items() if not torch.equal(logits, expected)] == []


@pytest.mark.parametrize("family", MAIN)
def test_training_prefill_and_decoding_have_the_same_bits(family, monkeypatch):
    check_same_bits(family, monkeypatch)


@pytest.mark.parametrize("family", [GLM, "qwen4"])
def test_the_dense_stage_has_the_same_bits(family, monkeypatch):
    check_same_bits(family, monkeypatch, indexer_stage="dense")


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_same_bits_on_the_kernels(family, monkeypatch):
    check_same_bits(family, monkeypatch, "cuda", thorough=True)


@pytest.mark.parametrize("family", ["mistral_large4", "deepseek_v4", "qwen4", "gpt_oss"])
def test_results_and_gradients_are_stocks(family):
    stock = stock_model(family)
    patched = longspan.patch(copy.deepcopy(stock), batch_invariant=True)
    ids, mask = random_ids("cpu"), padding_mask("left", "cpu")
    assert_same(*(with_gradients(m, m(ids, attention_mask=mask).logits[mask.bool()]) for m in (patched, stock)))


@pytest.mark.parametrize("family", [GLM, "qwen4"])
def test_short_documents_train_the_indexers_as_usual(family):
    stock, batch = stock_model(family), packed([[5], [-2, 3]])
    models = (longspan.patch(copy.deepcopy(stock), indexer_loss_weight=0.5, batch_invariant=x) for x in (True, False))
    assert_same(*(results(model, batch) for model in models))


@pytest.mark.parametrize("family", [GLM, "qwen4"])
@torch.no_grad()
def test_short_rows_run_the_operators_of_long_ones(family):
    """Two references may agree to the bit where their kernels do not."""
    with watched_operators() as calls:
        longspan.patch(stock_model(family), batch_invariant=True)(random_ids("cpu", 1, SHORT))
    assert {name for name, _ in calls} == {"select_topk", "sparse_mla" if family == GLM else "sparse_attention"}


@pytest.mark.parametrize("family", ["dots3_note", "deepseek_v4", "qwen4", "llama"])
@torch.no_grad()
def test_patching_again_replaces_the_option(family):
    model = stock_model(family)
    for options in ({}, {"batch_invariant": True}, {"fused_loss": True}):
        with watched_operators() as calls:
            copy.deepcopy(longspan.patch(model, **options))(random_ids("cpu", 1, 9))
        assert {problem.batch_invariant for _, problem in calls} == {"batch_invariant" in options}


def test_what_cannot_be_invariant_is_refused():
    model = stock_model("mistral")
    with pytest.raises(TypeError, match="batch_invariant"):
        longspan.patch(model, batch_invariant="yes")
    with pytest.raises(ValueError, match="padding inside a sliding window"):
        longspan.patch(model, batch_invariant=True)(random_ids("cpu"), attention_mask=padding_mask("inside", "cpu"))

    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    by_layer = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
    for family, parameters in (("llama", rope), ("gemma3_text", by_layer)):
        with pytest.raises(ValueError, match=r"batch_invariant needs RoPE .* got rope_type 'dynamic'"):
            longspan.patch(model := stock_model(family, rope_parameters=parameters), batch_invariant=True)
        assert not hasattr(model, "longspan_patched")
