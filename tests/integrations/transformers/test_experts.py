"""The routed experts of GLM-5.2 and DeepSeek-V3.2, against stock's."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import longspan
from longspan.integrations.transformers.experts import GroupedExperts
from tests.integrations.transformers.models import (
    assert_same,
    devices,
    gradients,
    needs,
    pair,
    random_ids,
    sparse_families,
    stock_model,
    with_gradients,
)

GLM, HIDDEN, EXPERTS = "glm_moe_dsa", 64, 6
pytestmark = needs(GLM)


def experts_of(model):
    return model.model.layers[1].mlp.experts


def stock_and_ours(device="cpu", family=GLM):
    """With weights that every dtype holds."""
    stock = stock_model(family, device, hidden_size=HIDDEN, n_routed_experts=EXPERTS).bfloat16().float()
    stock.set_experts_implementation("grouped_mm")
    return experts_of(stock), experts_of(longspan.patch(copy.deepcopy(stock)))


def routed(tokens, choices, device="cpu"):
    """No token goes to the third expert."""
    scores = torch.rand(tokens, EXPERTS).index_fill(1, torch.tensor(2), -1)
    weights, index = scores.topk(choices)
    hidden, upstream = torch.randn(2, tokens, HIDDEN).bfloat16().float()
    return [x.to(device) for x in (hidden, index, 2.5 * weights, upstream)]


def results(experts, batch, dtype=torch.float32, run=None):
    hidden, index, weights, upstream = batch
    hidden, weights = hidden.to(dtype).clone().requires_grad_(), weights.clone().requires_grad_()
    experts.zero_grad()
    out = (run or experts)(hidden, index, weights)
    out.backward(upstream.to(out.dtype))
    return {"out": out.detach(), "hidden": hidden.grad, "weights": weights.grad} | gradients(experts)


def one_by_one(stock, batch):
    """Stock's loop over the experts, in float64."""
    exact = copy.deepcopy(stock).double()
    exact.config._experts_implementation = "eager"
    return results(exact, batch, torch.float64)


def assert_as_close_as_stocks(actual, stocks, expected):
    for name, exact in expected.items():
        assert actual[name].dtype == stocks[name].dtype, name
        assert (actual[name] - exact).norm() <= 1.5 * (stocks[name] - exact).norm(), name


@devices
@sparse_families
@pytest.mark.parametrize(("tokens", "choices"), [(1, 2), (37, 1), (37, 2), (37, 5)])
def test_outputs_and_gradients_are_stocks(family, tokens, choices, device):
    (stock, ours), batch = stock_and_ours(device, family), routed(tokens, choices, device)
    assert isinstance(ours, GroupedExperts)
    assert_same(results(ours, batch), {name: x.float() for name, x in one_by_one(stock, batch).items()})


def test_no_tokens():
    found = results(stock_and_ours()[1], routed(0, 2))
    assert found["out"].shape == (0, HIDDEN)
    assert not found["down_proj"].any()


@devices
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_exact_as_stocks(device, autocast):
    (stock, ours), batch = stock_and_ours(device), routed(200, 4, device)
    expected, dtype = one_by_one(stock, batch), torch.float32 if autocast else torch.bfloat16
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert_as_close_as_stocks(*(results(x.bfloat16(), batch, dtype) for x in (ours, stock)), expected)


@devices
def test_compiled_and_checkpointed(device):
    torch.compiler.reset()
    (stock, ours), batch = stock_and_ours(device), routed(200, 4, device)
    expected, backend = one_by_one(stock, batch), "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda *x: checkpoint(ours, *x, use_reentrant=False), fullgraph=True, backend=backend)
    actual = results(ours.bfloat16(), batch, torch.bfloat16, compiled)
    assert_as_close_as_stocks(actual, results(stock.bfloat16(), batch, torch.bfloat16), expected)


def test_of_the_wide_rows_only_the_inputs_are_kept():
    def wide_rows(experts):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            results(experts, routed(37, 2))
        return len({x.data_ptr() for x in saved if x.numel() == 37 * 2 * HIDDEN})

    stock, ours = stock_and_ours()
    assert wide_rows(ours) == 1 < wide_rows(stock)


@devices
def test_the_bits_do_not_depend_on_whether_gradients_are_wanted(device):
    ours, batch = stock_and_ours(device)[1].bfloat16(), routed(37, 2, device)
    trained = results(ours, batch, torch.bfloat16)["out"]
    with torch.no_grad():
        assert torch.equal(ours(batch[0].bfloat16(), *batch[1:3]), trained)


@pytest.mark.parametrize("kind", ["eager", "batched_mm", "float16", "expert parallel"])
def test_other_calls_are_left_to_stock(kind):
    both, batch, dtype = stock_and_ours(), routed(37, 2), torch.float16 if kind == "float16" else torch.bfloat16
    for experts in both:
        if kind == "expert parallel":
            experts._is_expert_parallel, batch[1][::3, 0] = True, EXPERTS  # another process's expert
        elif kind != "float16":
            experts.config._experts_implementation = kind
    torch.testing.assert_close(*(results(x.to(dtype), batch, dtype) for x in both), rtol=0, atol=0)


def test_experts_of_another_class_are_left_alone():
    model = stock_model(GLM)
    experts = experts_of(model)
    experts.__class__ = own = type("Own", (type(experts),), {})
    assert type(experts_of(longspan.patch(model))) is own


def test_a_pickled_model_keeps_them():
    assert isinstance(experts_of(pickle.loads(pickle.dumps(pair(GLM)[1]))), GroupedExperts)


def test_lora_on_the_experts_weights():
    peft = pytest.importorskip("peft")
    targets, ids, found = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], random_ids("cpu"), []
    for model in pair(GLM):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        found.append(with_gradients(adapted, adapted(ids).logits))
    assert any(x is not None and "experts" in name for name, x in found[0].items())
    assert_same(found[1], found[0])
