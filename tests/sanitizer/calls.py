"""The program that runs under compute-sanitizer: `python -m tests.sanitizer.calls GROUP TOOL`.

It prints the kernels that it launched, last and as JSON.
"""

import functools
import itertools
import json
import sys
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl

import longspan
from longspan.ops.rope.api import rope_into
from longspan.ops.select import triton_select
from tests.attention.runs import attend_on_runs, causal_runs
from tests.paged.cases import with_gaps
from tests.support.kernels import entry_kernels, launches
from tests.support.operators import EXAMPLES, INDICES, PAGE, PLAN, Call, Example
from tests.support.sites import Site, garbage


class Group(NamedTuple):
    """The work of one process."""

    backend: str
    examples: tuple[str, ...]
    modules: tuple[str, ...]  # prefixes of the kernels that it must launch

    def kernels(self):
        return {name for name in entry_kernels() if name.startswith(self.modules)}


ATTENTION = ("ops.attention.triton_forward", "ops.attention.triton_backward", "ops.attention.triton_bounds")
HOPPER_ATTENTION = ("ops.attention.hopper", "ops.attention.triton_bounds", "device.hopper_sums")
SELECT = ("select_topk", "long_rows")
SELECTING = tuple(f"ops.select.triton_{step}" for step in ("choose", "finish", "plan", "score", "teams"))
PAGED_SELECT = ("paged_select_topk", "paged_select_topk_fp8")
WRITES = tuple(example.name for example in EXAMPLES if example.writes)
GROUPS = {
    "sparse_mla": Group("triton", ("sparse_mla",), ("ops.sparse_mla.triton", "device.merge", "device.scatter")),
    "sparse_attention": Group("triton", ("sparse_attention",), ("ops.sparse_attention",)),
    "dense_indexer_loss": Group(
        "triton",
        ("dense_indexer_loss",),
        ("ops.indexer_loss.triton_dense", "ops.indexer_loss.triton_divergence", "ops.indexer_loss.triton_target"),
    ),
    "select_topk": Group("triton", SELECT, (*SELECTING, "ops.offsets")),
    "hopper_attention": Group("hopper", ("attention", "decoding"), HOPPER_ATTENTION),
    "hopper_select_topk": Group("hopper", SELECT, ("ops.select.hopper",)),
    "hopper_sparse_mla": Group("hopper", ("sparse_mla",), ("ops.sparse_mla.hopper", "device.hopper_sums")),
    "hopper_runs": Group("hopper", ("runs",), ("ops.attention.triton_runs", "ops.attention.hopper")),
    "sparse_indexer_loss": Group("triton", ("sparse_indexer_loss",), ("ops.indexer_loss.triton_sparse",)),
    "hopper_indexer_loss": Group("hopper", ("sparse_indexer_loss",), ("ops.indexer_loss.hopper",)),
    "pooled_indexer_loss": Group("triton", ("sparse_pools", "dense_pools"), ("ops.indexer_loss.triton_target",)),
    "attention": Group("triton", ("attention",), ATTENTION),
    "decoding": Group("triton", ("decoding",), ("ops.attention.triton_decode", "ops.attention.triton_shares")),
    "range_attention": Group("triton", ("range_attention",), ATTENTION),
    "hopper_range_attention": Group("hopper", ("range_attention",), HOPPER_ATTENTION),
    "elementwise": Group("triton", ("swiglu", "quantize_fp8", "rope"), ("ops.swiglu", "ops.quantize", "ops.rope")),
    "paged_attention": Group(
        "triton",
        ("paged_attention", "long_pages"),
        ("ops.pages.triton_resolve", "ops.attention.triton_decode", "ops.attention.triton_shares"),
    ),
    "paged_select_topk": Group("triton", PAGED_SELECT, ("ops.select.triton_slots", "ops.pages.triton_resolve")),
    "paged_long_rows": Group("triton", ("paged_long_rows",), SELECTING),
    "hopper_paged_select_topk": Group(
        "hopper",
        ("paged_select_topk_fp8", "tiles_in_pages", "lone_queries"),
        ("ops.select.hopper_choose", "ops.select.hopper_teams"),
    ),
    "paged_sparse_mla": Group(
        "triton", ("paged_sparse_mla", "paged_sparse_mla_fp8", "gapped_latents"), ("ops.sparse_mla.triton_forward",)
    ),
    "hopper_paged_sparse_mla": Group(
        "hopper",
        ("gapped_latents", "invariant_sparse_mla", "paged_sparse_mla_fp8"),
        ("ops.sparse_mla.hopper_forward", "device.compact"),
    ),
    "writes": Group("triton", WRITES, ("ops.pages.triton_write",)),
    "invariant_attention": Group(
        "triton", ("invariant_attention", "invariant_paged_attention"), ("ops.attention.triton_invariant",)
    ),
    "invariant_sparse_mla": Group("triton", ("invariant_sparse_mla", "invariant_select_topk"), ("device.compact",)),
    "invariant_sparse_attention": Group("triton", ("invariant_sparse_attention",), ("device.compact",)),
}


def _long_rows(new):
    """A tile of rows, then three that go to teams and take group maxima and a second panel."""
    keys = 2**17 + 1001
    inputs = {"q": new.randn(67, 4, new.dim), "k": new.randn(keys, new.dim), "weights": new.randn(67, 4)}
    starts, ends = [0] * 64 + [3, 0, keys - 20_000], [2100] * 64 + [keys, 9, keys]
    return inputs | {"starts": new.site.ints(starts), "ends": new.site.ints(ends)}


def _select_2048(backend, operator=longspan.select_topk, **inputs):
    """Planned at once; with a survey; and as a graph would hold it, with a finishing kernel."""
    select = partial(operator, **inputs, topk=2048, backend=backend)
    results = select(), select(query_chunk_size=8)
    with mock.patch.object(triton_select, "_is_capturing", lambda device: True):
        return *results, select(workspace_bytes=2**22)


BY_NAME = {example.name: example for example in [*EXAMPLES, Example("long_rows", _long_rows, _select_2048)]}


def _in_long_pages(new, queries, lengths):
    """The sequences share pages, so that a small cache serves."""
    table = torch.randint(new.pages, (len(lengths), max(lengths) // PAGE + 1))
    batch = {"block_table": table, "key_lengths": lengths, "cu_seqlens_q": [0, *itertools.accumulate(queries)]}
    return {name: new.site.ints(x) for name, x in batch.items()}


def _long_pages(new):
    """Sequences whose keys are split."""
    inputs = BY_NAME["paged_attention"].inputs(new) | {"q": new.randn(4, 2 * new.heads, new.dim)}
    return inputs | _in_long_pages(new, [1, 2, 1], [3001, 9, 700])


def _paged_long_rows(new):
    inputs = {"q": new.codes(67, 4, 128), "index_pages": new.index_pages(new.pages), "weights": new.randn(67, 4)}
    return inputs | _in_long_pages(new, [64, 1, 1, 1], [2100, 2**17 + 1001, 9, 20_000])


def _tiles_in_pages(new):
    """Pages that TMA can read."""
    return BY_NAME["paged_select_topk_fp8"].inputs(new) | {"index_pages": new.index_pages(new.pages, 64)}


def _lone_queries(new):
    inputs = _tiles_in_pages(new)
    few = len(inputs["key_lengths"])
    return inputs | {
        "q": inputs["q"][:few],
        "weights": inputs["weights"][:few],
        "cu_seqlens_q": new.site.ints(range(few + 1)),
    }


def _runs(new):
    inputs = {name: new.randn(2 * new.tokens, 2, 256) for name in "qkv"}
    runs, ends = causal_runs(new.site, [new.tokens] * 2, [new.tokens] * 2, 3, 9)
    return inputs | {"indices": runs, "ends": ends}


def _on_runs(backend, q, k, v, indices, ends, deterministic=False):
    return attend_on_runs(q, k, v, indices, ends, 3, [len(q) // 2] * 2, [len(q) // 2] * 2, scale=0.1)


def _rope(backend, x):
    x, out = x[None, ..., : x.shape[2] // 2 * 2], x.new_empty(2, *x.shape[:2], x.shape[2] // 2 * 2)
    for backwards in (False, True):
        rope_into(out[int(backwards)][None], x, *x[:, :, :1].chunk(2, -1), backwards)
    return (out,)


def _gapped_latents(new):
    """Pages without gaps are read as flat keys."""
    inputs = BY_NAME["paged_sparse_mla"].inputs(new)
    return inputs | {"latent_pages": with_gaps(inputs["latent_pages"])}


BY_NAME |= {
    "long_pages": BY_NAME["paged_attention"]._replace(name="long_pages", inputs=_long_pages),
    "tiles_in_pages": BY_NAME["paged_select_topk_fp8"]._replace(name="tiles_in_pages", inputs=_tiles_in_pages),
    "lone_queries": BY_NAME["paged_select_topk_fp8"]._replace(name="lone_queries", inputs=_lone_queries),
    "runs": Example("runs", _runs, _on_runs, ("q", "k", "v")),
    "rope": Example("rope", lambda new: {"x": new.rows(new.heads, new.dim)}, _rope),
    "gapped_latents": BY_NAME["paged_sparse_mla"]._replace(name="gapped_latents", inputs=_gapped_latents),
    "paged_long_rows": Example(
        "paged_long_rows", _paged_long_rows, partial(_select_2048, operator=longspan.paged.select_topk)
    ),
}


def _with_pools(name, example):
    """An indexer loss on pools of three keys in two groups. The last pools hang over the end of the keys."""

    def inputs(new):
        pools = {"kv": new.randn(new.tokens, 2, new.dim), "pool_starts": new.site.ints(torch.arange(new.tokens))}
        return example.inputs(new) | pools

    return example._replace(name=name, inputs=inputs, run=functools.partial(example.run, pool_size=3))


BY_NAME |= {f"{x}_pools": _with_pools(f"{x}_pools", BY_NAME[f"{x}_indexer_loss"]) for x in ("sparse", "dense")}
TOKENS = 203  # more than one tile, and a ragged last one


def with_garbage(call, inputs, dtype):
    """Wild index tensors. A plan's tensors are trusted, so it is its ranges that are arbitrary."""
    if "tasks" in inputs:
        tokens = len(inputs["q"])
        ranges = garbage(call.site.ints(torch.zeros(2, 30, 2), dtype), tokens).remainder(tokens + 1).sort().values
        plan = longspan.plan_ranges(*ranges, tokens, tokens)
        return inputs | dict(zip(PLAN, plan.by_query + plan.by_key, strict=True))
    return inputs | call.wild(inputs, dtype)


def with_non_finite_values(inputs):
    def spoiled(x):
        kept = torch.rand(x.shape, device=x.device) < 0.99
        if x.element_size() == 1:  # a NaN in fp8, and often in a scale
            return x.view(torch.uint8).where(kept, 0xFF).view(x.dtype)
        values = x.new_tensor([torch.nan, torch.inf, -torch.inf])[torch.randint(3, x.shape, device=x.device)]
        return x.where(kept, values)

    return inputs | {name: spoiled(x) for name, x in inputs.items() if x.is_floating_point() or x.dtype == torch.uint8}


def exercise(call, tool):
    """racecheck is slow, and gets only the plain calls."""
    inputs = call.inputs(TOKENS)
    call.everything(inputs)
    hopper_attention = call.site.backend == "hopper" and call.example.name == "attention"
    if "indices" in inputs or hopper_attention:
        call.everything(inputs | {"deterministic": True})
    if tool == "racecheck":
        return
    call.everything(call.inputs(1))
    call.everything(with_non_finite_values(inputs))
    for _ in range(3):
        call.everything(with_garbage(call, inputs, torch.int32))
    if call.site.backend == "triton":  # a dim that fills no tile
        inputs = call.inputs(TOKENS, dim=41)
        call.everything({name: x.long() if name in INDICES else x for name, x in inputs.items()})
    if call.site.backend == "hopper" and call.example.name == "sparse_mla":  # a tail that fills half its tile
        narrow = with_garbage(call, inputs, torch.int32) | {name: inputs[name][..., :288] for name in ("q", "kv")}
        call.everything(
            narrow, partial(longspan.sparse_mla, scale=0.1, value_dim=256, return_lse=True, backend="hopper")
        )
    for dim in (136, 256) if hopper_attention else ():
        call.everything(with_garbage(call, call.inputs(TOKENS, dim=dim), torch.int32))
    call.everything(with_garbage(call, inputs, torch.int64))


@triton.jit
def _planted_kernel(x):
    tl.store(x + tl.arange(0, 128), 1.0)


def main(name, tool):
    with launches() as launched:
        if name == "control":
            _planted_kernel[(1,)](torch.empty(127, device="cuda"))
        else:
            for example in GROUPS[name].examples:
                exercise(Call(BY_NAME[example], Site(GROUPS[name].backend, "cuda")), tool)
    torch.cuda.synchronize()
    print(json.dumps(sorted(launched)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
