"""Offsets and spans of packed sequences: rejected when wrong on the CPU, clamped on a GPU."""

import torch
from torch import Tensor

from longspan.core.checks import INDICES, check_tensor
from longspan.core.operator import Op

INT32_MAX = 2**31 - 1


def check_offsets(name: str, offsets: Tensor, device: torch.device | None) -> None:
    check_tensor(name, offsets, ("sequences + 1",), INDICES, device, or_cpu=True)
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], got [0]")


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Move a small tensor without waiting for the stream, as `dtype` if it moves. The caller may reuse it at once."""
    if tensor.device == device:
        return tensor
    staged = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu", pin_memory=device.type != "meta")
    return staged.copy_(tensor).to(device, non_blocking=True)


def in_order(bounds: Tensor, total: int, name: str, device: torch.device) -> Tensor:
    """Contiguous int32 bounds on `device`, within 0..total and never decreasing along the last axis."""
    highest = min(total, INT32_MAX)
    if bounds.is_cpu and _rise_within(bounds, highest):
        if bounds.device != device:
            return upload(bounds, device, torch.int32)
        return empty_bounds(bounds, device).copy_(bounds)
    ordered = bounds.clamp(0, highest).cummax(-1).values
    if bounds.is_cpu:
        place = (ordered != bounds).nonzero()[0].tolist()
        value = int(bounds[tuple(place)])
        fault = "is negative" if value < 0 else "is past the end" if value > total else "is decreasing"
        raise ValueError(f"{name} must rise within 0..{total}, but {name}{place} = {value} {fault}")
    return ordered.to(torch.int32).contiguous()


def _rise_within(bounds: Tensor, highest: int) -> bool:
    values = bounds.tolist()
    if bounds.dim() == 2:
        return all(0 <= start <= end <= highest for start, end in values)
    return values[0] >= 0 and values[-1] <= highest and values == sorted(values)


def empty_bounds(bounds: Tensor, device: torch.device) -> Tensor:
    return bounds.new_empty(*bounds.shape, dtype=torch.int32, device=device)


ordered_bounds = Op("ordered_bounds", in_order, lambda bounds, total, name, device: empty_bounds(bounds, device))
