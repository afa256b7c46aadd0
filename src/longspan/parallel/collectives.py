"""Differentiable exchanges of rows. Each is one collective, whatever the number and dtypes of its tensors.

Nothing here depends on a rank's own row count, so all ranks build the same autograd graph and make the
same collectives in the same order. The list forms of all-gather and reduce-scatter are used because the
single-tensor ones change their names within the supported versions of torch.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from longspan.parallel.layout import Layout

ALIGNMENT = 32  # bytes, so that kernels can read a tensor where it was received


class Peers(NamedTuple):
    group: "dist.ProcessGroup"
    rank: int  # within the group
    layout: Layout

    @property
    def rows(self) -> int:
        return self.layout.sizes[self.rank]


class _Record:
    """A row of each of several tensors, side by side as bytes. Backends that lack a dtype still carry bytes."""

    def __init__(self, tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> None:
        self.device, self.dtypes, self.shapes = tensors[0].device, [x.dtype for x in tensors], shapes
        self.sizes = [math.prod(shape) * x.element_size() for x, shape in zip(tensors, shapes, strict=True)]
        rooms = (-(-max(size, 1) // ALIGNMENT) * ALIGNMENT for size in self.sizes)
        *self.starts, self.width = itertools.accumulate(rooms, initial=0)

    def buffer(self, *rows: int) -> Tensor:
        return torch.empty((*rows, self.width), dtype=torch.uint8, device=self.device)

    def outgoing(self, *rows: int) -> Tensor:
        """A buffer with zeros between its fields, so that no stale memory is sent."""
        buffer = self.buffer(*rows)
        for start, size, end in zip(self.starts, self.sizes, (*self.starts[1:], self.width), strict=True):
            if start + size < end:
                buffer[..., start + size : end].zero_()
        return buffer

    def fields(self, buffer: Tensor) -> list[Tensor]:
        return [
            buffer[..., start : start + size].view(dtype).view(*buffer.shape[:-1], *shape)
            for start, size, dtype, shape in zip(self.starts, self.sizes, self.dtypes, self.shapes, strict=True)
        ]


def take_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    """`None` takes all. fp8 goes as bytes, since torch's GPU gather does not list it in every version."""
    if rows is None:
        return x
    if x.element_size() == 1 and not x.requires_grad:
        return x.view(torch.uint8).index_select(0, rows).view(x.dtype)
    return x.index_select(0, rows)


def _all_gather(peers: Peers, tensors: Sequence[Tensor]) -> list[Tensor]:
    layout, record = peers.layout, _Record(tensors, [x.shape[1:] for x in tensors])
    sent, received = record.outgoing(layout.largest), record.buffer(layout.ranks, layout.largest)
    sent[peers.rows :].zero_()
    for field, x in zip(record.fields(sent), tensors, strict=True):
        field[: peers.rows] = x
    if layout.total:
        dist.all_gather(list(received), sent, group=peers.group)
    slots = layout.slots(record.device, padded=True)
    return [take_rows(field, slots).contiguous() for field in record.fields(received.flatten(0, 1))]


def _reduce_scatter(peers: Peers, tensors: Sequence[Tensor]) -> list[Tensor]:
    """This rank's rows of one tensor's sum over ranks, which is taken in at least float32."""
    (whole,) = tensors
    layout, dtype, shape = peers.layout, whole.dtype, whole.shape[1:]
    slots = layout.slots(whole.device, padded=True)
    if slots is not None:
        whole = whole.new_zeros(layout.ranks * layout.largest, *shape).index_copy_(0, slots, whole)
    whole = whole.to(torch.promote_types(dtype, torch.float32)).contiguous()
    own = whole.new_empty(layout.largest, *shape)
    if whole.numel():
        dist.reduce_scatter(own, list(whole.view(layout.ranks, *own.shape)), group=peers.group)
    return [own[: peers.rows].to(dtype)]


def _send_to_heads(peers: Peers, tensors: Sequence[Tensor]) -> list[Tensor]:
    layout = peers.layout
    record = _Record(tensors, [(x.shape[1] // layout.ranks, *x.shape[2:]) for x in tensors])
    sent, received = record.outgoing(layout.ranks, peers.rows), record.buffer(layout.total)
    for field, x in zip(record.fields(sent), tensors, strict=True):
        field.copy_(x.unflatten(1, (layout.ranks, -1)).transpose(0, 1))
    if layout.total:
        dist.all_to_all_single(received, sent.flatten(0, 1), [*layout.sizes], [peers.rows] * layout.ranks, peers.group)
    del sent, field
    slots = layout.slots(record.device, padded=False)
    return [take_rows(field, slots) for field in record.fields(received)]


def _send_to_tokens(peers: Peers, tensors: Sequence[Tensor]) -> list[Tensor]:
    layout, record = peers.layout, _Record(tensors, [x.shape[1:] for x in tensors])
    sent, received = record.outgoing(layout.total), record.buffer(layout.ranks, peers.rows)
    slots = layout.slots(record.device, padded=False)
    for field, x in zip(record.fields(sent), tensors, strict=True):
        if slots is None:
            field.copy_(x)
        else:
            field.index_copy_(0, slots, x)
    if layout.total:
        dist.all_to_all_single(received.flatten(0, 1), sent, [peers.rows] * layout.ranks, [*layout.sizes], peers.group)
    del sent, field
    return [field.transpose(0, 1).contiguous().flatten(1, 2) for field in record.fields(received)]


def _as_outputs(ctx: Any, tensors: list[Tensor], needs_grad: Sequence[bool]) -> tuple[Tensor, ...]:
    """Detached from the buffers, because autograd forbids in-place work on a view that a Function returns."""
    results = tuple(x.detach() for x in tensors)
    ctx.mark_non_differentiable(*(x for x, needed in zip(results, needs_grad, strict=True) if not needed))
    return results


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, peers: Peers, x: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
        results = _as_outputs(ctx, _all_gather(peers, (x, *constants)), ctx.needs_input_grad[1:])
        ctx.peers, ctx.zeros = peers, partial(torch.zeros, results[0].shape, dtype=x.dtype, device=x.device)
        ctx.set_materialize_grads(False)  # or autograd would fill a whole tensor with zeros for each constant
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        whole = ctx.zeros() if grad is None else grad
        return None, *_Exchange.apply(ctx.peers, _reduce_scatter, _all_gather, whole), *unused


_Move = Callable[[Peers, Sequence[Tensor]], list[Tensor]]


class _Exchange(torch.autograd.Function):
    """A linear map among ranks, whose gradient is its transpose: for a permutation, its inverse."""

    @staticmethod
    def forward(ctx: Any, peers: Peers, move: _Move, transpose: _Move, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.peers, ctx.moves = peers, (transpose, move)
        return _as_outputs(ctx, move(peers, tensors), ctx.needs_input_grad[3:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad[3:]
        moved = iter(_Exchange.apply(ctx.peers, *ctx.moves, *itertools.compress(grads, needs_grad)))
        return None, None, None, *(next(moved) if needed else None for needed in needs_grad)


def gather(peers: Peers, x: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
    """From `[own tokens, ...]` to `[all tokens, ...]`. Only `x` gets a gradient, which is summed over ranks."""
    return _Gather.apply(peers, x, *(constant.detach() for constant in constants))


def to_heads(peers: Peers, *tensors: Tensor) -> tuple[Tensor, ...]:
    """From `[own tokens, all heads, ...]` to `[all tokens, own heads, ...]`."""
    return _Exchange.apply(peers, _send_to_heads, _send_to_tokens, *tensors)


def to_tokens(peers: Peers, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The inverse of `to_heads`."""
    return _Exchange.apply(peers, _send_to_tokens, _send_to_heads, *tensors)
