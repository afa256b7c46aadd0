"""A GLM checkpoint in fine-grained fp8, as the released ones are.

The loader, the fp8 layers and their backward pass are transformers' own. Their matrix product is a GPU kernel
from the Hub, so `plain_matmul` stands in for it, and the loader's check for a GPU is skipped.
"""

import copy
import functools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import longspan
from longspan.integrations.transformers import dsa_attention
from tests.integrations.transformers.models import (
    assert_same,
    gradients,
    padding_mask,
    random_ids,
    stock_model,
    with_gradients,
)
from tests.integrations.transformers.test_indexer_loss import WEIGHT, batch_of, dense_losses

pytest.importorskip("accelerate")

BLOCK, FP8, LARGEST = 8, torch.float8_e4m3fn, 448
UNQUANTISED = ["embed_tokens", "lm_head", "weights_proj"]


def spread(scales):
    return scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


def plain_matmul(x, weight, scales, block_size, dtype, activation_scale=None, rounds_inputs=False):
    if rounds_inputs:  # as the kernel does: a scale for each block of each token
        blocks = x.float().unflatten(-1, (-1, BLOCK))
        own = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / LARGEST
        x = ((blocks / own).to(FP8).float() * own).flatten(-2)
    return (x.float() @ (weight.float() * spread(scales)).T).to(dtype)


def use_matmul(monkeypatch, matmul):
    monkeypatch.setattr(finegrained_fp8, "_FINEGRAINED_FP8", finegrained_fp8.FineGrainedFP8(matmul, None, None))


@pytest.fixture
def load(tmp_path, monkeypatch):
    stock_model("glm_moe_dsa").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, weight in list(tensors.items()):
        if weight.dim() == 2 and not name.removesuffix(".weight").endswith((*UNQUANTISED, "mlp.gate")):
            scales = weight.abs().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).amax((1, 3)) / LARGEST
            tensors |= {name: (weight / spread(scales)).to(FP8), f"{name}_scale_inv": scales}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    use_matmul(monkeypatch, plain_matmul)

    def load(attention="eager", dtype=torch.float32, **changes):
        quantisation = {"quant_method": "fp8", "weight_block_size": [BLOCK] * 2, "modules_to_not_convert": UNQUANTISED}
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation | changes}))
        longspan.register()
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, attn_implementation=attention, experts_implementation="eager", dtype=dtype
        )

    return load


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("way", ["patched", "loaded by name"])
def test_logits_and_generation_are_those_of_stock(load, way, dequantize):
    stock = load(dequantize=dequantize)
    model = longspan.patch(copy.deepcopy(stock)) if way == "patched" else load("longspan", dequantize=dequantize)
    attention = model.model.layers[0].self_attn
    layers = attention.kv_b_proj, attention.q_b_proj, attention.indexer.wq_b, attention.indexer.wk
    assert {layer.weight.dtype for layer in layers} == {torch.float32 if dequantize else FP8}
    assert type(attention).__module__.startswith("longspan")

    ids, mask = random_ids("cpu"), padding_mask("left", "cpu")
    with torch.no_grad():
        assert_same(*({"logits": x(ids, mask).logits[mask.bool()]} for x in (model, stock)))
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(ids, **options), stock.generate(ids, **options))


def test_dequantised_it_is_the_same_model_and_trains_whole(load):
    stock, model, ids = load(dequantize=True), load("longspan", dequantize=True), random_ids("cpu")
    assert_same({"logits": load("longspan")(ids).logits}, {"logits": stock(ids).logits})
    assert_same(*(with_gradients(x, x(ids).logits) for x in (model, stock)))


@pytest.mark.parametrize("fused", [False, True])
def test_lora_trains_through_fp8_layers_and_on_the_indexers(load, fused, monkeypatch):
    peft = pytest.importorskip("peft")
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "wq_b", "wk", "weights_proj"]
    models = load(), longspan.patch(load(), indexer_loss_weight=WEIGHT, fused_loss=fused)
    for model in models:
        torch.manual_seed(0)
        peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)).train()
    (stock, model), batch = models, batch_of("cpu")
    model.activation_checkpointing_enable()
    language, divergence = dense_losses(stock, batch, monkeypatch)
    (expected := language + WEIGHT * divergence).backward()
    (loss := model(**batch).loss).backward()
    assert_same({"loss": loss} | gradients(model), {"loss": expected} | gradients(stock))
    assert all(x.any() for name, x in gradients(model).items() if "lora_" in name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_its_inputs_to_fp8_leaves_the_absorbed_matrices_exact(load, dtype, monkeypatch):
    use_matmul(monkeypatch, functools.partial(plain_matmul, rounds_inputs=True))
    model = load("longspan", dtype)
    attention = model.model.layers[0].self_attn
    matrices = dsa_attention._up_projections(attention, torch.zeros(1, dtype=dtype))
    weight = attention.kv_b_proj.weight.float() * spread(attention.kv_b_proj.weight_scale_inv)
    torch.testing.assert_close(torch.cat(matrices, 2)[0].flatten(0, 1), weight.to(dtype))
    assert model(random_ids("cpu")).logits.isfinite().all()


def test_a_static_input_scale_on_kv_b_proj_is_refused(load):
    with pytest.raises(ValueError, match=r"kv_b_proj .* cannot have a static fp8 scale"):
        load("longspan", activation_scheme="static")(random_ids("cpu"))
