"""The MAGI-2 adapter against the dense oracle and, where vllm-omni is installed, inside it."""

import inspect
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from longspan.integrations import vllm_omni as adapter
from tests.attention.cases import check_against, operands
from tests.attention.oracle import dense_attention
from tests.integrations import stand_ins
from tests.integrations.hosts import CPU, assert_all_accurate, dtype_of, on_each_device, run_documented, sized
from tests.integrations.vllm_omni_worker import small_magi2
from tests.support.compare import assert_matches_oracle
from tests.support.operators import assert_identical

# softcap, sinks, and whether heads share keys, as in the refiner
every_option = pytest.mark.parametrize(
    ("softcap", "sinks", "grouped"), [(-1.0, 1, False), (2.0, 3, True), (-1.0, None, True)]
)


def varlen(cu_seqlens_q, cu_seqlens_k):
    return SimpleNamespace(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


def packed_case(site, sinks, grouped):
    """Three sequences, of which one has no queries."""
    heads, key_heads, dim = sized(site, (4, 2, 16), (32, 8, 128)) if grouped else sized(site, (2, 2, 16), (24, 24, 128))
    unit = sized(site, 3, 67)
    inputs = operands(site, 9 * unit, 8 * unit, heads, key_heads, dim, sinks=sinks, dtype=dtype_of(site))
    return inputs, {"cu_seqlens_q": unit * site.ints([0, 4, 4, 9]), "cu_seqlens_k": unit * site.ints([0, 2, 3, 8])}


def check(site, function, oracle, inputs):
    """MAGI-2's functions return no `lse`, so zeros stand in its place."""

    def padded(attend):
        def run(**inputs):
            out = attend(**inputs)
            return out, 0 * out[..., 0]

        return run

    check_against(site, padded(function), padded(oracle), inputs)


@on_each_device
@every_option
def test_packed_attention(site, softcap, sinks, grouped):
    inputs, offsets = packed_case(site, sinks, grouped)
    function = partial(adapter.packed_attention_with_sink, varlen=varlen(**offsets), softcap=softcap)
    check(site, function, lambda **x: dense_attention(**x, **offsets, softcap=softcap)[0], inputs)


@on_each_device
@pytest.mark.parametrize("query_offsets", [None, [0, 5]])
def test_a_side_without_offsets_is_one_sequence(site, query_offsets):
    inputs = operands(site, 5, 9, dim=128, dtype=dtype_of(site))
    function = partial(
        adapter.packed_attention_with_sink, varlen=varlen(query_offsets and site.ints(query_offsets), None)
    )
    check(site, function, lambda **x: dense_attention(**x)[0], inputs)


@pytest.mark.parametrize("shape", [(0,), (0, 4)])
def test_an_empty_sink_is_none(shape):
    attend = partial(adapter.packed_attention_with_sink, **operands(CPU, 5, 5, sinks=None), varlen=varlen(None, None))
    assert_identical(attend(sink=torch.empty(shape)), attend())


def test_wrong_arguments_are_named():
    inputs, offsets = packed_case(CPU, 1, False)
    with pytest.raises(ValueError, match=r"cu_seqlens_k must have shape \[4\]"):
        adapter.packed_attention_with_sink(**inputs, varlen=varlen(offsets["cu_seqlens_q"], None))


@pytest.mark.parametrize("rows", [0, -1, True, False, 2.5, 2.0, "2", None])
def test_a_wrong_chunk_size_gets_the_hosts_error(rows):
    inputs, offsets = packed_case(CPU, 1, False)
    with pytest.raises(ValueError, match=f"query_chunk_size must be a positive integer, got {rows!r}"):
        adapter.varlen_attention_with_sink(**inputs, **offsets, query_chunk_size=rows)


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_hosts_determinism_switch_is_passed_on(setting, monkeypatch):
    monkeypatch.setenv("MAGI2_DETERMINISTIC", setting)
    monkeypatch.setattr(adapter, "attention", lambda *_, deterministic, **__: deterministic)
    assert adapter.packed_attention_with_sink(**operands(CPU, 1, 1), varlen=varlen(None, None)) is (setting == "1")


def test_install_refuses_a_host_without_a_function_and_changes_nothing(monkeypatch):
    attention, _, modeling = stand_ins.magi2(monkeypatch)
    del modeling.swiglu7
    with pytest.raises(RuntimeError, match="modeling_magi2 has no swiglu7"):
        adapter.install()
    assert attention.packed_attention_with_sink is stand_ins.host_attention


@pytest.fixture
def host(monkeypatch):
    """The host's modules. Whatever `install` replaces is put back afterwards."""
    names = ("attention", "layers", "modeling_magi2")
    host = SimpleNamespace(**{name: pytest.importorskip(f"{stand_ins.MAGI2}.{name}") for name in names})
    monkeypatch.setattr(host.attention, "packed_attention_with_sink", host.attention.packed_attention_with_sink)
    monkeypatch.setattr(adapter, "_replaced", {})
    for module in (host.layers, host.modeling_magi2):
        monkeypatch.setattr(module, "swiglu7", module.swiglu7)
    return host


def test_host_signatures(host):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(adapter.packed_attention_with_sink) == parameters(host.attention.packed_attention_with_sink)
    assert parameters(adapter.varlen_attention_with_sink) == parameters(host.attention.torch_varlen_attention_with_sink)
    assert parameters(adapter.swiglu7)[:4] == parameters(host.layers.swiglu7)


@on_each_device
@every_option
def test_host_attention(host, site, softcap, sinks, grouped):
    inputs, offsets = packed_case(site, sinks, grouped)
    handler = host.attention.VarlenHandler(**offsets)
    function = partial(adapter.packed_attention_with_sink, varlen=handler, softcap=softcap)
    check(site, function, partial(host.attention.torch_varlen_attention_with_sink, **offsets, softcap=softcap), inputs)


@pytest.mark.parametrize("rows", [0, -1, True, 2.5])
def test_host_refuses_the_same_chunk_sizes(host, rows):
    inputs, offsets = packed_case(CPU, 1, False)
    for function in (host.attention.torch_varlen_attention_with_sink, adapter.varlen_attention_with_sink):
        with pytest.raises(ValueError, match="query_chunk_size must be a positive integer"):
            function(**inputs, **offsets, query_chunk_size=rows)


@on_each_device
def test_host_swiglu7(host, site):
    width = sized(site, 24, 8192)
    x = 5 * site.randn(33, 2 * width, dtype=dtype_of(site))
    x = x.where(x.abs() != 7, 0)  # torch's versions differ on the gradient at the limit
    assert_matches_oracle(adapter.swiglu7, host.layers.swiglu7, {"x": x}, [site.randn(33, width)])


def test_host_model(host, monkeypatch):
    model, inputs = small_magi2()
    with torch.no_grad():
        stock = {"output": model(*inputs)}
        run_documented("vllm_omni.install")
        monkeypatch.delattr(host.attention, "torch_varlen_attention_with_sink")
        monkeypatch.delattr(host.layers, "_swiglu7_op")
        assert_all_accurate({"output": model(*inputs)}, stock, stock, torch.float32)
