"""One call per operator. An entry in EXAMPLES puts it through tests/contract and tests/sanitizer."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import longspan
from longspan.ops.attention.plan import Schedule
from tests.paged.cases import FP8, index_bytes, latent_bytes
from tests.support.compare import assert_accurate, assert_identical
from tests.support.sites import Site, garbage, site_params

OFFSETS = ("cu_seqlens_q", "key_spans")  # refused when wrong on the CPU, clamped on a GPU
RANGES = ("starts", "ends")  # clamped everywhere
TABLES = ("block_table", "key_lengths")  # as OFFSETS
INDICES = (*OFFSETS, *RANGES, *TABLES, "indices", "pool_starts", "slots")
PLAN = ("tasks", "entries", "key_tasks", "key_entries")
PAGE = 16
CLASSES = (1, 16, 17, 80, 81, 2000)  # lengths that reach an operator's few compiled variants
IN_FULL = "EVERY_EXAMPLE" in os.environ  # no example is brief


def behind(rows, lead, fill):
    whole = rows.new_full((lead + len(rows), *rows.shape[1:]), fill)
    whole[lead:] = rows
    return whole


class Maker(NamedTuple):
    """Makes an example's tensors."""

    site: Site
    tokens: int
    dtype: torch.dtype
    lead: int = 0  # further queries at the front, which see no key
    dim: int = 64

    @property
    def heads(self):
        """The interpreter's time goes by heads."""
        return 4 if self.site.device == "cuda" else 1

    def randn(self, *shape, dtype=None):
        """In 16 bits, eighths: their dots are exact, so no order of summing opens a ReLU or breaks a tie."""
        values = self.site.randn(*shape)
        return (values.mul_(8).round_().div_(8) if self.dtype.itemsize == 2 else values).to(dtype or self.dtype)

    def rows(self, *shape, dtype=None):
        return behind(self.randn(self.tokens, *shape, dtype=dtype), self.lead, 1)

    def offsets(self):
        return self.site.ints([0, self.tokens // 3, self.tokens]) + self.lead

    def ranges(self):
        bounds = longspan.causal_ranges(self.offsets() - self.lead, self.tokens)
        return {name: behind(x, self.lead, 0) for name, x in zip(RANGES, bounds, strict=True)}

    def ids(self, keys):
        shape = (self.tokens, 1, 100 if self.site.device == "cuda" else 8)
        return behind(torch.randint(-1, keys, shape, dtype=torch.int32, device=self.site.device), self.lead, -1)

    def fewer(self):
        """For operators whose time in the interpreter goes by queries."""
        return self._replace(tokens=-(-self.tokens // 5))

    def codes(self, *shape):
        """Whole numbers, which the tensor cores sum exactly and no cast rounds."""
        return self.site.randn(*shape).round_().to(FP8)

    @property
    def pages(self):
        """The table's, and a spare one."""
        return 2 * (self.tokens // 8 + 3) + 1

    def batch(self):
        """Two sequences in shuffled pages, whose queries are those of `fewer`."""
        table = self.site.ints(torch.randperm(self.pages)[1:]).view(2, -1).clone()
        lengths = self.site.ints([self.tokens // 3, self.tokens + 9])
        return {"block_table": table, "key_lengths": lengths, "cu_seqlens_q": self.fewer().offsets()}

    def index_pages(self, pages, size=PAGE):
        return index_bytes(self.codes(pages, size, 128), self.site.randn(pages, size).round_().exp2_())

    def latent_pages(self, pages):
        scales, tail = self.site.randn(pages, PAGE, 4).round_().exp2_() / 4, self.randn(pages, PAGE, 64)
        return latent_bytes(self.codes(pages, PAGE, 512), scales, tail.bfloat16())


class Example(NamedTuple):
    name: str
    inputs: Callable  # Maker -> tensors by name, the queries first
    run: Callable  # (backend, **inputs) -> a tuple of tensors
    trained: tuple[str, ...] = ()  # the inputs that get gradients
    hopper: bool = False
    deterministic: bool = False  # takes that keyword
    lse: bool = False  # as its second result
    writes: bool = False  # to its second input
    invariant: bool = False
    brief: bool = False  # a variant of another example, which a CPU leaves out of the rules that take long
    classes: tuple[int, ...] = ()  # lengths that reach its variants, besides those of CLASSES


def _attention_inputs(new):
    inputs = {name: new.rows(new.heads, new.dim) for name in "qkv"}
    return inputs | {"sink": new.randn(new.heads, dtype=torch.float32), "cu_seqlens_q": new.offsets()}


def _attention(backend, **inputs):
    return longspan.attention(**inputs, window=(200, -1), causal=True, softcap=9.0, return_lse=True, backend=backend)


def _decoding_inputs(new):
    queries, slots = min(new.tokens, 3), 512 + new.tokens
    return {
        "q": new._replace(tokens=queries).rows(new.heads, new.dim),
        "k": new.randn(2, slots, 1, new.dim),
        "v": new.randn(2, slots, 1, new.dim),
        "cu_seqlens_q": new.site.ints([0, queries // 2, queries]) + new.lead,
        "key_spans": new.site.ints([[3, 3 + new.tokens], [max(512 - new.tokens, 0), slots]]),
    }


def _range_inputs(new):
    """The plan goes in as its tensors, which the rules copy and move like any other input."""
    tokens, third = new.tokens, new.tokens // 3
    ranges = new.site.ints([[[0, tokens], [third, tokens]], [[0, third], [2 * third, tokens]]]) + new.lead
    by_query, by_key, _, _ = longspan.plan_ranges(*ranges, new.lead + tokens, new.lead + tokens)
    inputs = {"q": new.rows(new.heads, new.dim), "k": new.rows(1, new.dim), "v": new.rows(1, new.dim)}
    return inputs | dict(zip(PLAN, by_query + by_key, strict=True))


def _range_attention(backend, tasks, entries, key_tasks, key_entries, **inputs):
    lengths = inputs["q"].shape[0], inputs["k"].shape[0]
    plan = longspan.RangePlan(Schedule(tasks, entries), Schedule(key_tasks, key_entries), *lengths)
    return longspan.range_attention(**inputs, plan=plan, return_lse=True, backend=backend)


def _indexer(new, keys, names):
    tensors = new.rows(new.heads + 1, new.dim), new.randn(keys, new.dim), new.rows(new.heads + 1, dtype=torch.float32)
    return dict(zip(names, tensors, strict=True))


def _sparse_mla_inputs(new):
    few, (heads, dim) = new.fewer(), (16, 576) if new.site.backend == "hopper" else (4, new.dim)
    inputs = {"q": few.rows(heads, dim), "kv": new.randn(new.tokens, 1, dim)}
    return inputs | {"sink": new.randn(heads, dtype=torch.float32), "indices": few.ids(new.tokens)}


def _sparse_mla(backend, q, kv, **inputs):
    value_dim = 512 if q.shape[-1] == 576 else 40
    return longspan.sparse_mla(q, kv, **inputs, scale=0.1, value_dim=value_dim, return_lse=True, backend=backend)


def _sparse_attention_inputs(new):
    few = new.fewer()
    inputs = {"q": few.rows(9, new.dim), "k": new.randn(new.tokens, 1, new.dim), "v": new.randn(new.tokens, 1, 48)}
    ends = behind(new.tokens - torch.arange(few.tokens, dtype=torch.int32, device=new.site.device), new.lead, 0)
    return inputs | {"sink": new.randn(9, dtype=torch.float32), "indices": few.ids(new.tokens), "ends": ends}


def _sparse_attention(backend, **inputs):
    """With nine heads to a run of two, the backward sums by query, and by key if it is deterministic."""
    return longspan.sparse_attention(**inputs, block_size=2, return_lse=True, backend=backend)


def _loss_inputs(new, keys):
    new = new._replace(dim=128) if new.site.backend == "hopper" else new
    return _indexer(new, keys, LOSS) | {"q": new.rows(2, new.dim), "kv": new.randn(keys, 1, new.dim)}


def _indexer_loss(backend, **inputs):
    return (longspan.indexer_loss(**inputs, scale=0.2, backend=backend),)


def _quantize(backend, x):
    values, scales = longspan.quantize_fp8(x, backend=backend)
    return values.half(), scales


def _paged_attention_inputs(new):
    caches = {f"{name}_pages": new.randn(new.pages, PAGE, new.heads, new.dim) for name in "kv"}
    inputs = {"q": new.fewer().rows(2 * new.heads, new.dim), "sink": new.randn(2 * new.heads, dtype=torch.float32)}
    return inputs | caches | new.batch()


def _paged_attention(backend, **inputs):
    return longspan.paged.attention(**inputs, causal=True, query_chunk_size=32, return_lse=True, backend=backend)


def _paged_select_inputs(new):
    few = new.fewer()
    inputs = {"q": few.rows(new.heads + 1, new.dim), "weights": few.rows(new.heads + 1, dtype=torch.float32)}
    k_scale = new.site.randn(new.pages, PAGE).round_().exp2_()
    return inputs | {"index_pages": new.randn(new.pages, PAGE, new.dim), "k_scale": k_scale} | new.batch()


def _paged_select_fp8_inputs(new):
    few = new.fewer()
    inputs = {"q": behind(new.codes(few.tokens, new.heads + 1, 128), new.lead, 1), "weights": few.rows(new.heads + 1)}
    return inputs | {"index_pages": new.index_pages(new.pages)} | new.batch()


def _paged_select(backend, **inputs):
    return longspan.paged.select_topk(**inputs, topk=6, return_scores=True, backend=backend)


def _paged_mla_inputs(new, quantised=False):
    few, (heads, dim) = new.fewer(), (16, 576) if quantised or new.site.backend == "hopper" else (4, new.dim)
    cache = new.latent_pages(new.pages) if quantised else new.randn(new.pages, PAGE, dim)
    inputs = {"q": few.rows(heads, dim), "latent_pages": cache, "sink": new.randn(heads, dtype=torch.float32)}
    return inputs | {"slots": few.ids(new.pages * PAGE)}


def _paged_mla(backend, q, **inputs):
    value_dim = 512 if q.shape[-1] == 576 else 40
    return longspan.paged.sparse_mla(q, **inputs, scale=0.1, value_dim=value_dim, return_lse=True, backend=backend)


def _write_example(name, operator, rows_name, cache_name, quantised_dim=None, brief=False, **options):
    """Its result is a copy of the written cache. It then restores the cache, and so is as pure as any other example."""

    def inputs(new):
        pages, dim = -(-new.tokens // 5), quantised_dim or new.dim
        rows = behind(new.codes(new.tokens, dim).to(new.dtype), new.lead, 1)
        cache = getattr(new, cache_name)(pages) if quantised_dim else new.randn(pages, PAGE, dim)
        slots = new.site.ints(torch.randperm(pages * PAGE + 2)[: new.tokens] - 1)
        return {rows_name: rows, cache_name: cache, "slots": behind(slots, new.lead, -1)}

    def run(backend, **inputs):
        cache = inputs[cache_name]
        before = cache.clone() if torch.is_tensor(cache) else None
        getattr(longspan.paged, operator)(**inputs, **options, backend=backend)
        after = cache.clone()
        cache.copy_(before)
        return (after,)

    return Example(name, inputs, run, writes=True, brief=brief)


def _invariant(example):
    def run(backend, **inputs):
        return example.run(backend, **inputs, batch_invariant=True)

    return example._replace(name=f"invariant_{example.name}", run=run, invariant=True, brief=True)


LOSS = ("index_q", "index_k", "weights")
ATTENDS = {"hopper": True, "deterministic": True, "lse": True}
PAGED_SELECTS = {"hopper": True, "brief": True, "classes": (400,)}
PAGED_MLA = {"hopper": True, "lse": True, "brief": True}
EXAMPLES = [
    Example("attention", _attention_inputs, _attention, ("q", "k", "v", "sink"), **ATTENDS),
    Example(
        "decoding",
        _decoding_inputs,
        lambda backend, **inputs: longspan.attention(**inputs, return_lse=True, backend=backend),
        ("q", "k", "v"),
        **ATTENDS,
    ),
    Example("range_attention", _range_inputs, _range_attention, ("q", "k", "v"), **ATTENDS),
    Example(
        "select_topk",
        lambda new: _indexer(new, new.tokens, ("q", "k", "weights")) | new.ranges(),
        lambda backend, **inputs: longspan.select_topk(**inputs, topk=6, return_scores=True, backend=backend),
        hopper=True,
    ),
    Example("sparse_mla", _sparse_mla_inputs, _sparse_mla, ("q", "kv", "sink"), **ATTENDS),
    Example(
        "sparse_attention",
        _sparse_attention_inputs,
        _sparse_attention,
        ("q", "k", "v", "sink"),
        deterministic=True,
        lse=True,
    ),
    Example(
        "sparse_indexer_loss",
        lambda new: _loss_inputs(new.fewer(), new.tokens) | {"indices": new.fewer().ids(new.tokens)},
        _indexer_loss,
        LOSS,
        hopper=True,
        deterministic=True,
    ),
    Example(
        "dense_indexer_loss",
        lambda new: _loss_inputs(new, new.tokens) | new.ranges(),
        _indexer_loss,
        LOSS,
        deterministic=True,
    ),
    Example("quantize_fp8", lambda new: {"x": new.rows(4, 64 if new.dim == 64 else 8)}, _quantize),
    Example(
        "swiglu",
        lambda new: {"x": new.rows(2 * new.dim).mul_(5)},
        lambda backend, x: (longspan.swiglu7(x, backend=backend),),
        ("x",),
    ),
    Example("paged_attention", _paged_attention_inputs, _paged_attention, lse=True, classes=(150,)),
    Example("paged_select_topk", _paged_select_inputs, _paged_select, **PAGED_SELECTS),
    Example("paged_select_topk_fp8", _paged_select_fp8_inputs, _paged_select, **PAGED_SELECTS),
    Example("paged_sparse_mla", _paged_mla_inputs, _paged_mla, **PAGED_MLA),
    Example("paged_sparse_mla_fp8", lambda new: _paged_mla_inputs(new, True), _paged_mla, **PAGED_MLA),
    _write_example("write_latents", "write_latents", "kv", "latent_pages"),
    _write_example("write_latents_fp8", "write_latents", "kv", "latent_pages", 576, brief=True),
    _write_example("write_index_keys", "write_index_keys", "k", "index_pages", brief=True),
    _write_example("write_index_keys_fp8", "write_index_keys", "k", "index_pages", 128, brief=True, rotate=False),
]
BY_NAME = {example.name: example for example in EXAMPLES}
EXAMPLES += [
    _invariant(BY_NAME[name])
    for name in ("attention", "paged_attention", "select_topk", "sparse_mla", "sparse_attention")
]
BY_NAME |= {example.name: example for example in EXAMPLES}


def wavy(result):
    """An upstream gradient that depends only on the result's shape."""
    return torch.arange(result.numel(), device=result.device).float().sin_().view(result.shape).to(result.dtype)


class Call(NamedTuple):
    """An example at a site."""

    example: Example
    site: Site

    def inputs(self, tokens=None, dtype=torch.float16, seed=0, **sizes):
        torch.manual_seed(seed)
        usual = 300 if self.site.device == "cuda" else 12
        return self.example.inputs(Maker(self.site, usual if tokens is None else tokens, dtype, **sizes))

    def run(self, **inputs):
        return self.example.run(self.site.backend, **inputs)

    def on_the_cpu(self, inputs):
        """Those inputs that may be there."""
        names = (*OFFSETS, *RANGES, *TABLES, *["slots"] * self.example.writes)
        return {name: x.cpu() for name, x in inputs.items() if name in names}

    def wild(self, inputs, dtype):
        """Garbage for each index tensor, some of it in range. A write's slots must be distinct."""
        tokens = max(x.shape[-3 if x.dim() == 4 else 0] for x in inputs.values())
        sizes = {}
        for cache in (x for name, x in inputs.items() if name.endswith("_pages")):
            slots = cache.shape[:2].numel()
            queries = len(next(iter(inputs.values())))
            sizes = {"block_table": len(cache), "slots": slots, "cu_seqlens_q": queries}
        if "block_table" in inputs:
            sizes["key_lengths"] = inputs["block_table"].shape[1] * PAGE
        wild = {name: garbage(x.to(dtype), sizes.get(name, tokens)) for name, x in inputs.items() if name in INDICES}
        if self.example.writes:
            slots = wild["slots"]
            slots[(slots[:, None] == slots).tril(-1).any(1) & (slots >= 0) & (slots < sizes["slots"])] = -1
        return wild

    def leaves(self, inputs):
        return {name: inputs[name].detach().requires_grad_() for name in self.example.trained if name in inputs}

    def everything(self, inputs, run=None, upstream=wavy):
        """Results and gradients by name. `upstream` makes a result's gradient from it."""
        leaves = self.leaves(inputs)
        results = (run or self.run)(**inputs | leaves)
        named = {f"result {i}": x.detach() for i, x in enumerate(results)}
        if leaves:
            gradients = torch.autograd.grad(results, list(leaves.values()), [upstream(x) for x in named.values()])
            named |= {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}
        return named

    def expected(self, seed=0):
        """`everything` of the usual inputs."""
        return _expected(self, seed)

    def assert_repeats(self, actual, expected):
        """Bit for bit, but for the gradients that a GPU may sum in any order."""
        assert actual.keys() == expected.keys()
        for name, wanted in expected.items():
            if name.startswith("gradient") and self.example.deterministic and self.site.device == "cuda":
                assert_accurate(actual[name], wanted, wanted, name)
            else:
                assert_identical({name: actual[name]}, {name: wanted})


@functools.cache
def _expected(call, seed):
    return call.everything(call.inputs(seed=seed))


def assert_alike(actual, expected, precision=torch.float16):
    """Within rounding, for calls that reach different compiled variants. Ids must be equal."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if wanted.is_floating_point():
            assert_accurate(actual[name], wanted, wanted, name, precision)
        else:
            assert_identical({name: actual[name]}, {name: wanted})


def _has_site(example, site, brief_on):
    if site.device == "cpu":
        return IN_FULL or site.backend in brief_on or not example.brief
    if site == ("reference", "cuda"):
        return not example.invariant  # it goes row by row, which takes minutes at the GPU's sizes
    return site.backend != "hopper" or example.hopper


def every_call(*backends, where=lambda call: True, brief_on=("reference",)):
    """Parametrise `call` over the examples and the backends' sites; by default, over all backends.

    On a CPU, the brief examples run on the backends `brief_on`, or on all with EVERY_EXAMPLE=1 in the environment.
    """
    calls = [
        pytest.param(call, id=f"{example.name}-{site.id}", marks=site.marks)
        for example in EXAMPLES
        for site in site_params(*backends or ("reference", "triton", "hopper"))
        if _has_site(example, *site.values, brief_on) and where(call := Call(example, *site.values))
    ]
    return pytest.mark.parametrize("call", calls)


def on_gpu(call):
    return call.site.device == "cuda"


def compiled(call):
    """Not in the interpreter, which is slow and has one state for all threads."""
    return call.site != ("triton", "cpu")


def takes(*names):
    """A `where` for the examples with any of these inputs."""
    return lambda call: not call.example.inputs(Maker(Site(None, "cpu"), 1, torch.float32)).keys().isdisjoint(names)


every_kernel_call = every_call("triton", "hopper", where=on_gpu)
every_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
