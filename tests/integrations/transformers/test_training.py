"""Logits and every gradient of a patched model, against the stock eager one."""

import copy
import itertools

import pytest
import torch

import longspan
from longspan.integrations.transformers import LLAMA_STYLE, dsa_attention
from longspan.integrations.transformers.families import installed_release
from tests.integrations.transformers.models import (
    FEWEST_LAYERS,
    TOKENS,
    assert_same,
    devices,
    families,
    padding_mask,
    pair,
    random_ids,
    sparse_families,
    with_gradients,
)

DOCUMENTS = [[13, 1, 10], [4, 20]]  # each row's lengths


def packed_positions(device):
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in DOCUMENTS]).to(device)


def one_by_one(model, pieces):
    return with_gradients(model, torch.cat([model(piece[None]).logits[0] for piece in pieces]))


def real_logits(model, ids, mask, run=None, **arguments):
    return with_gradients(model, (run or model)(ids, attention_mask=mask, **arguments).logits[mask.bool()])


@families
@devices
@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_padding(family, device, side):
    stock, patched = pair(family, device)
    ids, mask = random_ids(device), padding_mask(side, device)
    assert_same(real_logits(patched, ids, mask), real_logits(stock, ids, mask))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
@devices
def test_a_window_counts_the_padding_inside_a_row(family, device):
    stock, patched = pair(family, device)
    ids, mask = random_ids(device), padding_mask("inside", device)
    mask[0, 9:11] = 0
    assert_same(*(real_logits(model, ids, mask, position_ids=mask.cumsum(1) - 1) for model in (patched, stock)))


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v32", "llama"])
@devices
def test_padding_inside_a_row_is_as_if_it_were_cut_out(family, device):
    stock, patched = pair(family, device)
    ids, mask = random_ids(device), padding_mask("inside", device)
    actual = real_logits(patched, ids, mask, position_ids=mask.cumsum(1) - 1)
    assert_same(actual, one_by_one(stock, [row[real] for row, real in zip(ids, mask.bool(), strict=True)]))


@pytest.mark.parametrize("family", LLAMA_STYLE)
def test_every_llama_style_family(family):
    stock, patched = pair(family)
    ids, mask = random_ids("cpu"), padding_mask("left", "cpu")
    assert_same(real_logits(patched, ids, mask), real_logits(stock, ids, mask))


@families
@devices
@pytest.mark.parametrize("marked_by", ["positions", "positions, with a cache", "positions and a mask", "offsets"])
def test_packed_documents_are_as_if_run_alone(family, device, marked_by):
    stock, patched = pair(family, device)
    ids, lengths = random_ids(device), list(itertools.chain(*DOCUMENTS))
    arguments = {"position_ids": packed_positions(device), "use_cache": marked_by == "positions, with a cache"}
    pieces, real = list(ids.flatten().split(lengths)), torch.ones_like(ids, dtype=torch.bool)
    if marked_by == "positions and a mask":
        real[1, -3:], pieces[-1] = False, pieces[-1][:-3]
        arguments |= {"attention_mask": real, "position_ids": arguments["position_ids"] * real}
    if marked_by == "offsets":
        arguments["cu_seq_lens_q"] = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    assert_same(with_gradients(patched, patched(ids, **arguments).logits[real]), one_by_one(stock, pieces))


@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
@devices
def test_tokens_outside_the_offsets_join_no_document(family, device):
    stock, patched = pair(family, device)
    ids, offsets = random_ids(device, 1), torch.tensor([3, 10, 20])
    actual = with_gradients(patched, patched(ids, cu_seq_lens_q=offsets).logits[0])
    assert_same(actual, one_by_one(stock, ids[0].tensor_split(offsets)))


@families
@devices
@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_forward_passes_then_both_backward_passes(family, device, reentrant):
    stock, patched = pair(family, device)
    patched.activation_checkpointing_enable({"use_reentrant": reentrant})
    batches = [(random_ids(device), padding_mask(side, device)) for side in ("left", "right")]

    def run(model):
        logits = [model(ids, attention_mask=mask).logits[mask.bool()] for ids, mask in batches]
        return [{name: x if x is None else x.clone() for name, x in with_gradients(model, y).items()} for y in logits]

    for actual, expected in zip(run(patched), run(stock), strict=True):
        assert_same(actual, expected)


@sparse_families
@devices
@pytest.mark.parametrize("checkpointed", [False, True])
def test_long_inputs_go_in_blocks(family, device, checkpointed, monkeypatch):
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", 40)
    stock, patched = pair(family, device)
    if checkpointed:
        longspan.patch(patched, query_chunk_size=5).activation_checkpointing_enable()
    ids, mask = random_ids(device), padding_mask("left", device)
    assert_same(real_logits(patched, ids, mask), real_logits(stock, ids, mask))


@families
@devices
def test_autocast_is_as_close_to_float32_as_stock_autocast(family, device):
    # Every key and expert is chosen and nothing clamped, since a rounding that flips a choice would swamp the rest.
    stock, patched = pair(family, device, index_topk=TOKENS, num_experts_per_tok=4, swiglu_limit=1e3)
    ids, mask = random_ids(device), padding_mask("left", device)
    exact = real_logits(copy.deepcopy(stock), ids, mask)
    actual, plain = (real_logits(m, ids, mask, torch.autocast(device, torch.bfloat16)(m)) for m in (patched, stock))
    assert actual["logits"].dtype == torch.bfloat16
    for name in (name for name in exact if exact[name] is not None):
        error, stock_error = ((x[name] - exact[name]).norm() for x in (actual, plain))
        assert error <= 2 * stock_error + 2**-6 * exact[name].norm(), name


@devices
@pytest.mark.parametrize(
    ("family", "batch"),
    [("glm_moe_dsa", "packed"), ("deepseek_v32", "padded"), ("gpt_oss", "packed"), ("gemma2", "padded")],
)
def test_torch_compile_takes_the_whole_model(family, device, batch):
    torch.compiler.reset()
    _, patched = pair(family, device, **FEWEST_LAYERS.get(family, {}))
    if family == "gpt_oss" and installed_release() < (5, 26):  # its grouped product has no backward that traces
        patched.set_experts_implementation("batched_mm")
    compiled = torch.compile(patched, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    ids = random_ids(device)
    arguments = {"attention_mask": padding_mask("left", device)}
    if batch == "packed":
        arguments = {"position_ids": packed_positions(device)}
    actual, expected = (
        with_gradients(patched, run(ids, use_cache=False, **arguments).logits) for run in (compiled, patched)
    )
    assert_same(actual, expected)
