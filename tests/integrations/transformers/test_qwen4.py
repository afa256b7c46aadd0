"""What is special to Qwen4: pools, linear attention between the sparse layers, and blocks that carry a state."""

import copy
import sys

import pytest
import torch
import transformers

import longspan
from longspan.integrations.transformers import dsa_attention, qwen4_layer, qwen4_runs
from longspan.integrations.transformers.families import decoder_of
from tests.integrations.transformers.images import labelled, with_images
from tests.integrations.transformers.models import (
    TOKENS,
    LargestTensor,
    assert_same,
    devices,
    gradients,
    padding_mask,
    pair,
    random_ids,
    stock_model,
    with_gradients,
)
from tests.integrations.transformers.packing import results
from tests.integrations.transformers.test_generation import generate

DENSE, EXPERTS = "qwen4", "qwen4_moe"
POOL, WEIGHT = 3, 0.3
# The second sparse layer reads what linear attention made of the first one's padding.
DEEP = {
    "num_hidden_layers": 3,
    "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
    "ple_layer_ids": [2],
}


def in_blocks(model, monkeypatch):
    """Of 8 tokens a row, which cut through pools. Linear attention cuts those into pieces."""
    model.activation_checkpointing_enable()
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", 32)
    monkeypatch.setattr(qwen4_layer, "PIECE_TOKENS", 5)


@devices
@pytest.mark.parametrize(
    ("family", "side", "blocks"),
    [(DENSE, "inside", False), (DENSE, None, True), (EXPERTS, "left", True), ("qwen4_exp", "right", False)],
)
def test_logits_and_gradients(family, side, blocks, device, monkeypatch):
    (stock, patched), ids, calls = pair(family, device, **DEEP), random_ids(device), []
    mask = side and padding_mask(side, device)
    real = slice(None) if mask is None else mask.bool()
    if blocks:
        in_blocks(patched, monkeypatch)
    decoder_of(patched).layers[1].linear_attn.out_proj.register_forward_hook(
        lambda *call: calls.append(call[2].shape[1])
    )
    assert_same(
        *(
            with_gradients(model, model(ids, attention_mask=mask, use_cache=False).logits[real])
            for model in (patched, stock)
        )
    )
    assert set(calls) == {4 if blocks else TOKENS}


@pytest.mark.parametrize(("side", "blocks"), [(None, False), ("left", True), ("inside", False)])
def test_dense_tiles_under_a_mask_give_the_same(side, blocks, monkeypatch):
    (stock, patched), ids, mask = pair(DENSE, **DEEP), random_ids("cpu"), side and padding_mask(side, "cpu")
    real = slice(None) if mask is None else mask.bool()
    if blocks:
        in_blocks(patched, monkeypatch)
    monkeypatch.setattr(qwen4_runs, "has_kernels_for_runs", lambda q: True)
    monkeypatch.setattr(qwen4_runs, "DENSE_QUERIES", 1)
    monkeypatch.delattr(qwen4_runs, "sparse_attention")
    assert_same(
        *(
            with_gradients(model, model(ids, attention_mask=mask, use_cache=False).logits[real])
            for model in (patched, stock)
        )
    )


@pytest.mark.gpu
def test_dense_tiles_and_the_gather_agree_at_the_real_head_size(monkeypatch):
    model = longspan.patch(stock_model(DENSE, "cuda", head_dim=256, indexer_head_dim=128, indexer_budget=96).bfloat16())
    layer, calls, results = decoder_of(model).layers[-1].self_attn, [], []
    ids, mask = torch.randint(20, (2, 700), device="cuda"), torch.ones(2, 700, dtype=torch.long, device="cuda")
    mask[1, :37] = 0
    with layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True), torch.no_grad():
        model(ids, attention_mask=mask, use_cache=False)
    (((hidden, *args), kwargs),) = calls
    for unused, least in (("sparse_attention", 1), ("attention_on_runs", 10**9)):
        with monkeypatch.context() as patch:
            patch.delattr(qwen4_runs, unused)
            patch.setattr(qwen4_runs, "DENSE_QUERIES", least)
            out = layer(hidden.requires_grad_(), *args, **kwargs)[0]
            results.append([x.float() for x in (out, *torch.autograd.grad(out, hidden, hidden.detach()))])
    assert all((dense - gathered).norm() < 0.01 * gathered.norm() for dense, gathered in zip(*results, strict=True))


def test_a_layer_whose_mlp_has_a_hook_takes_all_its_tokens_at_once(monkeypatch):
    (stock, patched), ids, lengths = pair(DENSE), random_ids("cpu"), set()
    in_blocks(patched, monkeypatch)
    for layer in decoder_of(patched).layers:
        layer.mlp.register_forward_pre_hook(lambda module, args: lengths.add(args[0].shape[1]))
    assert_same(*(with_gradients(model, model(ids, use_cache=False).logits) for model in (patched, stock)))
    assert lengths == {TOKENS}


def divergence_of_stock(stock, batch, monkeypatch):
    """The stock model's loss, and its indexers' KL divergence from its attention weights, summed over each pool."""
    modeling, scores, chosen = sys.modules[type(stock).__module__], [], []
    select, indexer = modeling.select_topk_indices, type(decoder_of(stock).layers[0].self_attn.indexer)
    stock_forward = indexer.forward

    def record(these, budget):
        scores.append(these)
        chosen.append(select(these.detach(), budget))
        return chosen[-1]

    with monkeypatch.context() as patch:
        patch.setattr(modeling, "select_topk_indices", record)
        patch.setattr(
            indexer, "forward", lambda self, hidden_states, **x: stock_forward(self, hidden_states.detach(), **x)
        )
        output = stock(**batch, output_attentions=True)
    real, counts = batch["attention_mask"].bool(), (batch["labels"][:, 1:] != -100).sum(1, keepdim=True)
    shares = (counts / counts.sum() / real.sum(1, keepdim=True)).expand_as(real)
    pools, divergence = torch.arange(TOKENS // POOL, device=real.device), 0
    in_pool = (((real.cumsum(1) - 1) // POOL)[..., None] == pools) & real[..., None]
    for score, ids, weights in zip(scores, chosen, output.attentions, strict=True):
        scored = (ids[..., None] == pools).any(-2)
        rows = scored.any(-1)
        predicted = score[rows].masked_fill(~scored[rows], -torch.inf).log_softmax(-1).masked_fill(~scored[rows], 0)
        target = torch.nn.functional.normalize((weights.detach().sum(1) @ in_pool.float() * scored)[rows], p=1, dim=-1)
        divergence += (torch.xlogy(target, target) - target * predicted).sum(-1) @ shares[rows]
    return output.loss, divergence


@devices
@pytest.mark.parametrize(
    ("family", "stage", "blocks"), [(DENSE, "sparse", False), (EXPERTS, "sparse", True), (DENSE, "dense", True)]
)
def test_the_indexer_loss_and_every_gradient(family, stage, blocks, device, monkeypatch):
    stock, patched = pair(family, device, **DEEP)
    longspan.patch(patched, indexer_loss_weight=WEIGHT, indexer_stage=stage, fused_loss=blocks)
    if stage == "dense":
        for layer in decoder_of(stock).layers[::2]:
            layer.self_attn.indexer.token_budget = TOKENS
    if blocks:
        in_blocks(patched, monkeypatch)
    ids, mask = random_ids(device), padding_mask("inside", device)
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False}
    language, divergence = divergence_of_stock(stock, batch, monkeypatch)
    expected, output = {"loss": language + WEIGHT * divergence, "aux_loss": divergence}, patched(**batch)
    for loss in (expected["loss"], output.loss):
        (7 * loss).backward()
    assert_same({name: output[name] for name in expected} | gradients(patched), expected | gradients(stock))
    assert all(gradient.any() for name, gradient in gradients(patched).items() if ".indexer." in name)


@devices
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static", "disable_compile": True}, {"num_beams": 2}])
def test_generation_reads_the_cache_in_place(options, device, monkeypatch):
    models, ids, mask = pair(EXPERTS, device, **DEEP), random_ids(device), padding_mask("left", device)
    by_id, copies = qwen4_runs.by_id, []
    monkeypatch.setattr(qwen4_runs, "by_id", lambda *arguments: copies.append(1) or by_id(*arguments))
    options = options | {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (
        model.eval().generate(ids, attention_mask=mask, max_new_tokens=5, min_new_tokens=5, **options)
        for model in models
    )
    assert_same(dict(enumerate(actual.logits)), dict(enumerate(expected.logits)))
    assert len(copies) == 4  # the prompt's keys and values, in two layers


def test_no_tensor_of_queries_by_keys_or_by_pools():
    sizes = {"layer_types": ["indexed_attention"], "num_hidden_layers": 1, "indexer_n_heads": 2}
    model = longspan.patch(pair(DENSE, **sizes)[1], indexer_loss_weight=WEIGHT, query_chunk_size=64)
    ids = random_ids("cpu", 1, 1536)
    with LargestTensor() as largest:
        model(ids, labels=ids).loss.backward()
    assert largest.elements < 1536 * 1536 // POOL


def test_packed_documents_are_refused_however_they_are_marked():
    model, ids = pair(DENSE)[1], random_ids("cpu", 1, 8)
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]])
    image = torch.tensor([[[0, 1, 1, 1, 1, 3, 0, 1]], [[0, 1, 1, 2, 2, 3, 0, 1]], [[0, 1, 2, 1, 2, 3, 0, 1]]])
    for marks in (
        {"position_ids": positions},
        {"position_ids": positions.expand(4, 1, 8)},
        {"position_ids": image},
        {"seq_idx": torch.tensor([[0, 0, 0, 0, 0, 1, 1, 1]])},
        {"cu_seq_lens_q": torch.tensor([0, 5, 8])},
        {"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0]])},
    ):
        with pytest.raises(ValueError, match=r"packed documents are not supported .* linear attention"):
            model(ids, **marks)
    assert model(ids[:, :6], position_ids=image[..., :6]).logits.isfinite().all()


def test_a_step_with_a_routers_loss_and_generate_on_images():
    (stock, model), batch = pair(EXPERTS, router_aux_loss_coef=0.5), with_images(EXPERTS, [0, 3])
    batch |= {"mm_token_type_ids": (batch["input_ids"] == 63).int(), "pixel_values": batch["pixel_values"].repeat(1, 2)}
    longspan.patch(model, fused_loss=True)
    assert_same(*(results(each, labelled(batch), output_router_logits=True) for each in (model, stock)))
    assert not any("longspan" in type(module).__module__ for module in model.model.visual.modules())
    ids = batch.pop("input_ids")
    assert_same(*(generate(each, ids, **batch, max_new_tokens=3) for each in (model, stock)))


def test_the_text_model_with_its_own_head():
    stock = transformers.AutoModelForCausalLM.from_config(stock_model(DENSE).config.text_config)
    model, ids = longspan.patch(copy.deepcopy(stock), indexer_loss_weight=WEIGHT, fused_loss=True), random_ids("cpu")
    output = model(ids, labels=ids)
    assert output["aux_loss"] > 0
    torch.testing.assert_close(output.loss - WEIGHT * output.aux_loss, stock(ids, labels=ids).loss)


def test_the_indexer_loss_does_not_silently_replace_a_routers():
    model = longspan.patch(stock_model(EXPERTS, output_router_logits=True), indexer_loss_weight=WEIGHT)
    with pytest.raises(ValueError, match="aux_loss cannot hold both"):
        model(random_ids("cpu"))
