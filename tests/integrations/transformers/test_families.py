"""The families that change steps of the sparse layer, against stock. The other files try each feature on GLM."""

import copy
import pickle
import sys

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import longspan
from longspan.integrations.transformers.families import REFUSED, decoder_of
from longspan.ops.swiglu import api as swiglu
from tests.integrations.transformers import family_table
from tests.integrations.transformers.models import (
    LargestTensor,
    assert_same,
    devices,
    needs,
    padding_mask,
    pair,
    random_ids,
    stock_model,
)
from tests.integrations.transformers.packing import one_by_one, packed, results
from tests.integrations.transformers.test_generation import generate
from tests.integrations.transformers.test_indexer_loss import WEIGHT
from tests.integrations.transformers.test_plain import dense_pair, set_mode

MISTRAL, DOTS = "mistral_large4", "dots3_note"
kin = pytest.mark.parametrize("family", ["axk2", "hy_v4", "hy_v4_vl", MISTRAL, DOTS])
MIXED = [[5, 16, -2], [-4, 19]]  # documents under and over the budget, and padding


@kin
@devices
def test_a_packed_step_with_the_indexer_loss_is_each_document_alone(family, device, monkeypatch):
    (stock, model), batch = pair(family, device), packed(MIXED, device)
    expected = one_by_one(stock, batch, True)
    longspan.patch(model, indexer_loss_weight=WEIGHT)
    for mode in ("blocks", "checkpointed", "checkpointed blocks"):
        with monkeypatch.context() as patch:
            set_mode(other := pickle.loads(pickle.dumps(model)), mode, batch, patch)
            assert_same(results(other, batch), expected)


@kin
def test_the_dense_stage(family):
    (stock, model), batch = dense_pair(family, indexer_loss_weight=WEIGHT), packed([[-2, 11, 10]])
    assert_same(results(model, batch), one_by_one(stock, batch, True))


@kin
@devices
@pytest.mark.parametrize(("cache", "beams"), [("dynamic", 2), ("static", 1)])
def test_generate(family, device, cache, beams):
    stock, model = pair(family, device)
    ids, mask = random_ids(device), padding_mask("left", device)
    options = {"attention_mask": mask, "cache_implementation": cache, "num_beams": beams, "max_new_tokens": 3}
    assert_same(generate(model, ids, **options), generate(stock, ids, **options))


@pytest.mark.parametrize("family", ["axk2", "hy_v4", MISTRAL, DOTS])
def test_no_tensor_is_as_large_as_queries_x_keys(family):
    """On a CPU the largest are the references' chunks of queries."""
    model = stock_model(family, num_attention_heads=1, num_key_value_heads=1, index_n_heads=2)
    longspan.patch(model, indexer_loss_weight=1.0, query_chunk_size=128)
    ids = random_ids("cpu", 1, tokens := 1600)
    with LargestTensor() as largest:
        model(ids, labels=ids, attention_mask=torch.arange(tokens)[None] > 2).loss.backward()
    assert tokens < largest.elements < tokens**2 / 2


@kin
@devices
def test_bfloat16_weights_are_as_close_to_float32_as_in_stock(family, device):
    """Some of a family's weights stay in float32. Every key and expert is chosen, so no rounding flips a choice."""
    changes, batch = {"index_topk": 12, "num_experts_per_tok": 4}, packed([[12], [12]], device)
    exact = stock_model(family, device, **changes)
    stock = type(exact)._from_config(copy.deepcopy(exact.config), dtype=torch.bfloat16).to(device)
    stock.load_state_dict(exact.state_dict())
    model = longspan.patch(copy.deepcopy(stock))
    with torch.no_grad():
        expected = exact(**batch).logits
        for steps in ([12], [5, 7]):  # plain attention alone, and then the sparse path
            errors = []
            for each in (model, stock):
                cache = transformers.DynamicCache(config=each.config)
                logits = [each(part, cache=cache).logits for part in batch["input_ids"].split(steps, 1)]
                errors.append((torch.cat(logits, 1) - expected).norm())
            assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("family", ["hy_v4", "hy_v4_vl"])
def test_clamped_experts_run_on_swiglu(family, monkeypatch):
    (stock, model), limits, batch = pair(family), [], packed([[12]])
    module = sys.modules["longspan.integrations.transformers.hy_v4"]
    monkeypatch.setattr(module, "swiglu", lambda x, limit: limits.append(limit) or swiglu.swiglu(x, limit=limit))
    assert_same(results(model, batch), results(stock, batch))
    assert set(limits) == {1.5}


def test_a_recomputed_layer_reads_the_latents_that_it_first_read():
    """Stock keeps only the latest, so it is compared without checkpointing."""
    (stock, model), batch = pair(MISTRAL, no_rope_layers=[1] * 4, kv_source_layers=[0, 0, 2, 2]), packed([[20]])
    expected, wrapped = results(stock, batch), copy.deepcopy(model)
    model.activation_checkpointing_enable()
    assert_same(results(model, batch), expected)
    apply_activation_checkpointing(wrapped, check_fn=lambda module: module in decoder_of(wrapped).layers)
    found = results(wrapped, batch, use_cache=False)
    assert_same({name.replace("._checkpoint_wrapped_module", ""): x for name, x in found.items()}, expected)


def test_a_cropped_cache_keeps_the_index_keys_of_a_layer_that_shares_latents():
    """Stock loses them, so it is compared without prompt lookup."""
    (stock, model), ids = pair(MISTRAL), random_ids("cpu", 1, 8).repeat(1, 3)
    assert_same(generate(model, ids, prompt_lookup_num_tokens=3), generate(stock, ids))


def test_shared_latents_refuse_a_reentrant_checkpoint():
    model = pair(MISTRAL)[1]
    model.activation_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="loses the gradient of shared latents"):
        results(model, packed([[20]]))


def test_dots3_with_full_attention_in_place_of_indexers():
    stock, model = pair(DOTS, use_dsa=False)
    batch = packed(MIXED)
    assert_same(results(model, batch), one_by_one(stock, batch, False))
    with pytest.raises(ValueError, match="for models that have an indexer, got dots3_note with use_dsa=False"):
        longspan.patch(model, indexer_loss_weight=WEIGHT)


@needs(DOTS)
def test_dots3s_text_model_with_its_own_head():
    stock = transformers.Dots3NoteForCausalLM(stock_model(DOTS).config.text_config)
    model, batch = longspan.patch(copy.deepcopy(stock), indexer_loss_weight=WEIGHT, fused_loss=True), packed(MIXED)
    assert_same(results(model, batch), one_by_one(stock, batch, True))


@pytest.mark.parametrize("model_type", ["minimax_m3_vl", "minimax_m3_vl_text", "kolibri1_1"])
def test_the_other_families_with_an_indexer_are_refused_by_name(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model, name = transformers.PreTrainedModel(transformers.PreTrainedConfig()), model_type.removesuffix("_text")
    model.config = transformers.AutoConfig.for_model(model_type)
    with pytest.raises(ValueError, match=f"does not support '{name}' models: {REFUSED[name]}"):
        longspan.patch(model)


def test_the_docs_table_of_families_is_current():
    assert family_table.PAGE.read_text() == family_table.page_text(), f"run python -m {family_table.__name__}"
