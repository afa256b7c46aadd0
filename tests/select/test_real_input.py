"""The selector against transformers' own GLM-5.2 indexer, fed from that module's projections."""

from types import SimpleNamespace

import torch

import longspan
from tests.select.cases import everywhere
from tests.select.oracle import assert_best_within_rounding, dense_scores


@everywhere
@torch.no_grad()
def test_matches_the_glm_indexer(site, monkeypatch):
    from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

    config = glm.GlmMoeDsaConfig()
    assert (config.hidden_size, config.index_n_heads, config.index_head_dim, config.index_topk) == (6144, 32, 128, 2048)
    tokens, dtype = (6000, torch.bfloat16) if site.device == "cuda" else (96, torch.float32)
    if site.device == "cpu":
        config.index_topk = 32
    indexer = glm.GlmMoeDsaIndexer(config, 0).to(site.device, dtype)
    hidden = site.randn(1, tokens, config.hidden_size, dtype=dtype)
    latent = site.randn(1, tokens, config.q_lora_rank, dtype=dtype)
    position = torch.arange(tokens, device=site.device)[None]
    rotation = glm.GlmMoeDsaRotaryEmbedding(config).to(site.device)(hidden, position)
    counts = torch.arange(tokens + 1, device=site.device)[None]  # its mask: the running count of real tokens

    # The module's two products are q @ k.T and weights @ scores: take their operands.
    products = []

    def spy(left, right):
        products.append(SimpleNamespace(left=left, right=right))
        return left @ right

    with monkeypatch.context() as patch:
        patch.setattr(torch, "matmul", spy)
        theirs = indexer(hidden, latent, rotation, counts)[0]
    q, k, weights = products[0].left[0].to(dtype), products[0].right[0, 0].T.to(dtype), products[1].left[0, :, 0]
    products.clear()

    starts, ends = longspan.causal_ranges(site.ints([0, tokens]), tokens)
    ours = longspan.select_topk(q, k.contiguous(), weights, starts, ends, config.index_topk, backend=site.backend)
    theirs = theirs.where(theirs >= 0, tokens).sort().values
    theirs = theirs.where(theirs < tokens, -1)[:, None]
    differ = (ours != theirs).any(2)[:, 0]
    assert differ.float().mean() < 0.02
    for ids in (ours, theirs):  # where they differ, both are right within rounding
        scores = dense_scores(q[differ], k, weights[differ])
        assert_best_within_rounding(ids[differ], scores, starts[differ], ends[differ])
