"""Offsets and spans of packed sequences: rejected when wrong on the CPU, clamped on a GPU."""

import torch
from torch import Tensor

from longspan.core.checks import INDICES, check_tensor
from longspan.core.operator import Op
from longspan.core.tape import one_step

INT32_MAX = 2**31 - 1


def check_offsets(name: str, offsets: Tensor, device: torch.device | None) -> None:
    check_tensor(name, offsets, ("sequences + 1",), INDICES, device, or_cpu=True)
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], got [0]")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a small tensor without waiting for the stream. The caller may reuse it at once."""
    return tensor if tensor.device == device else _copy_to(tensor, device, tensor.dtype)


@one_step
def _copy_to(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    own = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return (own if device.type in ("cpu", "meta") else own.pin_memory()).to(device, non_blocking=True)


@one_step
def in_order(bounds: Tensor, total: int, name: str, device: torch.device) -> Tensor:
    """Contiguous int32 bounds on `device`, within 0..total and never decreasing along the last axis."""
    highest = min(total, INT32_MAX)
    if bounds.is_cpu and _rise_within(bounds, highest):
        return _copy_to(bounds, device, torch.int32)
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
