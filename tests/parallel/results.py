"""Checks of results and gradients. Every rank of a world runs each, with the same seed."""

from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import longspan
from longspan import parallel
from tests.parallel.harness import batches, compare, ranks_of, recorded_collectives, shares, summed
from tests.support.compare import results_and_gradients
from tests.support.operators import assert_identical
from tests.support.sites import strided

EXCHANGE, GATHER = ("all_to_all_single", torch.uint8), ("all_gather", torch.uint8)


def _expect(calls, batch, *expected):
    assert calls == (list(expected) if batch.tokens else []), calls


def attention_inputs(setting, tokens, heads, key_heads):
    dim, value_dim = setting.head_dims
    shapes = {"q": (heads, dim), "k": (key_heads, dim), "v": (key_heads, value_dim)}
    return {name: setting.randn(tokens, *shape) for name, shape in shapes.items()}


def latent_inputs(setting, tokens, groups=1):
    heads, dim, _ = setting.latent
    return {"q": setting.randn(tokens, heads, dim), "kv": setting.randn(tokens, groups, dim)}


def index_inputs(setting, tokens):
    heads, dim = setting.index
    return {
        "index_q": setting.randn(tokens, heads, dim),
        "index_k": setting.randn(tokens, dim),
        "weights": setting.randn(tokens, heads, dtype=setting.wide) * heads**-0.5,
    }


def random_ids(setting, tokens, groups=1):
    return torch.randint(-1, tokens + 1, (tokens, groups, setting.topk)).to(setting.device)


def latent_options(setting):
    return {"scale": setting.latent[1] ** -0.5, "value_dim": setting.latent[2]}


def second_derivative_of_gather(setting):
    for batch in batches(setting):
        sharding = batch.sharding
        own = sharding.split(setting.whole_numbers(batch.tokens, 3, dtype=torch.float32)).requires_grad_()
        (slope,) = torch.autograd.grad(sharding.gather(own).pow(3).sum(), own, create_graph=True)
        assert_identical(torch.autograd.grad(slope.sum(), own)[0], 6 * len(sharding.sizes) * own)


def split_and_gather(setting, group=None):
    for batch in batches(setting, group):
        sharding, tokens = batch.sharding, batch.tokens
        positions = sharding.split(torch.arange(tokens, device=setting.device))
        assert len(positions) == sharding.sizes[sharding.rank] and (positions.diff() > 0).all()
        holders = torch.zeros(tokens + 1, device=setting.device).index_fill_(0, positions, 1)
        assert (summed(holders, sharding.group)[:tokens] == 1).all()

        for dtype in (torch.bool, torch.int64, torch.float8_e4m3fn, torch.bfloat16):
            for shape in ((), (3, 2), (0,)):
                x = setting.whole_numbers(tokens, *shape, dtype=dtype)
                gathered = sharding.gather(sharding.split(x))
                assert gathered.dtype == dtype and gathered.is_contiguous()
                assert_identical(gathered.float(), x.float())

        # Each rank's part is exact in bfloat16, and so is their sum for 3 ranks; a running sum is not.
        parts = [256.0, 1.0, 1.0, 2.0][: len(sharding.sizes)]
        factors = 2 ** setting.whole_numbers(tokens, 3, dtype=torch.bfloat16)
        own = strided(sharding.split(torch.zeros_like(factors))).requires_grad_()
        with recorded_collectives() as calls:
            sharding.gather(own).mul_(parts[sharding.rank]).backward(factors)
        assert_identical(own.grad, sharding.split(factors.float() * sum(parts)).bfloat16())
        _expect(calls, batch, GATHER, ("reduce_scatter", torch.float32))


def attention(setting, group=None):
    ranks = ranks_of(group)
    heads = 2 * ranks
    for batch in batches(setting, group):
        run = partial(compare, setting, batch.sharding, "attention")
        inputs = attention_inputs(setting, batch.tokens, heads, ranks)
        sink = setting.randn(2, heads, dtype=setting.wide)
        calls = run(inputs | {"sink": sink}, cu_seqlens_q=batch.offsets, causal=True, return_lse=True)
        _expect(calls, batch, *[EXCHANGE] * 4)
        inputs = attention_inputs(setting, batch.tokens, heads, 1)
        run(inputs | {"sink": sink[0]}, window=(5, 2), softcap=2.0, deterministic=True)


def key_heads_that_do_not_divide(setting):
    ranks = dist.get_world_size()
    _, batch, *_ = batches(setting)
    for key_heads in (2, 3, 4, 6):
        inputs = attention_inputs(setting, batch.tokens, ranks * key_heads, key_heads)
        offsets = {"cu_seqlens_q": batch.offsets, "cu_seqlens_k": (batch.offsets - 1).to(setting.device)}
        compare(setting, batch.sharding, "attention", inputs, **offsets)


def range_attention(setting):
    heads = 2 * dist.get_world_size()
    for batch in batches(setting):
        q_ranges, k_ranges = torch.randint(0, batch.tokens + 1, (2, 6, 2)).sort().values.to(setting.device)
        plan = longspan.plan_ranges(q_ranges, k_ranges, batch.tokens, batch.tokens)
        inputs = attention_inputs(setting, batch.tokens, heads, 2) | {"sink": setting.randn(heads, dtype=setting.wide)}
        calls = compare(setting, batch.sharding, "range_attention", inputs, plan=plan, softcap=3.0, return_lse=True)
        _expect(calls, batch, *[EXCHANGE] * 4)


def select_topk(setting, group=None):
    heads, dim = setting.index
    for batch in batches(setting, group):
        sharding, tokens = batch.sharding, batch.tokens
        starts, ends = longspan.causal_ranges(batch.offsets, tokens)
        for dtype in (setting.dtype, torch.float8_e4m3fn):
            whole = {
                "q": setting.whole_numbers(tokens, heads, dim, dtype=dtype),
                "k": setting.whole_numbers(tokens, dim, dtype=dtype),
                "weights": setting.whole_numbers(tokens, heads, dtype=torch.float32),
                "starts": starts,
                "ends": ends,
            }
            options = {"topk": setting.topk, "scale": 0.25, "return_scores": True, "backend": setting.backend}
            if dtype == torch.float8_e4m3fn:
                whole["k_scale"] = 2 ** setting.whole_numbers(tokens, dtype=torch.float32)
                options["workspace_bytes"] = 2**26
            own = shares(sharding, whole)
            with recorded_collectives() as calls:
                actual = parallel.select_topk(**own, sharding=sharding, **options)
            assert_identical(actual, tuple(map(sharding.split, longspan.select_topk(**whole, **options))))
            _expect(calls, batch, GATHER)


def sparse_mla(setting, group=None):
    for batch in batches(setting, group):
        for groups, sinks in ((1, ()), (2, (3,))):
            inputs = latent_inputs(setting, batch.tokens, groups)
            inputs["sink"] = setting.randn(*sinks, setting.latent[0], dtype=setting.wide)
            ids = {"indices": random_ids(setting, batch.tokens, groups)}
            options = latent_options(setting) | {"return_lse": groups == 1}
            calls = compare(setting, batch.sharding, "sparse_mla", inputs, ids, **options)
            _expect(calls, batch, GATHER, ("reduce_scatter", setting.wide))


def _loss_stages(setting, batch):
    """The tensors that have a row a token and get no gradient: sparse with `lse`, and dense."""
    latent, ids = latent_inputs(setting, batch.tokens), random_ids(setting, batch.tokens)
    _, lse = longspan.sparse_mla(**latent, indices=ids, **latent_options(setting), return_lse=True)
    starts, ends = longspan.causal_ranges(batch.offsets, batch.tokens)
    # Not attention's own `lse`, so that it shows if the operator made one instead.
    yield latent | {"indices": ids, "lse": lse + setting.randn(*lse.shape, dtype=lse.dtype)}
    yield latent | {"starts": starts, "ends": ends, "sink": setting.randn(setting.latent[0], dtype=setting.wide)}


def indexer_loss(setting, group=None):
    for batch in batches(setting, group):
        for fixed in _loss_stages(setting, batch):
            inputs, scale = index_inputs(setting, batch.tokens), latent_options(setting)["scale"]
            calls = compare(setting, batch.sharding, "indexer_loss", inputs, fixed, scale=scale, index_scale=0.2)
            _expect(calls, batch, GATHER, ("reduce_scatter", setting.wide))


def _operator_calls(setting, batch):
    """One call of each differentiable kind, as `compare` takes it."""
    tokens, options = batch.tokens, latent_options(setting)
    heads = 2 * len(batch.sharding.sizes)
    inputs = attention_inputs(setting, tokens, heads, 1) | {"sink": setting.randn(heads, dtype=setting.wide)}
    yield "attention", inputs, {}, {"cu_seqlens_q": batch.offsets, "causal": True}
    yield "sparse_mla", latent_inputs(setting, tokens), {"indices": random_ids(setting, tokens)}, options
    for fixed in _loss_stages(setting, batch):
        yield "indexer_loss", index_inputs(setting, tokens), fixed, {"scale": options["scale"]}


def _checkpointed(function):
    return partial(checkpoint, function, use_reentrant=False)


def checkpointing(setting):
    """Recomputation repeats the collectives inside the backward, on ranks with no rows too."""
    for batch in batches(setting):
        for name, inputs, by_row, options in _operator_calls(setting, batch):
            calls = compare(setting, batch.sharding, name, inputs, by_row, _checkpointed, **options)
            assert batch.tokens == 0 or calls[0] in calls[1:-1], calls


def deterministic_gradients(setting):
    _, batch, *_ = batches(setting)
    sharding = batch.sharding
    for name, inputs, by_row, options in _operator_calls(setting, batch):
        own, fixed = shares(sharding, inputs), shares(sharding, by_row)
        function = partial(getattr(parallel, name), sharding=sharding, backend=setting.backend, **fixed, **options)
        first = results_and_gradients(partial(function, deterministic=True), own, None)
        torch.use_deterministic_algorithms(True)
        second = results_and_gradients(function, own, None)
        torch.use_deterministic_algorithms(False)
        assert_identical(second, first)


def frozen_inputs(setting):
    """Any one input may be trained alone, after the sharding's first use was for inference."""
    _, batch, *_ = batches(setting)
    sharding = batch.sharding
    whole = attention_inputs(setting, batch.tokens, 2 * len(sharding.sizes), 2)
    function = partial(parallel.attention, sharding=sharding, deterministic=True, backend=setting.backend)
    with torch.inference_mode():
        function(**shares(sharding, whole))

    def run(**leaves):
        return function(**shares(sharding, whole | leaves)).mul_(2)

    together = results_and_gradients(run, whole, None)
    for name, x in whole.items():
        key = f"gradient of {name}"
        assert_identical(results_and_gradients(run, {name: x}, None)[key], together[key])


def compiled(setting):
    """Graphs break around the calls, and hold no collective."""
    _, (offsets, sharding), *_ = batches(setting)
    graphs = []

    def layer(x):
        x = sharding.split(x).sin()
        x = parallel.attention(x, x.cos(), x, sharding, cu_seqlens_q=offsets, causal=True, deterministic=True)
        return sharding.gather(x.sin()).cos()

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    inputs = {"x": setting.randn(sharding.total_tokens, len(sharding.sizes), setting.head_dims[0])}
    actual = results_and_gradients(torch.compile(layer, backend=backend), inputs, None)
    assert_identical(actual, results_and_gradients(layer, inputs, None))
    assert len(graphs) == 3 and not any("c10d" in code or "longspan" in code for code in graphs), graphs


def subgroups(setting):
    """Four ranks as a 2 x 2 mesh: tokens are split over ranks {0, 2} or {1, 3}, and heads over the other axis."""
    mesh = init_device_mesh(setting.device, (2, 2), mesh_dim_names=("tokens", "heads"))
    for check in (split_and_gather, attention, select_topk, sparse_mla):
        check(setting, mesh["tokens"].get_group())
    heads = (slice(0, 1), slice(1, None))[mesh["heads"].get_local_rank()]
    for batch in batches(setting, mesh["tokens"]):
        for fixed in _loss_stages(setting, batch):
            own = {name: batch.sharding.split(fixed[name])[:, heads] for name in ("q", "lse") if name in fixed}
            own |= {"sink": fixed["sink"][heads]} if "sink" in fixed else {}
            own["head_group"] = mesh["heads"].get_group()
            inputs = index_inputs(setting, batch.tokens)
            compare(setting, batch.sharding, "indexer_loss", inputs, fixed, own=own, scale=0.3)


def no_host_waits(setting):
    """On NCCL. Offsets are on the CPU, and the shardings are new, so uploads are covered too."""
    for batch in list(batches(setting))[:2]:
        sharding = batch.sharding
        calls = list(_operator_calls(setting, batch))
        index, ranges = index_inputs(setting, batch.tokens), longspan.causal_ranges(batch.offsets, batch.tokens)
        torch.cuda.set_sync_debug_mode("error")
        for name, inputs, by_row, options in calls:
            own, fixed = shares(sharding, inputs), shares(sharding, by_row)
            results_and_gradients(partial(getattr(parallel, name), sharding=sharding, **fixed, **options), own, None)
        parallel.select_topk(*map(sharding.split, (*index.values(), *ranges)), setting.topk, sharding)
        torch.cuda.set_sync_debug_mode("default")


def numpy_options(setting):
    offsets = torch.tensor([0, 9, 20])
    for sharding in (parallel.Sharding.contiguous(np.int8(20)), parallel.Sharding.balanced(offsets, None, np.int8(20))):
        assert type(sharding.total_tokens) is int
        options = {"causal": np.True_, "window": (np.int32(5), np.int64(-1)), "return_lse": np.True_}
        compare(setting, sharding, "attention", attention_inputs(setting, 20, 2 * ranks_of(None), 2), **options)


def no_stale_memory_is_sent(setting):
    """Inputs of zeros give outputs of zeros, so any other byte that is sent came from a fresh buffer."""
    sent, empty = [], torch.empty

    def spy(collective, received, outgoing, *args, **options):
        sent.append(bool(outgoing.any()))
        return collective(received, outgoing, *args, **options)

    spies = {name: partial(spy, getattr(dist, name)) for name in ("all_gather", "all_to_all_single")}
    sharding = parallel.Sharding.contiguous(2 * ranks_of(None) + 1)
    x = sharding.split(setting.randn(sharding.total_tokens, ranks_of(None), 3).zero_())
    with mock.patch.multiple(dist, **spies), mock.patch.object(torch, "empty", lambda *a, **k: empty(*a, **k).fill_(1)):
        sharding.gather(x)
        parallel.attention(x, x, x, sharding)
    assert sent == [False] * 3


OPERATORS = (split_and_gather, attention, range_attention, select_topk, sparse_mla, indexer_loss)
EVERYTHING = (*OPERATORS, checkpointing, deterministic_gradients, frozen_inputs, second_derivative_of_gather)
