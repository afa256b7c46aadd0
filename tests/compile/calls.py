"""Calls that reach every shipped tile table at its largest shape.

`python -m tests.compile.calls ARCHITECTURE OPERATOR...` prints each kernel's resources, a JSON object a line.
"""

import json
import sys

import torch

import longspan
from longspan.ops.attention import configs as attention_configs
from longspan.ops.indexer_loss import configs as loss_configs
from longspan.ops.select import configs as select_configs
from longspan.ops.sparse_attention import configs as sparse_attention_configs
from longspan.ops.sparse_mla import configs as sparse_mla_configs
from tests.compile.offline import pretend, resources
from tests.compile.variants import attend, batch_of, empty, on_hopper_loss, on_runs

DTYPES = {1: torch.float8_e4m3fn, 2: torch.bfloat16, 4: torch.float32}
# Every target compiles each tile's most demanding variant. One target a vendor also compiles the lighter ones, which
# use the same tiles: range plans, the smaller decoding tiles, float sums of kv's gradient, and the loss's own pass
# for `lse`.
EVERY_PATH = ("sm_90", "gfx942")


def table_entries(architecture, portable, tuned):
    entries = sorted({*portable, *tuned.get(architecture, ())})
    return [(DTYPES[size], dim) for size, dim in entries if (size, architecture) != (1, "sm_80")]


def attention(architecture):
    for dtype, dim in table_entries(architecture, attention_configs.PORTABLE, attention_configs.TUNED):
        q = empty(256, 2, dim, dtype=dtype)
        out = longspan.attention(q, q, q, cu_seqlens_q=torch.tensor([0, 256]), sink=empty(2), backend="triton")
        out.backward(out.detach())
        if attention_configs.config_for(architecture, dtype.itemsize, dim).narrow_forward:
            longspan.attention(q, q, q, window=(127, 0), sink=empty(2), backend="triton")
        if (dtype, dim) == (torch.bfloat16, 128) and architecture in EVERY_PATH:
            ranges = torch.tensor([[0, 200]])
            out = longspan.range_attention(q, q, q, longspan.plan_ranges(ranges, ranges, 256, 256), backend="triton")
            out.backward(out.detach())
        yield dtype, dim


def decoding(architecture):
    tables = attention_configs.PORTABLE_DECODING, attention_configs.TUNED_DECODING
    for dtype, dim in table_entries(architecture, *tables):
        cache = empty(4096, 1, dim, dtype=dtype)
        tiles = attention_configs.decoding_for(architecture, dtype.itemsize, dim)
        for tile in tiles if architecture in EVERY_PATH else tiles[-1:]:
            longspan.attention(empty(tile.rows // 8, 8, dim, dtype=dtype), cache, cache, backend="triton")
        yield dtype, dim


def select(architecture):
    for dtype, dim in table_entries(architecture, select_configs.PORTABLE, select_configs.TUNED):
        config = select_configs.config_for(architecture, dtype.itemsize, dim)
        for queries, heads in ((128, 32), (1, 128))[: 1 if config.decode == config.score else 2]:
            q, k = empty(queries, heads, dim, dtype=dtype), empty(2**17, dim, dtype=dtype)
            ranges = longspan.causal_ranges(torch.tensor([0, 2**17]), queries)
            longspan.select_topk(q, k, empty(queries, heads), *ranges, 2048, backend="triton")
        yield dtype, dim


def indexer_loss(architecture):
    bounds, ids = torch.zeros(256, dtype=torch.int32), torch.zeros(256, 1, 2048, dtype=torch.int32)
    for dtype, dim in table_entries(architecture, loss_configs.PORTABLE, loss_configs.TUNED):
        index_heads, heads = 64 if dim == 128 else 128, 128
        shapes = ((256, index_heads, dim), (256, dim), (256, index_heads), (256, heads, 576), (256, 1, 576))
        operands = [empty(*shape, dtype=dtype) for shape in shapes]
        lse = None if dim == 128 and architecture in EVERY_PATH else empty(256, heads)
        for keys in ({"indices": ids}, {"starts": bounds, "ends": bounds}):
            loss = longspan.indexer_loss(*operands, **keys, scale=0.1, sink=empty(heads), lse=lse, backend="triton")
            loss.backward(loss.detach())
            if (architecture, dtype, dim) == ("sm_90", torch.bfloat16, 128):  # the tiles for pools and groups
                teacher = empty(256, 16, 256, dtype=dtype), empty(1024, 2, 256, dtype=dtype)
                options = {"scale": 0.1, "pool_size": 4, "lse": empty(256, 16), "backend": "triton"}
                longspan.indexer_loss(*operands[:3], *teacher, **keys, **options)
        yield dtype, dim


def sparse_mla(architecture):
    for dtype, value_dim in table_entries(architecture, sparse_mla_configs.PORTABLE, sparse_mla_configs.TUNED):
        kv, options = empty(256, 1, value_dim + 64, dtype=dtype), {"scale": 0.1, "value_dim": value_dim}
        config = sparse_mla_configs.config_for(architecture, dtype.itemsize, value_dim)
        for queries, deterministic in ((256, True), (16, False), (1, False))[
            : 1 if config.decode == config.forward else 3
        ]:
            q, ids = empty(queries, 128, value_dim + 64, dtype=dtype), torch.zeros(queries, 1, 2048, dtype=torch.int32)
            out = longspan.sparse_mla(q, kv, ids, **options, deterministic=deterministic, backend="triton")
            if deterministic or architecture in EVERY_PATH:
                out.backward(out.detach())
        yield dtype, value_dim


def sparse_attention(architecture):
    """Its float32 tiles take less shared memory than the 16-bit ones, and count as a lighter path."""
    tables, ids = (sparse_attention_configs.PORTABLE, sparse_attention_configs.TUNED), torch.zeros(512, 1, 64).int()
    for dtype, dim in table_entries(architecture, *tables)[: None if architecture in EVERY_PATH else 1]:
        k = empty(256, 1, dim, dtype=dtype)
        for tiles in sparse_attention_configs.config_for(architecture, dtype.itemsize, dim).forward:
            q = empty(512, tiles.heads, dim, dtype=dtype)  # 16 heads are summed by key, and more by query
            out = longspan.sparse_attention(q, k, k, ids, block_size=4, backend="triton")
            out.backward(out.detach())
        yield dtype, dim


def invariant(architecture):
    """The largest decoding tile, on paged keys, which take the most shared memory."""
    tables = attention_configs.PORTABLE_DECODING, attention_configs.TUNED_DECODING
    for dtype, dim in table_entries(architecture, *tables) if architecture == "sm_90" else [(torch.bfloat16, 256)]:
        cache = empty(64, 64, 1, dim, dtype=dtype)
        longspan.paged.attention(
            empty(2, 8, dim, dtype=dtype), cache, cache, *batch_of(2), batch_invariant=True, backend="triton"
        )
        yield dtype, dim


def paged(architecture):
    """Only sm_90 compiles the lighter tiles and both formats. sm_80 has no fp8."""
    every = architecture == "sm_90"
    for tile in attention_configs.decoding_for(architecture, 2, 128)[0 if every else -1 :]:
        q, cache = empty(tile.rows // 8, 8, 128, dtype=torch.bfloat16), empty(64, 64, 1, 128, dtype=torch.bfloat16)
        offsets = torch.tensor([0, len(q)])
        longspan.paged.attention(q, cache, cache, *batch_of(1), cu_seqlens_q=offsets, backend="triton")
    yield "attention"
    for dtype in (torch.bfloat16, torch.float8_e4m3fn)[: 2 if every else 1]:
        cache = empty(64, 16, 128, dtype=dtype) if dtype.itemsize == 2 else empty(64, 16, 132, dtype=torch.uint8)
        for queries, heads in ((128, 32), (1, 128)):
            q, weights = empty(queries, heads, 128, dtype=dtype), empty(queries, heads)
            longspan.paged.select_topk(q, cache, weights, *batch_of(queries), 2048, backend="triton")
        yield "select_topk", dtype
    if architecture != "sm_80":
        cache = empty(64, 64, 656, dtype=torch.uint8)
        for queries, dtype in ((256, torch.bfloat16), (1, torch.bfloat16), (256, torch.float32))[: 3 if every else 2]:
            q, slots = empty(queries, 64, 576, dtype=dtype), torch.zeros(queries, 1, 2048, dtype=torch.int32)
            longspan.paged.sparse_mla(q, cache, slots, scale=0.1, value_dim=512, backend="triton")
        longspan.paged.write_latents(cache, q[:, 0].bfloat16(), slots[:, 0, 0], backend="triton")
        yield "latents"


def swiglu(architecture):
    for interleaved in (False, True):
        x = empty(4, 2 * 10_920, dtype=torch.bfloat16)
        out = longspan.swiglu(x, limit=7.0, interleaved=interleaved, backend="triton")
        out.backward(out.detach())
        yield x.dtype, interleaved


def quantize(architecture):
    for dtype, dim in ((torch.bfloat16, 128), (torch.float32, 256)) if architecture != "sm_80" else ():
        longspan.quantize_fp8(empty(64, 32, dim, dtype=dtype), backend="triton")
        yield dtype, dim


def hopper(architecture):
    """Each choice that shapes these kernels, at least once. variants.py traces all their combinations."""
    for dim, dtype, layout, options in (
        (64, torch.bfloat16, "packed", {"sink": True, "queries": 2048, "keys": 2048}),
        (128, torch.bfloat16, "packed", {"sink": True, "key_heads": 4, "deterministic": True}),
        (128, torch.bfloat16, "plan", {"softcap": 30.0}),
        (128, torch.float16, "padded with spans", {"softcap": 30.0}),
        (40, torch.float16, "one sequence", {}),
        ((192, 128), torch.bfloat16, "packed", {"key_heads": 4}),
        (256, torch.bfloat16, "packed", {"softcap": 30.0, "deterministic": True}),
    ):
        attend("hopper", dtype, dim, layout, **options)
    on_runs(torch.bfloat16)
    for heads in (64, 128):
        on_hopper_loss(torch.bfloat16, heads, 576)
    ids = torch.zeros(128, 1, 2048, dtype=torch.int32)
    for queries, dim, dtype, sink in ((128, 576, torch.bfloat16, None), (16, 512, torch.float16, empty(64))):
        q = empty(queries, 64, dim, dtype=dtype)
        options = {"sink": sink, "deterministic": sink is not None, "backend": "hopper"}
        out = longspan.sparse_mla(q, q[:, :1], ids[:queries], scale=0.1, value_dim=512, **options)
        out.backward(out.detach())
    apart = empty(8, 2, 64, 576, dtype=torch.bfloat16)[:, 0]  # pages with gaps between them
    q, options = empty(128, 64, 576, dtype=apart.dtype), {"batch_invariant": True, "backend": "hopper"}
    longspan.paged.sparse_mla(q, apart, ids, scale=0.1, value_dim=512, **options)
    longspan.paged.sparse_mla(q, empty(8, 64, 656, dtype=torch.uint8), ids, scale=0.1, value_dim=512, **options)
    q, k = empty(300, 32, 128, dtype=torch.bfloat16), empty(2**18, 128, dtype=torch.bfloat16)
    longspan.select_topk(q, k, empty(300, 32), ids[0, 0, :300], ids[0, 0, :300], 2048, backend="hopper")
    q, cache = empty(16, 64, 128, dtype=torch.float8_e4m3fn), empty(8, 64, 132, dtype=torch.uint8)
    longspan.paged.select_topk(q, cache, empty(16, 64), *batch_of(16), 2048, backend="hopper")
    yield "every operator"


PORTABLE = (attention, decoding, select, sparse_mla, sparse_attention, indexer_loss, invariant, paged, swiglu, quantize)
OPERATORS = {call.__name__: call for call in (*PORTABLE, hopper)}

if __name__ == "__main__":
    architecture, *operators = sys.argv[1:]
    compiled, reported = pretend(architecture), 0
    for operator in operators:
        for case in OPERATORS[operator](architecture):
            for kernel in compiled[reported:]:
                print(json.dumps({"operator": operator, "case": str(case), **resources(kernel)}), flush=True)
            reported = len(compiled)
