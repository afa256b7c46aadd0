"""DeepSeek-V4's RoPE, which turns neighbouring pairs of a head's last features.

It also turns the queries and the output, which are a long input's largest tensors. So the result is written once,
forward and backward, and only the turned features are widened.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb


def rotated(parts: Sequence[Tensor], cos: Tensor, sin: Tensor, invariant: bool) -> Tensor:
    """`parts`, `[..., heads, dim]` each, joined along their first axis and turned by the angles `[..., 2 * pairs]`.

    A complex product may fuse its multiply-adds for some shapes and not for others, so an `invariant` call has none.
    """
    if invariant or torch.compiler.is_compiling():
        return apply_rotary_pos_emb(torch.cat(list(parts)), cos, sin, unsqueeze_dim=-2)
    return _Rotated.apply(torch.complex(cos[..., None, ::2].float(), sin[..., None, ::2].float()), *parts)


def _turned(parts: Sequence[Tensor], turns: Tensor) -> Tensor:
    out = parts[0].clone(memory_format=torch.contiguous_format) if len(parts) == 1 else torch.cat(list(parts))
    tail = out[..., out.shape[-1] - 2 * turns.shape[-1] :]
    wide = tail.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    torch.view_as_complex(wide.unflatten(-1, (turns.shape[-1], 2))).mul_(turns)
    tail.copy_(wide)
    return out


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turns: Tensor, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(turns)
        ctx.sizes = [len(part) for part in parts]
        return _turned(parts, turns)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_turned([grad], ctx.saved_tensors[0].conj()).split_with_sizes(ctx.sizes)
