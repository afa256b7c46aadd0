"""Attention in bf16: ours with a sink, cuDNN and FlexAttention without one."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import longspan
from benchmarks.trial import OURS, Trial, assert_rows_close, backward_of, randn


def _batched(function: Callable[..., Tensor], sequences: int) -> Callable[..., Tensor]:
    """Give a [batch, heads, tokens, dim] function our layout, through views."""

    def run(*operands: Tensor) -> Tensor:
        out = function(*(x.unflatten(0, (sequences, -1)).transpose(1, 2) for x in operands))
        return out.transpose(1, 2).flatten(0, 1)

    return run


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def _flex(length: int, causal: bool, softcap: float | None) -> Callable[..., Tensor]:
    torch.compiler.reset()
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length) if causal else None
    cap = (lambda score, b, h, i, j: softcap * torch.tanh(score / softcap)) if softcap else None
    return partial(torch.compile(flex_attention, dynamic=False), score_mod=cap, block_mask=mask, enable_gqa=True)


def trials(
    tokens: int,
    heads: int,
    key_heads: int,
    dim: int,
    sequences: int = 1,
    causal: bool = False,
    softcap: float | None = None,
) -> Iterator[Trial]:
    length = tokens // sequences
    inputs = [randn(length * sequences, count, dim, grad=True) for count in (heads, key_heads, key_heads)]
    upstream, sink = randn(*inputs[0].shape), randn(heads, dtype=torch.float32, grad=True)
    offsets = torch.arange(sequences + 1, device="cuda") * length if sequences > 1 else None
    ours = partial(longspan.attention, cu_seqlens_q=offsets, causal=causal, softcap=softcap)
    functions = {OURS: partial(ours, sink=sink), "FlexAttention": _batched(_flex(length, causal, softcap), sequences)}
    if softcap is None:
        functions["cuDNN"] = _batched(partial(_cudnn, causal=causal), sequences)

    # The reference checks the first key head and its query heads.
    group = heads // key_heads
    expected = {}
    for has_sink in (False, True):
        part = [x.detach()[:, :count].requires_grad_() for x, count in zip(inputs, (group, 1, 1), strict=True)]
        out = ours(*part, sink=sink.detach()[:group] if has_sink else None, query_chunk_size=2048, backend="reference")
        expected[has_sink] = (out.detach(), *torch.autograd.grad(out, part, upstream[:, :group]))

    def check(name: str, results: Tensor | tuple[Tensor, ...]) -> None:
        out, *gradients = expected[name == OURS]
        pairs = [(results, out)] if isinstance(results, Tensor) else zip(results, gradients, strict=False)
        for actual, wanted in pairs:
            assert_rows_close(name, actual[:, : wanted.shape[1]], wanted)

    flops = 4 * dim * heads * sequences * (length * (length + 1) // 2 if causal else length**2)
    yield Trial("forward", {name: partial(function, *inputs) for name, function in functions.items()}, check, flops)
    backward = {
        name: backward_of(function(*inputs), inputs + [sink] * (name == OURS), upstream)
        for name, function in functions.items()
    }
    yield Trial("backward", backward, check, 2.5 * flops)


CASES = {
    "24x128-full": (16_384, partial(trials, heads=24, key_heads=24, dim=128)),
    "24x128-softcap": (16_384, partial(trials, heads=24, key_heads=24, dim=128, softcap=30.0)),
    "3x128-two-packed": (114_688, partial(trials, heads=3, key_heads=3, dim=128, sequences=2)),
    "64over8x64-causal": (16_384, partial(trials, heads=64, key_heads=8, dim=64, causal=True)),
}
