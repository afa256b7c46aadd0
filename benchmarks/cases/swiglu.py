"""SwiGLU7 in bf16 against the same expression in eager PyTorch and under torch.compile."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import longspan
from benchmarks.trial import OURS, Trial, assert_rows_close, backward_of, randn


def plain(x: Tensor) -> Tensor:
    wide = x.float()
    gate, up = wide[..., ::2].clamp(max=7.0), wide[..., 1::2].clamp(-7.0, 7.0)
    return (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(x.dtype)


def trials(tokens: int, width: int, backward: bool = False, wall: bool = False) -> Iterator[Trial]:
    torch.compiler.reset()  # a kernel for this very shape, with no limit on recompilations
    functions = {OURS: longspan.swiglu7, "eager": plain, "torch.compile": torch.compile(plain, dynamic=False)}
    x = randn(tokens, 2 * width) * 3
    x[x.abs() == 7] = 0  # torch versions disagree on clamp's gradient there
    forward = {name: partial(function, x) for name, function in functions.items()}
    expected = plain(x)
    check = partial(assert_rows_close, expected=expected, tolerance=2**-8)
    yield Trial("forward", forward, check, 3 * expected.nbytes, "copy")
    if wall:
        yield Trial("forward, wall clock", forward, check, 3 * expected.nbytes, "copy", "wall")
    if backward:
        x.requires_grad_()
        runs = {name: backward_of(function(x), [x], expected) for name, function in functions.items()}
        (gradient,) = runs["eager"]()
        yield Trial(
            "backward", runs, lambda name, got: check(name, got[0], expected=gradient), 5 * expected.nbytes, "copy"
        )


CASES = {
    "256x1280": (256, partial(trials, width=1280, wall=True)),
    "4096x1280": (4096, partial(trials, width=1280)),
    "4096x10920": (4096, partial(trials, width=10_920)),
    "4096x12288": (4096, partial(trials, width=12_288)),
    "32768x12288": (32_768, partial(trials, width=12_288, backward=True)),
    "40960x12288": (40_960, partial(trials, width=12_288)),
}
