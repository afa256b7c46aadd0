"""Work that a patched model leaves out, and that leaving it out changes nothing."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import longspan
from longspan.core.memory import peak_bytes
from longspan.integrations.transformers import dsa_attention
from longspan.integrations.transformers.families import decoder_of
from longspan.ops.attention import library
from tests.integrations.transformers.draws import adapted
from tests.integrations.transformers.models import (
    TOKENS,
    assert_same,
    gradients,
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
from tests.integrations.transformers.test_plain import queries_seen

LONG = [[13, 11], [TOKENS]]


@sparse_families
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("block", [40, 1000])
def test_checkpointing_chooses_once_and_attends_twice(family, reentrant, block, monkeypatch):
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", block)
    (stock, model), batch = pair(family), packed(LONG)
    longspan.patch(model, indexer_loss_weight=WEIGHT).activation_checkpointing_enable({"use_reentrant": reentrant})
    seen = queries_seen(monkeypatch)
    assert_same(results(model, batch), one_by_one(stock, batch, True))
    assert sum(seen["select_topk"]) == 2 * 2 * TOKENS  # both families have two indexers
    assert sum(seen["sparse_mla"]) == 2 * len(model.model.layers) * 2 * TOKENS
    assert all(layer.gradient_checkpointing for layer in model.model.layers)


@needs("glm_moe_dsa")
@pytest.mark.parametrize(("whole", "weight"), [(True, 0), (False, WEIGHT)])
def test_a_compiled_model_or_layer_chooses_once(whole, weight):
    torch.compiler.reset()
    (stock, model), batch = pair("glm_moe_dsa"), packed([[TOKENS]])
    longspan.patch(model, indexer_loss_weight=weight).activation_checkpointing_enable()
    for module in [model.model] if whole else model.model.layers:
        module.compile(backend="aot_eager")
    results(model, batch)
    with torch.profiler.profile() as profile:
        actual = results(model, batch)
    assert_same(actual, one_by_one(stock, batch, weight))
    assert sum(event.name == "longspan::select_topk" for event in profile.events()) == 2


@needs("glm_moe_dsa")
def test_compiled_layers_under_a_selective_policy_of_the_callers():
    torch.compiler.reset()
    (stock, model), batch = pair("glm_moe_dsa"), packed([[TOKENS]])
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": policy})
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    assert_same(results(model, batch), results(stock, batch))


@sparse_families
def test_without_their_loss_the_index_queries_are_made_once(family, monkeypatch):
    (stock, model), ids, calls = pair(family), random_ids("cpu"), []
    model.activation_checkpointing_enable()
    make = dsa_attention.SparseAttention.make_index_queries
    monkeypatch.setattr(dsa_attention.SparseAttention, "make_index_queries", lambda *x: calls.append(1) or make(*x))
    assert_same(*(with_gradients(each, each(ids, use_cache=False).logits) for each in (model, stock)))
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["glm_moe_dsa", "axk2", "hy_v4", "mistral_large4"])
def test_attention_runs_twice_also_when_the_mlp_must_see_whole_rows(family, monkeypatch):
    """As under expert parallelism, or when router logits are asked for."""
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", 20)
    (stock, model), batch, lengths = pair(family), packed([[13, 11]]), []
    longspan.patch(model, indexer_loss_weight=WEIGHT).activation_checkpointing_enable()
    for layer in (layers := decoder_of(model).layers):
        layer.mlp.register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[1]))
    seen = queries_seen(monkeypatch)
    assert_same(results(model, batch), one_by_one(stock, batch, True))
    assert sum(seen["sparse_mla"]) == 2 * len(layers) * TOKENS
    assert sum(seen["select_topk"]) == sum(layer.self_attn.indexer is not None for layer in layers) * TOKENS
    assert lengths == [TOKENS] * 2 * len(layers)


@needs("glm_moe_dsa")
@pytest.mark.parametrize("block", [40, 1000])
@pytest.mark.parametrize("way", ["selective", "every other layer", "a hook", "router logits", "hidden states"])
def test_other_ways_to_checkpoint(way, block, monkeypatch):
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", block)
    (stock, model), batch = pair("glm_moe_dsa"), packed([[TOKENS], [TOKENS]])
    saved = [torch.ops.aten.mm.default, torch.ops.longspan.select_topk.default]
    selective = {"context_fn": functools.partial(create_selective_checkpoint_contexts, saved)}
    model.activation_checkpointing_enable({"use_reentrant": False} | (selective if way == "selective" else {}))
    if way == "every other layer":
        model.model.layers[1].gradient_checkpointing = False
    if way == "a hook":  # such as a sharding's, which every process must reach equally often
        lengths = set()
        model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, args: lengths.add(args[0].shape[1]))
    assert_same(results(model, batch), results(stock, batch))
    if way == "a hook":
        assert lengths == {TOKENS}
    if (name := way.replace(" ", "_")) in ("router_logits", "hidden_states"):
        assert_same(*(dict(enumerate(m(**batch, **{f"output_{name}": True})[name])) for m in (model, stock)))


@needs("glm_moe_dsa")
@pytest.mark.parametrize("block", [40, 1000])
def test_recomputing_repeats_an_adapters_dropout(block, monkeypatch):
    """The gradient is then the slope of the loss under one seed."""
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", block)
    model = longspan.patch(stock_model("glm_moe_dsa", first_k_dense_replace=3))
    model.activation_checkpointing_enable()
    targets = ["wq_b", "wk", "q_b_proj", "kv_b_proj", "o_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, lora_dropout=0.5, init_lora_weights=False)
    )
    batch, weight = packed(LONG), model.base_model.model.model.layers[2].self_attn.o_proj.lora_A["default"].weight

    def loss_at(values):
        torch.manual_seed(1)
        weight.data = values
        return results(model.train(), batch)["loss"]

    loss_at(start := weight.data)
    slope, step = weight.grad.norm(), 1e-2 * weight.grad / weight.grad.norm()
    assert float(loss_at(start + step) - loss_at(start - step)) / 2e-2 == pytest.approx(float(slope), rel=0.01)


@needs("glm_moe_dsa")
def test_a_long_checkpointed_step_keeps_only_a_few_hidden_states_a_token(monkeypatch):
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", 64)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
    model = longspan.patch(stock_model("deepseek_v32", **sizes), fused_loss=True)
    model.activation_checkpointing_enable()

    def peak(tokens):
        model.zero_grad()
        return peak_bytes(lambda: results(model, packed([[tokens]])), torch.device("cpu"))[1]

    assert (peak(1024) - peak(512)) / 512 < 12 * 256 * 4  # the MLP alone would keep 16


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize("rows", [1, 2])
def test_decoding_whole_rows_passes_no_offsets_or_spans(family, rows, monkeypatch):
    stock, model = pair(family)
    calls, operator, ids = [], library.attention, random_ids("cpu", rows)
    monkeypatch.setattr(library, "attention", lambda call: calls.append(call) or operator(call))
    assert_same(generate(model, ids), generate(stock, ids))
    with torch.no_grad():
        model(ids[:, :1], cache=model(ids, use_cache=True).cache)
    assert all(call.query_offsets is None and call.key_bounds is None for call in calls[-2:])


@sparse_families
@pytest.mark.parametrize("side", ["none", "inside"])
def test_decoding_copies_only_the_chosen_keys_of_a_long_cache(family, side, monkeypatch):
    monkeypatch.setattr(dsa_attention, "CHEAP_KEYS", 0)
    stock, model = pair(family)
    ids, mask = random_ids("cpu"), padding_mask(side, "cpu")
    assert_same(generate(model, ids, attention_mask=mask), generate(stock, ids, attention_mask=mask))


@sparse_families
@pytest.mark.parametrize("change", ["in place", "a new weight", "a hook", "a forward", "an adapter"])
@torch.no_grad()
def test_a_change_to_kv_b_proj_counts_from_the_next_token(family, change):
    def doubled(projection):
        if change == "in place":
            projection.weight.data *= 2
        elif change == "a new weight":
            projection.weight = torch.nn.Parameter(2 * projection.weight)
        elif change == "a hook":
            projection.register_forward_hook(lambda module, args, output: 2 * output)
        else:
            projection.forward = lambda x: 2 * x @ projection.weight.T

    ids, found = random_ids("cpu"), []
    for model in pair(family):
        cache = model.eval()(ids[:, :-2], use_cache=True).cache
        model(ids[:, -2:-1], cache=cache)
        if change == "an adapter":
            adapted(model, "lora", ["kv_b_proj"])
        else:
            doubled(model.model.layers[-1].self_attn.kv_b_proj)
        found.append({"logits": model(ids[:, -1:], cache=cache).logits})
    assert_same(*found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
def test_the_fused_norm_gives_stocks_dtype_and_values(dtype, weight_dtype):
    stock = stock_model("llama").to(weight_dtype)
    stock.model.norm.weight.data.normal_()
    model, x, found = longspan.patch(copy.deepcopy(stock)), torch.randn(5, 32).to(dtype), []
    for norm in (model.model.norm, stock.model.norm):
        (out := norm(x)).sum().backward()
        found.append({"out": out} | gradients(norm))
    assert type(model.model.norm) is not type(stock.model.norm)
    tolerance = 1e-5 if dtype == weight_dtype == torch.float32 else 2**-5
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)
