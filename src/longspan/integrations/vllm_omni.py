"""vLLM-Omni's MAGI-2: packed attention with sinks, and SwiGLU7, under the host's signatures."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor

from longspan.integrations.host_checks import check_query_chunk_size
from longspan.integrations.routing import takes
from longspan.ops.attention.api import attention
from longspan.ops.swiglu import api as swiglu

__all__ = ["install", "packed_attention_with_sink", "swiglu7", "varlen_attention_with_sink"]

_replaced: dict[str, Callable[..., Tensor]] = {}  # the host's own functions, by name


class _VarlenHandler(Protocol):
    @property
    def cu_seqlens_q(self) -> Tensor | None: ...
    @property
    def cu_seqlens_k(self) -> Tensor | None: ...


def install() -> None:
    """Make every MAGI-2 model of this process use these functions. Call it before the model is compiled.

    They hand back to the host's own any call on an accelerator that longspan has no kernel for.
    """
    slots = []
    for module, function in (
        ("attention", packed_attention_with_sink),
        ("layers", swiglu7),
        ("modeling_magi2", swiglu7),
    ):
        host = import_module(f"vllm_omni.diffusion.models.magi2.{module}")
        if not hasattr(host, function.__name__):
            raise RuntimeError(f"{host.__name__} has no {function.__name__} to replace; expected vllm-omni 0.32")
        slots.append((host, function.__name__, function))
    for host, name, function in slots:
        if getattr(host, name) is not function:
            _replaced[name] = getattr(host, name)
            setattr(host, name, function)


def swiglu7(
    x: Tensor,
    alpha: float = 1.702,
    limit: float | None = 7.0,
    out_dtype: torch.dtype | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """`longspan.swiglu7`. A call that names a backend is never handed to the host."""
    theirs = _replaced.get("swiglu7")
    if theirs is not None and backend is None and not takes("swiglu", x):
        return theirs(x, alpha, limit, out_dtype)
    return swiglu.swiglu7(x, alpha, limit, out_dtype, backend=backend)


def packed_attention_with_sink(
    q: Tensor, k: Tensor, v: Tensor, varlen: _VarlenHandler, *, softcap: float = -1.0, sink: Tensor | None = None
) -> Tensor:
    """Full attention within each packed sequence. A side of `varlen` without offsets is one sequence."""
    theirs = _replaced.get("packed_attention_with_sink")
    if theirs is not None and not takes("attention", q, q.shape[-1], v.shape[-1]):
        return theirs(q, k, v, varlen, softcap=softcap, sink=sink)
    return varlen_attention_with_sink(
        q,
        k,
        v,
        cu_seqlens_q=_whole(q) if varlen.cu_seqlens_q is None else varlen.cu_seqlens_q,
        cu_seqlens_k=_whole(k) if varlen.cu_seqlens_k is None else varlen.cu_seqlens_k,
        softcap=softcap,
        sink=sink,
    )


def varlen_attention_with_sink(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    softcap: float = -1.0,
    sink: Tensor | None = None,
    query_chunk_size: int = 512,
) -> Tensor:
    """The host's `torch_varlen_attention_with_sink`: `[tokens, heads, dim]` in and out, `sink [n, heads]`."""
    check_query_chunk_size(query_chunk_size)
    return attention(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        softcap=softcap,
        sink=None if isinstance(sink, Tensor) and sink.numel() == 0 else sink,  # to the host, an empty sink is none
        query_chunk_size=query_chunk_size,
        deterministic=os.environ.get("MAGI2_DETERMINISTIC") == "1",
    )


def _whole(x: Tensor) -> Tensor:
    return torch.tensor([0, x.shape[0]], device="cpu")
