"""Checks of FlashAttention's tensors, under its own names. As in the operators, values are checked only on the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longspan.core import replay
from longspan.core.checks import FLOATS, INDICES, check_int, check_not_empty, check_tensor


def check_keys(q: Tensor, names: tuple[str, str], k: Tensor, v: Tensor, leading: Sequence[int | str]) -> None:
    """`leading` is the shape that `k` must have before its heads."""
    check_not_empty("q", q, -2, -1)
    check_tensor(names[0], k, (*leading, "heads", q.shape[-1]), (q.dtype,), q.device)
    check_tensor(names[1], v, (*k.shape[:-1], "dim"), (q.dtype,), q.device)
    check_not_empty(names[0], k, -2)
    check_not_empty(names[1], v, -1)
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's heads must be a multiple of {names[0]}'s {k.shape[-2]} heads, got {q.shape[-2]}")


def check_new_tokens(k: object, v: object, batch: int, k_cache: Tensor, v_cache: Tensor) -> None:
    check_tensor("k", k, (batch, "new tokens", *k_cache.shape[2:]), (k_cache.dtype,), k_cache.device)
    assert isinstance(k, Tensor)
    check_tensor("v", v, (*k.shape[:2], *v_cache.shape[2:]), (v_cache.dtype,), v_cache.device)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
            raise ValueError(f"{name} must have memory for every slot, got an expanded view: strides {cache.stride()}")


def check_rotary(cos: object, sin: object, q: Tensor, room: int) -> None:
    check_tensor("rotary_cos", cos, ("positions", "rotary_dim / 2"), FLOATS, q.device)
    assert isinstance(cos, Tensor)
    check_tensor("rotary_sin", sin, cos.shape, FLOATS, q.device)
    if 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(f"rotary_cos must rotate at most q's {q.shape[-1]} features, got 2 x {cos.shape[1]}")
    if cos.shape[0] < max(room, 1):
        raise ValueError(f"rotary_cos must cover the {room} positions that the cache has room for, got {cos.shape[0]}")


def _can_read(values: Tensor) -> bool:
    return replay.on_host(values) and not torch.compiler.is_compiling()


def check_within(name: str, values: Tensor, highest: int, reason: str) -> None:
    if _can_read(values):
        for (place,) in ((values < 0) | (values > highest)).nonzero()[:1].tolist():
            raise ValueError(f"{name} must lie in 0..{highest}, {reason}, got {int(values[place])} at [{place}]")


def checked_by_sequence(name: str, values: Tensor, q: Tensor, highest: int, reason: str) -> Tensor:
    """One integer for each of `q`'s sequences, as int64."""
    check_tensor(name, values, q.shape[:1], INDICES, q.device)
    values = values.long()
    check_within(name, values, highest, reason)
    return values


def checked_lengths(cache_seqlens: int | Tensor | None, q: Tensor, room: int, new: int, owner: str) -> Tensor:
    """The tokens that each cache holds before the call."""
    reason = f"since {owner} has room for {room} tokens a sequence and the call adds {new}"
    if isinstance(cache_seqlens, Tensor):
        return checked_by_sequence("cache_seqlens", cache_seqlens, q, room - new, reason)
    length = room if cache_seqlens is None else check_int("cache_seqlens", cache_seqlens, 0)
    if length > room - new:
        raise ValueError(f"cache_seqlens must lie in 0..{room - new}, {reason}, got {length}")
    return torch.full(q.shape[:1], length, dtype=torch.int64, device=q.device)


def check_leftpad(starts: Tensor, lengths: Tensor) -> None:
    if _can_read(starts):
        for (place,) in (starts > lengths).nonzero()[:1].tolist():
            raise ValueError(
                f"cache_leftpad must be at most cache_seqlens, which counts the padding too, "
                f"got {int(starts[place])} and {int(lengths[place])} at [{place}]"
            )


def check_entries(block_table: Tensor, cache: Tensor, ends: Tensor, reach: int) -> None:
    """Those that hold any of a sequence's last `reach` tokens."""
    if not _can_read(block_table):
        return
    count, size = cache.shape[:2]
    first_token, pages = torch.arange(block_table.shape[1], device=ends.device) * size, block_table.long()
    in_use = (first_token < ends[:, None]) & (first_token + size > ends[:, None] - reach)
    for place in (in_use & ((pages < 0) | (pages >= count))).nonzero()[:1].tolist():
        raise ValueError(
            f"block_table must name one of the cache's {count} pages wherever it is in use, "
            f"but block_table{place} = {int(pages[tuple(place)])}"
        )
