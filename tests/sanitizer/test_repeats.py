"""Each Gluon kernel runs 1,000 times, on ragged shapes that take several waves of programs.

Forward results may not change by a bit. Gradients are atomic sums, which may change only by rounding, and not at all in
deterministic calls.
"""

from functools import partial

import pytest
import torch

import longspan
from tests.attention import cases as attention
from tests.attention.runs import attend_on_runs, causal_runs
from tests.indexer_loss import cases as indexer_loss
from tests.paged.cases import FP8, index_bytes, latent_bytes, random_latents
from tests.select import cases as select
from tests.sparse_mla import cases as sparse_mla
from tests.support.compare import assert_accurate, assert_identical, results_and_gradients
from tests.support.kernels import deadline, entry_kernels, launches
from tests.support.sites import Site

REPEATS = 1000
HOPPER = Site("hopper", "cuda")


def packed_attention(dim, dtype, value_dim=None, **options):
    inputs = attention.operands(HOPPER, 3000, 2961, 12, 6, dim, value_dim or dim, dtype=dtype)
    options["cu_seqlens_q"] = HOPPER.ints([2, 2, 3, 1400, 1500, 2100, 2356, 2997])
    options["cu_seqlens_k"] = HOPPER.ints([1, 9, 400, 1900, 1900, 2051, 2307, 2958])
    upstream = attention.upstream_for(HOPPER, inputs)
    return partial(results_and_gradients, attention.attend(HOPPER, **options), inputs, upstream)


def long_attention():
    inputs = attention.operands(HOPPER, 3000, 2961, 12, 6, 64, dtype=torch.bfloat16)
    upstream = attention.upstream_for(HOPPER, inputs)
    return partial(results_and_gradients, attention.attend(HOPPER, causal=True), inputs, upstream)


def planned_attention():
    inputs = attention.operands(HOPPER, 3000, 2961, 12, 2, 128, dtype=torch.bfloat16)
    ranges = torch.randint(2962, (2, 25, 2), device="cuda").sort().values
    run = partial(longspan.range_attention, plan=longspan.plan_ranges(*ranges, 3000, 2961), backend="hopper")
    return partial(results_and_gradients, partial(run, return_lse=True), inputs, attention.upstream_for(HOPPER, inputs))


def attention_under_a_mask():
    inputs = attention.operands(HOPPER, 1402, 1802, 12, 2, 256, dtype=torch.bfloat16)
    inputs.pop("sink", None)
    runs, ends = causal_runs(HOPPER, queries := [500, 902], keys := [700, 1102], 3, 40)
    run = partial(attend_on_runs, runs=runs, ends=ends, length=3, queries=queries, keys=keys, scale=0.06)
    return partial(results_and_gradients, run, inputs, attention.upstream_for(HOPPER, inputs))


def lone_selection():
    cache = index_bytes(HOPPER.randn(99, 64, 128).to(FP8), HOPPER.randn(99, 64))
    table, lengths = torch.randint(-1, 99, (37, 300), device="cuda"), torch.randint(19_200, (37,), device="cuda")
    operands = HOPPER.randn(37, 32, 128).to(FP8), cache, HOPPER.randn(37, 32), table, lengths
    run = partial(longspan.paged.select_topk, *operands, 500, return_scores=True, backend="hopper")
    return lambda: {f"result {i}": x for i, x in enumerate(run())}


def sparse_attention(dim, value_dim=512, **options):
    inputs = sparse_mla.operands(HOPPER, 211, 1500, heads=72, dim=dim)
    ids = sparse_mla.random_ids(HOPPER, inputs, 333, padding=0)
    ids[::3, :, ::5] = -1
    ids.masked_fill_(torch.arange(333, device="cuda") >= torch.randint(-20, 360, (211, 1, 1), device="cuda"), -1)
    upstream = sparse_mla.upstream_for(HOPPER, inputs, value_dim)
    attend = sparse_mla.attend(HOPPER, ids, value_dim=value_dim, **options)
    return partial(results_and_gradients, attend, inputs, upstream)


def sparse_loss(heads, index_heads):
    call = indexer_loss.arguments(HOPPER, "sparse", 611, 1500, 333, (index_heads, 128), (heads, 576), torch.bfloat16)
    ends = torch.randint(-20, 360, (611, 1, 1), device="cuda")
    call["indices"].masked_fill_(torch.arange(333, device="cuda") >= ends, -1)
    return partial(indexer_loss.everything, HOPPER, call, HOPPER.randn(611))


def quantised_latents():
    cache = latent_bytes(*random_latents(HOPPER, 1536)[0]).view(-1, 64, 656)
    q, slots = HOPPER.randn(211, 72, 576, dtype=torch.bfloat16), torch.randint(-99, 1536, (211, 1, 333), device="cuda")
    run = partial(longspan.paged.sparse_mla, q, cache, slots, scale=0.05, value_dim=512, backend="hopper")
    return lambda: {"result": run()}


def selection(queries, keys, topk):
    inputs = select.exact_operands(HOPPER, queries, keys, 4, 64, torch.bfloat16)  # full of ties
    ranges = torch.randint(keys + 1, (2, queries), device="cuda").sort(0).values.int()
    ranges[:, 0] = HOPPER.ints([0, keys])
    run = partial(longspan.select_topk, *inputs, *ranges, topk, return_scores=True, backend="hopper")
    return lambda: {f"result {i}": x for i, x in enumerate(run())}


# name: (the folder or module whose Gluon kernels it launches, what makes the call)
CALLS = {
    "attention-128-causal": ("attention", partial(packed_attention, 128, torch.bfloat16, causal=True)),
    "attention-64-window": ("attention", partial(packed_attention, 64, torch.float16, window=(700, 90), softcap=9.0)),
    "attention-64-long": ("attention", long_attention),
    "attention-192": ("attention", partial(packed_attention, 192, torch.bfloat16, 128, causal=True)),
    "attention-256": ("attention", partial(packed_attention, 256, torch.bfloat16, causal=True)),
    "attention-deterministic": ("attention", partial(packed_attention, 128, torch.bfloat16, deterministic=True)),
    "attention-runs": ("attention", attention_under_a_mask),
    "range_attention": ("attention", planned_attention),
    "sparse_mla-576": ("sparse_mla", partial(sparse_attention, 576)),
    "sparse_mla-512": ("sparse_mla", partial(sparse_attention, 512)),
    "sparse_mla-288": ("sparse_mla", partial(sparse_attention, 288, 256)),
    "sparse_mla-quantised": ("sparse_mla.hopper_forward", quantised_latents),
    "sparse_mla-deterministic": ("sparse_mla", partial(sparse_attention, 576, deterministic=True)),
    "indexer_loss-64": ("indexer_loss", partial(sparse_loss, 64, 32)),
    "indexer_loss-128": ("indexer_loss", partial(sparse_loss, 128, 64)),
    "select-prefill": ("select", partial(selection, 701, 40_001, 2048)),
    "select-decoding": ("select", partial(selection, 67, 140_001, 1999)),
    "select-lone": ("select.hopper_teams", lone_selection),
}


def gluon_kernels(*operators):
    folders = tuple(f"ops.{operator}." for operator in operators)
    return {name for name, language in entry_kernels().items() if language == "gluon" and name.startswith(folders)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_no_hang_and_no_changed_bit(name):
    operator, make = CALLS[name]
    with deadline(150):
        run = make()
        with launches() as launched:
            first = {label: x.detach() for label, x in run().items()}
        # Each element's extremes over all runs, which keep a NaN, and for which the host need not wait.
        lowest, highest = ({label: x.clone() for label, x in first.items()} for _ in range(2))
        for _ in range(REPEATS):
            for label, x in run().items():
                torch.minimum(lowest[label], x.detach(), out=lowest[label])
                torch.maximum(highest[label], x.detach(), out=highest[label])
    assert gluon_kernels(operator) <= launched
    for extremes in (lowest, highest):
        for label, x in first.items():
            if label.startswith("result") or "deterministic" in name:
                assert_identical({label: extremes[label]}, {label: x})
            else:
                assert_accurate(extremes[label], x, x, label)


def test_every_gluon_kernel_is_repeated():
    everything = {name for name, language in entry_kernels().items() if language == "gluon"}
    assert everything and gluon_kernels(*(operator for operator, _ in CALLS.values())) == everything
