"""torch's fused attention kernels as peers, on longspan's layout of [tokens, heads, dim]."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn

CUDNN, FLASH, EFFICIENT = "cuDNN", "SDPA (flash)", "SDPA (efficient)"
BACKENDS = {
    CUDNN: (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
    FLASH: (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
    EFFICIENT: (SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention),
}
# torch 2.11's `varlen_attn` takes fewer key heads without being asked.
VARLEN_GQA = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def _heads_first(x: Tensor, sequences: int) -> Tensor:
    return x.unflatten(0, (sequences, -1)).transpose(1, 2)


def batched(function: Callable[..., Tensor], sequences: int) -> Callable[..., Tensor]:
    """Give a [batch, heads, tokens, dim] function our layout, through views."""
    return lambda *operands: function(*(_heads_first(x, sequences) for x in operands)).transpose(1, 2).flatten(0, 1)


def on_backend(name: str, *operands: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(BACKENDS[name][0]):
        return torch.nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True, **options)


def backends_for(inputs: list[Tensor], sequences: int, causal: bool) -> dict[str, Callable[..., Tensor]]:
    """Each backend that takes these sequences of one length. The last query stands at the last key."""
    q, k, v = (_heads_first(x, sequences) for x in inputs)
    queries, keys = q.shape[2], k.shape[2]
    square, bias = causal and queries == keys, None
    if causal and 1 < queries < keys:  # `is_causal` would put the first query at the first key
        bias = q.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
    peers = {}
    for name, (_, takes) in BACKENDS.items():
        mask = None if name == FLASH else bias
        if takes(cuda.SDPAParams(q, k, v, mask, 0.0, square, True)):
            if name == FLASH and bias is not None:
                mask = causal_lower_right(queries, keys)
            peers[name] = batched(partial(on_backend, name, attn_mask=mask, is_causal=square), sequences)
    return peers
