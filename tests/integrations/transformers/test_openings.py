"""A long document's first tokens, which the dense operator takes under a mask."""

import pytest
import torch

import longspan
from longspan.integrations.transformers import dsa
from tests.integrations.transformers.models import (
    TOKENS,
    TOPK,
    assert_same,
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
from tests.integrations.transformers.test_plain import queries_seen, set_mode

pytestmark = needs("glm_moe_dsa")

# With the tokens that the dense operator takes.
BATCHES = {
    "one document": ([[TOKENS]], 2 * TOPK),
    "two rows": ([[TOKENS], [TOKENS]], 4 * TOPK),
    "only openings": ([[2 * TOPK, 3], [TOPK + 1, TOPK + 2]], 4 * TOPK + 6),
    "only openings, and padding": ([[-3, 2 * TOPK], [TOPK + 1, 2, -TOPK]], 3 * TOPK + 3),
    "mixed and padded": ([[2, 2 * TOPK + 1, -2, 3], [-10, TOPK, 6], [24]], 5 * TOPK + 11),
}


@pytest.fixture
def masking(monkeypatch):
    """The reference stands in for the kernels."""
    monkeypatch.setattr(dsa, "has_kernels_for_runs", lambda q: True)


@pytest.mark.usefixtures("masking")
@pytest.mark.parametrize("rows", BATCHES)
@pytest.mark.parametrize(("mode", "weight"), [("whole", 0), ("whole", WEIGHT), ("checkpointed blocks", WEIGHT)])
def test_each_document_is_as_in_stock(rows, mode, weight, monkeypatch):
    (stock, model), (rows, dense) = pair("glm_moe_dsa"), BATCHES[rows]
    batch, seen = packed(rows), queries_seen(monkeypatch)
    set_mode(longspan.patch(model, indexer_loss_weight=weight), mode, batch, monkeypatch)
    assert_same(results(model, batch), one_by_one(stock, batch, weight))
    assert sum(seen["attention"]) == 3 * dense * (1 if mode == "whole" else 2)


@pytest.mark.usefixtures("masking")
@pytest.mark.parametrize("family", ["glm_moe_dsa", "hy_v4", "axk2", "mistral_large4", "glm5_next"])
def test_rows_without_marks_in_each_family(family, monkeypatch):
    (stock, model), ids, seen = pair(family), random_ids("cpu"), queries_seen(monkeypatch)
    assert_same(*(with_gradients(each, each(ids, use_cache=False).logits) for each in (model, stock)))
    assert bool(seen["attention"]) == (family != "glm5_next")  # it expands pools to ids of its own


@pytest.mark.usefixtures("masking")
@sparse_families
@pytest.mark.parametrize("side", ["none", "left"])
def test_generation_goes_on_from_an_opening(family, side):
    stock, patched = pair(family)
    ids, mask = random_ids("cpu"), padding_mask(side, "cpu")
    assert_same(generate(patched, ids, attention_mask=mask), generate(stock, ids, attention_mask=mask))


@pytest.mark.usefixtures("masking")
@pytest.mark.parametrize("rows", ["one document", "mixed and padded"])
def test_compiled_layers_are_whole_graphs_that_choose_once(rows, monkeypatch):
    torch.compiler.reset()
    (stock, model), batch = pair("glm_moe_dsa"), packed(BATCHES[rows][0])
    model.activation_checkpointing_enable()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    results(model, batch)
    with torch.profiler.profile() as profile:
        actual = results(model, batch)
    assert_same(actual, one_by_one(stock, batch, False))
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["longspan::select_topk"], calls["longspan::attention"]) == (2, 6)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [[[700]], [[90, 410, -7, 193], [150, 550]]], ids=str)
def test_the_mask_and_the_gather_agree_at_the_real_head_size(rows, monkeypatch):
    sizes = {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "kv_lora_rank": 512}
    model = longspan.patch(stock_model("glm_moe_dsa", "cuda", **sizes, index_head_dim=128, index_topk=96).bfloat16())
    layer, batch, seen, both = model.model.layers[0].self_attn, packed(rows, "cuda"), queries_seen(monkeypatch), []
    calls = []
    for opening in (2, 0):
        monkeypatch.setattr(dsa, "OPENING", opening)
        with layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True), torch.no_grad():
            model(**batch, use_cache=False)
        args, kwargs = calls[-1]
        assert bool(getattr(kwargs["attention_mask"].plain[0], "masked", 0)) == bool(opening)
        hidden = kwargs["hidden_states"].requires_grad_()
        out = layer(*args, **kwargs)[0]
        both.append([x.float() for x in (out, *torch.autograd.grad(out, hidden, hidden.detach()))])
    assert seen["attention"]
    for masked, gathered in zip(*both, strict=True):
        assert ((masked - gathered).norm(dim=-1) <= 0.03 * gathered.norm(dim=-1)).all()
