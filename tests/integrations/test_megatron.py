"""The Megatron hooks against the dense oracles. They need no Megatron."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import longspan
from longspan.integrations import megatron as adapter
from tests.indexer_loss.oracle import attention_probabilities
from tests.integrations.hosts import CPU, check_sparse_attention, dtype_of, on_each_device, sized
from tests.select.oracle import assert_best_within_rounding
from tests.sparse_mla.oracle import dense_sparse_mla
from tests.support.compare import assert_accurate, assert_matches_oracle

SCALE, COEFFICIENT, BATCH = 256**-0.5, 0.3, 2
TRAINED = ("q", "k", "weights")


def groups(ranks=1):
    return SimpleNamespace(tp=SimpleNamespace(size=lambda: ranks))


def selection(site, topk=2):
    """The later half of the queries, as under context parallelism. `topk` is in tenths of the keys."""
    unit, heads, dim = sized(site, (4, 3, 8), (64, 32, 128))
    starts, ends = longspan.causal_ranges(unit * site.ints([0, 6, 10]), 5 * unit, query_offset=5 * unit)
    return {
        "q": site.randn(5 * unit, BATCH, heads, dim, dtype=dtype_of(site)),
        "k": site.randn(10 * unit, BATCH, dim, dtype=dtype_of(site)),
        "weights": site.randn(5 * unit, BATCH, heads, dtype=dtype_of(site)) * (heads * dim) ** -0.5,
        "index_topk": topk * unit,
        "starts": starts,
        "ends": ends,
        "block_size": 2 * unit + 1,
    }


def training(site):
    call, (heads, dim) = selection(site), sized(site, (2, 24), (64, 576))
    return call | {
        "query": site.randn(len(call["q"]), BATCH, heads, dim, dtype=dtype_of(site)),
        "key": site.randn(len(call["k"]), BATCH, 1, dim, dtype=dtype_of(site)),
        "softmax_scale": SCALE,
        "loss_coeff": COEFFICIENT,
        "pg_collection": groups(),
    }


def whole_layer(q, k, weights, index_topk, starts, ends, block_size, **others):
    """`run_fused_dsa_attention` on the arguments of `run_fused_qk_topk_with_loss`."""
    unused = dict.fromkeys(("config", "value", "attn_mask_type", "packed_seq_params", "key_positions"))
    usual = {"sparse_loss": False, "absorbed_mla": True, "cp_size": 1, "use_relu": True}
    usual |= {"calculate_per_token_loss": False, "query_valid_rows": None}
    indexer = {"q_indexer": q, "k_indexer": k, "indexer_weights": weights, "indexer_topk": index_topk}
    return adapter.run_fused_dsa_attention(**unused | usual | others, **indexer, varlen_starts=starts, varlen_ends=ends)


def dense_scores(q, k, weights, use_relu):
    """[B, S, Sk]"""
    dots = torch.einsum("tbhd,jbd->bthj", q, k)
    return torch.einsum("bthj,tbh->btj", dots.relu() if use_relu else dots, weights)


def dense_attention(q, kv, value_dim, ids):
    samples = [dense_sparse_mla(q[:, b], kv[:, b], ids[b, :, None], SCALE, value_dim)[0] for b in range(BATCH)]
    return (torch.stack(samples, 1),)


def dense_row_losses(q, k, weights, call, ids, use_relu):
    """[B, S]: over `ids`, or without them over the ranges."""
    key = torch.arange(len(k), device=k.device)
    used = ((key >= call["starts"][:, None]) & (key < call["ends"][:, None])).expand(BATCH, -1, -1)
    if ids is not None:
        used = (ids[..., None] == key).any(2)
    samples = zip(call["query"].to(q.dtype).unbind(1), call["key"].to(q.dtype).unbind(1), used, strict=True)
    target = torch.stack(
        [
            attention_probabilities(*x, scale=SCALE, indices=key.where(rows, -1)[:, None])[0].mean(1)
            for *x, rows in samples
        ]
    )
    predicted = dense_scores(q, k, weights, use_relu).masked_fill(~used, -torch.inf).log_softmax(-1)
    return (torch.xlogy(target, target) - target * predicted.where(used, 0)).sum(-1)


@on_each_device
@pytest.mark.parametrize(("topk", "use_relu"), [(2, True), (2, False), (32, True)])
def test_topk(site, topk, use_relu):
    call = selection(site, topk)
    ids, lengths = adapter.run_fused_qk_topk(**call, use_relu=use_relu)
    width = min(call["index_topk"], len(call["k"]))
    assert (ids.shape, ids.dtype, lengths) == ((BATCH, len(call["q"]), width), torch.int32, None)
    for sample, scores in zip(ids, dense_scores(*(call[name].double() for name in TRAINED), use_relu), strict=True):
        assert_best_within_rounding(sample[:, None], scores, call["starts"], call["ends"])


@on_each_device
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize(
    ("padded", "per_token", "use_relu"), [(False, False, True), (True, False, False), (True, True, True)]
)
def test_loss(site, sparse, padded, per_token, use_relu):
    call = training(site)
    valid = site.randn(BATCH, len(call["q"])) > (0 if padded else -torch.inf)
    call |= {"query_valid_rows": valid if padded else None, "calculate_per_token_loss": per_token, "use_relu": use_relu}
    up = site.randn(call["query"].shape[2], 4, sized(site, 16, 512), dtype=dtype_of(site))
    hook = adapter.run_fused_qk_topk_with_loss if sparse else partial(whole_layer, up_v_weight=up)
    ids = hook(**call)[0] if sparse else None

    def oracle(**trained):
        rows = dense_row_losses(**trained, call=call, ids=ids, use_relu=use_relu)[valid]
        return COEFFICIENT * (rows.sum() if per_token else rows.mean())

    assert_matches_oracle(lambda **x: hook(**call | x)[-1], oracle, {name: call[name] for name in TRAINED}, None)


def test_the_loss_hooks_choose_the_same_ids():
    call, up = training(CPU), torch.randn(2, 5, 16)
    ids, _ = adapter.run_fused_qk_topk(*list(call.values())[:7])
    assert torch.equal(adapter.run_fused_qk_topk_with_loss(**call)[0], ids)
    (latent,) = dense_attention(call["query"].double(), call["key"].double(), 16, ids)
    exact = (up.double() @ latent[..., None]).flatten(2)
    assert_accurate(whole_layer(**call, up_v_weight=up)[0], exact, exact)


def test_a_batch_of_padding_has_no_loss():
    call = training(CPU)
    assert adapter.run_fused_qk_topk_with_loss(**call, query_valid_rows=call["starts"] < 0)[2] == 0


def test_the_target_sums_over_the_tensor_parallel_group(monkeypatch):
    seen, collection = [], groups(2)
    monkeypatch.setattr(adapter, "indexer_loss", lambda *_, head_group, **__: seen.append(head_group) or torch.ones(1))
    adapter.run_fused_qk_topk_with_loss(**training(CPU) | {"pg_collection": collection})
    assert seen == [collection.tp] * BATCH


@on_each_device
@pytest.mark.parametrize("with_lengths", [False, True])
def test_absorbed_attention(site, with_lengths):
    call, value_dim = training(site), sized(site, 16, 512)
    ids = site.ints(torch.randint(-1, len(call["key"]), (BATCH, len(call["query"]), call["index_topk"])), torch.int64)
    lengths = site.ints(torch.randint(ids.shape[2] + 1, ids.shape[:2])) if with_lengths else None
    in_use = ids.masked_fill(torch.ones_like(ids).cumsum(2) > lengths[..., None], -1) if with_lengths else ids
    check_sparse_attention(
        site,
        lambda q, kv: adapter.run_fused_absorbed_sparse_attention(q, kv, ids, SCALE, value_dim, lengths),
        partial(dense_attention, ids=in_use),
        *(call["query"], call["key"], SCALE, value_dim),
    )


@pytest.mark.parametrize(
    "change",
    [
        {"sparse_loss": True},
        {"loss_coeff": 0.0},
        {"absorbed_mla": False},
        {"starts": None, "ends": None},
        {"key_positions": torch.arange(40)},
    ],
)
def test_the_whole_layer_hook_declines_all_but_the_dense_loss(change):
    assert whole_layer(**training(CPU) | change, up_v_weight=torch.ones(2, 4, 16)) is None


def test_the_loss_declines_keys_that_are_not_absorbed():
    assert adapter.run_fused_qk_topk_with_loss(**training(CPU) | {"key": torch.ones(40, BATCH, 2, 24)}) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.ones(40, 1, 8)}, r"k must have shape \[keys, 2, 8\]"),
        ({"key": torch.ones(40, 3, 1, 24)}, r"key must have shape \[keys, 2, 1, 24\]"),
        ({"index_topk": 0}, "index_topk must be a positive int"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        adapter.run_fused_qk_topk_with_loss(**training(CPU) | change)


def test_install_adds_one_backend(monkeypatch):
    hooks = SimpleNamespace(_BACKEND_MODULE_NAME_BY_BACKEND={"cudnn": "theirs"})
    utils = SimpleNamespace(_VALID_DSA_KERNEL_BACKENDS=("cudnn",))
    monkeypatch.setitem(sys.modules, "megatron.core.transformer.experimental_attention_variant.dsa_kernels", hooks)
    monkeypatch.setitem(sys.modules, "megatron.core.utils", utils)
    adapter.install()
    adapter.install()
    assert hooks._BACKEND_MODULE_NAME_BY_BACKEND == {"cudnn": "theirs", "longspan": adapter.__name__}
    assert utils._VALID_DSA_KERNEL_BACKENDS == ("cudnn", "longspan")
