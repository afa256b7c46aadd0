"""Replaying calls that repeat, since the Python around a small kernel takes much longer than the kernel.

What a call does on the host follows from its *signature*: its options, and its tensors' shapes, strides, dtypes,
devices and 16-byte alignment. Once a signature has come often, one call is recorded (see `tape.py`), and later ones
only run its tape. A call that raises leaves no tape, so wrong arguments always meet the checks.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from longspan.core import torch_private
from longspan.core.tape import Recorder, Tape, with_each_tensor

RECORD_AFTER = 8  # calls. Recording costs about what as many replays save
MOST_SIGNATURES = 1024

Function = TypeVar("Function", bound=Callable[..., Any])
OPTION_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_known: dict[tuple[Any, ...], Tape | int | None] = {}  # a count of calls, then a tape, or None if it was spoiled
_is_suspended = contextvars.ContextVar("is_suspended", default=False)


def replayed(function: Function) -> Function:
    """For a function that returns new tensors, and whose work on them is torch calls and `launch`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_suspended.get() or _is_transformed():
            return function(*args, **kwargs)
        words = [function, torch.are_deterministic_algorithms_enabled(), torch.is_autocast_enabled(), tuple(kwargs)]
        tensors: list[Tensor] = []
        try:
            suits = _describe((*args, *kwargs.values()), words, tensors)
        except RuntimeError:  # a sparse tensor, or one of torch.func's, has no strides or no address
            suits = False
        if not suits or not tensors:
            return function(*args, **kwargs)
        signature = tuple(words)
        known = _known.get(signature, 0)
        if type(known) is Tape:
            return known.run(tensors)
        if known is None:
            return function(*args, **kwargs)
        return _count_or_record(function, args, kwargs, signature, cast(int, known))

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # torch.compile limits its graphs by code object
    return cast(Function, functools.wraps(function)(call))


def _is_transformed() -> bool:
    return not torch_private.CAN_BYPASS_DISPATCHER or torch_private.is_recording() or torch_private.may_have_tangents()


def _describe(values: Iterable[Any], words: list[Any], tensors: list[Tensor]) -> bool:
    """Extend a signature and its list of tensors. False if a tape cannot serve these values."""
    for x in values:
        kind = type(x)
        if kind in OPTION_TYPES:
            words.append(repr(x))  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
        elif kind in PLAIN_TENSORS:
            if on_host(x) or (x.requires_grad and torch.is_grad_enabled()) or not torch_private.holds_its_values(x):
                return False
            words += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16
            tensors.append(x)
        elif kind is tuple or (isinstance(x, tuple) and hasattr(x, "_make")):
            words += kind, len(x)
            if not _describe(x, words, tensors):
                return False
        else:
            return False
    return True


def on_host(tensor: Tensor) -> bool:
    """Whether the host may read the tensor's values, which are no part of a signature."""
    return tensor.is_cpu


def _count_or_record(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], signature: tuple[Any, ...], calls: int
) -> Any:
    if len(_known) >= MOST_SIGNATURES:
        forget()
    before = _is_suspended.set(True)  # the functions that this one calls need no tapes of their own
    try:
        if calls < RECORD_AFTER:
            _known[signature] = calls + 1
            return function(*args, **kwargs)
        # A tensor that is given twice gets two slots, since the next call may give two tensors.
        args, values = with_each_tensor((args, tuple(kwargs.values())), Tensor.detach)
        tensors: list[Tensor] = []
        _describe((*args, *values), [], tensors)
        named = dict(zip(kwargs, values, strict=True))
        results, _known[signature] = Recorder(tensors).record(lambda: function(*args, **named))
        return results
    finally:
        _is_suspended.reset(before)


def forget() -> None:
    """Drop all tapes. Whoever changes a table of tiles at run time must call this."""
    _known.clear()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """This thread's calls take the long way."""
    before = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(before)
