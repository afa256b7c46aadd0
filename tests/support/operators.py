"""One call per operator. An entry in EXAMPLES puts it through tests/contract and tests/sanitizer."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import longspan
from longspan.ops.attention.plan import Schedule
from tests.support.compare import assert_accurate, assert_identical
from tests.support.sites import Site, site_params

OFFSETS = ("cu_seqlens_q", "key_spans")  # refused when wrong on the CPU, clamped on a GPU
RANGES = ("starts", "ends")  # clamped everywhere
INDICES = (*OFFSETS, *RANGES, "indices", "pool_starts")
PLAN = ("tasks", "entries", "key_tasks", "key_entries")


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


class Example(NamedTuple):
    name: str
    inputs: Callable  # Maker -> tensors by name, the queries first
    run: Callable  # (backend, **inputs) -> a tuple of tensors
    trained: tuple[str, ...] = ()  # the inputs that get gradients
    hopper: bool = False
    deterministic: bool = False  # takes that keyword
    lse: bool = False  # as its second result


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
    return _indexer(new, keys, LOSS) | {"q": new.rows(2, new.dim), "kv": new.randn(keys, 1, new.dim)}


def _indexer_loss(backend, **inputs):
    return (longspan.indexer_loss(**inputs, scale=0.2, backend=backend),)


def _quantize(backend, x):
    values, scales = longspan.quantize_fp8(x, backend=backend)
    return values.half(), scales


LOSS = ("index_q", "index_k", "weights")
ATTENDS = {"hopper": True, "deterministic": True, "lse": True}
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
]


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


def every_call(*backends, where=lambda call: True):
    """Parametrise `call` over the examples and the backends' sites; by default, over all backends."""
    calls = [
        pytest.param(call, id=f"{example.name}-{site.id}", marks=site.marks)
        for example in EXAMPLES
        for site in site_params(*backends or ("reference", "triton", "hopper"))
        if (call := Call(example, *site.values)).site.backend != "hopper" or example.hopper
        if where(call)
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
