"""The steps of `SparseAttention` for pooled index keys."""

import sys

import pytest
import torch

import longspan
from tests.integrations.transformers.models import TOKENS, TOPK, assert_same, needs, padding_mask, pair, random_ids
from tests.integrations.transformers.test_indexer_loss import WEIGHT
from tests.integrations.transformers.test_training import real_logits

POOL = 4

pytestmark = needs("glm_moe_dsa")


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
