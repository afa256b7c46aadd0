"""A tape: the torch calls and kernel launches of one call, which can be run again on other tensors.

Each tensor is named by a *slot*: first the call's own, then one for each step's result. A tape holds no tensor, and no
value read from one. If a call does anything that a tape cannot hold, the recording is *spoiled*.
"""

import contextvars
import copy
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from longspan.core import torch_private

MOST_STEPS = 64  # a longer call is not a small one

_PROPERTIES = ("shape", "ndim", "dtype", "device", "nbytes", "requires_grad", "is_cpu", "is_meta")
_METHODS = ("size", "dim", "numel", "__len__", "stride", "is_contiguous", "element_size", "is_floating_point", "is_neg")
# What a recorded call may ask of a tensor. Of an address, it may use only the alignment.
_QUESTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    Tensor.data_ptr,
    torch.promote_types,
    torch_private.is_zero_without_memory,
}
_CONVERSIONS = {Tensor.contiguous, Tensor.to, Tensor.float}  # no step, where they return the tensor itself

_recorder: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("recorder", default=None)
_slots: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("slots")  # of the tape that is running


class _Pointer:
    """Stands for a tensor in a launch's arguments, so that those are built only once. Triton asks for the address."""

    def __init__(self, slot: int) -> None:
        self.slot = slot

    def data_ptr(self) -> int:
        return _slots.get()[self.slot].data_ptr()


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    places: list[tuple[int, int]]  # which of `args` are tensors, and their slots
    finished: list[int]  # slots that nothing reads afterwards


class Tape(NamedTuple):
    steps: list[_Step]
    results: list[int]
    container: type | None  # tuple or list; None for a single result

    def run(self, slots: list[Any]) -> Any:
        """`slots` holds the call's tensors, and is used up."""
        before = _slots.set(slots)
        try:
            for function, args, kwargs, places, finished in self.steps:
                if places:
                    args = args.copy()
                    for place, slot in places:
                        args[place] = slots[slot]
                slots.append(function(*args, **kwargs))
                for slot in finished:
                    slots[slot] = None
        finally:
            _slots.reset(before)
        return slots[self.results[0]] if self.container is None else self.container([slots[i] for i in self.results])


class Recorder(TorchFunctionMode):
    """Watches a call on `tensors`, which must be distinct objects."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.device, self.inputs, self.spoiled = tensors[0].device, len(tensors), False
        self.slots = {id(tensor): (weakref.ref(tensor), slot) for slot, tensor in enumerate(tensors)}
        self.steps: list[_Step] = []
        self.last_reader: dict[int, int] = {}

    def record(self, call: Callable[[], Any]) -> tuple[Any, Tape | None]:
        """The call's results, and its tape unless that is spoiled."""
        before = _recorder.set(self)
        try:
            with self:
                results = call()
        finally:
            _recorder.reset(before)
        single = isinstance(results, Tensor)
        kept = [self._read(tensor) for tensor in ([results] if single else results)]
        if self.spoiled or any(slot < self.inputs for slot in kept) or not (single or type(results) in (tuple, list)):
            return results, None
        for slot, step in self.last_reader.items():
            if slot >= self.inputs and slot not in kept:
                self.steps[step].finished.append(slot)
        return results, Tape(self.steps, kept, None if single else type(results))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if self.spoiled or func in _QUESTIONS or (func in _CONVERSIONS and result is args[0]):
            return result
        if type(result) is not Tensor or result.device != self.device:
            self.spoiled = True
            return result
        places = [(place, self._read(x)) for place, x in enumerate(args) if isinstance(x, Tensor)]
        plain = [None if isinstance(x, Tensor) else x for x in args]
        with_each_tensor((*plain, *(kwargs or {}).values()), lambda nested: spoil())
        slot = self.inputs + len(self.steps)
        self.slots[id(result)], self.last_reader[slot] = (weakref.ref(result), slot), len(self.steps)
        self._add(_Step(func, plain, kwargs or {}, places, []))
        return result

    def _read(self, tensor: Tensor) -> int:
        """The slot of a tensor that the next step reads."""
        known, slot = self.slots.get(id(tensor), (None, -1))
        self.spoiled |= known is None or known() is not tensor  # it was neither given nor made
        self.last_reader[slot] = len(self.steps)
        return slot

    def _add(self, step: _Step) -> None:
        self.steps.append(step)
        self.spoiled |= len(self.steps) > MOST_STEPS


def note_launch(start: Callable[..., None], where: tuple[Any, ...], values: Iterable[Any]) -> None:
    """If a call is being recorded, add `start(*where, values)` to its tape."""
    if (recorder := _recorder.get()) is not None and not recorder.spoiled:
        pointers = with_each_tensor(tuple(values), lambda tensor: _Pointer(recorder._read(tensor)))
        recorder._add(_Step(start, [*where, pointers], {}, [], []))


def spoil() -> None:
    """If a call is being recorded, it is never replayed."""
    if (recorder := _recorder.get()) is not None:
        recorder.spoiled = True


def with_each_tensor(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy with its tensors changed, also those in tuples, lists and TMA descriptors."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([with_each_tensor(each, change) for each in value])
    if isinstance(getattr(value, "base", None), Tensor):
        value = copy.copy(value)
        value.base = change(value.base)
    return value
