"""Recording a call's torch calls and kernel launches on a *tape*, a function that repeats them on other tensors.

A tape holds no tensor, and no value read from one. A call that does anything which a tape cannot hold *spoils* the
recording. `tape_code.py` shows what a tape looks like.
"""

import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from longspan.core import torch_private
from longspan.core.tape_code import Code, Line

MOST_LINES = 128  # a longer call is not a small one

NO_RESULT = object()  # what the tape of a function that returns None returns

Function = TypeVar("Function", bound=Callable[..., Any])
Tape = Callable[..., Any]  # takes the call's tensors. Returns None, having done nothing, if it cannot run just now

_PROPERTIES = ("shape", "ndim", "dtype", "device", "nbytes", "requires_grad", "is_cpu", "is_meta")
_METHODS = ("size", "dim", "numel", "__len__", "stride", "is_contiguous", "element_size", "is_floating_point", "is_neg")
# What a recorded call may ask. Of an address, it may use only the alignment.
_QUESTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    Tensor.data_ptr,
    torch.promote_types,
    torch_private.is_zero_without_memory,
}
_ALLOCATIONS = ("new_empty", "new_zeros")
_CONVERSIONS = {Tensor.contiguous, Tensor.to, Tensor.float}  # these do nothing where they return the tensor itself

_recorder: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("recorder", default=None)


class _Slot(NamedTuple):
    """A tensor's variables on the tape."""

    tensor: weakref.ref[Tensor]
    name: str
    address: str
    owner: str  # the name of the tensor whose memory it uses
    recorded_address: int


class Recorder(TorchFunctionMode):
    """Watches one call on `tensors`, which must be distinct objects. The first gives the device."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.device, self.code = tensors[0].device, Code()
        self.slots: dict[int, _Slot] = {}
        self.allocated: list[weakref.ref[Tensor]] = []
        self.spoiled = self.paused = self.reuses_memory = False
        self.inputs = [self._define(tensor, None, set()) for tensor in tensors]
        self.on_stream: Callable[..., Any] = lambda device, run, *tensors: run(None, *tensors)  # until it launches

    def record(self, call: Callable[[], Any]) -> tuple[Any, Tape | None]:
        """The call's results, and its tape unless that is spoiled."""
        before = _recorder.set(self)
        try:
            with self:
                results = call()
        finally:
            _recorder.reset(before)
        reads: set[str] = set()
        self._add(Line(None, f"return {self._text(NO_RESULT if results is None else results, reads)}", reads))
        if self.spoiled or not reads.isdisjoint(self.inputs) or type(results) not in (Tensor, tuple, list, NoneType):
            return results, None
        run = self.code.function(self.inputs, self.reuses_memory)
        return results, functools.partial(self.on_stream, self.device, run)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if not (func in _QUESTIONS or self.spoiled or self.paused or (func in _CONVERSIONS and result is args[0])):
            self.note_call(func, args, kwargs or {}, result)
        return result

    def note_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        results = result if isinstance(result, tuple) and result else (result,)
        if any(type(x) is not Tensor or x.device != self.device for x in results):
            self.spoiled = True
            return
        reads: set[str] = set()
        first: list[str] = []
        if func.__name__ in _ALLOCATIONS:  # made from an input, so that it needs no other tensor
            first, args, kwargs = self.inputs[:1], tuple(result.shape) or ((),), {"dtype": result.dtype}
        named = [f"{key}={self._text(x, reads)}" for key, x in kwargs.items()]
        text = f"{self.code.constant(func)}({', '.join(first + [self._text(x, reads) for x in args] + named)})"
        if results is not result:
            self._note_result(result, func.__name__, args, text, reads)
            return
        self._add(Line(whole := f"t{len(self.code.lines)}", text, reads))
        for place, each in enumerate(results):
            self._note_result(each, "", args, f"{whole}[{place}]", {whole})

    def _note_result(self, result: Tensor, function: str, args: tuple[Any, ...], text: str, reads: set[str]) -> None:
        if (slot := self._slot_of(result)) is not None:  # the call works in place
            self.spoiled |= result.data_ptr() != slot.recorded_address
            self._add(Line(None, text, reads))
        elif args and isinstance(args[0], Tensor) and _storage_of(args[0]) == _storage_of(result):
            self._define(result, text, reads, view_of=args[0])
        else:
            self.reuses_memory |= any(earlier() is None for earlier in self.allocated)
            self.allocated.append(weakref.ref(result))
            room = result.nbytes if function == "new_empty" else None
            self._define(result, text, reads, function in _ALLOCATIONS, room)

    def note_launch(self, launcher: Any, grid: tuple[int, ...], values: Iterable[Any]) -> None:
        reads: set[str] = set()
        owners: set[str] = set()
        words = [*map(self.code.constant, grid), "stream", *[self._text(x, reads, owners) for x in values]]
        self._add(Line(None, f"{self.code.constant(launcher)}({', '.join(words)})", reads, frozenset(owners)))

    def _define(
        self, tensor: Tensor, text: str | None, reads: set[str],
        optional: bool = True, room: int | None = None, view_of: Tensor | None = None,
    ) -> str:  # fmt: skip
        """Give a new tensor its variables. An input has no `text`."""
        name, address = f"t{len(self.code.lines)}", f"p{len(self.code.lines)}"
        if text is not None:
            self.code.lines.append(Line(name, text, reads, optional=optional))
        if view_of is not None and (base := self._slot_of(view_of)) is not None:
            offset = self.code.constant(_offset_of(tensor) - _offset_of(view_of))
            owner, line = base.owner, Line(address, f"{base.address} + {offset}", {base.address}, optional=True)
        else:
            owner, line = name, Line(address, f"{name}.data_ptr()", {name}, optional=True, room=room)
        self._add(line)
        self.slots[id(tensor)] = _Slot(weakref.ref(tensor), name, address, owner, tensor.data_ptr())
        return name

    def _add(self, line: Line) -> None:
        self.code.lines.append(line)
        self.spoiled |= len(self.code.lines) > MOST_LINES

    def _slot_of(self, tensor: Tensor) -> _Slot | None:
        slot = self.slots.get(id(tensor))
        return slot if slot is not None and slot.tensor() is tensor else None

    def _text(self, value: Any, reads: set[str], owners: set[str] | None = None) -> str:
        """An expression for `value`. In a launch, which has `owners`, a tensor is its address."""
        if value is None or type(value) is int:
            return self.code.constant(value)
        if isinstance(value, (tuple, list)):
            items = "".join([f"{self._text(each, reads, owners)}, " for each in value])
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, Tensor):
            if (slot := self._slot_of(value)) is None:  # it was neither given nor made
                self.spoiled = True
                return "None"
            reads.add(name := slot.name if owners is None else slot.address)
            if owners is not None:
                owners.add(slot.owner)
            return name
        if isinstance(getattr(value, "base", None), Tensor):  # a TMA descriptor
            fields = self.code.constant({key: x for key, x in vars(value).items() if key != "base"})
            return f"{self.code.constant(SimpleNamespace)}(base={self._text(value.base, reads)}, **{fields})"
        return self.code.constant(value)


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _offset_of(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def note_launch(on_stream: Callable[..., Any], launcher: Any, grid: tuple[int, ...], values: Iterable[Any]) -> None:
    """If a call is being recorded, add `launcher(*grid, stream, *values)` to its tape.

    The tape then runs as `on_stream(device, run, *tensors)`, which calls `run(stream, *tensors)`.
    """
    if (recorder := _recorder.get()) is not None and not (recorder.spoiled or recorder.paused):
        recorder.on_stream = on_stream
        recorder.note_launch(launcher, grid, values)


def one_step(function: Function) -> Function:
    """Tapes call `function` itself, so it may do anything. Its results' layout must follow from the signature."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if (recorder := _recorder.get()) is None or recorder.paused or recorder.spoiled:
            return function(*args)
        recorder.paused = True
        result = function(*args)
        recorder.note_call(function, args, {}, result)
        recorder.paused = False
        return result

    return cast(Function, call)


def share_memory(*tensors: Tensor) -> bool:
    """Whether any two have the same storage. Of a call's own tensors, only an `in_place` function may ask."""
    if (recorder := _recorder.get()) is not None and not (recorder.paused or recorder.spoiled):
        return False  # or the call would not be recorded
    return len(set(map(_storage_of, tensors))) < len(tensors)


def spoil() -> None:
    """If a call is being recorded, it is never replayed."""
    if (recorder := _recorder.get()) is not None:
        recorder.spoiled = True
