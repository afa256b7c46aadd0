"""A numpy scalar serves wherever a Python bool, int or float does."""

import numpy as np
import pytest
import torch

import longspan
from tests.support.compare import assert_identical
from tests.support.operators import BY_NAME, IN_FULL, Maker
from tests.support.sites import Site


def inputs_of(name):
    torch.manual_seed(0)
    return BY_NAME[name].inputs(Maker(Site(None, "cpu"), 12, torch.float32))


def planned_attention(query_len, key_len, q, k, v, **options):
    ranges = torch.tensor([[1, 9]])
    return longspan.range_attention(q, k, v, longspan.plan_ranges(ranges, ranges, query_len, key_len), **options)


def through(module):
    return lambda x, **options: module(**options)(x)


def write_index_keys(index_pages, **arguments):
    cache = index_pages.clone()
    longspan.paged.write_index_keys(cache, **arguments)
    return cache


INVARIANT = {"batch_invariant": True}
ATTENDS = {"scale": 0.25, "return_lse": True, "deterministic": True}
DENSE = ATTENDS | {"softcap": 2.0, "query_chunk_size": 100}
SELECTS = {"topk": 100, "scale": 0.5, "query_chunk_size": 2, "workspace_bytes": 2**20, "return_scores": True}
GATES = {"alpha": 1.5, "limit": 2.0, "up_bias": 0.5, "interleaved": True}
# name: (function, the example whose tensors it takes, which of them, options)
CALLS = {
    "attention": (longspan.attention, "attention", None, DENSE | INVARIANT | {"causal": True, "window": (3, -1)}),
    "range_attention": (planned_attention, "attention", ("q", "k", "v"), DENSE | {"query_len": 12, "key_len": 12}),
    "causal_ranges": (
        lambda cu_seqlens_q, **options: longspan.causal_ranges(cu_seqlens_q, **options),
        "attention",
        ("cu_seqlens_q",),
        {"query_len": 125, "query_offset": 5},  # whose sum wraps around in int8
    ),
    "select_topk": (longspan.select_topk, "select_topk", None, SELECTS | INVARIANT),
    "sparse_mla": (longspan.sparse_mla, "sparse_mla", None, ATTENDS | {"value_dim": 40}),
    "sparse_attention": (
        longspan.sparse_attention,
        "sparse_attention",
        None,
        ATTENDS | INVARIANT | {"block_size": 100},
    ),
    "indexer_loss": (
        longspan.indexer_loss,
        "sparse_indexer_loss",
        None,
        {"scale": 0.25, "index_scale": 0.5, "deterministic": False},
    ),
    "quantize_fp8": (longspan.quantize_fp8, "quantize_fp8", None, {"rotate": False}),
    "swiglu": (longspan.swiglu, "swiglu", None, GATES),
    "swiglu7": (longspan.swiglu7, "swiglu", None, {"alpha": 1.5, "limit": 3.0}),
    "paged.attention": (longspan.paged.attention, "paged_attention", None, DENSE | INVARIANT | {"window": (3, -1)}),
    "paged.select_topk": (longspan.paged.select_topk, "paged_select_topk", None, SELECTS | INVARIANT),
    "paged.sparse_mla": (longspan.paged.sparse_mla, "paged_sparse_mla", None, ATTENDS | INVARIANT | {"value_dim": 40}),
    "paged.write_index_keys": (write_index_keys, "write_index_keys_fp8", None, {"rotate": False}),
    "SwiGLU": (through(longspan.nn.SwiGLU), "swiglu", None, GATES),
    "SwiGLU7": (through(longspan.nn.SwiGLU7), "swiglu", None, {"alpha": 1.5, "limit": 2.0}),
}
NARROW = {bool: np.bool_, int: lambda x: np.int8(x) if x < 128 else np.uint32(x), float: np.float32}
WIDE = {bool: bool, int: np.int64, float: np.float64}
TRACED = [name for name in CALLS if name not in ("range_attention", "SwiGLU", "SwiGLU7")]  # those build objects first
TRACED = [name for name in TRACED if IN_FULL or not name.startswith("paged")]  # these have the flat forms' checks


def converted(value, types):
    return tuple(converted(x, types) for x in value) if isinstance(value, tuple) else types[type(value)](value)


def assert_same_results(name, types, wrap=lambda function: function):
    function, example, names, options = CALLS[name]
    inputs = {key: x for key, x in inputs_of(example).items() if names is None or key in names}
    actual = wrap(function)(**inputs, **{key: converted(x, types) for key, x in options.items()})
    assert_identical(actual, function(**inputs, **options))


@pytest.mark.parametrize("types", [NARROW, WIDE], ids=["narrow", "wide"])
@pytest.mark.parametrize("name", CALLS)
def test_in_eager_mode(name, types):
    assert_same_results(name, types)


@pytest.mark.parametrize("name", TRACED)
def test_64_bit_numbers_trace_whole(name):
    torch.compiler.reset()
    assert_same_results(name, WIDE, torch.compile(fullgraph=True, dynamic=True, backend="aot_eager"))


@pytest.mark.parametrize("name", TRACED)
def test_the_other_types_compile_in_pieces(name):
    torch.compiler.reset()
    assert_same_results(name, NARROW, torch.compile(backend="aot_eager"))


def test_a_compiled_call_follows_a_changed_value():
    torch.compiler.reset()
    inputs, traced = inputs_of("attention"), torch.compile(longspan.attention, backend="aot_eager")
    for causal, left in ((True, 1), (True, 2), (False, 2)):
        actual = traced(**inputs, causal=np.bool_(causal), window=(np.int64(left), 4))
        assert_identical(actual, longspan.attention(**inputs, causal=causal, window=(left, 4)))


def test_an_integer_serves_as_a_float():
    torch.compiler.reset()
    inputs = inputs_of("attention")
    for function in (longspan.attention, torch.compile(longspan.attention, backend="aot_eager")):
        assert_identical(function(**inputs, softcap=np.int64(2)), longspan.attention(**inputs, softcap=2.0))


def test_a_whole_graph_names_the_option_that_it_cannot_read():
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="causal is a numpy scalar"):
        torch.compile(longspan.attention, fullgraph=True, backend="aot_eager")(
            **inputs_of("attention"), causal=np.True_
        )


def test_a_module_keeps_python_values_and_so_traces_whole():
    torch.compiler.reset()
    module, x = longspan.nn.SwiGLU(**{key: converted(x, NARROW) for key, x in GATES.items()}), inputs_of("swiglu")["x"]
    assert_identical(torch.compile(module, fullgraph=True, backend="aot_eager")(x), longspan.swiglu(x, **GATES))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"query_chunk_size": np.True_}, "query_chunk_size must be an int, got bool"),
        ({"query_chunk_size": np.float64(2)}, "query_chunk_size must be an int, got float64"),
        ({"causal": np.int64(1)}, "causal must be a bool, got int64"),
        ({"causal": np.array([True])}, "causal must be a bool, got ndarray"),
        ({"scale": np.True_}, "scale must be a number, got bool"),
    ],
)
def test_the_wrong_kind_is_still_refused(option, message):
    with pytest.raises(TypeError, match=message):
        longspan.attention(**inputs_of("attention"), **option)
