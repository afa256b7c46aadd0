"""The indexer loss in a model's loss, against a dense one made from the stock model's own scores and weights."""

import copy
import inspect
import pickle
import sys

import pytest
import torch

import longspan
from longspan.integrations.transformers import dsa_attention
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


def dense_losses(stock, batch, monkeypatch):
    """The stock model's loss, and its indexers' KL divergence from its attention weights."""
    modeling, scores, chosen = sys.modules[type(stock).__module__], [], []
    select, indexer = modeling.select_indexer_tokens, type(stock.model.layers[0].self_attn.indexer)
    with_gradients = inspect.unwrap(indexer.forward)

    def record(these, *args, **kwargs):
        scores.append(these)
        chosen.append(select(these.detach(), *args, **kwargs))
        return chosen[-1]

    def forward(self, hidden_states, q_resid, **kwargs):
        return with_gradients(self, hidden_states.detach(), q_resid.detach(), **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(modeling, "select_indexer_tokens", record)
        patch.setattr(indexer, "forward", forward)
        output = stock(**batch, output_attentions=True)
    real = batch["attention_mask"].bool()
    weights = [w for w, layer in zip(output.attentions, stock.model.layers, strict=True) if layer.self_attn.indexer]
    divergence = 0
    for score, ids, weight in zip(scores, chosen, weights, strict=True):
        keys = (ids[..., None] == torch.arange(score.shape[-1], device=ids.device)).any(-2)[real]
        predicted = score[real].masked_fill(~keys, -torch.inf).log_softmax(-1).masked_fill(~keys, 0)
        target = weight.detach().mean(1)[real]
        divergence += (torch.xlogy(target, target) - target * predicted).sum(-1).mean()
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
        monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", 20)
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
    with pytest.raises(ValueError, match="the indexer loss needs labels"):
        model(ids)

    longspan.patch(model)
    torch.testing.assert_close(model(ids, labels=ids).loss, stock(ids, labels=ids).loss)
    model.lm_head.weight.data.zero_()
    assert [other(ids, labels=ids).loss for other in copies] == [expected.loss] * 2


def test_after_a_graph_break_the_next_batch_compiles_nothing():
    torch.compiler.reset()
    _, model = pair("deepseek_v32", num_hidden_layers=1)
    compiled = torch.compile(longspan.patch(model, indexer_loss_weight=WEIGHT), backend="eager")
    ids = random_ids("cpu")
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(ids.shape[1])[None] % 10, "use_cache": False}
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert [compiled(**batch).loss for _ in range(2)] == [model(**batch).loss] * 2


def test_it_compiles_whole_with_checkpointing():
    torch.compiler.reset()
    _, model = pair("glm_moe_dsa", num_hidden_layers=2, indexer_types=["full", "shared"], first_k_dense_replace=2)
    longspan.patch(model, indexer_loss_weight=WEIGHT).activation_checkpointing_enable()
    batch, results = batch_of("cpu") | {"use_cache": False}, []
    for run in (torch.compile(model, fullgraph=True, backend="aot_eager"), model):
        model.zero_grad()
        (loss := run(**batch).loss).backward()
        results.append({"loss": loss} | gradients(model))
    assert_same(*results)
