"""RoPE, and a matrix for each head, on tensors of `[batch, length, heads, dim]`.

A long input's heads are its largest tensors. So each result is written where it belongs, forward and backward.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Angles = tuple[Tensor, Tensor]  # RoPE's cosines and sines, one for each pair: `[1 or batch, length, 1, pairs]`


def angles_of(position_embeddings: tuple[Tensor, Tensor]) -> Angles:
    """transformers holds each angle twice."""
    cos, sin = position_embeddings
    return cos[:, :, None, : cos.shape[2] // 2], sin[:, :, None, : sin.shape[2] // 2]


def rotate(x: Tensor, angles: Angles, interleaved: bool = True) -> Tensor:
    """RoPE, rounded as in transformers. Pairs are neighbours or half the features apart; the result's are apart."""
    (first, second), (cos, sin) = _pairs(x, interleaved), angles
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def map_heads(x: Tensor, matrices: Tensor | None, angles: Angles | None = None, *, invariant: bool) -> Tensor:
    """Each head's leading features times its matrix, followed by its other features after interleaved RoPE.

    `matrices` is `[1 or batch, heads, leading features, dim]`, or None to leave those features as they are.
    Without `angles`, all features are leading.

    Some calls cannot write in place, and the two ways round RoPE differently. So an `invariant` call never does.
    """
    learns_angles = angles is not None and angles[0].requires_grad and torch.is_grad_enabled()
    by_row = matrices is not None and matrices.shape[0] > 1
    if invariant or torch.compiler.is_compiling() or learns_angles or by_row:
        front, back = _ends(x, angles)
        front = front if matrices is None else torch.einsum("bthd,bhdr->bthr", front, matrices)
        return front if angles is None else torch.cat([front, rotate(back, angles).to(x.dtype)], -1)
    own = None if matrices is None else matrices[0]
    return _MapHeads.apply(x, own, *angles or ()) if torch.is_grad_enabled() else _mapped(x, own, angles, False)


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return x.unflatten(-1, (x.shape[-1] // 2, 2)).unbind(-1) if interleaved else x.chunk(2, -1)


def _ends(x: Tensor, angles: Angles | None) -> tuple[Tensor, ...]:
    """The leading features, and RoPE's."""
    width = 0 if angles is None else 2 * angles[0].shape[-1]
    return x.split_with_sizes([x.shape[-1] - width, width], -1)


def _by_head(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)


def _mapped(x: Tensor, matrices: Tensor | None, angles: Angles | None, backwards: bool) -> Tensor:
    """`backwards` rotates the other way, and interleaves the pairs again."""
    front, back = _ends(x, angles)
    out = x.new_empty(*x.shape[:3], x.shape[3] if matrices is None else matrices.shape[2] + back.shape[3])
    out_front, out_back = _ends(out, angles)
    if matrices is None:
        out_front.copy_(front)
    else:
        torch.bmm(_by_head(front), matrices, out=_by_head(out_front))
    if angles is not None:
        (first, second), (out_first, out_second) = _pairs(back, not backwards), _pairs(out_back, backwards)
        (cos, sin), sign = angles, -1 if backwards else 1
        torch.mul(first, cos, out=out_first).addcmul_(second, sin, value=-sign)
        torch.mul(second, cos, out=out_second).addcmul_(first, sin, value=sign)
    return out


class _MapHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor | None, *angles: Any) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, matrices, *angles)
        return _mapped(x, matrices, angles or None, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, matrices, *angles = saved = ctx.saved_tensors
        pair, grad_x, grad_matrices = saved[2:] or None, None, None
        if ctx.needs_input_grad[0]:
            grad_x = _mapped(grad, None if matrices is None else matrices.mT, pair, True)
        if x is not None:
            grad_matrices = _by_head(_ends(x, pair)[0]).mT @ _by_head(_ends(grad, pair)[0])
        return grad_x, grad_matrices, *[None] * len(angles)
