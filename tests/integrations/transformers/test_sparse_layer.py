"""The steps of `SparseAttention` that a family may override.

HY-V4 and AXK2 are not supported families. Here they get a table entry for one test, to hold the overrides to
transformers' own code.
"""

import copy
import dataclasses
import sys
import types

import pytest
import torch

import longspan
from longspan.integrations.transformers import dsa_attention
from longspan.integrations.transformers.dsa import patch_sparse_layers
from longspan.integrations.transformers.dsa_attention import Queries, SparseAttention
from longspan.integrations.transformers.dsa_heads import rotate
from longspan.integrations.transformers.dsa_layer import SparseDecoderLayer
from longspan.integrations.transformers.families import FAMILIES
from tests.integrations.transformers import draws, test_differential
from tests.integrations.transformers.models import (
    TOKENS,
    TOPK,
    assert_same,
    gradients,
    needs,
    padding_mask,
    pair,
    random_ids,
    stock_model,
)
from tests.integrations.transformers.test_indexer_loss import WEIGHT, batch_of, dense_losses
from tests.integrations.transformers.test_training import real_logits

POOL = 4

pytestmark = needs("glm_moe_dsa")


def add_family(monkeypatch, model_type, like, attention, stock_layer):
    layer = type(stock_layer.__name__, (SparseDecoderLayer, stock_layer), {})
    module = types.ModuleType(f"added_{model_type}")
    module.patch_layers = lambda model, options: patch_sparse_layers(model, options, attention, layer)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(FAMILIES, model_type, dataclasses.replace(FAMILIES[like], module=module.__name__))


@pytest.fixture
def hy_v4(monkeypatch):
    stock = pytest.importorskip("transformers.models.hy_v4.modeling_hy_v4")

    class Attention(SparseAttention, stock.HYV4Attention):
        squeeze_padding = staticmethod(stock.prepare_indexer_keys)
        returns_ids = True

        def rotate_index(self, x, angles):
            plain, rotary = x.tensor_split([-self.qk_rope_head_dim], -1)
            return torch.cat([plain, rotate(rotary, angles).to(x.dtype)], -1)

        def sink_logits(self):
            return self.sinks

        def gate_output(self, out, hidden, queries):
            return out * self.gate_proj(hidden).sigmoid()

    add_family(monkeypatch, "hy_v4", "glm_moe_dsa", Attention, stock.HYV4DecoderLayer)
    return "hy_v4"


def without_stream_gradients(model):
    """HY-V4 mixes its residual streams with scalars whose gradients cancel down to float32's rounding."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("hc_" not in name and "_hc." not in name)
    return model


@pytest.fixture
def axk2(monkeypatch):
    stock = pytest.importorskip("transformers.models.axk2.modeling_axk2")

    class Attention(SparseAttention, stock.AXK2Attention):
        squeeze_padding = staticmethod(stock.prepare_indexer_keys)

        def queries_and_gates(self, both):
            parts = both.unflatten(2, (self.num_heads, -1)).tensor_split([self.qk_head_dim], -1)
            return [x.flatten(2) for x in parts]

        def make_queries(self, hidden):
            latent = self.q_a_layernorm(raw := self.q_a_proj(hidden))
            both = self.q_gate_proj(torch.cat([latent, raw], -1))
            return Queries(latent, both, lambda x: self.queries_and_gates(x)[0])

        def gate_output(self, out, hidden, queries):
            return out * self.queries_and_gates(queries.inputs)[1].sigmoid()

    add_family(monkeypatch, "axk2", "deepseek_v32", Attention, stock.AXK2DecoderLayer)
    return "axk2"


@pytest.mark.parametrize("family", ["hy_v4", "axk2"])
@pytest.mark.parametrize("block", [20, 1000])
def test_a_familys_own_queries_index_sink_and_gate(family, block, request, monkeypatch):
    monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", block)
    stock = without_stream_gradients(stock_model(request.getfixturevalue(family)))
    patched = longspan.patch(copy.deepcopy(stock))
    ids, mask = random_ids("cpu"), padding_mask("left", "cpu")
    assert_same(real_logits(patched, ids, mask), real_logits(stock, ids, mask))


def test_sinks_count_in_the_indexer_loss(hy_v4, monkeypatch):
    stock, batch = without_stream_gradients(stock_model(hy_v4)), batch_of("cpu")
    for layer in stock.model.layers:
        layer.self_attn.sinks.data.normal_(1, 2)
    patched = longspan.patch(copy.deepcopy(stock), indexer_loss_weight=WEIGHT)
    language, divergence = dense_losses(stock, batch, monkeypatch)
    (language + WEIGHT * divergence).backward()
    (output := patched(**batch)).loss.backward()
    assert_same({"loss": output.aux_loss} | gradients(patched), {"loss": divergence} | gradients(stock))


def test_a_table_entry_joins_the_differential_test(axk2, monkeypatch):
    seeds = [seed for seed in range(4 * len(FAMILIES)) if draws.draw(seed).family == axk2]
    assert len(seeds) >= 4
    for seed in seeds[:4]:
        test_differential.test_a_patched_model_computes_what_stock_does(seed, monkeypatch)


def pooled_deepseek():
    """Index keys are means of `POOL` tokens, and a query also sees its own pool so far. For whole rows only."""
    stock, patched = pair("deepseek_v32", num_hidden_layers=1)

    class Attention(type(patched.model.layers[0].self_attn)):
        def pool_index_keys(self, k, layout, cache):
            return super().pool_index_keys(k, layout, cache).unflatten(1, (-1, POOL)).mean(2)

        def choose_keys(self, index, layout):
            starts, ends = layout.starts.flatten(), layout.ends.flatten()
            own_pools = (ends - 1) // POOL
            pools = longspan.select_topk(
                index.q.flatten(0, 1), index.k, index.weights.flatten(0, 1), starts // POOL, own_pools,
                TOPK // POOL,
            )  # fmt: skip
            ids = (torch.cat([pools, own_pools[:, None, None]], -1)[..., None] * POOL + torch.arange(POOL)).flatten(2)
            return ids.where(ids < ends[:, None, None], -1)

    patched.model.layers[0].self_attn.__class__ = Attention
    return stock, patched


def test_pooled_index_keys(monkeypatch):
    stock, patched = pooled_deepseek()
    modeling = sys.modules[type(stock).__module__]

    def with_mean_keys(keys, *args, **kwargs):
        return keys.unflatten(1, (-1, POOL)).mean(2).repeat_interleave(POOL, 1)

    def by_pool(scores, *args, **kwargs):
        places = torch.arange(TOKENS)
        earlier = places // POOL < places[:, None] // POOL
        best = scores.masked_fill(~earlier, -torch.inf).topk(TOPK)
        own = places[:, None] // POOL * POOL + torch.arange(POOL)
        own = own.where(own <= places[:, None], -1).expand(len(scores), -1, -1)
        return torch.cat([best.indices.where(best.values.isfinite(), -1), own], -1).int()

    monkeypatch.setattr(modeling, "prepare_indexer_keys", with_mean_keys)
    monkeypatch.setattr(modeling, "select_indexer_tokens", by_pool)
    ids, mask = random_ids("cpu"), padding_mask("none", "cpu")
    assert_same(real_logits(patched, ids, mask), real_logits(stock, ids, mask))


def test_the_indexer_loss_refuses_pooled_keys():
    model, ids = longspan.patch(pooled_deepseek()[1], indexer_loss_weight=WEIGHT), random_ids("cpu")
    with pytest.raises(ValueError, match="an index key for each token"):
        model(ids, labels=ids)
