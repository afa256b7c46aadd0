"""RoPE on part of each head, written where it belongs. Torch needs four strided passes, so on a GPU it has a kernel."""

import torch
from torch import Tensor

from longspan.core import replay
from longspan.core.operator import Op
from longspan.device.obstacles import triton_obstacle


def rope_into(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> None:
    """It is for longspan's own layers, checks nothing and has no gradients.

    `out` and `x` are `[batch, length, heads, 2 * pairs]`, and the angles `[1 or batch, length, 1, pairs]`. A pair is
    two neighbours in `x`, and half the features apart in `out`. `backwards` is the inverse, in both respects.
    """
    _rope_into(out, x, cos, sin, backwards)


def pairs_of(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return x.unflatten(-1, (x.shape[-1] // 2, 2)).unbind(-1) if interleaved else x.chunk(2, -1)


def _rotate(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> None:
    if not replay.on_host(x) and triton_obstacle(x) is None:
        from longspan.ops.rope import triton_kernel

        triton_kernel.rotate(out, x, cos, sin, backwards)
        return
    (first, second), (out_first, out_second) = pairs_of(x, not backwards), pairs_of(out, backwards)
    sign = -1 if backwards else 1
    torch.mul(first, cos, out=out_first).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=out_second).addcmul_(first, sin, value=sign)


_rope_into = Op("rope_into", _rotate, lambda *_: None, writes=("out",))
