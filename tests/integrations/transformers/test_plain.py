"""DSA documents that are plain causal attention: short ones, and all of them in the dense stage."""

import copy

import pytest
import torch

import longspan
from longspan.integrations.transformers import dsa_attention
from longspan.ops.attention import library as attention
from longspan.ops.select import library as select
from longspan.ops.sparse_mla import library as sparse_mla
from tests.integrations.transformers.draws import adapted
from tests.integrations.transformers.models import (
    TOKENS,
    TOPK,
    LargestTensor,
    assert_same,
    devices,
    needs,
    padding_mask,
    pair,
    random_ids,
    sparse_families,
    stock_model,
    with_gradients,
)
from tests.integrations.transformers.packing import one_by_one, packed, results
from tests.integrations.transformers.test_generation import generate
from tests.integrations.transformers.test_indexer_loss import WEIGHT

pytestmark = needs("glm_moe_dsa")

BATCHES = {
    "whole short rows": [[TOPK], [TOPK]],
    "short": [[TOPK, 1, 7, TOPK], [3, 5, TOPK, TOPK]],
    "short and padded": [[-3, TOPK, -6, 7], [5, 2, -17]],
    "a token too long": [[TOPK, TOPK + 1, 7]],
    "mixed and padded": [[4, 15, -2, 3], [-10, TOPK, 6], [24]],
}


def queries_seen(monkeypatch):
    """Each operator's query count in each of its calls."""
    seen = {}

    def watch(library, name):
        operator, counts = getattr(library, name), seen.setdefault(name, [])
        monkeypatch.setattr(library, name, lambda call: counts.append(len(call.q)) or operator(call))

    for library, name in ((attention, "attention"), (select, "select_topk"), (sparse_mla, "sparse_mla")):
        watch(library, name)
    return seen


def dense_pair(family, device="cpu", **options):
    """A stock model that chooses every key, and the same weights in the dense stage."""
    stock, model = stock_model(family, device, index_topk=64), stock_model(family, device)
    model.load_state_dict(stock.state_dict())
    return stock, longspan.patch(model, indexer_stage="dense", **options)


def set_mode(model, mode, batch, monkeypatch):
    if "blocks" in mode:  # three of them
        monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", batch["input_ids"].numel() - 1)
    if "checkpointed" in mode:
        model.activation_checkpointing_enable()


@devices
@pytest.mark.parametrize("rows", BATCHES)
@pytest.mark.parametrize(
    ("family", "mode", "weight"),
    [("glm_moe_dsa", "whole", 0), ("glm_moe_dsa", "checkpointed blocks", WEIGHT), ("deepseek_v32", "blocks", WEIGHT)],
)
def test_short_documents_are_as_if_run_alone(device, rows, family, mode, weight, monkeypatch):
    (stock, model), batch = pair(family, device), packed(BATCHES[rows], device)
    set_mode(longspan.patch(model, indexer_loss_weight=weight), mode, batch, monkeypatch)
    assert_same(results(model, batch), one_by_one(stock, batch, weight))


@pytest.mark.parametrize(
    ("rows", "plain", "sparse"),
    [("whole short rows", 16, 0), ("short", 48, 0), ("short and padded", 22, 0), ("a token too long", 15, 9)],
)
def test_only_long_documents_reach_the_sparse_operators(rows, plain, sparse, monkeypatch):
    seen = queries_seen(monkeypatch)
    pair("glm_moe_dsa")[1](**packed(BATCHES[rows]))
    assert seen["attention"] == [plain] * 3
    assert seen["sparse_mla"] == [sparse] * 3 * bool(sparse)
    assert bool(seen["select_topk"]) == bool(sparse)


@sparse_families
@pytest.mark.parametrize("side", ["none", "left"])
def test_generation_goes_on_from_a_short_prompt(family, side):
    stock, patched = pair(family)
    ids, mask = random_ids("cpu")[:, :TOPK], padding_mask(side, "cpu")[:, 4 : 4 + TOPK]
    assert_same(generate(patched, ids, attention_mask=mask), generate(stock, ids, attention_mask=mask))


@pytest.mark.parametrize("stage", ["sparse", "dense"])
@pytest.mark.parametrize("target", ["q_b_proj", "kv_b_proj"])
def test_each_row_has_its_own_adapter(stage, target):
    models = dense_pair("glm_moe_dsa") if stage == "dense" else pair("glm_moe_dsa")
    ids, mask = random_ids("cpu"), padding_mask("none", "cpu")
    mask[1, :-5] = 0
    call = {"attention_mask": mask, "adapter_names": ["other", "default"]}
    expected, actual = (
        with_gradients(model, model(ids, **call).logits[mask.bool()])
        for model in [adapted(model, "lora by row", [target, "o_proj"]).eval() for model in models]
    )
    assert_same(actual, expected)


@devices
@pytest.mark.parametrize("rows", [[[24], [24]], [[13, 11]], BATCHES["mixed and padded"]], ids=str)
@pytest.mark.parametrize(
    ("family", "mode"), [("deepseek_v32", "whole"), ("glm_moe_dsa", "checkpointed blocks"), ("glm_moe_dsa", "blocks")]
)
def test_the_dense_stage_is_stock_with_every_key_chosen(device, rows, family, mode, monkeypatch):
    (stock, model), batch = dense_pair(family, device, indexer_loss_weight=WEIGHT), packed(rows, device)
    set_mode(model, mode, batch, monkeypatch)
    seen = queries_seen(monkeypatch)
    assert_same(results(model, batch), one_by_one(stock, batch, True))
    assert not seen["select_topk"] and not seen["sparse_mla"]


@sparse_families
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["none", "inside"])
def test_the_dense_stage_generates(family, cache, side):
    stock, model = dense_pair(family)
    ids, options = random_ids("cpu"), {"attention_mask": padding_mask(side, "cpu"), "cache_implementation": cache}
    assert_same(generate(model, ids, **options), generate(stock, ids, **options))


def test_patching_again_ends_the_dense_stage():
    (stock, model), ids = pair("glm_moe_dsa"), random_ids("cpu")
    dense = copy.deepcopy(longspan.patch(model, indexer_stage="dense"))(ids).logits
    assert not torch.allclose(dense, stock(ids).logits, atol=0.1)
    assert_same({"logits": longspan.patch(model)(ids).logits}, {"logits": stock(ids).logits})


def test_the_dense_stage_holds_nothing_as_large_as_queries_x_keys():
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 2, "num_hidden_layers": 1}
    model = longspan.patch(stock_model("deepseek_v32", **sizes), indexer_loss_weight=1.0, indexer_stage="dense")
    ids = random_ids("cpu", 1, tokens := 2100)
    with LargestTensor() as largest:
        model(ids, labels=ids).loss.backward()
    assert tokens < largest.elements < tokens**2 / 2


def test_the_dense_stage_compiles_whole_without_padding():
    torch.compiler.reset()
    model = longspan.patch(
        stock_model("deepseek_v32", num_hidden_layers=1), indexer_loss_weight=1.0, indexer_stage="dense"
    )
    compiled, ids = torch.compile(model, fullgraph=True, backend="aot_eager"), random_ids("cpu")
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    assert_same(*({k.removeprefix("_orig_mod."): x for k, x in results(m, batch).items()} for m in (compiled, model)))
    with pytest.raises(Exception, match="the dense stage must read"):
        compiled(**batch, attention_mask=torch.ones(2, TOKENS, dtype=torch.bool))


def test_a_wrong_stage_is_refused():
    with pytest.raises(ValueError, match="indexer_stage must be 'sparse' or 'dense', got 'warm-up'"):
        longspan.patch(stock_model("glm_moe_dsa"), indexer_stage="warm-up")
    with pytest.raises(ValueError, match="indexer_stage is for models that have an indexer, got llama"):
        longspan.patch(stock_model("llama"), indexer_stage="dense")
