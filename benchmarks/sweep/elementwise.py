"""The steps of SwiGLU and of quantising to fp8. The reference checks a sample of rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

import longspan
from benchmarks.sweep.shapes import Batch
from benchmarks.sweep.steps import Step, bound_ms, sample_rows
from benchmarks.trial import OURS, assert_rows_close, backward_of, lazy_backward_of, randn


def swiglu(batch: Batch, width: int, **options: Any) -> Iterator[Step]:
    (tokens,), function = batch.queries, partial(longspan.swiglu, **options)
    x, upstream, rows = randn(tokens, 2 * width).mul_(3).requires_grad_(), randn(tokens, width), sample_rows(tokens)

    def check(name: str, result: Tensor | tuple[Tensor]) -> None:
        part = x[rows]
        expected = function(part, backend="reference")
        if not isinstance(result, Tensor):
            result, expected = result[0], backward_of(expected, [part], upstream[rows])()[0]
        assert_rows_close(name, result[rows], expected, 2**-8)

    ours = partial(function, x)
    yield Step("forward", {OURS: ours}, check, bound_ms(3 * upstream.nbytes))
    yield Step("backward", {OURS: lazy_backward_of(ours, [x], upstream)}, check, bound_ms(5 * upstream.nbytes))


def quantize_fp8(batch: Batch, heads: int, dim: int, rotate: bool) -> Iterator[Step]:
    (tokens,), function = batch.queries, partial(longspan.quantize_fp8, rotate=rotate)
    x, rows = randn(tokens, heads, dim), sample_rows(tokens)

    def check(name: str, results: tuple[Tensor, Tensor]) -> None:
        expected = function(x[rows], backend="reference")
        actual, wanted = (values.float() * scales[..., None] for values, scales in (results, expected))
        assert_rows_close(name, actual[rows].flatten(1), wanted.flatten(1))

    yield Step("forward", {OURS: partial(function, x)}, check, bound_ms(3 * x.numel() + 4 * tokens * heads))
