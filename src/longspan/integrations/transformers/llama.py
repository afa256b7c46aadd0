"""Llama-style models and Gemma 2, through transformers' attention and mask interfaces."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from longspan.integrations.transformers import inputs
from longspan.integrations.transformers.surgery import run_first
from longspan.ops.attention.api import attention

NAME = "longspan"


class Packing(NamedTuple):
    """How `batch * length` slots are reordered so that the real tokens come first."""

    order: Tensor  # the slot at each place
    places: Tensor  # the place of each slot
    counts: Tensor  # [slots + 1]: the real tokens before each slot

    @staticmethod
    def of(real: Tensor) -> "Packing":
        real = real.flatten()
        counts, slots = pad(real.cumsum(0), (1, 0)), torch.arange(real.shape[0], device=real.device)
        places = torch.where(real, counts[:-1], counts[-1] + slots - counts[:-1])
        return Packing(torch.empty_like(slots).scatter(0, places, slots), places, counts)


class Layout(NamedTuple):
    """Stands where transformers would put a queries x keys mask."""

    window: tuple[int, int] | None
    slots: int  # in each row of the keys
    rows: Tensor  # [batch + 1] offsets of the batch's rows among the queries
    key_spans: Tensor | None = None  # the part of each row's cache in use, where that has no gaps
    queries: Packing | None = None  # otherwise, with padding
    keys: Packing | None = None

    @property
    def ndim(self) -> int:
        """transformers asks when `generate` hands the layout back to the model as its mask."""
        return 4


def make_layout(
    batch_size: int, q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int, device: torch.device,
    attention_mask: Tensor | Layout | None = None, local_size: int | None = None, use_vmap: bool = False, **_: Any,
) -> Layout:  # fmt: skip
    if isinstance(attention_mask, Layout):
        return attention_mask
    if use_vmap:
        raise ValueError("custom mask functions and bidirectional attention are not supported")
    window = None if local_size is None else (local_size - 1, 0)
    layout = Layout(window, kv_length, torch.arange(batch_size + 1, device=device) * q_length)
    if attention_mask is None and kv_length == q_length:
        return layout

    end = q_offset + q_length - kv_offset  # a static cache has free slots after it
    slots = torch.arange(kv_length, device=device).expand(batch_size, -1)
    real = written = slots < end
    if attention_mask is not None:
        known = attention_mask[:, kv_offset : kv_offset + kv_length]
        real = written & pad(known, (0, kv_length - known.shape[1]))
    stops = written.sum(1, keepdim=True)
    starts = stops - real.sum(1, keepdim=True)
    # Only left padding lets a cache be read in place. Finding that out waits for the GPU, so a graph cannot.
    if attention_mask is None or (
        kv_length > q_length and not torch.compiler.is_compiling() and torch.equal(real, written & (slots >= starts))
    ):
        return layout._replace(key_spans=torch.cat([starts, stops], 1))
    queries = real.gather(1, slots[:, :q_length] + (end - q_length))
    return layout._replace(queries=Packing.of(queries), keys=Packing.of(real))


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object,
    scaling: float | None = None, dropout: float = 0.0, softcap: float | None = None, s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`, as transformers has them."""
    if "documents" not in kwargs:
        raise ValueError("this model's config asks for longspan's attention; call longspan.patch on the model too")
    if not isinstance(layout := attention_mask, Layout):
        raise inputs.unsupported_mask(attention_mask)
    if not module.is_causal:
        raise ValueError("bidirectional attention is not supported: a patched model's attention is causal")
    inputs.check_dropout(dropout)
    inputs.check_slots(key.shape[2], layout.slots)

    q, k, v = (_autocast(x).transpose(1, 2) for x in (query, key, value))
    (batch, length), q = q.shape[:2], q.flatten(0, 1)
    offsets = layout.rows if kwargs["documents"] is None else kwargs["documents"]
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sink": s_aux, "window": layout.window}
    if layout.key_spans is not None:
        out = attention(q, k, v, cu_seqlens_q=offsets, key_spans=layout.key_spans, causal=True, **options)
    elif layout.queries is None or layout.keys is None:
        out = attention(q, k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_q=offsets, causal=True, **options)
    else:
        slots = k.shape[1]
        k, v = (x.flatten(0, 1).index_select(0, layout.keys.order) for x in (k, v))
        key_offsets = layout.keys.counts[::slots] if kwargs["documents"] is None else layout.keys.counts[offsets]
        out = attention(
            q.index_select(0, layout.queries.order), k, v,
            cu_seqlens_q=layout.queries.counts[offsets], cu_seqlens_k=key_offsets, causal=True, **options,
        ).index_select(0, layout.queries.places)  # fmt: skip
    return out.unflatten(0, (batch, length)), None


def _autocast(x: Tensor) -> Tensor:
    """As a matmul would take it: under autocast, RoPE leaves queries and keys in float32."""
    lowered = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if lowered else x


def _read_call(base: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    given = inputs.checked_arguments(base.config, args, kwargs)
    return args, kwargs | {"documents": inputs.document_offsets(given)}


def install(model: Any) -> None:
    if model.config._attn_implementation != NAME:
        shared, own = model.config, copy.deepcopy(model.config)  # other models may hold the same object
        for module in model.modules():
            if vars(module).get("config") is shared:
                module.config = own
        model.set_attn_implementation(NAME)
    run_first(model.base_model, _read_call)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_layout)
