"""Operators that have no gradients, though their inputs may require them, as a model's parameters do."""

from typing import Any

import torch
from torch import Tensor

from longspan.core.operator import Op, Operator


def _refuse(upstream: Tensor, shape: list[int], dtype: torch.dtype, operator: str) -> Tensor:
    raise RuntimeError(f"longspan.{operator} is for inference, and has no gradients")


_refusal = Op("refuse_gradient", _refuse, lambda upstream, shape, dtype, _: upstream.new_empty(shape, dtype=dtype))


def refuse_backward(operator: Operator, name: str) -> None:
    """A backward raises when it runs. With no formula at all, `torch.compile` would raise as it traced the forward."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.wanted = [(x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]

    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else _refusal(upstream, *each, name) for each in ctx.wanted)

    operator.op.set_autograd(save, backward)
