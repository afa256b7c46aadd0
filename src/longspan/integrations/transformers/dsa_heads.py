"""RoPE, and a matrix for each head, on tensors of `[batch, length, heads, dim]`.

A long input's heads are its largest tensors. So each result is written where it belongs, forward and backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longspan.ops.rope.api import pairs_of, rope_into

Angles = tuple[Tensor, Tensor]  # RoPE's cosines and sines, one for each pair: `[1 or batch, length, 1, pairs]`


def angles_of(position_embeddings: tuple[Tensor, Tensor]) -> Angles:
    """transformers holds each angle twice."""
    cos, sin = position_embeddings
    return cos[:, :, None, : cos.shape[2] // 2], sin[:, :, None, : sin.shape[2] // 2]


def rotate(x: Tensor, angles: Angles, interleaved: bool = True) -> Tensor:
    """RoPE, rounded as in transformers. Pairs are neighbours or half the features apart; the result's are apart."""
    (first, second), (cos, sin) = pairs_of(x, interleaved), angles
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def map_heads(
    x: Tensor, matrices: Tensor | None, angles: Angles | None = None, *, invariant: bool, ahead: Tensor | None = None
) -> Tensor:
    """Each head's leading features times its matrix, followed by its other features after interleaved RoPE.

    `matrices` is `[1 or batch, heads, leading features, dim]`, or None to leave those features as they are.
    Without `angles`, all features are leading. In a batch of one row, the result's tokens follow those of `ahead`.

    Some calls cannot write in place, and the two ways round RoPE differently. So an `invariant` call never does.
    """
    cos, sin = angles or (None, None)
    learns_angles = cos is not None and cos.requires_grad and torch.is_grad_enabled()
    by_row = matrices is not None and matrices.shape[0] > 1
    if invariant or learns_angles or by_row:
        front, back = _ends(x, cos)
        front = front if matrices is None else torch.einsum("bthd,bhdr->bthr", front, matrices)
        out = front if angles is None else torch.cat([front, rotate(back, angles).to(x.dtype)], -1)
        return out if ahead is None else torch.cat([ahead, out], 1)
    eager = _MapHeads.apply if torch.is_grad_enabled() else _mapped
    run = _in_graphs if torch.compiler.is_compiling() else eager
    return run(x, None if matrices is None else matrices[0], cos, sin, ahead, False)


def _ends(x: Tensor, cos: Tensor | None) -> tuple[Tensor, ...]:
    """The leading features, and RoPE's."""
    width = 0 if cos is None else 2 * cos.shape[-1]
    return x.split_with_sizes([x.shape[-1] - width, width], -1)


def _by_head(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)


def _blank(
    x: Tensor, matrices: Tensor | None, cos: Tensor | None, sin: Tensor | None, ahead: Tensor | None, backwards: bool
) -> Tensor:
    batch, length, heads, dim = x.shape
    length += 0 if ahead is None else ahead.shape[1]
    return x.new_empty(batch, length, heads, dim + (0 if matrices is None else matrices.shape[2] - matrices.shape[1]))


def _mapped(
    x: Tensor, matrices: Tensor | None, cos: Tensor | None, sin: Tensor | None, ahead: Tensor | None, backwards: bool
) -> Tensor:
    """`backwards` rotates the other way, and interleaves the pairs again."""
    whole = out = _blank(x, matrices, cos, sin, ahead, backwards)
    if ahead is not None:
        start, out = whole.split_with_sizes([ahead.shape[1], x.shape[1]], 1)
        start.copy_(ahead)
    (front, back), (out_front, out_back) = _ends(x, cos), _ends(out, cos)
    if matrices is None:
        out.copy_(x)  # all of it, which is faster than a strided part
    else:
        torch.bmm(_by_head(front), matrices, out=_by_head(out_front))
    if cos is not None and sin is not None:
        rope_into(out_back, back, cos, sin, backwards)
    return whole


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, matrices, cos, sin, ahead, _ = inputs
    ctx.sizes = None if ahead is None else [ahead.shape[1], x.shape[1]]
    ctx.save_for_backward(x if matrices is not None and matrices.requires_grad else None, matrices, cos, sin)


def _gradients(ctx: Any, grad: Tensor, mapped: Callable[..., Tensor]) -> tuple[Tensor | None, ...]:
    x, matrices, cos, sin = ctx.saved_tensors
    grad_x, grad_matrices = None, None
    grad_ahead, grad = (None, grad) if ctx.sizes is None else grad.split_with_sizes(ctx.sizes, 1)
    if ctx.needs_input_grad[0]:
        grad_x = mapped(grad, None if matrices is None else matrices.mT, cos, sin, None, True)
    if x is not None:
        grad_matrices = _by_head(_ends(x, cos)[0]).mT @ _by_head(_ends(grad, cos)[0])
    return grad_x, grad_matrices, None, None, grad_ahead, None


class _MapHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs, out := _mapped(*inputs))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grad, _mapped)


# A compiler would turn the writes into copies, so it gets an op that it cannot look into.
_in_graphs = torch.library.custom_op("longspan::map_heads", _mapped, mutates_args=())
_in_graphs.register_fake(_blank)
_in_graphs.register_autograd(lambda ctx, grad: _gradients(ctx, grad, _in_graphs), setup_context=_save)
