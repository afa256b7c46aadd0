"""Finding the documents that are packed into a call's rows.

A call can mark them with `cu_seq_lens_q`, with `position_ids` that start again, or with a mask such as 1 1 2 2 2 0.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from longspan.core.offsets import check_offsets, ordered_bounds
from longspan.core.torch_private import assert_on_device
from longspan.integrations.transformers.inputs import cache_of, can_read, tokens_of

NO_CACHE = "packed documents cannot continue a cache or go into a static one"
_PACKED = "longspan_packed"  # an attribute that we put on a cache: whether each document began in the middle of a row


def document_offsets(given: dict[str, Any], split_at_jumps: bool) -> Tensor | None:
    """Where documents begin and end among the `batch * length` tokens. None if each row is one.

    With `split_at_jumps`, a document begins wherever a position is not the previous one plus 1, as it does in stock
    models on such a call.
    """
    tokens, mask, cache = tokens_of(given), given.get("attention_mask"), cache_of(given)
    (batch, length), device = tokens.shape[:2], tokens.device
    # Continuous batching first measures a model with a stand-in for a cache, which has no length.
    continued = hasattr(cache, "get_seq_length") and (cache.is_compileable or cache.get_seq_length() > 0)
    if continued and (packed := getattr(cache, _PACKED, None)) is not None:
        check_none(packed, "the cache holds packed documents, and a later token would see all of them")
    if (offsets := given.get("cu_seq_lens_q")) is not None:
        check_offsets("cu_seq_lens_q", offsets, device)
        starts = ordered_bounds(offsets, batch * length, "cu_seq_lens_q", device)
    elif device.type == "meta" or not isinstance(mask, Tensor | None):
        return None  # no values to read: meta tensors, or a mask that `generate` has already turned into a layout
    else:
        begins, positions = [], given.get("position_ids")
        real = None if mask is None else mask.to(device, torch.bool)
        if positions is not None and length > 1:
            positions = _on_one_axis(positions.to(device)).expand(batch, length)
            begins.append(positions.diff() != 1 if split_at_jumps else _restarts(positions, real, cache))
        if mask is not None and real is not None and mask.dtype != torch.bool:
            numbers = mask.to(device)
            renumbered = _against_previous(numbers, real, torch.ne)
            if continued or (not begins and not can_read(mask)):
                check_none(renumbered, NO_CACHE if continued else "in a graph, a mask must hold only 0 and 1")
            else:
                check_none(
                    _against_previous(numbers, real, torch.lt), "a mask must number packed documents in rising order"
                )
                begins.append(renumbered)
        if not begins:
            return None
        starts = pad(torch.stack(begins).any(0), (1, 0)).flatten().nonzero()[:, 0]  # waits for the GPU
        if can_read(starts) and starts.shape[0] == 0:
            return None

    if continued:
        check_none(starts % length != 0, NO_CACHE)
        return None
    return torch.cat([torch.arange(batch + 1, device=device) * length, starts]).sort().values


def mark_cache(cache: Any, documents: Tensor | None, length: int) -> None:
    """Record on a cache whether it now holds packed documents, so that continuing it can be refused."""
    if documents is not None:
        setattr(cache, _PACKED, documents % length != 0)
    elif getattr(cache, _PACKED, None) is not None:  # an old mark: the cache was emptied, or held only whole rows
        setattr(cache, _PACKED, None)


def check_unnumbered(mask: object) -> None:
    """Refuse a mask that numbers documents."""
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.dtype != torch.bool:
        check_none(_against_previous(mask, mask.bool(), torch.ne), NO_CACHE)


def check_none(faults: Tensor, message: str) -> None:
    """Raise if any of `faults` is true. In a compiled or captured graph, the device does the check."""
    if not can_read(faults):
        assert_on_device(~faults.any(), message)
    elif faults.any():
        raise ValueError(message)


def _on_one_axis(positions: Tensor) -> Tensor:
    """A multimodal model's positions may be `[time, height, width]`, or those after the text's own.

    An image's tokens share a time, and only the first has it on all three axes. The others are made to rise after it.
    """
    if positions.dim() < 3:
        return positions
    if positions.shape[0] == 4:
        return positions[0]
    time, length = positions[0], positions.shape[2]
    return time * (length + 1) + (positions != time).any(0) * torch.arange(1, length + 1, device=time.device)


def _against_previous(values: Tensor, real: Tensor, compare: Any) -> Tensor:
    """`compare(a real token's value, the previous real token's)`, as `[batch, length - 1]`. False without both."""
    places = torch.arange(values.shape[1], device=values.device)
    previous = torch.where(real, places, -1).cummax(1).values[:, :-1]
    return real[:, 1:] & (previous >= 0) & compare(values[:, 1:], values.gather(1, previous.clamp(min=0)))


def _restarts(positions: Tensor, real: Tensor | None, cache: Any) -> Tensor:
    """Where documents begin, as `[batch, length - 1]`, on a call in which stock models would look for none.

    Unusual positions must then give stock's result, so only a row that looks packed is split. In such a row
    positions rise, and where they do not, they go back to the row's lowest.
    """
    if real is None:
        real = torch.ones_like(positions, dtype=torch.bool)
    else:  # keep the new tokens' part of the mask, which also covers the cache
        slots = torch.arange(positions.shape[1], device=positions.device)
        real = real[:, (slots if cache is None else slots + cache.get_seq_length()).clamp(max=real.shape[1] - 1)]
    falls, rises = _against_previous(positions, real, torch.le), _against_previous(positions, real, torch.gt)
    lowest = positions.where(real, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    elsewhere = falls & (positions[:, 1:] != lowest)
    return falls & rises.any(1, keepdim=True) & ~elsewhere.any(1, keepdim=True)
