"""Small random models of every supported family, stock and patched, and how they are compared."""

import copy

import pytest
import torch
import transformers

import longspan

VOCABULARY, TOKENS, TOPK, WINDOW = 64, 24, 8, 6
COMMON = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 4096,
    "pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.2,
}  # fmt: skip
# torch.topk settles ties arbitrarily. With 16 index heads and no zero embedding, scores hardly ever tie.
SPARSE = {
    "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8,
    "v_head_dim": 20, "index_topk": TOPK, "index_n_heads": 16, "index_head_dim": 16, "first_k_dense_replace": 1,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16,
}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
OPTIONS = {
    "glm_moe_dsa": SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "deepseek_v32": SPARSE | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW, "swiglu_limit": 1.5}
    | {"rope_parameters": YARN},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW},
    "qwen2": QWEN_WINDOW,
    "qwen3": QWEN_WINDOW,
    "qwen2_moe": EXPERTS | QWEN_WINDOW | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
    "granite": {"attention_multiplier": 0.4},
}

sparse_families = pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v32"])
families = pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v32", "gpt_oss", "gemma2", "llama"])
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def stock_model(family, device="cpu", head=transformers.AutoModelForCausalLM, **changes):
    options = copy.deepcopy(COMMON | OPTIONS.get(family, {}) | changes)
    config = transformers.AutoConfig.for_model(family, **options)
    return head.from_config(config, attn_implementation="eager").to(device)


def pair(family, device="cpu", **changes):
    """The stock eager model, and a patched copy."""
    stock = stock_model(family, device, **changes)
    return stock, longspan.patch(copy.deepcopy(stock))


def random_ids(device, batch=2, tokens=TOKENS):
    return torch.randint(VOCABULARY, (batch, tokens)).to(device)


def padding_mask(side, device):
    mask = torch.ones(2, TOKENS, dtype=torch.long, device=device)
    mask[1, {"none": slice(0), "left": slice(7), "right": slice(-7, None), "inside": slice(5, 12)}[side]] = 0
    return mask


def with_gradients(model, logits):
    """The logits, and every parameter's gradient of one fixed random sum of them."""
    model.zero_grad()
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits.device)
    (logits * weights).sum().backward()
    return {"logits": logits.detach()} | gradients(model)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same(actual, expected):
    """In float32: each tensor within 1e-4 of its largest magnitude, and no gradient where there was none."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        if tensor is None:
            assert actual[name] is None, name
        else:
            allowed = 1e-4 * float(tensor.detach().abs().max())
            torch.testing.assert_close(actual[name], tensor, rtol=0, atol=allowed, msg=lambda m, n=name: f"{n}: {m}")
