"""Offsets and spans of packed sequences: rejected when wrong on the CPU, clamped on a GPU."""

import torch
from torch import Tensor

from longspan.core.checks import INDICES, check_tensor
from longspan.core.operator import Op


def check_offsets(name: str, offsets: Tensor, device: torch.device | None) -> None:
    check_tensor(name, offsets, ("sequences + 1",), INDICES, device, or_cpu=True)
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], got [0]")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a small tensor without waiting for the stream. The caller may reuse it at once."""
    if tensor.device == device:
        return tensor
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=device.type != "meta").copy_(tensor)
    return staged.to(device, non_blocking=True)


def _ordered_bounds(bounds: Tensor, total: int, name: str, device: torch.device) -> Tensor:
    """Contiguous int32 bounds on `device`, within 0..total and never decreasing along the last axis."""
    ordered = bounds.clamp(0, min(total, 2**31 - 1)).cummax(-1).values
    if bounds.device.type == "cpu" and not torch.equal(ordered, bounds):
        place = (ordered != bounds).nonzero()[0].tolist()
        value = int(bounds[tuple(place)])
        fault = "is negative" if value < 0 else "is past the end" if value > total else "is decreasing"
        raise ValueError(f"{name} must rise within 0..{total}, but {name}{place} = {value} {fault}")
    return upload(ordered.to(torch.int32).contiguous(), device)


def _fake(bounds: Tensor, total: int, name: str, device: torch.device) -> Tensor:
    return bounds.new_empty(bounds.shape, dtype=torch.int32, device=device)


ordered_bounds = Op("ordered_bounds", _ordered_bounds, _fake)
