"""Megatron's own `DSAttention`, with the longspan backend and with its PyTorch path. Needs megatron-core."""

import copy
import datetime
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from longspan.integrations import megatron as adapter
from tests.integrations.hosts import (
    CPU,
    assert_all_accurate,
    assert_equally_good,
    dtype_of,
    on_each_device,
    run_documented,
    sized,
)
from tests.sparse_mla.oracle import dense_sparse_mla
from tests.support.compare import delta_terms
from tests.support.sites import ON_GPU

dsa = pytest.importorskip("megatron.core.transformer.experimental_attention_variant.dsa")
HIDDEN = 32
SPARSE = {"dsa_indexer_loss_coeff": 0.3, "dsa_indexer_use_sparse_loss": True}
DENSE = {"dsa_indexer_loss_coeff": 0.3, "dsa_indexer_use_sparse_loss": False}


class Projection(torch.nn.Linear):
    """Stands in for Transformer Engine's, which needs a compiled GPU build."""

    def __init__(self, inputs, outputs, **_):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return super().forward(x), None


class Norm(torch.nn.LayerNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps, bias=False)


def join(store, rank, ranks):
    """Every rank, and this one alone."""
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks, timeout=timeout)
    return dist.group.WORLD, [dist.new_group([member]) for member in range(ranks)][rank]


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.fixture
def one_rank(loopback, tmp_path):
    _, alone = join(tmp_path / "store", 0, 1)
    yield SimpleNamespace(tp=alone, cp=alone)
    dist.destroy_process_group()


def build(site, groups, patch, options):
    """Two layers. Megatron takes a GPU for granted, so the CPU poses as the current one."""
    sizes = sized(site, (4, 16, 4, 16, 8, 6), (64, 512, 64, 32, 128, 128))
    names = "num_attention_heads kv_lora_rank qk_pos_emb_head_dim dsa_indexer_n_heads dsa_indexer_head_dim"
    settings = dict(zip([*names.split(), "dsa_indexer_topk"], sizes, strict=True)) | {
        "num_layers": 2,
        "hidden_size": HIDDEN,
        "q_lora_rank": HIDDEN,
        "kv_channels": 256,
        "add_bias_linear": False,
        "rope_type": "rope",
        "cp_comm_type": "allgather",
        "dsa_indexer_rotate_activation": False,
        "dsa_indexer_weights_proj_output_dtype": "fp32",
        "dsa_indexer_weights_proj_use_quantization": False,
    }
    if site.device == "cpu":
        patch.setattr(torch.cuda, "current_device", lambda: "cpu")
    with pytest.MonkeyPatch.context() as validation:
        validation.setattr(torch.cuda, "is_available", lambda: True)
        config = run_documented("megatron.install", settings=settings | options)["config"]

    from megatron.core.transformer.spec_utils import ModuleSpec

    parts = dsa.DSAIndexerSubmodules(Projection, Projection, Norm, Projection)
    parts = dsa.DSAttentionSubmodules(ModuleSpec(dsa.DSAIndexer, submodules=parts))
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(
        dsa.DSAttention(
            config, parts, number, dsa.AttnMaskType.causal, "self", None, None, None, None, "allgather", groups
        )
        for number in (1, 2)
    )
    for layer in layers:
        if layer.indexer is not None:
            layer.indexer.use_rope = False  # its cache of angles runs on CUDA only
    return config, layers.to(site.device, dtype_of(site))


def query_terms(query, key, up_v_weight, chosen, upstream, scale):
    """`delta_terms`, summed over the layers."""
    q, kv, up = query.double().flatten(1, 2), key.double()[:, :, 0], up_v_weight.double()
    upstream = torch.einsum("tbhv,hvl->tbhl", upstream.double().unflatten(2, up.shape[:2]), up)
    means = [dense_sparse_mla(q, kv, ids.transpose(0, 1), scale, q.shape[2])[0].reshape(query.shape) for ids in chosen]
    return {"gradient of query": sum(delta_terms(mean[..., : up.shape[2]], upstream, mean, scale) for mean in means)}


def compare(site, groups, layout, **options):
    """Outputs, logged losses and every gradient. `layout` is "batch", "packed", or "masked"."""
    with pytest.MonkeyPatch.context() as patch:
        config, layers = build(site, groups, patch, options)
        unit, batch, dtype = sized(site, 4, 64), 1 if layout == "packed" else 2, dtype_of(site)
        tokens, heads = 6 * unit // groups.cp.size(), config.num_attention_heads // groups.tp.size()
        latent, dim = config.kv_lora_rank, config.kv_lora_rank + config.qk_pos_emb_head_dim

        torch.manual_seed(groups.cp.rank())
        call = {name: site.randn(tokens, batch, HIDDEN, dtype=dtype) for name in ("x", "qr")}
        call |= {"value": None, "attention_mask": None, "attn_mask_type": dsa.AttnMaskType.causal}
        leaves = {"key": site.randn(tokens, batch, 1, dim, dtype=dtype)}
        packing = None
        if layout == "packed":
            offsets = unit * site.ints([0, 1, 4, 6])
            packing = dsa.PackedSeqParams("thd", offsets, offsets, max_seqlen_q=3 * unit, max_seqlen_kv=3 * unit)
            packing.real_token_mask_q = site.randn(tokens) > -1
        if layout == "masked":
            hidden_keys = (site.randn(batch, 1, tokens, tokens) > 0).triu(1)
            call |= {"attention_mask": hidden_keys, "attn_mask_type": None}
        torch.manual_seed(10 + dist.get_rank())
        leaves["query"] = site.randn(tokens, batch, heads, dim, dtype=dtype)
        leaves["up_v_weight"] = site.randn(heads, 8, latent, dtype=dtype) * latent**-0.5
        upstream = site.randn(tokens, batch, heads * 8, dtype=dtype)

        def run(wide):
            inputs = {name: x.to(wide).detach().requires_grad_() for name, x in leaves.items()}
            layers.zero_grad()
            patch.setattr(dsa.DSAIndexerLossLoggingHelper, "tracker", {})
            packed = copy.copy(packing)
            out = torch.stack([layer(**inputs, **call, packed_seq_params=packed) for layer in layers])
            out.backward(upstream.to(wide).expand_as(out))
            trained = inputs | {name: p for name, p in layers.named_parameters() if p.requires_grad}
            results = {f"gradient of {name}": x.grad for name, x in trained.items()} | {"output": out}
            if config.dsa_indexer_loss_coeff:
                results["losses"] = dsa.DSAIndexerLossLoggingHelper.tracker["values"]
            return results

        attend, host_topk, chosen = adapter.run_fused_absorbed_sparse_attention, dsa.fused_qk_topk_naive, []
        with pytest.MonkeyPatch.context() as fused:
            fused.setattr(adapter, attend.__name__, lambda *args: chosen.append(args[2]) or attend(*args))
            fused.delattr(dsa, "_unfused_absorbed_dsa_fn")
            if layout != "masked":
                fused.delattr(dsa, "fused_qk_topk_naive")
            actual = run(dtype)
        assert len(chosen) == len(layers)

        def same_topk(*args, **kwargs):
            """Check our ids, then go on with them, so that a near tie cannot part the two runs."""
            scores, host_ids = host_topk(*args, **kwargs)
            ids = remaining.pop(0)
            assert_equally_good(ids, host_ids, scores)
            return scores, ids.long()

        remaining = 2 * [ids for ids, layer in zip(chosen, layers, strict=True) if not layer.skip_topk]
        patch.setattr(dsa, "fused_qk_topk_naive", same_topk)
        config.dsa_kernel_backend = "none"
        terms = {}
        if dtype == torch.bfloat16:
            terms = query_terms(**leaves, chosen=chosen, upstream=upstream, scale=layers[0].softmax_scale)
        assert_all_accurate(actual, run(torch.float32), run(dtype), dtype, terms)
        assert not remaining


@pytest.mark.parametrize("hook", [name for name in adapter.__all__ if name != "install"])
def test_signatures(hook):
    theirs = inspect.signature(getattr(dsa.dsa_kernels, hook)).parameters
    ours = inspect.signature(getattr(adapter, hook)).parameters
    assert [(p.name, p.kind, p.default) for p in ours.values() if p.name != "config"] == [
        (p.name, p.kind, p.default) for p in theirs.values() if p.name != "config"
    ]


@on_each_device
@pytest.mark.parametrize("layout", ["batch", "packed"])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="no loss"),
        pytest.param(SPARSE, id="sparse loss"),
        pytest.param(DENSE, id="dense loss"),
        pytest.param(SPARSE | {"calculate_per_token_loss": True, "dsa_indexer_topk_freq": 2}, id="summed, shared ids"),
        pytest.param(SPARSE | {"dsa_indexer_scoring_relu": False}, id="no relu"),
    ],
)
def test_layers(site, one_rank, layout, options):
    compare(site, one_rank, layout, **options)


@pytest.mark.parametrize("options", [{}, DENSE], ids=["no loss", "dense loss"])
def test_an_explicit_mask_is_kept(one_rank, options):
    compare(CPU, one_rank, "masked", **options)


def _rank(rank, store):
    torch.set_num_threads(1)
    both, alone = join(store, rank, 2)
    for groups in (SimpleNamespace(tp=both, cp=alone), SimpleNamespace(tp=alone, cp=both)):
        for layout in ("batch", "packed"):
            for options in (SPARSE, DENSE):
                compare(CPU, groups, layout, **options)
    dist.destroy_process_group()


@pytest.mark.skipif(ON_GPU, reason="the CPU poses as the current GPU")
def test_tensor_and_context_parallelism(loopback, tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path / "store",), nprocs=2)
