"""Small eager calls by the wall clock, which the host sets. Each stands beside the same small call of SDPA."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_leaves

import longspan
from benchmarks.trial import OURS, Trial, assert_rows_close, randn

SDPA = "SDPA on 128 tokens"
LENGTHS = 2000  # that a growing cache goes through, which is more than longspan remembers


def _ints(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def _sdpa(grad: bool = False) -> partial[Tensor]:
    return partial(scaled_dot_product_attention, *(randn(1, 8, 128, 128, grad=grad) for _ in "qkv"), is_causal=True)


def _with_backward(call: partial[Tensor]) -> Callable[..., Any]:
    upstream = torch.randn_like(call())
    return lambda **options: torch.autograd.grad(call(**options), call.args, upstream)


def _trial(step: str, ours: Callable[..., Any], sdpa: Callable[[], Any] | None = None, expected: Any = None) -> Trial:
    """The work is the results' bytes. SDPA is a yardstick that computes something else, so it is not checked."""
    wanted = tree_leaves(ours(backend="reference") if expected is None else expected)

    def check(name: str, results: Any) -> None:
        for actual, exact in zip(tree_leaves(results), wanted, strict=True) if name == OURS else ():
            assert_rows_close(name, actual, exact, 0.03 if exact.is_floating_point() else 0)

    return Trial(step, {OURS: ours, SDPA: sdpa or _sdpa()}, check, sum(x.nbytes for x in wanted), "copy", "wall")


def attention_trials(tokens: int) -> Iterator[Trial]:
    operands, offsets = [randn(tokens, 8, 128) for _ in "qkv"], _ints([0, tokens // 3, tokens])
    call = partial(longspan.attention, *operands, causal=True)
    yield _trial("one sequence", call)
    yield _trial("with a sink", partial(call, sink=randn(8, dtype=torch.float32)))
    yield _trial("packed", partial(call, cu_seqlens_q=offsets))
    yield _trial("packed, offsets on the CPU", partial(call, cu_seqlens_q=offsets.cpu()))
    plan = longspan.plan_ranges(_ints([[0, tokens]]), _ints([[0, tokens]]), tokens, tokens)
    yield _trial("range_attention", partial(longspan.range_attention, *operands, plan))
    trained = partial(longspan.attention, *(randn(tokens, 8, 128, grad=True) for _ in "qkv"), causal=True)
    yield _trial("forward, with gradients", trained, _sdpa(grad=True))
    yield _trial("forward and backward", _with_backward(trained), _with_backward(_sdpa(grad=True)))


def decoding_trials(tokens: int) -> Iterator[Trial]:
    """Four sequences with padded caches, laid out as transformers has them."""
    q, (k, v) = randn(4, 32, 128), (randn(4, 8, tokens + LENGTHS, 128).transpose(1, 2) for _ in "kv")
    call = partial(longspan.attention, q, cu_seqlens_q=_ints(range(5)), key_spans=_ints([[3, tokens]] * 4), causal=True)
    yield _trial("one sequence", partial(longspan.attention, q[:1], k[:1, :tokens], v[:1, :tokens]))
    yield _trial("static caches with spans", partial(call, k, v))
    caches = [(k[:, :length], v[:, :length]) for length in range(tokens, tokens + LENGTHS)]
    for layers in (32, 8, 1):
        steps = itertools.cycle([cache for cache in caches for _ in range(layers)])
        yield _trial(f"calls for each new length: {layers}", lambda steps=steps, **named: call(*next(steps), **named))


def other_trials(tokens: int) -> Iterator[Trial]:
    index = randn(tokens, 32, 128), randn(tokens, 128), randn(tokens, 32, dtype=torch.float32)
    q, kv, offsets = randn(tokens, 64, 576), randn(tokens, 1, 576), _ints([0, tokens // 3, tokens])
    starts, ends = (x.cuda() for x in longspan.causal_ranges(offsets.cpu(), tokens))
    yield _trial("causal_ranges", partial(longspan.causal_ranges, offsets, tokens), expected=(starts, ends))
    select = partial(longspan.select_topk, *(x.round() for x in index), starts, ends, 64, scale=1.0)  # exact scores
    yield _trial("select_topk", select)
    ids = select()
    attend = partial(longspan.sparse_mla, q, kv, ids, scale=0.06, value_dim=512)
    yield _trial("sparse_mla", attend)
    loss = partial(longspan.indexer_loss, *index, q, kv, scale=0.06)
    yield _trial("indexer_loss, given lse", partial(loss, indices=ids, lse=attend(return_lse=True)[1]))
    yield _trial("indexer_loss", partial(loss, indices=ids))
    yield _trial("indexer_loss, dense", partial(loss, starts=starts, ends=ends))
    yield _trial("swiglu7", partial(longspan.swiglu7, randn(tokens, 2560)))
    yield _trial("quantize_fp8", partial(longspan.quantize_fp8, index[1]))


CASES = {"attention": (128, attention_trials), "decoding": (1024, decoding_trials), "others": (128, other_trials)}
