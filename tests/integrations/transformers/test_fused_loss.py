"""`fused_loss`: the stock loss and every gradient, with no `[tokens, vocabulary]` tensor."""

import copy

import pytest
import torch
import transformers

import longspan
from longspan.integrations.transformers import MODEL_TYPES, fused_loss
from longspan.integrations.transformers.families import installed_release
from tests.integrations.transformers.models import (
    TOKENS,
    LargestTensor,
    assert_same,
    devices,
    gradients,
    padding_mask,
    random_ids,
    stock_model,
)


def step(model, run=None, gain=3.0, **batch):
    model.zero_grad()
    output = (model if run is None else run)(**batch)
    (gain * output.loss).backward()
    return {"loss": output.loss.detach()} | gradients(model)


def batch_of(device="cpu"):
    ids, mask = random_ids(device), padding_mask("right", device)
    labels = ids.masked_fill(mask == 0, -100)
    labels[0, :9] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def fused(stock):
    return longspan.patch(copy.deepcopy(stock), fused_loss=True)


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_every_family(family):
    stock, batch = stock_model(family), batch_of()
    model = fused(stock)
    assert_same(step(model, **batch), step(stock, **batch))
    with torch.no_grad():
        output = model.eval()(**batch)
        assert output.logits is None and next(iter(output)) == "loss"
        torch.testing.assert_close(output.loss, stock.eval()(**batch).loss)
        assert model(batch["input_ids"]).logits.shape == (2, TOKENS, 64)
    assert "forward" not in vars(model.lm_head)


@devices
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("extra", ["shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep"])
def test_the_losss_own_arguments(device, tied, extra):
    stock, batch = stock_model("gemma2", device, tie_word_embeddings=tied), batch_of(device)
    batch |= {
        "shift_labels": {"shift_labels": batch["labels"].flip(1).where(batch["attention_mask"].bool(), -100)},
        "num_items_in_batch": {"num_items_in_batch": torch.tensor(100)},
        "ignore_index": {"labels": batch["labels"].where(batch["labels"] >= 0, 5), "ignore_index": 5},
        "logits_to_keep": {"logits_to_keep": 12, "labels": batch["labels"][:, -12:]},
    }[extra]
    assert_same(step(fused(stock), **batch), step(stock, **batch))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen2_moe", "qwen3_moe", "granitemoe_swa", "flint"])
def test_a_routers_loss_is_added(family):
    if family == "granitemoe_swa" and installed_release() < (5, 26):
        pytest.skip("this transformers' own model raises when asked for its router's loss")
    stock, batch = stock_model(family, output_router_logits=True, router_aux_loss_coef=0.5), batch_of()
    assert_same(step(fused(stock), **batch), step(stock, **batch))


def test_with_the_indexer_loss_and_checkpointing():
    plain, batch = longspan.patch(stock_model("glm_moe_dsa"), indexer_loss_weight=0.5), batch_of()
    model = longspan.patch(copy.deepcopy(plain), indexer_loss_weight=0.5, fused_loss=True)
    model.activation_checkpointing_enable()
    assert_same(step(model, **batch), step(plain, **batch))
    torch.testing.assert_close(model(**batch, return_dict=False, use_cache=False), (plain(**batch).loss,))


def test_a_head_that_is_adapted_after_the_patch_and_frozen_under_it():
    import peft

    stock, batch = stock_model("llama"), batch_of()
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    model, stock = peft.get_peft_model(fused(stock), config), peft.get_peft_model(stock, config)
    model.load_state_dict(stock.state_dict())
    assert_same(step(model, **batch), step(stock, **batch))


def test_with_no_label_the_loss_is_nan_and_the_gradients_zero_as_in_stock():
    batch = batch_of()
    results = step(fused(stock_model("llama")), **batch | {"labels": torch.full_like(batch["labels"], -100)})
    assert results.pop("loss").isnan() and not any(gradient.any() for gradient in results.values())


@devices
@pytest.mark.parametrize(("dtype", "gain"), [(torch.bfloat16, 1.0), (torch.float16, 4096.0)])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_are_as_close_to_float32_as_unfused(device, dtype, gain, autocast):
    stock, batch = stock_model("llama", device, vocab_size=5000), batch_of(device)
    exact, errors = step(copy.deepcopy(stock), gain=gain, **batch), []
    for option in (True, False):
        model = longspan.patch(copy.deepcopy(stock).to(torch.float32 if autocast else dtype), fused_loss=option)
        results = step(model, torch.autocast(device, dtype, enabled=autocast)(model), gain, **batch)
        errors.append({name: (x - exact[name]).norm() / exact[name].norm() for name, x in results.items()})
    assert [name for name, error in errors[0].items() if not error <= 1.5 * errors[1][name] + 1e-4] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_no_tensor_is_as_large_as_the_logits(dtype):
    model, ids = fused(stock_model("llama", vocab_size=8000).to(dtype)), random_ids("cpu", 2, 200)
    with LargestTensor() as largest:
        model(ids, labels=ids).loss.backward()
    assert largest.elements <= 400 * 8000 / 8


def test_a_second_backward_pass_gives_the_same_gradients():
    model = fused(stock_model("llama"))
    loss = model(**batch_of()).loss
    first, second = (torch.autograd.grad(loss, model.lm_head.weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and first.any()


def test_it_compiles_whole(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(fused_loss, "LEAST_CHUNKS", 2)  # each is traced
    model, batch = fused(stock_model("gemma2", num_hidden_layers=1)), batch_of() | {"use_cache": False}
    assert_same(step(model, torch.compile(model, fullgraph=True, backend="aot_eager"), **batch), step(model, **batch))


def test_what_it_cannot_compute_is_refused():
    model, batch = fused(stock_model("llama")), batch_of()
    with pytest.raises(ValueError, match=r"labels must have shape \[2, 24\], got \[2, 23\]"):
        model(**batch | {"labels": batch["labels"][:, 1:]})
    assert "forward" not in vars(model.lm_head)
    model.loss_function = lambda logits, **_: logits.sum()
    with pytest.raises(ValueError, match="fused_loss computes transformers' cross-entropy, but loss_function is"):
        model(**batch)
    with pytest.raises(ValueError, match="fused_loss needs a causal language model, got LlamaModel"):
        fused(stock_model("llama", head=transformers.AutoModel))
    with pytest.raises(TypeError, match="fused_loss must be a bool"):
        longspan.patch(model, fused_loss="yes")
