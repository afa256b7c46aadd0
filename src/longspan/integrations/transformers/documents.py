"""Finding the packed documents of a call, by its offsets, its positions or a mask that numbers them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from longspan.core.offsets import check_offsets, ordered_bounds
from longspan.core.torch_private import assert_on_device
from longspan.integrations.transformers.inputs import cache_of, can_read, tokens_of

NO_CACHE = "packed documents cannot continue a cache or go into a static one"
_PACKED = "longspan_packed"  # on a cache: which of its first call's offsets lie inside a row


def document_offsets(given: dict[str, Any], split_at_jumps: bool) -> Tensor | None:
    """Where documents begin and end among the `batch * length` tokens. None if each row is one.

    With `split_at_jumps`, stock begins a document wherever a position is not the previous one plus 1.
    """
    tokens, mask, cache = tokens_of(given), given.get("attention_mask"), cache_of(given)
    (batch, length), device = tokens.shape[:2], tokens.device
    continued = cache is not None and (cache.is_compileable or cache.get_seq_length() > 0)
    if continued and (packed := getattr(cache, _PACKED, None)) is not None:
        check_none(packed, "the cache holds packed documents, and a later token would see all of them")
    if (offsets := given.get("cu_seq_lens_q")) is not None:
        check_offsets("cu_seq_lens_q", offsets, device)
        starts = ordered_bounds(offsets, batch * length, "cu_seq_lens_q", device)
    elif device.type == "meta" or not isinstance(mask, Tensor | None):
        return None  # the second is a mask that `generate` has prepared
    else:
        begins, positions = [], given.get("position_ids")
        real = None if mask is None else mask.to(device, torch.bool)
        if positions is not None and length > 1:
            positions = positions.to(device).expand(batch, length)
            begins.append(positions.diff() != 1 if split_at_jumps else _restarts(positions, real, cache))
        if mask is not None and real is not None and mask.dtype != torch.bool:
            numbers = mask.to(device)
            renumbered = _compared(numbers, real, torch.ne)
            if continued or (not begins and not can_read(mask)):
                check_none(renumbered, NO_CACHE if continued else "in a graph, a mask must hold only 0 and 1")
            else:
                check_none(_compared(numbers, real, torch.lt), "a mask must number packed documents in rising order")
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
    """Note a call's documents on the cache that it has filled, which keeps no offsets."""
    if documents is not None:
        setattr(cache, _PACKED, documents % length != 0)
    elif getattr(cache, _PACKED, None) is not None:  # it was emptied, or its offsets were whole rows
        setattr(cache, _PACKED, None)


def check_unnumbered(mask: object) -> None:
    """For a mask that goes with a static cache."""
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.dtype != torch.bool:
        check_none(_compared(mask, mask.bool(), torch.ne), NO_CACHE)


def check_none(faults: Tensor, message: str) -> None:
    if not can_read(faults):
        assert_on_device(~faults.any(), message)
    elif faults.any():
        raise ValueError(message)


def _compared(values: Tensor, real: Tensor, compare: Any) -> Tensor:
    """`[batch, length - 1]`: each real token against the real token before it. False where there is none."""
    places = torch.arange(values.shape[1], device=values.device)
    previous = torch.where(real, places, -1).cummax(1).values[:, :-1]
    return real[:, 1:] & (previous >= 0) & compare(values[:, 1:], values.gather(1, previous.clamp(min=0)))


def _restarts(positions: Tensor, real: Tensor | None, cache: Any) -> Tensor:
    """Stock would ignore these positions, so they mark documents only in a row that looks packed.

    In such a row positions rise, and where they do not, they go back to the row's lowest.
    """
    if real is None:
        real = torch.ones_like(positions, dtype=torch.bool)
    else:  # a static cache's mask may go on
        slots = torch.arange(positions.shape[1], device=positions.device)
        real = real[:, (slots if cache is None else slots + cache.get_seq_length()).clamp(max=real.shape[1] - 1)]
    falls, rises = _compared(positions, real, torch.le), _compared(positions, real, torch.gt)
    lowest = positions.where(real, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    elsewhere = falls & (positions[:, 1:] != lowest)
    return falls & rises.any(1, keepdim=True) & ~elsewhere.any(1, keepdim=True)
