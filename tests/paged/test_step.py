"""A whole decoding step of a sparse layer: write, select, attend."""

import functools

import pytest
import torch

import longspan
from tests.paged.cases import with_gaps
from tests.support.compare import assert_identical
from tests.support.memory import temporary_bytes
from tests.support.operators import BY_NAME, PAGE, Call, Maker
from tests.support.sites import Site, on

GPU = Site(None, "cuda")
both_forms = pytest.mark.parametrize("quantised", [False, True], ids=["16 bits", "uint8"])


def step(index_pages, latent_pages, block_table, key_lengths, index_q, index_k, weights, q, kv, sink):
    position = key_lengths[:, None].long() - 1
    slots = (block_table.gather(1, position // PAGE) * PAGE + position % PAGE)[:, 0]
    longspan.paged.write_index_keys(index_pages, index_k, slots)
    longspan.paged.write_latents(latent_pages, kv, slots)
    if index_pages.dtype == torch.uint8:
        index_q, scales = longspan.quantize_fp8(index_q)
        weights = weights * scales
    chosen = longspan.paged.select_topk(index_q, index_pages, weights, block_table, key_lengths, 24)
    return chosen, longspan.paged.sparse_mla(q, latent_pages, chosen, scale=0.05, value_dim=512, sink=sink)


def inputs_of(site, quantised, sequences, entries, seed=0):
    """The latents share their storage with another layer's, and the sink is a parameter."""
    torch.manual_seed(seed)
    new, pages = Maker(site, sequences, torch.bfloat16), sequences * entries + 1
    return {
        "index_pages": new.index_pages(pages) if quantised else new.randn(pages, PAGE, 128),
        "latent_pages": with_gaps(new.latent_pages(pages) if quantised else new.randn(pages, PAGE, 576)),
        "block_table": site.ints(torch.randperm(pages)[1:].view(sequences, entries)),
        "key_lengths": site.ints(torch.randint(1, entries * PAGE + 1, (sequences,))),
        "index_q": new.rows(4, 128),
        "index_k": new.rows(128),
        "weights": new.rows(4, dtype=torch.float32),
        "q": new.rows(8, 576),
        "kv": new.rows(576),
        "sink": new.randn(8).requires_grad_(),
    }


def outcome(run, inputs):
    return *run(**inputs), inputs["index_pages"], inputs["latent_pages"]


@pytest.mark.parametrize(
    ("site", "quantised"),
    [(Site(None, "cpu"), True), *(pytest.param(GPU, each, marks=pytest.mark.gpu) for each in (False, True))],
    ids=["cpu-uint8", "cuda-16 bits", "cuda-uint8"],
)
def test_one_graph_serves_every_batch_table_and_cache(site, quantised):
    torch.compiler.reset()
    traced = torch.compile(step, fullgraph=True, dynamic=True, backend="inductor" if site == GPU else "aot_eager")
    for sizes, stance in (((3, 7), "default"), ((5, 16), "fail_on_recompile"), ((2, 33), "fail_on_recompile")):
        make = functools.partial(inputs_of, site, quantised, *sizes)
        with torch.compiler.set_stance(stance):
            actual = outcome(traced, make())
        assert_identical(actual, outcome(step, make()))
        assert not torch.equal(actual[-1], make()["latent_pages"])
    with pytest.raises(RuntimeError, match=r"paged\.sparse_mla is for inference, and has no gradients"):
        actual[1].sum().backward()


@pytest.mark.gpu
@both_forms
def test_a_compiled_step_copies_no_cache(quantised):
    torch.compiler.reset()
    inputs, traced = inputs_of(GPU, quantised, 2, 4096), torch.compile(step, fullgraph=True, dynamic=True)
    with torch.no_grad():
        assert temporary_bytes(lambda: traced(**inputs), "cuda") < inputs["index_pages"].nbytes // 2


@pytest.mark.gpu
@both_forms
@pytest.mark.parametrize("entries", [9, 2500])
@torch.no_grad()
def test_a_captured_step_follows_the_growing_sequences(quantised, entries):
    eager, held = (inputs_of(GPU, quantised, 5, entries) for _ in range(2))
    step(**inputs_of(GPU, quantised, 5, entries))  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = outcome(step, held)
    for length in (1, PAGE, PAGE + 1, entries * PAGE):
        index_k, kv = torch.randn_like(held["index_k"]), torch.randn_like(held["kv"])
        for inputs in (eager, held):
            inputs["key_lengths"][1:] = length
            inputs["index_k"].copy_(index_k)
            inputs["kv"].copy_(kv)
        graph.replay()
        assert_identical(captured, outcome(step, eager))


@on("reference", "triton")
@pytest.mark.parametrize("name", ["attention", "sparse_mla"])
def test_a_backward_raises_and_says_why(site, name):
    call = Call(BY_NAME[f"paged_{name}"], site)
    inputs = call.inputs(1)
    for needed, result in (("q", 0), ("sink", 1)):
        results = call.run(**inputs | {needed: inputs[needed].clone().requires_grad_()})
        with pytest.raises(RuntimeError, match=f"longspan.paged.{name} is for inference, and has no gradients"):
            results[result].sum().backward()
