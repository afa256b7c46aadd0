"""Attention against SDPA on q, k and v that a pretrained model produced from real text."""

import os
from pathlib import Path

import pytest
import torch

from tests.attention.cases import check
from tests.support.compare import assert_accurate
from tests.support.sites import on

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
CAPTURE = ROOT / "tests/data/smollm2.pt"  # 4 MB, made on first use; copy it to a machine with no network
LAYERS = (0, 17)


def capture():
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    layers = {}

    def record(module, q, k, v, *args, **kwargs):
        if module.layer_idx in LAYERS:
            operands = zip("qkv", (q, k, v), strict=True)
            layers[module.layer_idx] = {name: x[0].transpose(0, 1).bfloat16() for name, x in operands}
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register("record", record)
    model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="record", dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)((ROOT / "LICENSE").read_text(), return_tensors="pt")
    with torch.no_grad():
        model(ids.input_ids[:, :1024])
    CAPTURE.parent.mkdir(exist_ok=True)
    partial = CAPTURE.with_name(f"{os.getpid()}.pt")
    torch.save(layers, partial)
    partial.replace(CAPTURE)


def sdpa(q, k, v):
    heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1)


@on("reference", "triton", "hopper")
@pytest.mark.parametrize("layer", LAYERS)
def test_matches_sdpa_on_smollm2(site, layer):
    if not CAPTURE.exists():
        capture()
    tokens, dtype = 1024 if site.device == "cuda" else 600, torch.bfloat16
    if site == ("triton", "cpu"):
        tokens, dtype = 160, torch.float16
    inputs = {name: x[:tokens].to(site.device, dtype) for name, x in torch.load(CAPTURE)[layer].items()}
    out = check(site, inputs, causal=True)["result 0"]
    assert_accurate(out, sdpa(*(x.double() for x in inputs.values())), sdpa(*inputs.values()))
