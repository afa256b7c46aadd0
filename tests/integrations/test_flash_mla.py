"""The drop-ins for FlashMLA, against dense float64 attention."""

import inspect

import pytest
import torch

from longspan.integrations import flash_mla, flash_mla_gather
from longspan.integrations.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from tests.integrations.drop_ins import not_interpreted, on_the_sites_backend  # noqa: F401
from tests.paged.cases import as_bytes, latent_bytes, random_latents
from tests.sparse_mla.oracle import dense_sparse_mla, id_counts
from tests.support.compare import assert_accurate
from tests.support.memory import temporary_bytes
from tests.support.sites import Site, every_dtype, on

FP8, CPU = torch.float8_e4m3fn, Site("reference", "cpu")
SINKS = [0.5, -torch.inf, torch.inf, 30.0]
SIGNATURES = {
    "get_mla_metadata": "*args, **kwargs",
    "flash_mla_sparse_fwd": "q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None",
    "flash_mla_with_kvcache": "q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, "
    "num_splits=None, softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None, attn_sink=None, "
    "extra_k_cache=None, extra_indices_in_kvcache=None, topk_length=None, extra_topk_length=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_flash_mlas(name):
    def outline(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert outline(getattr(flash_mla, name)) == outline(eval(f"lambda {SIGNATURES[name]}: None"))


def oracle(q, kv, ids, scale, value_dim, sink):
    """`out`, `max_logits` and `lse`. Only the first knows of the sink, and a sink of +inf acts as a huge one."""
    out, _ = dense_sparse_mla(q, kv, ids, scale, value_dim, None if sink is None else sink.clamp(max=1e4))
    _, lse = dense_sparse_mla(q, kv, ids, scale, value_dim)
    logits = torch.einsum("sghd,kgd->sghk", q.unflatten(1, (kv.shape[1], -1)), kv) * scale
    largest = logits.masked_fill(id_counts(ids, len(kv))[:, :, None] == 0, -torch.inf).amax(-1).flatten(1)
    return {"out": out, "max_logits": largest, "lse": lse.masked_fill(lse == -torch.inf, torch.inf)}


def assert_results(actual, q, kv, *rest):
    exact, plain = oracle(q.double(), kv.double(), *rest), oracle(q, kv.to(q.dtype), *rest)
    for name, result in actual.items():
        assert result.dtype == (q.dtype if name == "out" else torch.float32)
        if name == "max_logits":  # float32's accuracy, whatever the inputs are
            assert_accurate(result, exact[name], exact[name], name)
        else:
            assert_accurate(result, exact[name], plain[name], name, q.dtype)


def random_ids(site, shape, keys):
    """They repeat, never name key 0, and have padding of every kind. The last row is all padding."""
    ids = torch.randint(1, keys, shape, dtype=torch.int32)
    ids[..., 1:8:2] = torch.tensor([-1, keys, -(2**31), 2**31 - 1])
    ids[-1, -1] = -1
    return ids.to(site.device)


def cut(ids, lengths):
    ids = ids.clone()
    for row, length in zip(ids, lengths, strict=True):
        row[:, length:] = -1
    return ids


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(flash_mla_gather, "CHUNK_ELEMENTS", 2**15)


@not_interpreted
@every_dtype
@pytest.mark.parametrize(("groups", "scale", "extras"), [(1, 0.05, True), (2, -0.05, False)])
def test_prefill(site, dtype, groups, scale, extras, small_chunks):
    q, kv = site.randn(4, 4, 576, dtype=dtype), site.randn(20, groups, 576, dtype=dtype)
    ids, lengths = random_ids(site, (4, groups, 12), 20), [5, 0, 99, 12] if extras else [12] * 4
    sink = site.ints(SINKS, torch.float32) if extras else None
    poisoned = kv.index_fill(0, site.ints([0], torch.int64), torch.nan)
    results = flash_mla_sparse_fwd(q, poisoned, ids, scale, 512, sink, site.ints(lengths) if extras else None)
    actual = dict(zip(("out", "max_logits", "lse"), results, strict=True))
    assert_results(actual, q, kv, cut(ids, lengths), scale, 512, sink)


@pytest.mark.parametrize(("queries", "keys", "ids"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_nothing_to_attend_to(queries, keys, ids):
    q, indices = torch.ones(queries, 2, 512), torch.zeros(queries, 1, ids, dtype=torch.int32)
    out, largest, lse = flash_mla_sparse_fwd(q, torch.ones(keys, 1, 512), indices, 1.0)
    assert out.shape == q.shape and not out.any() and largest.isneginf().all() and lse.isposinf().all()
    out, lse = decode(q[:, None], torch.zeros(keys, 2, 1, 584, dtype=torch.uint8), indices)
    assert out.shape == (queries, 1, 2, 512) and not out.any() and lse.isposinf().all()


def random_cache(site, dim, count, size):
    """Its bytes, with a gap after each page and NaN in slot 0, and its float64 values."""
    (codes, scales, tail), values = random_latents(site, count * size)
    if dim == 576:
        codes.view(torch.uint8)[0] = 0x7F
        pages = latent_bytes(codes, scales, tail).view(count, -1)
    else:
        exponents = torch.randint(119, 122, (count * size, 8), device=site.device)
        scales = (2.0 ** (exponents[:, :7].double() - 127)).repeat_interleave(64, 1)
        values = torch.cat([codes[:, :448].double() * scales, tail.double()], 1)
        codes.view(torch.uint8)[0] = 0x7F
        tokens = torch.cat([as_bytes(codes[:, :448]), as_bytes(tail)], 1)
        pages = torch.cat([tokens.view(count, -1), exponents.to(torch.uint8).view(count, -1)], 1)
    padded = torch.cat([pages, torch.full_like(pages[:, :656], 0x7F)], 1)
    return padded[:, : pages.shape[1]].view(count, size, 1, -1), values[:, None]


def decode(q, cache, indices, **options):
    defaults = dict(zip(("tile_scheduler_metadata", "num_splits"), get_mla_metadata(), strict=True))
    options = defaults | {"is_fp8_kvcache": True, "head_dim_v": 512} | options
    return flash_mla_with_kvcache(q, cache, None, None, indices=indices, **options)


def assert_decoded(results, q, kv, ids, scale, sink):
    out, lse = results
    assert out.shape == (*q.shape[:3], 512) and lse.shape == (len(q), q.shape[2], q.shape[1])
    actual = {"out": out.flatten(0, 1), "lse": lse.mT.flatten(0, 1)}
    assert_results(actual, q.flatten(0, 1), kv, ids.flatten(0, 1)[:, None], scale, 512, sink)


@not_interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("dim", "size", "stored"), [(576, 16, FP8), (576, 7, torch.int8), (512, 16, torch.uint8)])
def test_decoding(site, dtype, dim, size, stored, small_chunks):
    q, (cache, kv) = site.randn(2, 2, 4, dim, dtype=dtype), random_cache(site, dim, 3, size)
    ids, sink = random_ids(site, (2, 2, 16), 3 * size), site.ints(SINKS, torch.float32)
    results = decode(q, cache.view(stored), ids, attn_sink=sink, topk_length=site.ints([9, 16]))
    assert_decoded(results, q, kv, cut(ids, [9, 16]), dim**-0.5, sink)


@on("triton")
def test_kernels_read_pages_with_gaps(site):
    q, (cache, kv) = site.randn(1, 2, 4, 576), random_cache(site, 576, 3, 16)
    ids = random_ids(site, (1, 2, 16), 48)
    assert_decoded(decode(q, cache, ids), q, kv, ids, 576**-0.5, None)


@not_interpreted
@pytest.mark.parametrize("dim", [576, 512])
def test_an_extra_cache_joins_the_softmax(site, dim, small_chunks):
    q, (cache, kv), (extra_cache, extra_kv) = (
        site.randn(3, 2, 4, dim),
        *(random_cache(site, dim, 3, n) for n in (16, 2)),
    )
    ids, extra_ids = random_ids(site, (3, 2, 12), 48), random_ids(site, (3, 2, 9), 6)
    results = decode(
        q, cache, ids, softmax_scale=0.03, topk_length=site.ints([0, 12, 7]),
        extra_k_cache=extra_cache, extra_indices_in_kvcache=extra_ids, extra_topk_length=site.ints([9, 0, 3]),
    )  # fmt: skip
    first, second = cut(ids, [0, 12, 7]).long(), cut(extra_ids, [9, 0, 3]).long()
    joined = torch.cat([first.where(first < 48, -1), (second + 48).where(second >= 0, -1)], 2)
    assert_decoded(results, q, torch.cat([kv, extra_kv]), joined, 0.03, None)


@on("reference")
def test_gathered_keys_take_bounded_memory(site, small_chunks):
    q, (cache, kv) = site.randn(24, 1, 512), random_cache(site, 512, 4, 16)
    ids, kv = random_ids(site, (24, 1, 32), 64), kv.float()
    all_gathered = ids.numel() * 512 * 4
    assert temporary_bytes(lambda: decode(q[:, None], cache, ids), site.device) < all_gathered / 4
    assert temporary_bytes(lambda: flash_mla_gather.max_logits(q, kv, ids, 1.0), site.device) < all_gathered / 4


def both_calls(site, dim):
    q, ids = site.randn(2, 2, 4, dim, dtype=torch.bfloat16), site.ints([[[0, 5, -1]] * 2] * 2)
    cache = torch.zeros(2, 16, 1, 656 if dim == 576 else 584, dtype=torch.uint8, device=site.device)
    options = {"attn_sink": site.randn(4), "topk_length": site.ints([1, 3])}
    kv = site.randn(9, 1, dim, dtype=torch.bfloat16)
    return q, lambda: (*decode(q, cache, ids, **options), *flash_mla_sparse_fwd(q[0], kv, ids[:, :1], 0.1, **options))


@pytest.mark.parametrize("dim", [576, 512])
def test_no_value_is_read_on_the_host(dim):
    """Meta tensors have none to read."""
    _, calls = both_calls(Site("reference", "meta"), dim)
    assert [x.shape for x in calls()] == [(2, 2, 4, 512), (2, 4, 2), (2, 4, 512), (2, 4), (2, 4)]


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [576, 512])
def test_the_calls_can_be_captured(dim):
    q, calls = both_calls(Site("triton", "cuda"), dim)
    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = calls()
    q.normal_()
    graph.replay()
    torch.testing.assert_close(captured, calls())


BYTES, IDS = torch.zeros(2, 16, 1, 656, dtype=torch.uint8), CPU.ints([[[0, 1]]])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"indices": None}, NotImplementedError, "dense decoding"),
        ({"causal": True}, ValueError, "causal must be False"),
        ({"is_fp8_kvcache": False}, ValueError, "is_fp8_kvcache must be True"),
        ({"num_splits": IDS}, ValueError, "num_splits must be None"),
        ({"tile_scheduler_metadata": IDS}, TypeError, "get_mla_metadata"),
        ({"head_dim_v": 577}, ValueError, "head_dim_v"),
        ({"q": torch.ones(1, 1, 2, 640)}, ValueError, "576 or 512"),
        ({"q": torch.ones(1, 1, 2, 512)}, ValueError, "k_cache must have shape .*584"),
        ({"cache": BYTES.bfloat16()}, TypeError, "k_cache must have dtype"),
        ({"cache": BYTES[:, ::2]}, ValueError, "k_cache must have each page contiguous"),
        ({"attn_sink": torch.ones(3)}, ValueError, "attn_sink"),
        ({"topk_length": IDS[0]}, ValueError, "topk_length"),
        ({"extra_k_cache": BYTES}, TypeError, "extra_indices_in_kvcache"),
        ({"extra_topk_length": CPU.ints([1])}, TypeError, "extra_k_cache"),
    ],
)
def test_a_wrong_call_names_its_cause(changes, error, words):
    with pytest.raises(error, match=words):
        decode(**{"q": torch.ones(1, 1, 2, 576), "cache": BYTES, "indices": IDS} | changes)
