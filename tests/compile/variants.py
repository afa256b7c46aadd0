"""Every combination of the choices that select a compiled variant, traced by Triton's front end for sm_90.

`python -m tests.compile.variants` prints each branch of a kernel that none of them reaches.
"""

import ast
import importlib
import itertools
import pkgutil
from unittest import mock

import torch
import triton

import longspan
from longspan.core import kernels
from longspan.ops.offsets import triton_kernels
from longspan.ops.rope import triton_kernel as rope_kernel
from longspan.ops.select import triton_select
from tests.attention.runs import attend_on_runs
from tests.compile.offline import pretend, stop_after_the_front_end

HALVES, YES_NO = (torch.bfloat16, torch.float16), (False, True)
DTYPES = {"hopper": HALVES, "triton": (*HALVES, torch.float32)}
LAYOUTS = ("one sequence", "packed", "padded", "padded with spans", "plan")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.itemsize > 1)


def batch_of(sequences):
    """A block table, and its lengths."""
    return torch.zeros(sequences, 512, dtype=torch.int32), torch.zeros(sequences, dtype=torch.int32)


def combinations(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def attend(backend, dtype, dim, layout, sink=False, queries=256, keys=256, key_heads=2, **options):
    """`dim` may be a pair: that of the keys, and that of the values."""
    dim, value_dim = dim if isinstance(dim, tuple) else (dim, dim)
    q, k = empty(queries, 4, dim, dtype=dtype), empty(keys, key_heads, dim, dtype=dtype)
    options = {"scale": 0.1, "sink": empty(4) if sink else None, "backend": backend} | options
    if layout != "one sequence" and layout != "plan":
        options["cu_seqlens_q"] = torch.tensor([0, queries])
    if layout.startswith("padded"):
        k, options["key_spans"] = k[None], torch.tensor([[0, keys]]) if layout.endswith("spans") else None
    if layout == "plan":
        ranges = torch.tensor([[0, 200]])
        out = longspan.range_attention(
            q, k, k[..., :value_dim], longspan.plan_ranges(ranges, ranges, queries, keys), **options
        )
    else:
        out = longspan.attention(q, k, k[..., :value_dim], **options)
    if queries == keys:
        out.backward(out.detach())


def on_runs(dtype):
    q, runs = empty(256, 4, 256, dtype=dtype), torch.zeros(256, 16, dtype=torch.int32)
    with mock.patch.object(kernels, "wants_reference", return_value=False):
        out, _ = attend_on_runs(q, q[:, :2], q[:, :2], runs, runs[:, 0], 4, [128] * 2, [128] * 2, scale=0.1)
        out.backward(out.detach())


def attention():
    for backend, dtypes in DTYPES.items():
        for each in combinations(dtype=dtypes, layout=LAYOUTS, softcap=(None, 30.0), sink=YES_NO):
            attend(backend, dim=128 if backend == "hopper" else 48, **each)
    for dim, key_heads, deterministic in itertools.product((40, 72, (136, 104), 256), (1, 4), YES_NO):
        dtype, softcap = HALVES[deterministic], 30.0 if key_heads == 1 else None
        attend("hopper", dtype, dim, "packed", key_heads=key_heads, softcap=softcap, deterministic=deterministic)
    attend("hopper", torch.bfloat16, 64, "packed", queries=2048, keys=4096)
    on_runs(torch.bfloat16)
    attend("triton", torch.float32, 256, "packed")  # in slices
    for each in combinations(layout=LAYOUTS[:-1], softcap=(None, 30.0), sink=YES_NO, keys=(256, 4096)):
        for queries in (1, 64):
            attend("triton", torch.bfloat16, 64, queries=queries, **each)
    for queries in (1, 512):
        attend("triton", torch.bfloat16, 64, "packed", queries=queries, keys=512, scale=-0.1)
    q, k = empty(1, 4, 64), empty(512, 2, 64)
    longspan.attention(q, k, k, window=(127, 0), sink=empty(4), backend="triton")  # too few keys to split


def sparse_mla():
    for backend, dtypes in DTYPES.items():
        for dtype, dim, extras, queries in itertools.product(dtypes, (512, 576), YES_NO, (1, 512)):
            q, ids = empty(queries, 64, dim, dtype=dtype), torch.zeros(queries, 1, 512, dtype=torch.int32)
            options = {"sink": empty(64) if extras else None, "deterministic": extras, "backend": backend}
            out = longspan.sparse_mla(q, empty(64, 1, dim, dtype=dtype), ids, scale=0.1, value_dim=512, **options)
            out.backward(out.detach())
        q, ids = empty(512, 64, 288, dtype=torch.bfloat16), torch.zeros(512, 1, 512, dtype=torch.int32)
        out = longspan.sparse_mla(q, q[:, :1], ids, scale=0.1, value_dim=256, backend=backend)
        out.backward(out.detach())
        many = torch.empty(2**17, 1, 576, dtype=torch.bfloat16, requires_grad=True)  # more keys than L2 holds
        q, ids = empty(4096, 16, 576, dtype=many.dtype), torch.zeros(4096, 1, 2048, dtype=torch.int32)
        out = longspan.sparse_mla(q, many, ids, scale=0.1, value_dim=512, backend=backend)
        out.backward(out.detach())


def sparse_attention():
    """No branch depends on two choices, so each value of each comes once."""
    for dtype, extras in zip(DTYPES["triton"], (False, True, True), strict=True):
        q, k, ids = empty(512, 8, 48, dtype=dtype), empty(64, 1, 48, dtype=dtype), torch.zeros(512, 1, 16).int()
        options = {"ends": ids[:, 0, 0], "sink": empty(8), "block_size": 4} if extras else {}
        out = longspan.sparse_attention(q, k, k, ids, **options, backend="triton")
        out.backward(out.detach())


def select():
    for backend, dtype, queries, keys, extras in itertools.product(
        DTYPES, (torch.bfloat16, torch.float8_e4m3fn, torch.float32), (1, 128), (1024, 2**15, 2**18), YES_NO
    ):
        q, k, bounds = empty(queries, 32, 128, dtype=dtype), empty(keys, 128, dtype=dtype), torch.zeros(queries).int()
        options = {"k_scale": empty(keys) if extras else None, "return_scores": extras, "backend": backend}
        longspan.select_topk(q, k, empty(queries, 32), bounds, bounds, 2048, **options)
    for queries in (1, 128):  # sizes that fill no tile
        q, k = empty(queries, 3, 47, dtype=torch.bfloat16), empty(1024, 47, dtype=torch.bfloat16)
        bounds = torch.zeros(queries).int()
        longspan.select_topk(q, k, empty(queries, 3), bounds, bounds, 8, backend="triton")
    for heads, is_captured in ((128, False), (32, True)):  # teams of one, with a survey; a finishing kernel
        q, k = empty(64, heads, 128, dtype=torch.bfloat16), empty(2**20, 128, dtype=torch.bfloat16)
        options = {"return_scores": True, "workspace_bytes": 2**23, "backend": "triton"}
        with mock.patch.object(triton_select, "_is_capturing", return_value=is_captured):
            longspan.select_topk(q, k, empty(64, heads), bounds[:64], bounds[:64], 2048, **options)


def serving():
    """Batch invariance and paged caches."""
    for layout, extras in zip(LAYOUTS[:-1], YES_NO * 2, strict=True):
        options = {"sink": extras, "softcap": 30.0 if extras else None, "batch_invariant": True}
        attend("triton", torch.bfloat16, 64, layout, queries=8, **options)
    q, cache, offsets = empty(2, 4, 576), empty(4, 16, 1, 48), torch.tensor([0, 1, 2])
    for options in combinations(batch_invariant=YES_NO, backend=["triton"]):
        longspan.paged.attention(q[..., :48], cache, cache, *batch_of(2), cu_seqlens_q=offsets, **options)
    whole_tiles = empty(1, 256, 1, 48)
    longspan.paged.attention(q[..., :48], whole_tiles, whole_tiles, *batch_of(2), backend="triton")
    index_keys, latents = empty(4, 16, 132, dtype=torch.uint8), empty(8, 16, 656, dtype=torch.uint8)[::2]
    index_q = empty(2, 4, 128, dtype=torch.float8_e4m3fn)
    slots = longspan.paged.select_topk(index_q, index_keys, empty(2, 4), *batch_of(2), 8, backend="triton")
    for queries in (q, q.bfloat16()):
        longspan.paged.sparse_mla(queries, latents, slots, scale=0.1, value_dim=512, **options)
    for dtype in HALVES:
        longspan.paged.sparse_mla(q.to(dtype), latents, slots, scale=0.1, value_dim=512, backend="hopper")
    for heads, invariant in ((4, True), (4, False), (16, False)):
        operands = empty(2, heads, 128, dtype=index_q.dtype), index_keys.view(1, 64, 132), empty(2, heads)
        longspan.paged.select_topk(*operands, *batch_of(2), 8, batch_invariant=invariant, backend="hopper")
    longspan.paged.write_index_keys(index_keys, q[:, 0, :128], slots[:, 0, 0], backend="triton")
    longspan.sparse_attention(q[..., :48], cache[0], cache[0], slots, block_size=4, ends=offsets[1:], **options)


def indexer_loss():
    bounds, ids = torch.zeros(256, dtype=torch.int32), torch.zeros(256, 1, 512, dtype=torch.int32)
    stages = ({"indices": ids}, {"starts": bounds, "ends": bounds})
    given = ({}, {"sink": empty(128)}, {"lse": empty(256, 128)})
    for dtype, stage, extra, deterministic in itertools.product(DTYPES["triton"], stages, given, YES_NO):
        dim = 128 if deterministic else 48
        shapes = ((256, 32, dim), (256, dim), (256, 32), (256, 128, 576), (256, 1, 576))
        operands = [empty(*shape, dtype=dtype) for shape in shapes]
        options = stage | extra | {"deterministic": deterministic, "backend": "triton"}
        loss = longspan.indexer_loss(*operands, scale=0.1, **options)
        loss.backward(loss.detach())
    for stage in stages:  # pools of 4, and two groups
        shapes = ((256, 4, 128), (256, 128), (256, 4), (256, 16, 256), (1024, 2, 256))
        operands = [empty(*shape, dtype=torch.bfloat16) for shape in shapes]
        longspan.indexer_loss(*operands, scale=0.1, pool_size=4, **stage, backend="triton")
    for dtype, heads, dim in zip(DTYPES["hopper"], (64, 128), (576, 288), strict=True):
        on_hopper_loss(dtype, heads, dim)


def on_hopper_loss(dtype, heads, dim):
    shapes = ((256, heads // 2, 128), (256, 128), (256, heads // 2), (256, heads, dim), (256, 1, dim))
    operands, ids = [empty(*shape, dtype=dtype) for shape in shapes], torch.zeros(256, 1, 512, dtype=torch.int32)
    loss = longspan.indexer_loss(*operands, scale=0.1, indices=ids, lse=empty(256, heads), backend="hopper")
    loss.backward(loss.detach())


def elementwise():
    for dtype in DTYPES["triton"]:
        for each in combinations(limit=(None, 7.0), interleaved=YES_NO):
            out = longspan.swiglu(empty(4, 256, dtype=dtype), **each, backend="triton")
            out.backward(out.detach())
        for rotate in YES_NO:
            longspan.quantize_fp8(empty(4, 128, dtype=dtype), rotate=rotate, backend="triton")


def rope():
    for backwards in YES_NO:
        x = empty(1, 8, 64, 64, dtype=torch.bfloat16)
        rope_kernel.rotate(x, x, x[:, :, :1, :32], x[:, :, :1, :32], backwards)


def offsets():
    """Offsets on the CPU reach no kernel, so these are launched directly."""
    bounds, spans = torch.zeros(3, dtype=torch.int32), torch.zeros(2, 2, dtype=torch.int32)
    for first, second in itertools.product((bounds, spans.long()), (None, bounds.long(), spans)):
        triton_kernels.fill_ordered([bounds, spans], first, 9, second, 9)
    triton_kernels.fill_ranges(bounds, bounds, bounds, 0)


def jit_functions():
    names = [module.name for module in pkgutil.walk_packages(longspan.__path__, "longspan.")]
    modules = [importlib.import_module(name) for name in names if name.startswith(("longspan.ops", "longspan.device"))]
    return {x for module in modules for x in vars(module).values() if isinstance(x, triton.JITFunction)}


def branches(function):
    """The last statement of its body, and the start of each arm of each `if`."""
    definition = function.parse().body[0]
    yield definition.body[-1]
    for node in ast.walk(definition):
        if isinstance(node, ast.If):
            yield from node.body[:1] + node.orelse[:1]
        elif isinstance(node, ast.IfExp):
            yield from (node.body, node.orelse)


if __name__ == "__main__":
    pretend("sm_90")
    traced = stop_after_the_front_end()
    for calls in (attention, sparse_mla, sparse_attention, select, serving, indexer_loss, elementwise, rope, offsets):
        calls()
    for function in jit_functions():
        for node in branches(function):
            if (function.fn, node.lineno, node.col_offset) not in traced:
                print(f"{function.fn.__module__}.{function.fn.__name__}: {ast.unparse(node).splitlines()[0]}")
