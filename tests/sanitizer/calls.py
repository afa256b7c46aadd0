"""The program that runs under compute-sanitizer: `python -m tests.sanitizer.calls GROUP TOOL`.

It prints the kernels that it launched, last and as JSON.
"""

import functools
import json
import sys
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl

import longspan
from longspan.ops.select import triton_select
from tests.support.kernels import entry_kernels, launches
from tests.support.operators import EXAMPLES, INDICES, PLAN, Call, Example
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
GROUPS = {
    "sparse_mla": Group("triton", ("sparse_mla",), ("ops.sparse_mla.triton", "device.merge", "device.scatter")),
    "sparse_attention": Group("triton", ("sparse_attention",), ("ops.sparse_attention",)),
    "dense_indexer_loss": Group(
        "triton",
        ("dense_indexer_loss",),
        ("ops.indexer_loss.triton_dense", "ops.indexer_loss.triton_divergence", "ops.indexer_loss.triton_target"),
    ),
    "select_topk": Group("triton", SELECT, ("ops.select.triton", "ops.offsets")),
    "hopper_attention": Group("hopper", ("attention", "decoding"), HOPPER_ATTENTION),
    "hopper_select_topk": Group("hopper", SELECT, ("ops.select.hopper",)),
    "hopper_sparse_mla": Group("hopper", ("sparse_mla",), ("ops.sparse_mla.hopper", "device.hopper_sums")),
    "sparse_indexer_loss": Group("triton", ("sparse_indexer_loss",), ("ops.indexer_loss.triton_sparse",)),
    "pooled_indexer_loss": Group("triton", ("sparse_pools", "dense_pools"), ("ops.indexer_loss.triton_target",)),
    "attention": Group("triton", ("attention",), ATTENTION),
    "decoding": Group("triton", ("decoding",), ("ops.attention.triton_decode", "ops.attention.triton_shares")),
    "range_attention": Group("triton", ("range_attention",), ATTENTION),
    "hopper_range_attention": Group("hopper", ("range_attention",), HOPPER_ATTENTION),
    "elementwise": Group("triton", ("swiglu", "quantize_fp8"), ("ops.swiglu", "ops.quantize")),
}


def _long_rows(new):
    """A tile of rows, then three that go to teams and take group maxima and a second panel."""
    keys = 2**17 + 1001
    inputs = {"q": new.randn(67, 4, new.dim), "k": new.randn(keys, new.dim), "weights": new.randn(67, 4)}
    starts, ends = [0] * 64 + [3, 0, keys - 20_000], [2100] * 64 + [keys, 9, keys]
    return inputs | {"starts": new.site.ints(starts), "ends": new.site.ints(ends)}


def _select_2048(backend, **inputs):
    """Planned at once; with a survey; and as a graph would hold it, with a finishing kernel."""
    select = partial(longspan.select_topk, **inputs, topk=2048, backend=backend)
    results = select(), select(query_chunk_size=8)
    with mock.patch.object(triton_select, "_is_capturing", lambda device: True):
        return *results, select(workspace_bytes=2**22)


BY_NAME = {example.name: example for example in [*EXAMPLES, Example("long_rows", _long_rows, _select_2048)]}


def _with_pools(name, example):
    """An indexer loss on pools of three keys in two groups. The last pools hang over the end of the keys."""

    def inputs(new):
        pools = {"kv": new.randn(new.tokens, 2, new.dim), "pool_starts": new.site.ints(torch.arange(new.tokens))}
        return example.inputs(new) | pools

    return example._replace(name=name, inputs=inputs, run=functools.partial(example.run, pool_size=3))


BY_NAME |= {f"{x}_pools": _with_pools(f"{x}_pools", BY_NAME[f"{x}_indexer_loss"]) for x in ("sparse", "dense")}
TOKENS = 203  # more than one tile, and a ragged last one


def with_garbage(call, inputs, dtype):
    """Wild offsets, ranges and ids. A plan's tensors are trusted, so it is its ranges that are arbitrary."""
    tokens = max(x.shape[-3 if x.dim() == 4 else 0] for x in inputs.values())
    if "tasks" in inputs:
        ranges = garbage(call.site.ints(torch.zeros(2, 30, 2), dtype), tokens).remainder(tokens + 1).sort().values
        plan = longspan.plan_ranges(*ranges, tokens, tokens)
        return inputs | dict(zip(PLAN, plan.by_query + plan.by_key, strict=True))
    return inputs | {name: garbage(x.to(dtype), tokens) for name, x in inputs.items() if name in INDICES}


def with_non_finite_values(inputs):
    def spoiled(x):
        values = x.new_tensor([torch.nan, torch.inf, -torch.inf])[torch.randint(3, x.shape, device=x.device)]
        return x.where(torch.rand(x.shape, device=x.device) < 0.99, values)

    return inputs | {name: spoiled(x) for name, x in inputs.items() if x.is_floating_point()}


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
