"""Calls that are easy to get silently wrong: each gives the right value, or an error that names the cause."""

import copy

import pytest
import torch
import transformers
from accelerate.big_modeling import _attach_context_parallel_hooks

import longspan
from longspan.integrations.transformers import MODEL_TYPES, dsa_attention
from tests.integrations.transformers.draws import POSITIONS, adapted
from tests.integrations.transformers.models import (
    TOKENS,
    assert_same,
    families,
    padding_mask,
    pair,
    random_ids,
    stock_model,
    with_gradients,
)

NUMBERED = torch.tensor([[1] * 10 + [2] * 11 + [0] * 3, [0] * 2 + [1] * 4 + [0] * 2 + [2] + [3] * 15])
both_kinds = pytest.mark.parametrize("family", ["glm_moe_dsa", "gpt_oss", "llama"])


def cache_for(model, kind):
    if kind == "static":
        return transformers.StaticCache(model.config, TOKENS + 6)
    return transformers.DynamicCache(config=model.config)


@pytest.mark.parametrize("family", ["gpt_oss", "mistral"])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize(("pads", "step"), [(4, 1), (4, 5), (1, 3), (9, 2)])
@torch.no_grad()
def test_a_window_with_padding_inside_is_the_same_in_steps(family, kind, pads, step):
    stock, patched = pair(family, sliding_window=5)
    ids, mask, cache = random_ids("cpu"), padding_mask("none", "cpu"), cache_for(stock, kind)
    mask[1, 8 : 8 + pads] = 0
    steps = [
        patched(ids[:, first : first + step], attention_mask=mask[:, : first + step], cache=cache).logits
        for first in range(0, TOKENS, step)
    ]
    expected = {"logits": stock(ids, attention_mask=mask).logits[mask.bool()]}
    assert_same({"logits": torch.cat(steps, 1)[mask.bool()]}, expected)
    assert_same({"logits": patched(ids, attention_mask=mask).logits[mask.bool()]}, expected)


@pytest.mark.parametrize("family", MODEL_TYPES)
@torch.no_grad()
def test_positions_that_jump_start_a_document_only_in_the_families_where_stock_does(family):
    stock, patched = pair(family)
    ids, positions = torch.randperm(TOKENS)[None], POSITIONS["jumping"](torch.arange(TOKENS)[None], None)
    assert_same(*({"logits": model(ids, position_ids=positions, use_cache=False).logits} for model in (patched, stock)))


@both_kinds
@pytest.mark.parametrize("kind", ["fractional", "repeated", "jumping", "shuffled", "reversed"])
@torch.no_grad()
def test_odd_positions_mark_documents_only_where_stock_takes_them_so(family, kind):
    stock, patched = pair(family)
    ids, mask = torch.randperm(2 * TOKENS).view(2, -1), padding_mask("none", "cpu")
    positions = POSITIONS[kind](mask.cumsum(1) - 1, mask)
    for options in ({"use_cache": True}, {"use_cache": False}, {"use_cache": False, "attention_mask": mask}):
        assert_same(*({"logits": model(ids, position_ids=positions, **options).logits} for model in (patched, stock)))


@pytest.mark.parametrize("target", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "wq_b", "wk"])
@pytest.mark.parametrize("block", [60, 1000])
def test_each_row_has_its_own_adapter(target, block, monkeypatch):
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", block)
    ids, names = random_ids("cpu", 3), ["other", "__base__", "default"]
    models = [adapted(model, "lora by row", [target, "o_proj"]).eval() for model in pair("glm_moe_dsa")]
    expected, actual = (with_gradients(model, model(ids, adapter_names=names).logits) for model in models)
    assert_same(actual, expected)


@families
def test_a_mask_that_numbers_documents_keeps_them_apart(family):
    stock, patched = pair(family)
    ids = random_ids("cpu")
    actual = with_gradients(patched, patched(ids, attention_mask=NUMBERED).logits[NUMBERED > 0])
    alone = [
        stock(row[None, numbers == n], position_ids=(numbers == n).nonzero().T).logits[0]
        for row, numbers in zip(ids, NUMBERED, strict=True)
        for n in range(1, int(numbers.max()) + 1)
    ]
    assert_same(actual, with_gradients(stock, torch.cat(alone)))


@both_kinds
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_generate_refuses_a_mask_that_numbers_documents(family, options):
    patched = pair(family)[1]
    registered = type(patched)(patched.config)
    with pytest.raises(ValueError, match="packed documents"):
        registered.generate(
            random_ids("cpu", 1), attention_mask=NUMBERED[1:], max_new_tokens=2, disable_compile=True, **options
        )


@both_kinds
@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens_q"])
@torch.no_grad()
def test_a_cache_of_packed_documents_cannot_be_continued(family, marked_by):
    """A later token would see all of them."""
    stock, patched = pair(family)
    ids = random_ids("cpu", 1)
    marks = {"position_ids": torch.arange(TOKENS)[None] % 12, "cu_seq_lens_q": torch.tensor([0, 12, TOKENS])}
    cache = patched(ids, use_cache=True, **{marked_by: marks[marked_by]}).cache
    with pytest.raises(ValueError, match="packed documents"):
        patched(ids[:, :1], cache=cache)

    cache = patched(ids[:, :-1], use_cache=True, cu_seq_lens_q=torch.tensor([0, TOKENS - 1])).cache
    assert_same({"logits": patched(ids[:, -1:], cache=cache).logits}, {"logits": stock(ids).logits[:, -1:]})


@both_kinds
def test_accelerates_context_parallel_hooks_are_refused(family):
    _, patched = pair(family)
    _attach_context_parallel_hooks(torch.nn.Sequential(patched))  # bare, some families are refused by accelerate
    with pytest.raises(ValueError, match="context parallelism"):
        patched(random_ids("cpu"))


@families
@pytest.mark.parametrize("given", [(), ("attention_mask",), ("attention_mask", "position_ids")], ids=str)
def test_the_meta_device(family, given):
    with torch.device("meta"):
        stock = stock_model(family, "meta").bfloat16()  # the experts' grouped product takes nothing else there
        ids = torch.ones(2, TOKENS, dtype=torch.long)
    shapes = []
    for model in (longspan.patch(copy.deepcopy(stock)), stock):
        logits = model(ids, **dict.fromkeys(given, ids)).logits
        logits.sum().backward()
        shapes.append([x if x is None else (x.shape, x.dtype) for x in (logits, *(p.grad for p in model.parameters()))])
    assert shapes[0] == shapes[1]
