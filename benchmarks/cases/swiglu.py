"""SwiGLU7 in bf16 against the same expression in eager PyTorch and under torch.compile."""

from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

import longspan
from benchmarks.trial import EAGER, OURS, Trial, assert_rows_close, lazy_backward_of, randn


def plain(x: Tensor) -> Tensor:
    wide = x.float()
    gate, up = wide[..., ::2].clamp(max=7.0), wide[..., 1::2].clamp(-7.0, 7.0)
    return (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(x.dtype)


def trials(tokens: int, width: int, backward: bool = False, wall: bool = False) -> Iterator[Trial]:
    torch.compiler.reset()  # a kernel for this very shape, with no limit on recompilations
    functions = {OURS: longspan.swiglu7, EAGER: plain, "torch.compile": torch.compile(plain, dynamic=False)}
    x = randn(tokens, 2 * width) * 3
    x.masked_fill_(x.abs() == 7, 0)  # torch versions disagree on clamp's gradient there
    forward = {name: partial(function, x) for name, function in functions.items()}
    expected, out_bytes = cache(partial(plain, x)), x.nbytes // 2

    def check(name: str, out: Tensor) -> None:
        assert_rows_close(name, out, expected(), 2**-8)

    yield Trial("forward", forward, check, 3 * out_bytes, "copy")
    if wall:
        yield Trial("forward, wall clock", forward, check, 3 * out_bytes, "copy", "wall")
    if backward:
        x.requires_grad_()
        upstream = randn(tokens, width)
        runs = {name: lazy_backward_of(run, [x], upstream) for name, run in forward.items()}
        gradients = cache(runs[EAGER])

        def check_gradient(name: str, results: tuple[Tensor]) -> None:
            assert_rows_close(name, results[0], gradients()[0], 2**-8)

        yield Trial("backward", runs, check_gradient, 5 * out_bytes, "copy")


CASES = {
    "256x1280": (256, partial(trials, width=1280, wall=True)),
    "4096x1280": (4096, partial(trials, width=1280)),
    "4096x10920": (4096, partial(trials, width=10_920)),
    "4096x12288": (4096, partial(trials, width=12_288)),
    "32768x12288": (32_768, partial(trials, width=12_288, backward=True)),
    "40960x12288": (40_960, partial(trials, width=12_288)),
}
