"""Clamped SwiGLU by its formula, in its input's dtype. It shares no code with longspan."""

import torch


def formula(x, alpha=1.0, limit=None, up_bias=0.0, interleaved=False):
    width = x.shape[-1] // 2
    gate, up = x.unflatten(-1, (width, 2)).unbind(-1) if interleaved else x.unflatten(-1, (2, width)).unbind(-2)
    if limit is not None:
        gate, up = torch.where(gate > limit, limit, gate), torch.where(up.abs() > limit, up.detach().sign() * limit, up)
    return gate * (up + up_bias) * torch.sigmoid(alpha * gate)
