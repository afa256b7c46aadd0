"""`generate` and caches: a patched model against the stock eager one."""

import copy

import pytest
import torch
import transformers

import longspan
from tests.integrations.transformers.models import (
    FEWEST_LAYERS,
    assert_same,
    devices,
    families,
    padding_mask,
    pair,
    random_ids,
)

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(model, ids, **options):
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True} | options
    output = model.eval().generate(ids, output_logits=True, return_dict_in_generate=True, **options)
    return {"tokens": output.sequences, "logits": torch.stack(output.logits)}


@families
@devices
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("side", "beams"), [("none", 1), ("left", 1), ("left", 3)])
def test_greedy_and_beam_search(family, device, cache, side, beams):
    stock, patched = pair(family, device)
    ids = random_ids(device)
    options = {"attention_mask": padding_mask(side, device), "num_beams": beams, "cache_implementation": cache}
    assert_same(generate(patched, ids, **options), generate(stock, ids, **options))


@families
@devices
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_gap_in_the_cache(family, device, cache):
    stock, patched = pair(family, device)
    ids, mask = random_ids(device), padding_mask("inside", device)
    options = {"attention_mask": mask, "cache_implementation": cache}
    assert_same(generate(patched, ids, **options), generate(stock, ids, **options))


@families
@devices
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_stock_and_patched_continue_each_others_cache_in_chunks(family, device, static):
    stock, patched = pair(family, device)
    ids, mask = random_ids(device), padding_mask("left", device)
    cache = transformers.StaticCache(stock.config, 40) if static else transformers.DynamicCache(config=stock.config)
    chunks = [(patched, 0, 3), (patched, 3, 11), (stock, 11, 14), (patched, 14, 15), (patched, 15, 24)]
    logits = [model(ids[:, a:b], attention_mask=mask[:, :b], cache=cache).logits for model, a, b in chunks]
    expected = stock(ids, attention_mask=mask).logits
    assert_same({"logits": torch.cat(logits, 1)[mask.bool()]}, {"logits": expected[mask.bool()]})


@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
@devices
@pytest.mark.parametrize("case", ["a mask as wide as the cache", "offsets of whole rows", "positions that jump"])
@torch.no_grad()
def test_rows_that_only_look_packed_go_into_a_static_cache(family, device, case):
    stock, patched = pair(family, device)
    ids, mask = random_ids(device), padding_mask("left" if "mask" in case else "none", device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    arguments = {"position_ids": positions + 5 * (positions > 9) if "jump" in case else positions}
    if "mask" in case:
        arguments["attention_mask"] = torch.nn.functional.pad(mask, (0, 6))
    expected = stock(ids, cache=transformers.StaticCache(stock.config, 30), **arguments).logits
    if "offsets" in case:
        arguments["cu_seq_lens_q"] = torch.arange(3) * ids.shape[1]
    actual = patched(ids, cache=transformers.StaticCache(stock.config, 30), **arguments).logits
    assert_same({"logits": actual[mask.bool()]}, {"logits": expected[mask.bool()]})


@families
def test_prompt_lookup_rolls_the_cache_back(family):
    stock, patched = pair(family)
    ids = random_ids("cpu", 1, 8).repeat(1, 3)
    assert_same(generate(patched, ids, prompt_lookup_num_tokens=3), generate(stock, ids))


@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
@devices
def test_a_static_cache_decodes_through_one_compiled_graph(family, device):
    torch.compiler.reset()
    stock, patched = pair(family, device, first_k_dense_replace=2, **FEWEST_LAYERS[family])
    config = transformers.CompileConfig(fullgraph=True)
    if device == "cpu":
        config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    ids, options = random_ids(device), {"attention_mask": padding_mask("left", device)}
    with torch._dynamo.config.patch(error_on_recompile=True):
        actual = generate(
            patched, ids, cache_implementation="static", compile_config=config, disable_compile=False, **options
        )
    assert hasattr(patched, "_compiled_call")
    assert_same(actual, generate(stock, ids, **options))


@pytest.mark.slow
def test_pretrained_smollm2_writes_the_same_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, padding_side="left")
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        PRETRAINED, dtype=torch.float32, attn_implementation="eager"
    )
    chats = [[{"role": "user", "content": text}] for text in ("Why is the sky blue? Be brief.", "Name a fruit.")]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    expected, actual = (
        tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=20, do_sample=False))
        for model in (stock, longspan.patch(copy.deepcopy(stock)))
    )
    assert actual == expected
    assert "blue" in expected[0].split("assistant")[-1]
