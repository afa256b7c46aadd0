"""The indexer loss in a model's loss, against a dense one made from the stock model's own scores and weights."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

import longspan
from longspan.integrations.transformers import dsa, dsa_attention
from longspan.integrations.transformers.families import decoder_of
from tests.integrations.transformers.models import (
    assert_same,
    devices,
    gradients,
    padding_mask,
    pair,
    random_ids,
    sparse_families,
)

WEIGHT = 0.3


def batch_of(device):
    ids, mask = random_ids(device), padding_mask("right", device)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def own_loss(logits, ids):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def dense_losses(stock, batch, monkeypatch):
    """The stock model's loss, and its indexers' KL divergence from its attention weights.

    A row is a document, and its mean divergence weighs its share of the labels.
    """
    modeling, scores, chosen = sys.modules[type(stock).__module__], [], []
    layers = decoder_of(stock).layers
    select, indexer = modeling.select_indexer_tokens, type(layers[0].self_attn.indexer)
    with_gradients = inspect.unwrap(indexer.forward)

    def record(these, *args, **kwargs):
        scores.append(these)
        chosen.append(select(these.detach(), *args, **kwargs))
        return chosen[-1]

    def forward(self, **kwargs):
        return with_gradients(self, **tree_map_only(torch.Tensor, torch.detach, kwargs))

    with monkeypatch.context() as patch:
        patch.setattr(modeling, "select_indexer_tokens", record)
        patch.setattr(indexer, "forward", forward)
        output = stock(**batch, output_attentions=True)
    real, counts = batch["attention_mask"].bool(), (batch["labels"][:, 1:] != -100).sum(1, keepdim=True)
    shares = (counts / counts.sum() / real.sum(1, keepdim=True)).expand_as(real)[real]
    weights = [w for w, layer in zip(output.attentions, layers, strict=True) if layer.self_attn.indexer]
    divergence = 0
    for score, ids, weight in zip(scores, chosen, weights, strict=True):
        keys = (ids[..., None] == torch.arange(score.shape[-1], device=ids.device)).any(-2)[real]
        predicted = score[real].masked_fill(~keys, -torch.inf).log_softmax(-1).masked_fill(~keys, 0)
        target = torch.nn.functional.normalize(weight.detach().sum(1)[real], p=1, dim=-1)  # sinks take a part
        divergence += (torch.xlogy(target, target) - target * predicted).sum(-1) @ shares
    return output.loss, divergence


@sparse_families
@devices
@pytest.mark.parametrize("mode", ["plain", "checkpointed", "reentrant", "checkpointed blocks"])
def test_the_loss_and_every_gradient(family, device, mode, monkeypatch):
    stock, patched = pair(family, device)
    longspan.patch(patched, indexer_loss_weight=WEIGHT)
    if mode != "plain":
        patched.activation_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    if "blocks" in mode:
        monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", 40)
    batches = [batch_of(device), batch_of(device)]
    outputs = [patched(**batch) for batch in batches]
    for batch, output in zip(batches, outputs, strict=True):
        language, divergence = dense_losses(stock, batch, monkeypatch)
        expected = {"loss": language + WEIGHT * divergence, "aux_loss": divergence}
        (7 * expected["loss"]).backward()
        (7 * output.loss).backward()
        assert_same({name: output[name] for name in expected} | gradients(patched), expected | gradients(stock))
    assert all(gradient is not None for gradient in gradients(patched).values())


def test_accumulated_batches_add_up_to_one():
    model = longspan.patch(pair("glm_moe_dsa")[1], indexer_loss_weight=WEIGHT)
    ids = random_ids("cpu", 4)
    halves = [model(half, labels=half, num_items_in_batch=ids[:, 1:].numel()).loss for half in ids.chunk(2)]
    torch.testing.assert_close(sum(halves), model(ids, labels=ids).loss)


@pytest.mark.parametrize("mode", ["plain", "checkpointed", "reentrant"])
@pytest.mark.parametrize("way", ["logits", "backbone", "added by hand", "unused labels"])
def test_a_loss_of_the_callers_own_trains_the_indexers_once(way, mode, monkeypatch):
    stock, model = pair("glm_moe_dsa")
    longspan.patch(model, indexer_loss_weight=WEIGHT)
    if mode != "plain":
        model.activation_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    ids = random_ids("cpu")
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    language, divergence = dense_losses(stock, batch, monkeypatch)
    (language + WEIGHT * divergence).backward()
    if way == "backbone":
        logits = model.lm_head(model.model(ids).last_hidden_state)
    else:
        logits = (output := model(ids, labels=ids if way == "unused labels" else None)).logits
    loss = own_loss(logits, ids)
    (loss + WEIGHT * output.aux_loss if way == "added by hand" else loss).backward()
    assert_same(gradients(model), gradients(stock))


def test_a_loop_on_the_backbone_accumulates_only_with_a_count():
    model = longspan.patch(pair("glm_moe_dsa")[1], indexer_loss_weight=WEIGHT)
    ids, mask, results = random_ids("cpu"), padding_mask("right", "cpu"), []

    def backward(rows, **count):
        hidden = model.model(ids[rows], mask[rows], **count).last_hidden_state
        hidden[mask[rows].bool()].square().sum().backward()

    for cut in ([[0, 1]], [[0], [1]]):
        model.zero_grad(set_to_none=False)
        for rows in cut:
            backward(rows, **{"num_items_in_batch": mask.sum()} if len(cut) > 1 else {})
        results.append({name: x.clone() for name, x in gradients(model).items() if ".indexer." in name})
    assert_same(*results)
    with pytest.raises(ValueError, match="gradients are being accumulated"):
        backward([0])


def test_float16_is_refused_unless_the_loss_is_part_of_the_callers():
    model = longspan.patch(pair("glm_moe_dsa")[1], indexer_loss_weight=WEIGHT)
    ids = random_ids("cpu")
    with torch.autocast("cpu", torch.float16):
        outputs = model(ids), model(ids, labels=ids)
    with pytest.raises(ValueError, match="cannot see the loss scale"):
        own_loss(outputs[0].logits.float(), ids).backward()
    outputs[1].loss.backward()
    assert all(x.any() and x.isfinite().all() for name, x in gradients(model).items() if ".indexer." in name)


def test_in_evaluation_it_is_not_among_the_items_that_trainer_takes_for_predictions():
    stock, model = pair("glm_moe_dsa")
    longspan.patch(model, indexer_loss_weight=WEIGHT)
    ids = random_ids("cpu")
    training, evaluation = (model.train(mode)(ids, labels=ids) for mode in (True, False))
    assert list(evaluation) == list(stock.eval()(ids, labels=ids))
    assert (evaluation["loss"], evaluation.aux_loss) == (training.loss, training["aux_loss"])


def test_every_way_of_calling_the_model_adds_it_once():
    stock, model = pair("deepseek_v32")
    for _ in range(2):
        longspan.patch(model, indexer_loss_weight=WEIGHT)
    ids = random_ids("cpu")
    expected = model(ids, labels=ids)
    torch.testing.assert_close(expected.loss, stock(ids, labels=ids).loss + WEIGHT * expected.aux_loss)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert model(ids, labels=ids, return_dict=False)[0] == expected.loss
    assert model.forward(ids, None, None, None, None, ids).loss == expected.loss
    with torch.no_grad():
        assert model(ids).aux_loss is None
    unlabelled = model(ids)
    assert unlabelled.loss is None and unlabelled[0] is unlabelled.logits
    torch.testing.assert_close(unlabelled.aux_loss, expected.aux_loss)

    longspan.patch(model)
    torch.testing.assert_close(model(ids, labels=ids).loss, stock(ids, labels=ids).loss)
    model.lm_head.weight.data.zero_()
    assert [other(ids, labels=ids).loss for other in copies] == [expected.loss] * 2


def test_after_a_graph_break_the_next_batch_compiles_nothing(monkeypatch):
    torch.compiler.reset()
    _, model = pair("deepseek_v32", num_hidden_layers=1)
    compiled = torch.compile(longspan.patch(model, indexer_loss_weight=WEIGHT), backend="eager")
    ids = random_ids("cpu")
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(ids.shape[1])[None] % 10, "use_cache": False}
    with torch._dynamo.config.patch(error_on_recompile=True):
        losses = [compiled(**batch).loss for _ in range(2)]
    monkeypatch.setattr(dsa, "_plain_length", lambda *_: 0)  # a shortcut of eager calls, which rounds differently
    assert losses == [model(**batch).loss] * 2


def test_it_compiles_whole_with_checkpointing():
    torch.compiler.reset()
    _, model = pair("glm_moe_dsa", num_hidden_layers=2, indexer_types=["full", "shared"], first_k_dense_replace=2)
    longspan.patch(model, indexer_loss_weight=WEIGHT).activation_checkpointing_enable()
    batch, results = batch_of("cpu") | {"use_cache": False}, []
    for run in (compiled := torch.compile(model, fullgraph=True, backend="aot_eager"), model):
        model.zero_grad()
        (loss := run(**batch).loss).backward()
        results.append({"loss": loss} | gradients(model))
    assert_same(*results)
    (0 * compiled(**batch).loss).backward()
    with pytest.raises(ValueError, match="which this backward pass left out"):
        compiled(**batch).logits.sum().backward()


def test_compiled_a_loss_of_the_callers_own_trains_the_indexers():
    torch.compiler.reset()
    _, model = pair("deepseek_v32", num_hidden_layers=1)
    longspan.patch(model, indexer_loss_weight=WEIGHT)
    ids, results = random_ids("cpu"), []
    for run in (torch.compile(model, backend="aot_eager"), model):
        model.zero_grad()
        own_loss(run(ids, use_cache=False).logits, ids).backward()
        results.append(gradients(model))
    assert all(gradient.any() for gradient in results[1].values())
    assert_same(*results)
