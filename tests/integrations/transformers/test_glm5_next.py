"""GLM5-Next against the stock eager model, in what the tests of every family do not reach."""

import copy
import inspect
import pickle
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

import longspan
from longspan.integrations.transformers import dsa_attention
from longspan.integrations.transformers.families import decoder_of
from tests.integrations.transformers.images import labelled, with_images
from tests.integrations.transformers.models import (
    LargestTensor,
    assert_same,
    devices,
    gradients,
    needs,
    padding_mask,
    random_ids,
    stock_model,
)
from tests.integrations.transformers.packing import packed, results
from tests.integrations.transformers.test_generation import generate

FAMILY, WEIGHT, POOL = "glm5_next", 0.3, 4
pytestmark = needs(FAMILY)


def stock_glm(device="cpu", **changes):
    """A new model's pooling gate is all ones, which gives every feature the same weights."""
    model = stock_model(FAMILY, device, **changes)
    for name, x in model.named_parameters():
        if name.endswith("compress_gate"):
            x.data.normal_(std=0.2)
    return model


def with_divergence(stock, batch, monkeypatch):
    """`results`, with the indexer loss made from the stock model's own scores and attention weights."""
    modeling, seen = sys.modules[type(stock).__module__], []
    select, forward = modeling.select_topk_indices, inspect.unwrap(modeling.Glm5NextTextIndexer.forward)

    def record(scores, budget):
        seen.append((scores, select(scores.detach(), budget)))
        return seen[-1][1]

    def with_gradients(self, **kwargs):
        return forward(self, **tree_map_only(torch.Tensor, torch.detach, kwargs))

    with monkeypatch.context() as patch:
        patch.setattr(modeling, "select_topk_indices", record)
        patch.setattr(modeling.Glm5NextTextIndexer, "forward", with_gradients)
        output = stock(**batch, output_attentions=True)
    ((scores, chosen),), total, counted = seen, output.loss, batch["labels"][:, 1:] != -100
    for row, real in enumerate(batch["attention_mask"].bool()):
        pools = int(real.sum()) // POOL
        used = (chosen[row, real, :, None] == torch.arange(pools, device=real.device)).any(1)
        weights = output.attentions[0][row].detach().sum(0)[real][:, real]
        target = weights[:, : pools * POOL].unflatten(1, (pools, POOL)).sum(2) * used
        target = torch.nn.functional.normalize(target, p=1, dim=1)
        predicted = scores[row, real, :pools].masked_fill(~used, -1e30).log_softmax(1).masked_fill(~used, 0)
        divergence = (torch.xlogy(target, target) - target * predicted).sum(1).mean()
        total = total + WEIGHT * divergence * counted[row].sum() / counted.sum()
    total.backward()
    return {"loss": total.detach()} | gradients(stock)


@devices
@pytest.mark.parametrize("stage", ["sparse", "dense"])
def test_a_padded_step_with_the_indexer_loss_on_every_path(device, stage, monkeypatch):
    """The second row is short enough for plain attention, and the third has padding inside a pool."""
    stock, batch = stock_glm(device), packed([[26], [-17, 9], [23, -3]], device)
    batch["attention_mask"][2, 9:12], batch["labels"][2, 9:13], batch["position_ids"] = 0, -100, None
    model = longspan.patch(copy.deepcopy(stock), indexer_loss_weight=WEIGHT, indexer_stage=stage)
    if stage == "dense":
        decoder_of(stock).layers[1].self_attn.indexer.index_topk = 28
    expected = with_divergence(stock, batch, monkeypatch)
    assert all(x.any() for name, x in expected.items() if ".indexer." in name)
    assert_same(results(model, batch), expected)
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", 60)
    model = pickle.loads(pickle.dumps(model))
    model.activation_checkpointing_enable({"use_reentrant": stage == "dense"})
    lengths = set()
    decoder_of(model).layers[0].self_attn.register_forward_hook(lambda _, args, out: lengths.add(out.shape[1]))
    assert_same(results(model, batch), expected)
    assert lengths == {9, 8}  # linear attention went in blocks too


@devices
@pytest.mark.parametrize(("cache", "beams"), [("dynamic", 2), ("static", 1)])
def test_generate(device, cache, beams):
    stock, ids, mask = stock_glm(device), random_ids(device), padding_mask("left", device)
    model = longspan.patch(copy.deepcopy(stock))
    options = {"attention_mask": mask, "cache_implementation": cache, "num_beams": beams, "max_new_tokens": 5}
    assert_same(generate(model, ids, **options), generate(stock, ids, **options))


def test_images_train_the_tower_as_in_stock():
    stock, batch = stock_glm(), labelled(with_images(FAMILY, [0, 3]))
    batch["pixel_values"] = batch["pixel_values"].repeat(1, 2)  # a patch has two frames
    model = longspan.patch(copy.deepcopy(stock), fused_loss=True)
    assert_same(actual := results(model, batch), results(stock, batch))
    assert any(x.any() for name, x in actual.items() if ".visual." in name)
    assert not any("longspan" in type(module).__module__ for module in model.model.visual.modules())
    assert longspan.patch(model, indexer_loss_weight=WEIGHT)(**batch).aux_loss > 0


def test_no_tensor_is_as_large_as_queries_x_keys():
    layers = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "indexer_types": ["full"]}
    model = stock_glm(**layers, mlp_layer_types=["dense"], index_n_heads=2)
    longspan.patch(model, indexer_loss_weight=WEIGHT, query_chunk_size=128)
    ids = random_ids("cpu", 1, tokens := 1600)
    with LargestTensor() as largest:
        model(ids, labels=ids).loss.backward()
    assert tokens < largest.elements < tokens * tokens / POOL


def test_refusals():
    with pytest.raises(ValueError, match="index_kpool_always_select_tail=False is not supported"):
        longspan.patch(stock_glm(index_kpool_always_select_tail=False))
    model = longspan.patch(stock_glm())
    with pytest.raises(ValueError, match="packed documents are not supported in GLM5-Next"):
        model(**packed([[5, 16]]))
    ids = random_ids("cpu")
    assert torch.equal(model(ids, cu_seq_lens_q=torch.tensor([0, 24, 48])).logits, model(ids).logits)
