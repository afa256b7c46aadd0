"""Small random models of every supported family, stock and patched, and how they are compared."""

import copy
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import longspan
from longspan.integrations.transformers.families import FAMILIES, installed_release
from longspan.integrations.transformers.releases import language_model_class, tiny_config

VOCABULARY, TOKENS, TOPK, WINDOW = 64, 24, 8, 6
# These begin at values with which leaving them out would change nothing.
STARTS_NEUTRAL = re.compile(r"\.sinks$|softmax_scaling|rotary_emb\.alpha|hc[._](scale|base)$|position_bias$|_ape$")
# Compiling takes seconds a layer. These still have each kind of attention layer.
FEWEST_LAYERS = {
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "deepseek_v32": {"num_hidden_layers": 1},
    "llama": {"num_hidden_layers": 1},
}

sparse_families = pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v32"])  # see also test_families.py
families = pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v32", "gpt_oss", "gemma2", "llama"])
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def is_available(family):
    return installed_release() >= FAMILIES[family].oldest


def needs(family):
    return pytest.mark.skipif(not is_available(family), reason=f"this transformers is too old for {family}")


def stock_model(family, device="cpu", head=None, **changes):
    if not is_available(family):
        pytest.skip(f"this transformers is too old for {family}")
    model = (head or language_model_class(family)).from_config(
        tiny_config(family, **changes), attn_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if STARTS_NEUTRAL.search(name):
            parameter.data += 0.5 * torch.randn_like(parameter)
        elif name.endswith("linear_attn.A_log"):  # or Qwen4's state would forget each token at the next
            parameter.data.uniform_(-4, -1)
    return model.to(device)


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
