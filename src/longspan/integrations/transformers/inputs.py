"""A base model's call, read once: options that longspan cannot honour, and the packed documents."""

from typing import Any

import torch
from torch import Tensor

from longspan.core.offsets import check_offsets, ordered_bounds

POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")


def checked_arguments(config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of the call's arguments, by name."""
    given = dict(zip(POSITIONAL[: len(args)], args, strict=True)) | kwargs
    if given.get("output_attentions", config.output_attentions):
        raise ValueError("output_attentions is not supported: longspan never forms the queries x keys weights")
    if given.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError("is_causal=False is not supported: a patched model's attention is causal")
    if isinstance(mask := given.get("attention_mask"), Tensor):
        _check_mask(mask, tokens_of(given), cache_of(given))
    return given


def _check_mask(mask: Tensor, tokens: Tensor, cache: Any) -> None:
    batch, length = tokens.shape[:2]
    if mask.dim() != 2:
        raise unsupported_mask(mask)
    if cache is not None:  # a static cache keeps its length on the GPU
        length = max(length, mask.shape[1]) if cache.is_compileable else length + cache.get_seq_length()
    if mask.shape[0] != batch or mask.shape[1] != length:
        raise ValueError(f"attention_mask must have shape {[batch, length]}, got {list(mask.shape)}")


def unsupported_mask(mask: object) -> ValueError:
    found = f"a {mask.dim()}D mask of shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    return ValueError(
        f"attention_mask must be a 2D padding mask [batch, tokens], got {found}; "
        "mark packed documents with position_ids or cu_seq_lens_q"
    )


def check_slots(held: int, expected: int) -> None:
    """transformers takes the cache away from a checkpointed layer, after the mask has counted it."""
    if held != expected:
        raise ValueError("a checkpointed layer cannot read a cache; call model.eval() or pass none")


def check_dropout(probability: float) -> None:
    if probability:
        raise ValueError(f"attention dropout is not supported: attention_dropout must be 0, got {probability}")


def tokens_of(given: dict[str, Any]) -> Tensor:
    """The ids or the embeddings, whichever came: `[batch, length, ...]`."""
    for name in ("input_ids", "inputs_embeds"):
        if given.get(name) is not None:
            return given[name]
    raise ValueError("give either input_ids or inputs_embeds, got neither")


def cache_of(given: dict[str, Any]) -> Any:
    return given.get("past_key_values") if given.get("cache") is None else given["cache"]


def document_offsets(given: dict[str, Any]) -> Tensor | None:
    """Where documents begin and end among the `batch * length` tokens. None if each row is one."""
    tokens, mask, cache = tokens_of(given), given.get("attention_mask"), cache_of(given)
    (batch, length), device = tokens.shape[:2], tokens.device
    if (offsets := given.get("cu_seq_lens_q")) is not None:
        check_offsets("cu_seq_lens_q", offsets, device)
        starts = ordered_bounds(offsets, batch * length, "cu_seq_lens_q", device)
    elif given.get("position_ids") is None or length == 1 or not isinstance(mask, Tensor | None):
        return None  # the last is a mask that `generate` has prepared
    else:
        starts = _restarts(given["position_ids"].to(device).expand(batch, length), mask, cache)

    if cache is not None and (cache.is_compileable or cache.get_seq_length() > 0):
        inside_rows = (starts % length).nonzero().shape[0]
        torch._check_value(inside_rows == 0, lambda: "packed documents cannot continue a cache or go into a static one")
        return None
    return torch.cat([torch.arange(batch + 1, device=device) * length, starts]).sort().values


def _restarts(positions: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
    """The flat places of the tokens that begin a document inside a row. Their count waits for the GPU."""
    if mask is None:  # as in transformers, a jump forward begins one too, unless a cache is given
        begins = positions.diff() != 1 if cache is None else positions.diff() < 1
    else:  # positions may jump over padding, and mean nothing on it
        places = torch.arange(positions.shape[1], device=positions.device)
        slots = places if cache is None else places + cache.get_seq_length()  # a static cache's mask may go on
        real = mask.to(positions.device, torch.bool)[:, slots.clamp(max=mask.shape[1] - 1)]
        previous = torch.where(real, places, -1).cummax(1).values[:, :-1]
        begins = real[:, 1:] & (previous >= 0) & (positions[:, 1:] <= positions.gather(1, previous.clamp(min=0)))
    return torch.nn.functional.pad(begins, (1, 0)).flatten().nonzero()[:, 0]
