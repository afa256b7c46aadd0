"""The drop-ins for `flash_attn`, against dense float64 attention."""

import inspect

import pytest
import torch

from longspan.integrations import flash_attn
from longspan.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention.oracle import dense_attention
from tests.integrations.drop_ins import not_interpreted, on_the_sites_backend, treat_as_a_gpu  # noqa: F401
from tests.paged.cases import layout_of, offsets_of
from tests.support.compare import assert_accurate, assert_identical, assert_matches_oracle, results_and_gradients
from tests.support.memory import temporary_bytes
from tests.support.sites import Site, every_dtype, everywhere, on

CPU = Site("reference", "cpu")
OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
BOUNDS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {BOUNDS}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {BOUNDS}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
}


def test_signatures_are_flash_attns():
    def outline(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    actual = {name: outline(getattr(flash_attn, name)) for name in flash_attn.__all__}
    assert actual == {name: outline(eval(f"lambda {text}: None")) for name, text in SIGNATURES.items()}


def packed_oracle(q, k, v, softmax_scale=None, window_size=None, **options):
    out, lse = dense_attention(q, k, v, scale=softmax_scale, window=window_size, **options)
    return out, lse.masked_fill(lse == -torch.inf, torch.inf).T


def batch_oracle(q, k, v, **options):
    out, lse = packed_oracle(q.flatten(0, 1), k, v, cu_seqlens_q=torch.arange(len(q) + 1) * q.shape[1], **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def assert_results(actual, oracle, *inputs, **options):
    exact, plain = oracle(*[x.double() for x in inputs], **options), oracle(*inputs, **options)
    assert actual[0].dtype == inputs[0].dtype and actual[1].dtype == torch.float32
    for name, *results in zip(("out", "lse"), actual, exact, plain, strict=True):
        assert_accurate(*results, name, inputs[0].dtype)


def heads_first(tensor):
    """The same values, stored as [B, H, T, D]."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


@not_interpreted
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "store", "options"),
    [
        (1, 9, 5, torch.clone, {"causal": True}),
        (2, 7, 7, torch.clone, {"window_size": (2, 1), "softcap": 1.5}),
        (2, 3, 11, torch.clone, {"softmax_scale": 0.4}),
        (2, 6, 4, heads_first, {"causal": True, "window_size": (2, 5)}),
    ],
)
def test_a_batch_and_its_gradients(site, batch, queries, keys, store, options):
    inputs = {"q": site.randn(batch, queries, 2, 16)} | {name: store(site.randn(batch, keys, 1, 16)) for name in "kv"}

    def function(q, k, v):
        out, lse, probabilities = flash_attn_func(q, k, v, **options, deterministic=True, return_attn_probs=True)
        assert probabilities.shape == (0,) and lse.is_contiguous()
        return out, lse

    upstream = [torch.randn_like(inputs["q"]), site.randn(batch, 2, queries)]
    assert_matches_oracle(function, lambda q, k, v: batch_oracle(q, k, v, **options), inputs, upstream)


@everywhere
def test_packed_sequences_and_their_gradients(site):
    offsets = {"cu_seqlens_q": offsets_of(site, [5, 0, 2, 4]), "cu_seqlens_k": offsets_of(site, [3, 2, 0, 9])}
    inputs = {"q": site.randn(11, 2, 16), "k": site.randn(14, 1, 16), "v": site.randn(14, 1, 16)}

    def function(q, k, v):
        return flash_attn_varlen_func(q, k, v, *offsets.values(), 5, 9, causal=True, return_attn_probs=True)[:2]

    upstream = [site.randn(11, 2, 16), site.randn(2, 11)]
    assert_matches_oracle(function, lambda **x: packed_oracle(**x, **offsets, causal=True), inputs, upstream)


def test_the_forms_with_stacked_inputs_pass_every_option_on():
    qkv, offsets = torch.randn(2, 6, 3, 2, 8), offsets_of(CPU, [6, 6])
    options = 0.0, 0.3, True, (2, -1), 1.0, None, True, False
    forms = [
        lambda x: flash_attn.flash_attn_qkvpacked_func(x, *options),
        lambda x: flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], *options),
        lambda x: flash_attn.flash_attn_varlen_qkvpacked_func(x.flatten(0, 1), offsets, 6, *options),
        lambda x: flash_attn.flash_attn_varlen_kvpacked_func(
            x.flatten(0, 1)[:, 0], x.flatten(0, 1)[:, 1:], offsets, offsets, 6, 6, *options
        ),
    ]
    expected = results_and_gradients(lambda x: flash_attn_func(*x.unbind(2), *options), {"x": qkv}, None)
    for form in forms:
        actual = results_and_gradients(lambda x, form=form: form(x).view(2, 6, 2, 8), {"x": qkv}, None)
        assert_identical(actual, expected)


@pytest.mark.parametrize("window", [[3, -1], (3, -7), torch.tensor([3, -1]), (torch.tensor(3), -1)], ids=str)
def test_a_window_in_any_form(window):
    q = torch.randn(1, 9, 1, 8)
    assert_identical(flash_attn_func(q, q, q, window_size=window), flash_attn_func(q, q, q, window_size=(3, -1)))


@not_interpreted
@pytest.mark.parametrize("size", [16, 48])
def test_packed_queries_on_pages(site, size):
    lengths, offsets = [50, 0, 7], offsets_of(site, [3, 1, 9])
    layout, q, k, v = layout_of(site, lengths, size), site.randn(13, 2, 16), *site.randn(2, 57, 1, 16)
    bounds = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets_of(site, lengths)}
    out, lse, _ = flash_attn_varlen_func(
        q, layout.fill(k), layout.fill(v), *bounds.values(), 9, 50,
        causal=True, return_attn_probs=True, block_table=layout.table,
    )  # fmt: skip
    assert_results((out, lse), packed_oracle, q, k, v, **bounds, causal=True)


def test_pages_have_no_backward():
    q, cache, offsets = torch.randn(1, 1, 8, requires_grad=True), torch.randn(1, 16, 1, 8), offsets_of(CPU, [1])
    out = flash_attn_varlen_func(q, cache, cache, offsets, offsets, 1, 1, block_table=CPU.ints([[0]]))
    with pytest.raises(RuntimeError, match="is for inference"):
        out.sum().backward()
    assert not flash_attn_with_kvcache(q[None], cache, cache).requires_grad


def turned(x, cos, sin, positions, interleaved):
    """Rotary embedding as a product of complex numbers."""
    count = cos.shape[1]
    real = torch.arange(count) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else count)
    wide, angles = x.double().clone(), torch.complex(cos.double(), sin.double())[positions][:, :, None]
    product = torch.complex(wide[..., real], wide[..., imaginary]) * angles
    wide[..., real], wide[..., imaginary] = product.real, product.imag
    return wide


def tokens_first(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def assert_padded_step(site, tokens, store, rows, starts, new):
    """The second sequence ends with its row, and every slot that no sequence uses holds NaN."""
    lengths, q, added = [6, tokens - new, 1], site.randn(3, 2, 2, 16), site.randn(2, 3, new, 2, 16)
    caches, own_rows = torch.full((2, 4, tokens, 2, 16), torch.nan, device=site.device), rows or [0, 1, 2]
    spans = [(start, length + new) for start, length in zip(starts or [0] * 3, lengths, strict=True)]
    for row, (start, end) in zip(own_rows, spans, strict=True):
        caches[:, row, start : end - new].normal_()
    k_cache, v_cache = (store(x) for x in caches)
    for sequence, (row, length) in enumerate(zip(own_rows, lengths, strict=True)):
        caches[:, row, length : length + new] = added[:, sequence]

    options = {"causal": True, "window_size": (17, 0), "softcap": 2.0, "softmax_scale": 0.3}
    actual = flash_attn_with_kvcache(
        q, k_cache, v_cache, *(added if new else ()), cache_seqlens=site.ints(lengths),
        cache_batch_idx=rows and site.ints(rows), cache_leftpad=starts and site.ints(starts),
        num_splits=3, return_softmax_lse=True, **options,
    )  # fmt: skip
    torch.testing.assert_close(torch.stack([k_cache, v_cache]), caches, rtol=0, atol=0, equal_nan=True)
    assert_results(actual, batch_oracle, q, *caches[:, own_rows].nan_to_num(), key_spans=site.ints(spans), **options)


@not_interpreted
@pytest.mark.parametrize(
    ("tokens", "store", "rows", "starts", "new"),
    [
        (21, torch.clone, None, None, 2),
        (21, heads_first, None, [0, 19, 1], 2),
        (32, heads_first, [3, 0, 1], None, 2),
        (32, tokens_first, [3, 3, 0], None, 0),
        (21, torch.clone, [1, 3, 2], None, 2),
        (32, torch.clone, [3, 2, 3], [2, 29, 0], 0),
        (21, heads_first, [0, 2, 3], [3, 18, 1], 2),
        (21, tokens_first, [3, 1, 0], [2, 5, 0], 2),
        (9, torch.clone, [2, 3, 0], None, 2),
    ],
)
def test_a_padded_cache(site, tokens, store, rows, starts, new):
    assert_padded_step(site, tokens, store, rows, starts, new)


@on("triton")
def test_kernels_read_overlapping_pages_and_a_repeated_last_row(site):
    assert_padded_step(site, 21, torch.clone, [3, 2, 3], [2, 3, 0], 0)


@everywhere
@pytest.mark.parametrize("size", [16, 48])
def test_appending_across_pages(site, size):
    ends, q, (k, v) = [50, 3], site.randn(2, 3, 2, 16), site.randn(2, 53, 1, 16)
    layout, is_new = layout_of(site, ends, size), torch.arange(53, device=site.device) >= 47
    k_cache, v_cache = (layout.fill(x.masked_fill(is_new[:, None, None], torch.nan)) for x in (k, v))
    out, lse = flash_attn_with_kvcache(
        q, k_cache, v_cache, k[47:].view(2, 3, 1, 16), v[47:].view(2, 3, 1, 16),
        cache_seqlens=layout.lengths - 3, block_table=layout.table, causal=True, return_softmax_lse=True,
    )  # fmt: skip
    torch.testing.assert_close((k_cache, v_cache), (layout.fill(k), layout.fill(v)), rtol=0, atol=0, equal_nan=True)
    bounds = {"cu_seqlens_q": offsets_of(site, [3, 3]), "cu_seqlens_k": offsets_of(site, ends)}
    assert_results(
        (out.flatten(0, 1), lse.transpose(0, 1).flatten(1)), packed_oracle, q.flatten(0, 1), k, v, **bounds, causal=True
    )


@not_interpreted
@pytest.mark.parametrize("length", [None, 0, 5])
def test_one_length_for_all(site, length):
    q, (k, v) = site.randn(2, 1, 4, 8), site.randn(2, 2, 7, 2, 8)
    actual = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, return_softmax_lse=True)
    assert_results(actual, batch_oracle, q, k, v, key_spans=site.ints([[0, 7 if length is None else length]] * 2))


@not_interpreted
@every_dtype
@pytest.mark.parametrize(("interleaved", "pairs"), [(True, 4), (False, 4), (False, 8)])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (4, -1)}], ids=str)
def test_rotary_positions_count_the_left_padding(site, dtype, interleaved, pairs, mask):
    q, (k, v) = site.randn(2, 3, 2, 16, dtype=dtype), site.randn(2, 2, 2, 1, 16, dtype=dtype)
    (k_cache, v_cache), angles = site.randn(2, 2, 12, 1, 16, dtype=dtype), site.randn(12, pairs) * 3
    cos, sin, positions = angles.cos().to(dtype), angles.sin().to(dtype), site.ints([[9, 10, 11], [4, 5, 6]]).long()
    actual = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cos, sin, positions[:, 0], None, site.ints([2, 0]),
        rotary_interleaved=interleaved, return_softmax_lse=True, **mask,
    )  # fmt: skip
    exact = turned(k, cos, sin, positions[:, :2], interleaved)
    assert_accurate(torch.stack([k_cache[0, 9:11], k_cache[1, 4:6]]), exact, exact.to(dtype))
    q = turned(q, cos, sin, positions if mask else positions[:, :1], interleaved).to(dtype)
    assert_results(actual, batch_oracle, q, k_cache, v_cache, key_spans=site.ints([[2, 11], [0, 6]]), **mask)


def step(site, tokens=32, **changes):
    """A decoding step that appends two tokens."""
    caches = {"k_cache": site.randn(3, tokens, 1, 16), "v_cache": site.randn(3, tokens, 1, 16)}
    fresh = {"q": site.randn(2, 2, 2, 16), "k": site.randn(2, 2, 1, 16), "v": site.randn(2, 2, 1, 16)}
    tensors = {name: site.ints(x) if isinstance(x, list) else x for name, x in changes.items()}
    return caches | fresh | {"cache_seqlens": site.ints([3, 5])} | tensors


def test_a_cache_from_inference_mode_is_written_outside_it():
    with torch.inference_mode():
        arguments = step(CPU, cache_seqlens=4)
    flash_attn_with_kvcache(**arguments)
    assert_identical(arguments["v_cache"][:2, 4:6], arguments["v"])


ANGLES = {"rotary_cos": torch.ones(32, 4), "rotary_sin": torch.ones(32, 4)}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"alibi_slopes": torch.ones(2)}, NotImplementedError, "alibi_slopes"),
        ({"softcap": float("nan")}, ValueError, "softcap"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale"),
        ({"causal": "yes"}, TypeError, "causal"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size"),
        ({"num_splits": 0.5}, TypeError, "num_splits"),
        ({"v": None}, TypeError, "v must be a tensor"),
        ({"v": torch.ones(2, 2, 1, 16).half()}, TypeError, "v must have dtype"),
        ({"v_cache": torch.ones(1, 32, 1, 16).expand(3, -1, -1, -1)}, ValueError, "v_cache must have memory"),
        ({"q": torch.ones(4, 2, 2, 16)}, ValueError, "k_cache must have at least 4 rows"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens must say where"),
        ({"cache_seqlens": 31}, ValueError, r"cache_seqlens must lie in 0\.\.30"),
        ({"cache_seqlens": [3, 31]}, ValueError, r"cache_seqlens must lie in 0\.\.30"),
        ({"cache_batch_idx": [0, 3]}, ValueError, r"cache_batch_idx must lie in 0\.\.2"),
        ({"cache_leftpad": [0, 6]}, ValueError, "cache_leftpad must be at most cache_seqlens"),
        ({"block_table": [[0], [3]]}, ValueError, r"block_table\[1, 0\] = 3"),
        ({"block_table": [[0, 1], [-1, 2]], "cache_seqlens": 32}, ValueError, r"block_table\[1, 0\] = -1"),
        ({"block_table": [[0], [1]], "cache_seqlens": 31}, ValueError, "block_table has room for 32"),
        ({"block_table": [[0], [1]], "cache_leftpad": [0, 0]}, ValueError, "cache_leftpad must be None"),
        ({"block_table": [[0], [1]], "cache_batch_idx": [0, 1]}, ValueError, "cache_batch_idx must be None"),
        ({"block_table": [[0], [1]], "tokens": 24}, ValueError, "page size that is a multiple of 16"),
        ({"rotary_cos": torch.ones(32, 4)}, TypeError, "rotary_sin"),
        (ANGLES | {"k": None, "v": None}, ValueError, "need k and v"),
        (ANGLES | {"tokens": 33}, ValueError, "rotary_cos must cover the 33 positions"),
        (ANGLES | {"q": torch.ones(2, 3, 2, 16), "cache_seqlens": 30, "causal": True}, ValueError, "cover the queries"),
        (dict.fromkeys(ANGLES, torch.ones(32, 9)), ValueError, "rotary_cos must rotate at most"),
    ],
)
def test_a_wrong_step_raises_before_it_writes(changes, error, words):
    arguments = step(CPU, **changes)
    before = arguments["k_cache"].clone(), arguments["v_cache"].clone()
    with pytest.raises(error, match=words):
        flash_attn_with_kvcache(**arguments)
    assert_identical((arguments["k_cache"], arguments["v_cache"]), before)


@pytest.mark.parametrize("option", [{"dropout_p": 0.1}, {"alibi_slopes": torch.ones(1)}], ids=lambda x: next(iter(x)))
def test_a_missing_option_names_itself(option):
    q, offsets = torch.ones(1, 2, 1, 8), offsets_of(CPU, [2])
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        flash_attn_func(q, q, q, **option)
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        flash_attn_varlen_func(q[0], q[0], q[0], offsets, offsets, 2, 2, **option)


@on("triton")
@pytest.mark.parametrize(
    ("changes", "written"),
    [
        ({"cache_seqlens": [31, -5]}, [(0, 31, 0, 0)]),
        ({"cache_seqlens": [2**31 - 1, 32]}, []),
        ({"cache_batch_idx": [-1, 0]}, [(0, 5, 1, 0), (0, 6, 1, 1)]),
        ({"block_table": [[7], [2]], "cache_seqlens": [0, 31]}, [(2, 31, 1, 0)]),
    ],
)
def test_on_a_gpu_a_token_with_no_slot_is_skipped(site, monkeypatch, changes, written):
    if site.device == "cpu":
        treat_as_a_gpu(monkeypatch)
    arguments = step(site, **changes)
    expected = arguments["v_cache"].clone()
    for row, column, sequence, token in written:
        expected[row, column] = arguments["v"][sequence, token]
    assert flash_attn_with_kvcache(**arguments).isfinite().all()
    assert_identical(arguments["v_cache"], expected)


LAYOUTS = [
    {"cache_seqlens": 4},
    {"cache_batch_idx": [2, 0]},
    {"cache_batch_idx": [2, 0], "cache_leftpad": [1, 2]},
    {"block_table": [[2], [0]]},
]
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "+".join(layout))


@every_layout
def test_a_step_reads_no_value_on_the_host(layout):
    """Meta tensors have none to read."""
    angles = {name: x.to("meta") for name, x in ANGLES.items()}
    assert flash_attn_with_kvcache(**step(Site("reference", "meta"), **layout), **angles).shape == (2, 2, 2, 16)


@pytest.mark.gpu
@every_layout
def test_a_step_can_be_captured(layout):
    arguments = step(Site("triton", "cuda"), **layout) | {name: x.cuda() for name, x in ANGLES.items()}
    flash_attn_with_kvcache(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = flash_attn_with_kvcache(**arguments)
    arguments["v"].normal_()
    graph.replay()
    assert_identical(captured, flash_attn_with_kvcache(**arguments))


@on("reference")
@every_layout
def test_a_step_copies_no_cache(site, layout):
    arguments = step(site, 2**13, **layout)
    row_bytes = arguments["k_cache"][0].nbytes
    assert temporary_bytes(lambda: flash_attn_with_kvcache(**arguments), site.device) < row_bytes / 4


@pytest.mark.slow
@not_interpreted
def test_training_traces_as_one_graph(site):
    def function(q, k):
        offsets = torch.arange(3, device=q.device) * q.shape[1]
        packed = flash_attn_func(q, k, k, causal=True).flatten(0, 1)
        return flash_attn_varlen_func(packed, packed, packed, offsets, offsets, 5, 5, window_size=(2, 0))

    torch.compiler.reset()
    inputs = {"q": site.randn(2, 5, 4, 8), "k": site.randn(2, 7, 1, 8)}
    traced = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        results_and_gradients(traced, inputs, None), results_and_gradients(function, inputs, None)
    )
