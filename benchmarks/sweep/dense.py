"""The steps of attention, beside every form that torch has of the same call, and of range attention."""

import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

import longspan
from benchmarks import sdpa
from benchmarks.sweep.shapes import Batch, attention_pairs
from benchmarks.sweep.steps import Step, bound_ms, causal_ranges, nbytes, offsets
from benchmarks.trial import OURS, assert_rows_close, lazy_backward_of, randn

# The most sequences that get a call each. cuDNN builds a plan for every length.
MOST_CALLS = {sdpa.CUDNN: 4, sdpa.EFFICIENT: 4, sdpa.FLASH: 64}
MOST_PADDING = 3  # times the tokens


class Form(NamedTuple):
    """A way to compute attention, in one call or several. Arranging its tensors is not timed."""

    functions: list[Callable[..., Tensor]]
    tensors: list[list[Tensor]]  # for each: q, k, v and the upstream gradient
    rows: Tensor | slice = slice(None)  # of its results, those that are not padding

    def forward(self) -> list[Tensor]:
        return [function(*own[:3]) for function, own in zip(self.functions, self.tensors, strict=True)]

    def backward(self) -> Callable[[], tuple[Tensor, ...]]:
        leaves = [x for own in self.tensors for x in own[:3]]
        return lazy_backward_of(self.forward, leaves, [own[3] for own in self.tensors])


def _leaves(tensors: list[Tensor], trains: bool) -> list[Tensor]:
    return [x.detach().requires_grad_(trains) for x in tensors[:3]] + [tensors[3]]


def _varlen(batch: Batch, tensors: list[Tensor], mask: str | int) -> Form:
    """It takes no narrower values, so they get columns of zeros."""
    dim = tensors[0].shape[2]
    wide = [x if x.shape[2] == dim else torch.nn.functional.pad(x, (0, dim - x.shape[2])) for x in tensors]
    window = (mask - 1, 0) if isinstance(mask, int) else (-1, 0 if mask == "causal" and max(batch.queries) > 1 else -1)
    lengths = offsets(batch.queries), offsets(batch.keys), max(batch.queries), max(batch.keys)
    options = {"window_size": window} | sdpa.VARLEN_GQA
    return Form([lambda *operands: varlen_attn(*operands, *lengths, **options)], [_leaves(wide, batch.trains)])


def _one_call_each(batch: Batch, tensors: list[Tensor], causal: bool) -> dict[str, Form]:
    parts = (
        x.split(sizes) for x, sizes in zip(tensors, (batch.queries, batch.keys, batch.keys, batch.queries), strict=True)
    )
    own = [_leaves(list(each), batch.trains) for each in zip(*parts, strict=True)]
    takers = [sdpa.backends_for(each[:3], 1, causal) for each in own]
    return {
        f"{name}, a call each": Form([each[name] for each in takers], own)
        for name, most in MOST_CALLS.items()
        if len(own) <= most and all(name in each for each in takers)
    }


def _padded(batch: Batch, tensors: list[Tensor]) -> dict[str, Form]:
    """Under a causal mask, no token sees the padding after it."""
    sequences, longest = len(batch.keys), max(batch.keys)
    starts, ends = causal_ranges(batch)
    rows = (((ends - starts == 1).cumsum(0) - 1) * longest + ends - starts - 1).long()
    spread = [x.new_zeros(sequences * longest, *x.shape[1:]).index_copy_(0, rows, x.detach()) for x in tensors]
    own = _leaves(spread, True)
    backends = sdpa.backends_for(own[:3], sequences, causal=True)
    return {f"{name}, padded": Form([run], [own], rows) for name, run in backends.items()}


def _peers(batch: Batch, tensors: list[Tensor], mask: str | int) -> dict[str, Form]:
    sequences, even = len(batch.keys), len({*zip(batch.queries, batch.keys, strict=True)}) == 1
    if isinstance(mask, int) and mask >= max(batch.keys):
        mask = "causal"
    peers = {"varlen_attn": _varlen(batch, tensors, mask)}
    if isinstance(mask, int):  # SDPA has no window
        return peers
    if even:
        backends = sdpa.backends_for(tensors[:3], sequences, mask == "causal")
        return peers | {name: Form([run], [tensors]) for name, run in backends.items()}
    if sequences <= max(MOST_CALLS.values()):
        peers |= _one_call_each(batch, tensors, mask == "causal")
    if batch.kind == "prefill" and mask == "causal" and sequences * max(batch.keys) <= MOST_PADDING * sum(batch.keys):
        peers |= _padded(batch, tensors)
    return peers


def _tensors(batch: Batch, heads: tuple[int, int], dims: tuple[int, int], dtype: torch.dtype) -> list[Tensor]:
    queries, keys = sum(batch.queries), sum(batch.keys)
    sizes = [(queries, heads[0], dims[0]), *((keys, heads[1], dim) for dim in dims), (queries, heads[0], dims[1])]
    return _leaves([randn(*size, dtype=dtype) for size in sizes], batch.trains)


def attention(
    batch: Batch, heads: tuple[int, int], dims: tuple[int, int], mask: str | int, dtype: str
) -> Iterator[Step]:
    """Every peer's results must agree with ours."""
    tensors = _tensors(batch, heads, dims, getattr(torch, dtype))
    options = {"causal": mask != "full", "window": (mask - 1, 0) if isinstance(mask, int) else None}
    if len(batch.keys) > 1:
        options |= {"cu_seqlens_q": offsets(batch.queries)}
        options |= {} if batch.kind == "prefill" else {"cu_seqlens_k": offsets(batch.keys)}
    forms = {OURS: Form([partial(longspan.attention, **options)], [tensors]), **_peers(batch, tensors, mask)}
    ours: list[Tensor] = []

    def check(name: str, results: list[Tensor]) -> None:
        if name == OURS:
            ours[:] = results
            return
        for place, wanted in enumerate(ours):
            actual = torch.cat(results[place :: len(ours)])[forms[name].rows, :, : wanted.shape[2]]
            assert_rows_close(f"{OURS} or {name}", actual.flatten(1), wanted.flatten(1))

    flops, moved = 2 * sum(dims) * heads[0] * attention_pairs(batch, mask), nbytes(*tensors)
    bound = bound_ms(nbytes(*tensors[1:3]) if batch.kind == "decoding" else moved, flops)
    yield Step("forward", {name: form.forward for name, form in forms.items()}, check, bound)
    if batch.trains:
        contenders = {name: form.backward() for name, form in forms.items()}
        yield Step("backward", contenders, check, bound_ms(2 * moved, 2.5 * flops))


@cache
def _plan(tokens: int, block: int, seen: int, blocks: str, tail: int) -> tuple[longspan.RangePlan, int]:
    """The plan, and the pairs that it allows."""
    spans = [(start, min(start + block, tokens - tail)) for start in range(0, tokens - tail, block)]
    rng, ranges = random.Random(0), [((0, tokens), (tokens - tail, tokens))]
    for place, own in enumerate(spans):
        first = min(max(place - seen // 2, 0), len(spans) - seen)
        ranges += [
            (own, keys) for keys in (spans[first : first + seen] if blocks == "near" else rng.sample(spans, seen))
        ]
    q_ranges, k_ranges = torch.tensor(ranges, device="cuda").unbind(1)
    return longspan.plan_ranges(q_ranges, k_ranges, tokens, tokens), int((q_ranges.diff() * k_ranges.diff()).sum())


def range_attention(batch: Batch, heads: tuple[int, int], dim: int, **mask: int | str) -> Iterator[Step]:
    """The reference checks the first key head and its query heads."""
    *inputs, upstream = tensors = _tensors(batch, heads, (dim, dim), torch.bfloat16)
    plan, pairs = _plan(batch.keys[0], **mask)
    ours, group = partial(longspan.range_attention, *inputs, plan), heads[0] // heads[1]

    @cache
    def expected() -> tuple[Tensor, ...]:
        part = [x.detach()[:, :count].requires_grad_() for x, count in zip(inputs, (group, 1, 1), strict=True)]
        out = longspan.range_attention(*part, plan, query_chunk_size=2048 // group, backend="reference")
        return out.detach(), *torch.autograd.grad(out, part, upstream[:, :group])

    def check(name: str, results: Tensor | tuple[Tensor, ...]) -> None:
        both = [(results, expected()[0])] if isinstance(results, Tensor) else zip(results, expected()[1:], strict=True)
        for actual, wanted in both:
            assert_rows_close(name, actual[:, : wanted.shape[1]], wanted)

    flops, moved = 4 * dim * heads[0] * pairs, nbytes(*tensors)
    yield Step("forward", {OURS: ours}, check, bound_ms(moved, flops))
    yield Step("backward", {OURS: lazy_backward_of(ours, inputs, upstream)}, check, bound_ms(2 * moved, 2.5 * flops))
