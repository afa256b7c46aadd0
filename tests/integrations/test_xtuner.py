"""The xtuner adapter against the dense oracles and, where xtuner is installed, inside it."""

import copy
import inspect
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import longspan
from longspan.integrations import recipe
from longspan.integrations import xtuner as adapter
from tests.integrations.hosts import (
    CPU,
    assert_all_accurate,
    assert_equally_good,
    check_sparse_attention,
    dtype_of,
    on_each_device,
    run_documented,
    sized,
)
from tests.select.oracle import assert_best_within_rounding, dense_scores
from tests.sparse_mla.cases import operands, random_ids
from tests.sparse_mla.oracle import dense_sparse_mla
from tests.support.operators import assert_identical

# A sequence-parallel rank has a part of the queries, and all the keys.
every_selection = pytest.mark.parametrize(("shard", "topk"), [(False, 2), (True, 2), (False, 16)])


class Context(NamedTuple):
    """What the adapter reads of xtuner's `SequenceContext`."""

    offsets: torch.Tensor
    shard_start: int = 0

    def packed_causal_query_ranges(self, query_len, device):
        return longspan.causal_ranges(self.offsets.to(device), query_len, query_offset=self.shard_start)


def selection(site, shard=False, topk=2):
    """Three sequences, 10 units long in all. `topk` is in units too."""
    unit, heads, dim = sized(site, (4, 16, 8), (128, 32, 128))
    first = 5 * unit if shard else 0
    return {
        "q": site.randn(1, 10 * unit - first, heads, dim, dtype=dtype_of(site)),
        "k": site.randn(1, 10 * unit, dim, dtype=dtype_of(site)),
        "weights": site.randn(1, 10 * unit - first, heads),
        "seq_ctx": Context(unit * site.ints([0, 1, 6, 10]), first),
        "index_head_dim": dim,
        "index_topk": topk * unit,
    }


def scores_of(call):
    return dense_scores(call["q"][0], call["k"][0], call["weights"][0])


def check_attention(site, oracle, defaults):
    """`oracle` has the host's signature. With `defaults`, the adapter gets neither a scale nor a `value_dim`."""
    heads, dim, value_dim, keys = sized(site, (4, 24, 16, 20), (64, 576, 512, 512))
    scale, dim = (value_dim**-0.5, value_dim) if defaults else (256**-0.5, dim)
    inputs = operands(site, 33, keys, heads, dim=dim, sinks=None, dtype=dtype_of(site))
    ids = random_ids(site, inputs, keys // 2)
    options = {"scaling": None} if defaults else {"scaling": scale, "value_dim": value_dim}
    check_sparse_attention(
        site,
        partial(adapter.sparse_mla, indices=ids, **options),
        lambda q, kv, value_dim: tuple(oracle(q, kv, ids, scale, value_dim)),
        **inputs,
        scale=scale,
        value_dim=value_dim,
    )


@on_each_device
@every_selection
def test_topk(site, shard, topk):
    call = selection(site, shard, topk)
    queries, keys = call["q"].shape[1], call["k"].shape[1]
    ids = adapter.dsa_topk_indices(**call)
    assert (ids.shape, ids.dtype, ids.is_contiguous()) == ((queries, 1, min(call["index_topk"], keys)), torch.int32, 1)
    assert_best_within_rounding(ids, scores_of(call), *call["seq_ctx"].packed_causal_query_ranges(queries, site.device))


def test_topk_of_no_tokens():
    call = selection(CPU)
    call |= {name: call[name][:, :0] for name in ("q", "k", "weights")}
    assert adapter.dsa_topk_indices(**call).shape == (0, 1, 0)


@pytest.mark.parametrize(
    ("setting", "given", "expected"), [(None, None, 8192), ("7", None, 7), ("0", None, None), ("wrong", 3, 3)]
)
def test_the_chunk_is_the_argument_or_else_the_recipes(setting, given, expected, monkeypatch):
    def select_topk(*args, **options):
        chunks.append(options["query_chunk_size"])
        return longspan.select_topk(*args, **options)

    chunks = []
    monkeypatch.setattr(adapter, "select_topk", select_topk)
    monkeypatch.delenv(recipe.VARIABLE, raising=False)
    if setting is not None:
        monkeypatch.setenv(recipe.VARIABLE, setting)
    adapter.dsa_topk_indices(**selection(CPU), query_chunk_size=given)
    assert chunks == [expected]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(2, 40, 16, 8)}, r"q must have shape \[1, tokens"),
        ({"k": torch.ones(2, 40, 8)}, r"k must have shape \[1, keys"),
        ({"weights": torch.ones(40, 16)}, r"weights must have shape \[1, 40, 16\]"),
        ({"index_topk": 0}, "index_topk must be a positive int"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        adapter.dsa_topk_indices(**selection(CPU) | change)


@pytest.mark.parametrize("rows", [0, -1, True, False, 2.5, 2.0, "2"])
def test_a_wrong_chunk_size_gets_the_hosts_error(rows):
    with pytest.raises(ValueError, match=f"query_chunk_size must be a positive integer, got {rows!r}"):
        adapter.dsa_topk_indices(**selection(CPU), query_chunk_size=rows)


@on_each_device
@pytest.mark.parametrize("defaults", [False, True])
def test_sparse_mla(site, defaults):
    check_attention(site, dense_sparse_mla, defaults)


def test_patch_fills_the_slots_of_one_model():
    layer = torch.nn.Sequential(torch.nn.Identity())
    layer.sparse_mla_func = layer[0].dsa_topk_indices_func = print
    other = copy.deepcopy(layer)
    assert adapter.patch(layer) is layer
    assert (layer.sparse_mla_func, layer[0].dsa_topk_indices_func) == (adapter.sparse_mla, adapter.dsa_topk_indices)
    assert other.sparse_mla_func is print
    with pytest.raises(ValueError, match="must hold an xtuner DSA attention layer, got a Linear"):
        adapter.patch(torch.nn.Linear(1, 1))


@pytest.fixture
def host():
    ops = pytest.importorskip("xtuner.v1.ops.sparse_mla.pytorch")
    from xtuner.v1.data_proto import SequenceContext
    from xtuner.v1.module.attention import DSAMLAConfig

    def context(offsets, shard_start=0):
        longest, ids = int(offsets.diff().max()), offsets.new_zeros(1, int(offsets[-1])).long()
        return SequenceContext(ids, offsets, offsets, longest, longest, device=offsets.device, shard_start=shard_start)

    return SimpleNamespace(ops=ops, context=context, Config=DSAMLAConfig)


def test_host_signatures(host):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(adapter.dsa_topk_indices)[:6] == parameters(host.ops.torch_dsa_topk_indices)[:6]
    assert parameters(adapter.sparse_mla) == parameters(host.ops.torch_sparse_mla)
    assert adapter.SparseMLAOutputs._fields == host.ops.SparseMLAOutputs._fields


@on_each_device
@every_selection
def test_host_topk(host, site, shard, topk):
    call = selection(site, shard, topk)
    call["seq_ctx"] = host.context(*call["seq_ctx"])
    ids, host_ids = adapter.dsa_topk_indices(**call), host.ops.torch_dsa_topk_indices(**call)
    assert ids.dtype == host_ids.dtype
    assert_equally_good(ids, host_ids, scores_of(call)[:, None])


@on_each_device
@pytest.mark.parametrize("defaults", [False, True])
def test_host_sparse_mla(host, site, defaults):
    check_attention(site, host.ops.torch_sparse_mla, defaults)


@on_each_device
def test_host_context_traces_as_one_graph(host, site, monkeypatch):
    def layer(q, kv, **call):
        return adapter.sparse_mla(q, kv, adapter.dsa_topk_indices(call.pop("index_q"), **call), 0.1, 16).raw_output

    monkeypatch.setenv(recipe.VARIABLE, "16")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    call = selection(site)
    call["seq_ctx"] = host.context(*call["seq_ctx"])
    tokens = call["k"].shape[1]
    call |= {"index_q": call["q"]} | operands(site, tokens, tokens, 2, dim=32, sinks=None, dtype=dtype_of(site))
    assert_identical(compiled(**call), layer(**call))


@pytest.mark.parametrize("backend", ["tilelang", "cudnn_dsa"])
def test_host_kernels_stay_for_what_longspan_cannot_run(host, backend, monkeypatch):
    """Layers are built on the meta device, as the trainer builds them. The host's kernels show by their refusals."""
    for runtime in ("tilelang", "cudnn_dsa"):
        monkeypatch.setattr(f"{host.Config.__module__}.ensure_{runtime}_runtime_available", lambda: None)
    monkeypatch.setattr(host.Config, "build", host.Config.build)
    adapter.install()
    config = host.Config(
        num_attention_heads=2, head_dim=4, q_lora_rank=8, kv_lora_rank=4, qk_nope_head_dim=4, qk_rope_head_dim=4,
        v_head_dim=4, index_n_heads=16, index_head_dim=8, index_topk=8, sparse_mla_backend=backend,
    )  # fmt: skip
    with torch.device("meta"):
        layer = config.build(hidden_size=8)

    def select(place):
        q, k, weights, context, *_ = selection(CPU).values()
        return layer.indexer.dsa_topk_indices_func(place(q), k, weights, context, index_head_dim=8, index_topk=8)

    def attend(place):
        ids = torch.zeros(3, 1, 2, dtype=torch.int32)
        return layer.sparse_mla_func(place(torch.ones(3, 2, 8)), torch.ones(3, 1, 8), ids, 1.0, value_dim=4).raw_output

    assert (select(torch.clone).shape, attend(torch.clone).shape) == ((40, 1, 8), (3, 2, 4))
    for function in (select, attend):
        with pytest.raises(RuntimeError, match=r"(TileLang|cuDNN) .* requires"):
            function(lambda x: x.to("meta", torch.float64))


@on_each_device
def test_host_layers(host, site):
    """Two attention layers, of which the second reuses the first's ids."""
    names = "num_attention_heads kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim index_n_heads index_head_dim"
    sizes = dict(
        zip(names.split(), sized(site, (4, 16, 8, 4, 8, 16, 8), (64, 512, 192, 64, 256, 32, 128)), strict=True)
    )
    unit, rope, dtype = sized(site, 4, 32), sizes["qk_rope_head_dim"], dtype_of(site)
    config = host.Config(
        **sizes, head_dim=rope, q_lora_rank=32, index_topk=2 * unit, indexer_types=["full", "shared"],
        sparse_mla_backend="torch",
    )  # fmt: skip
    stock = torch.nn.ModuleList(config.build(hidden_size=64, layer_idx=i) for i in range(2)).to(site.device, dtype)
    hidden, upstream = (site.randn(1, 10 * unit, 64, dtype=dtype) for _ in range(2))
    angles = site.randn(1, 10 * unit, rope // 2).repeat(1, 1, 2)
    chosen = []

    def run(layers, wide):
        """The host's runs attend to the first run's ids, since in another dtype they would choose others."""
        layers[0].indexer.register_forward_hook(lambda *call: chosen.append(call[2]) or chosen[0])
        context = host.context(unit * site.ints([0, 1, 6, 10]))
        rotation = (angles.cos().to(dtype).to(wide), angles.sin().to(dtype).to(wide))
        x, layers = hidden.to(wide).detach().requires_grad_(), layers.to(wide)
        first = layers[0](x, rotation, context)
        second = layers[1](x + first["projected_output"], rotation, context)
        second["projected_output"].backward(upstream.to(wide))
        gradients = {name: p.grad for name, p in layers.named_parameters() if p.requires_grad}
        return second | gradients | {"gradient of x": x.grad}

    patched = run_documented("xtuner.patch", model=copy.deepcopy(stock))["model"]
    assert {layer.sparse_mla_func for layer in patched} == {adapter.sparse_mla}
    assert patched[0].indexer.dsa_topk_indices_func is adapter.dsa_topk_indices
    actual, plain, exact = run(patched, dtype), run(copy.deepcopy(stock), dtype), run(stock, torch.float32)
    rows_that_differ = (chosen[0].sort().values != chosen[1].sort().values).any(-1).sum()
    assert rows_that_differ <= sized(site, 0, 1)  # a kernel may round a near tie the other way
    assert_all_accurate(actual, exact, plain, dtype)
