"""An adapter leaves the host's kernel where longspan has none, call by call."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import triton

from longspan.device import obstacles
from longspan.integrations import megatron, routing, vllm_omni, xtuner
from tests.integrations import stand_ins
from tests.support.sites import ON_GPU

# With the interpreter on, longspan has kernels for any device, so "meta" can stand for an accelerator.
ACCELERATOR = "cuda" if ON_GPU else "meta"
VARLEN = SimpleNamespace(cu_seqlens_q=None, cu_seqlens_k=None)
OPERATORS = ("attention", "swiglu7", "topk", "sparse_mla")


class Context:
    def packed_causal_query_ranges(self, query_len, device):
        ends = torch.arange(1, query_len + 1, device=device)
        return 0 * ends, ends


@pytest.fixture(autouse=True)
def nothing_remembered():
    obstacles._kernel_obstacle.cache_clear()
    routing._report_once.cache_clear()
    yield
    obstacles._kernel_obstacle.cache_clear()


@pytest.fixture
def as_on_musa(monkeypatch):
    """Its Triton is 3.2, which runs longspan's SwiGLU and nothing else."""
    monkeypatch.setattr(triton, "__version__", "3.2.0")


@pytest.fixture
def hosts(monkeypatch):
    """The hosts' slots, filled twice over, as when a plugin loads again."""
    attention, _, modeling = stand_ins.magi2(monkeypatch)
    layer = stand_ins.dsa_layer("tilelang")
    for _ in range(2):
        vllm_omni.install()
        xtuner.patch(layer)
    return slots(layer) | {"attention": attention.packed_attention_with_sink, "swiglu7": modeling.swiglu7}


def slots(layer):
    return {"topk": layer.indexer.dsa_topk_indices_func, "sparse_mla": layer.sparse_mla_func}


def calls(device=ACCELERATOR, dtype=torch.float32, tokens=5, heads=2, dim=16, value_dim=16, topk=4):
    """Each slot's arguments and options, as its host passes them."""

    def new(*shape):
        return torch.ones(shape, device=device, dtype=dtype)

    q, kv, ids = new(tokens, heads, dim), new(tokens, 1, dim), new(tokens, 1, 4).int()
    return {
        "attention": ((q, kv, new(tokens, 1, value_dim), VARLEN), {"softcap": 3.0, "sink": new(1, heads)}),
        "swiglu7": ((q, 1.5, 6.0, dtype), {}),
        "topk": (
            (q[None], kv[None, :, 0], new(1, tokens, heads), Context()),
            {"index_head_dim": dim, "index_topk": topk},
        ),
        "sparse_mla": ((q, kv, ids, 0.25), {"value_dim": value_dim}),
    }


def left_to_the_host(functions, **case):
    """Which calls reach the host's kernel. Each must bring it the very arguments that the host passed."""
    left = set()
    for name, function in functions.items():
        args, options = calls(**case)[name]
        result = function(*args, **options)
        if type(result) is tuple:
            assert (result[0], result[2].keys()) == (f"host {name}", options.keys())
            passed = zip([*result[1], *map(result[2].get, options)], [*args, *options.values()], strict=True)
            assert all(got is given for got, given in passed)
            left.add(name)
    return left


def test_longspan_takes_what_it_has_kernels_for(hosts, caplog):
    assert left_to_the_host(hosts) == set()
    assert "leaves" not in caplog.text


def test_an_old_triton_leaves_all_but_swiglu_and_says_so_once(hosts, as_on_musa, caplog):
    for _ in range(2):
        assert left_to_the_host(hosts) == {"attention", "topk", "sparse_mla"}
    assert len(caplog.messages) == 3
    assert all("to the host" in message and "found 3.2.0" in message for message in caplog.messages)


def test_a_device_that_triton_cannot_drive_leaves_everything(hosts, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert left_to_the_host(hosts, device="meta") == set(OPERATORS)


def test_the_cpu_stays_with_longspan(hosts, as_on_musa):
    assert left_to_the_host(hosts) != set()
    assert left_to_the_host(hosts, device="cpu") == set()


@pytest.mark.parametrize(
    ("case", "left"),
    [
        ({"dtype": torch.float64}, OPERATORS),
        ({"topk": 4097}, ["topk"]),
        ({"heads": 129}, ["topk"]),
        ({"dim": 82}, ["sparse_mla"]),
        ({"dim": 258, "value_dim": 256}, ["attention", "topk"]),
        ({"dim": 514, "value_dim": 514}, ["attention", "topk", "sparse_mla"]),
    ],
)
def test_a_call_beyond_the_kernels_limits_is_left(hosts, case, left):
    assert left_to_the_host(hosts, **case) == set(left)


def test_a_named_backend_is_never_handed_over(hosts):
    x = torch.ones(1, 2, device=ACCELERATOR, dtype=torch.float64)
    with pytest.raises(ValueError, match="kernels do not take float64"):
        hosts["swiglu7"](x, backend="triton")


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("version", [triton.__version__, "3.2.0"])
def test_the_choice_traces_into_one_graph_for_all_lengths(hosts, name, version, monkeypatch):
    def record(graph, _):
        graphs.append(graph)
        return graph

    def call(args, options):
        result = hosts[name](*args, **options)
        return args[0] + 1, type(result) is tuple

    monkeypatch.setattr(triton, "__version__", version)
    torch.compiler.reset()
    graphs, compiled = [], torch.compile(call, fullgraph=True, dynamic=True, backend=record)
    for tokens in (5, 7, 9):
        assert compiled(*calls(tokens=tokens)[name])[1] == (version == "3.2.0" and name != "swiglu7")
    assert len(graphs) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copied_xtuner_layer_keeps_both(clone):
    layer = clone(xtuner.patch(stand_ins.dsa_layer("cudnn_dsa")))
    assert left_to_the_host(slots(layer)) == set()
    assert left_to_the_host(slots(layer), dtype=torch.float64) == {"topk", "sparse_mla"}


@pytest.mark.filterwarnings("ignore:longspan.* falls back")
def test_dense_pytorch_is_no_kernel_to_keep(as_on_musa):
    """xtuner's "torch" backend, and what Megatron runs when a hook declines, hold more than the reference."""
    assert left_to_the_host(slots(xtuner.patch(stand_ins.dsa_layer("torch")))) == set()
    (q, kv, ids, scale), _ = calls()["sparse_mla"]
    out = megatron.run_fused_absorbed_sparse_attention(q[:, None], kv[:, None], ids.transpose(0, 1), scale, 16)
    assert out.shape == (5, 1, 2, 16)
