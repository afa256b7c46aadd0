"""DeepSeek-V4 against the stock eager model, in what the tests of every family do not reach."""

import copy

import accelerate
import pytest
import torch
import transformers

import longspan
from longspan.integrations.transformers import dsa_attention
from tests.integrations.transformers.models import (
    assert_same,
    devices,
    gradients,
    is_available,
    needs,
    padding_mask,
    random_ids,
    stock_model,
)
from tests.integrations.transformers.packing import packed, results
from tests.integrations.transformers.test_differential import assert_as_close

FAMILY, WEIGHT = "deepseek_v4", 0.3
pytestmark = needs(FAMILY)
if is_available(FAMILY):  # an older transformers cannot import it
    from longspan.integrations.transformers import deepseek_v4_attention
# Documents that are shorter than a pool, that end with one and that end inside one; padding inside a pool.
ROWS = [[13, 2, -2, 15, 1, 7], [-4, 17, 19], [40]]


def stock_v4(device="cpu", **changes):
    """With a layer that routes by token id."""
    model = stock_model(FAMILY, device, mlp_layer_types=["moe", "hash_moe", "moe"], **changes)
    model.model.layers[1].mlp.gate.tid2eid.copy_(torch.rand(model.config.vocab_size, 4).argsort(1)[:, :2])
    return model


def divergence_of(stock, ids, monkeypatch):
    """The language loss of one document, and its mean indexer loss from the stock model's own scores and weights."""
    modeling, seen = transformers.models.deepseek_v4.modeling_deepseek_v4, []
    select, forward = modeling.select_compression_indices, modeling.DeepseekV4Indexer.forward

    def record(scores, *args, **kwargs):
        seen.append((scores[0], (chosen := select(scores.detach(), *args, **kwargs))[0]))
        return chosen

    with monkeypatch.context() as patch:
        patch.setattr(modeling, "select_compression_indices", record)
        patch.setattr(
            modeling.DeepseekV4Indexer,
            "forward",
            lambda self, hidden, latent, *args, **kwargs: forward(
                self, hidden.detach(), latent.detach(), *args, **kwargs
            ),
        )
        output = stock(ids, labels=ids, output_attentions=True)
    ((scores, chosen),) = seen
    used = (chosen[..., None] == torch.arange(scores.shape[1], device=ids.device)).any(1)
    target = torch.nn.functional.normalize(output.attentions[1][0, :, :, ids.shape[1] :].detach().sum(0), p=1, dim=1)
    predicted = scores.masked_fill(~used, -1e30).log_softmax(1).masked_fill(~used, 0)
    return output.loss, (torch.xlogy(target, target) - target * predicted).sum(1).mean()


def each_alone(stock, batch, monkeypatch):
    real = batch["attention_mask"].bool()
    starts, total = (batch["position_ids"][real] == 0).nonzero()[1:, 0].tolist(), 0
    for ids in batch["input_ids"][real][None].tensor_split(starts, 1):
        if labels := ids.shape[1] - 1:
            language, divergence = divergence_of(stock, ids, monkeypatch)
            total = total + (language + WEIGHT * divergence) * labels / (batch["labels"] != -100).sum()
    total.backward()
    return {"loss": total.detach()} | gradients(stock)


@devices
@pytest.mark.parametrize("stage", ["sparse", "dense"])
def test_packed_documents_and_the_indexer_loss_on_every_path(device, stage, monkeypatch):
    stock, batch = stock_v4(device), packed(ROWS, device)
    model = longspan.patch(copy.deepcopy(stock), indexer_loss_weight=WEIGHT, indexer_stage=stage)
    if stage == "dense":
        stock.model.layers[1].self_attn.compressor.indexer.index_topk = 40
    expected = each_alone(stock, batch, monkeypatch)
    assert all(x.any() for name, x in expected.items() if ".indexer." in name)
    assert_same(results(model, batch), expected)
    monkeypatch.setattr(deepseek_v4_attention, "FEWEST_ROWS", 16)
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", 90)
    assert_same(results(model, batch, use_cache=False), expected)
    model.activation_checkpointing_enable({"use_reentrant": stage == "dense"})
    assert_same(results(model, batch), expected)


def test_offsets_alone_restart_the_positions_and_keep_nan_in_its_document():
    stock = stock_model(FAMILY)
    model, embeds = longspan.patch(copy.deepcopy(stock)), torch.randn(1, 30, 32)
    embeds[:, :13] = torch.nan
    actual = model(inputs_embeds=embeds, cu_seq_lens_q=torch.tensor([0, 13, 30])).logits
    assert_same({"logits": actual[:, 13:]}, {"logits": stock(inputs_embeds=embeds[:, 13:]).logits})


@devices
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static", "disable_compile": True}, {"num_beams": 2}])
def test_generate(device, options, monkeypatch):
    stock, ids = stock_v4(device), random_ids(device)
    model, merged = longspan.patch(copy.deepcopy(stock)), []
    on_ids = deepseek_v4_attention.PooledAttention._on_ids

    def watched(self, keys, *args):
        merged.append(keys.cached_entries is not None)
        return on_ids(self, keys, *args)

    monkeypatch.setattr(deepseek_v4_attention.PooledAttention, "_on_ids", watched)
    options |= {"attention_mask": padding_mask("left", device), "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (x.eval().generate(ids, max_new_tokens=7, do_sample=False, **options) for x in (model, stock))
    assert_same({"logits": torch.stack(actual.logits)}, {"logits": torch.stack(expected.logits)})
    assert merged[-2:] == [True, True]  # decoding read the cached entries in place


def test_offloaded_weights():
    stock, ids = stock_v4(), random_ids("cpu")
    model = accelerate.cpu_offload(longspan.patch(copy.deepcopy(stock)), "cpu")
    assert model.model.layers[1].self_attn.compressor.position_bias.is_meta
    assert_same({"logits": model(ids).logits}, {"logits": stock(ids).logits})


def test_a_model_with_only_windows():
    stock = stock_v4(layer_types=["sliding_attention"] * 3).eval()
    model, ids, mask = longspan.patch(copy.deepcopy(stock)), random_ids("cpu"), padding_mask("inside", "cpu")
    options = {"attention_mask": mask, "max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = ({"logits": torch.stack(x.generate(ids, **options).logits)} for x in (model, stock))
    assert_same(actual, expected)
    with pytest.raises(ValueError, match="no layer is compressed_sparse_attention"):
        longspan.patch(model, indexer_loss_weight=1.0)


def test_no_list_of_ids_grows_as_queries_x_entries(monkeypatch):
    widths, sparse_mla = [], deepseek_v4_attention.sparse_mla

    def watched(q, kv, ids, **options):
        widths.append(ids.numel())
        return sparse_mla(q, kv, ids, **options)

    monkeypatch.setattr(deepseek_v4_attention, "sparse_mla", watched)
    monkeypatch.setattr(deepseek_v4_attention, "FEWEST_ROWS", 64)
    tokens, entries, saved = 600, 120, []
    model = longspan.patch(stock_v4(), indexer_loss_weight=WEIGHT)
    ids = random_ids("cpu", 1, tokens)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(ids, labels=ids)
    assert max(widths) == 64 * (entries + 6)
    assert sum(x.numel() for x in saved if x.dtype == torch.int32) < tokens * entries / 3


@pytest.mark.gpu
def test_true_attention_sizes_in_bfloat16():
    """Every entry and expert is chosen, since a rounding that flips a choice would swamp the rest."""
    sizes = {"num_attention_heads": 64, "head_dim": 512, "partial_rotary_factor": 0.125, "sliding_window": 128}
    sizes |= {"index_topk": 512, "index_n_heads": 64, "index_head_dim": 128, "compress_rates": None}
    stock = stock_v4("cuda", **sizes, initializer_range=0.03, swiglu_limit=10.0)
    for layer in stock.model.layers[::2]:
        layer.mlp.gate.top_k = 4
    model, batch = longspan.patch(copy.deepcopy(stock)), packed([[700]], "cuda")
    exact = copy.deepcopy(results(stock, batch))
    with torch.autocast("cuda", torch.bfloat16):
        losses = [x(**batch).loss for x in (model, stock)]
    stock.zero_grad()
    sum(losses).backward()
    assert_as_close(*({"loss": loss} | gradients(x) for loss, x in zip(losses, (model, stock), strict=True)), exact)


def test_one_compiled_graph():
    layers = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"], "hc_sinkhorn_iters": 1}
    model, batch = longspan.patch(stock_model(FAMILY, **layers), indexer_loss_weight=WEIGHT), packed([[-4, 20]])
    model.set_experts_implementation("batched_mm")
    batch = batch | {"position_ids": None, "cu_seq_lens_q": torch.tensor([0, 11, 24]), "use_cache": False}
    expected = copy.deepcopy(results(model, batch))
    model.compile(fullgraph=True, backend="eager")
    assert_same(results(model, batch), expected)


def test_rope_that_follows_the_length_is_refused():
    with pytest.raises(ValueError, match="rope_type 'dynamic'"):
        longspan.patch(stock_v4(rope_parameters={"rope_type": "dynamic", "factor": 2.0}))
