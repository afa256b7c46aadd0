"""Replaying calls that repeat, since the Python around a small kernel takes much longer than the kernel.

What a call does on the host follows from its *signature*: its options, and its tensors' shapes, strides, dtypes,
devices and 16-byte alignment. Once a signature has repeated, one call is recorded (see `tape.py`), and later ones
only run its tape. A call that raises leaves no tape, so wrong arguments always meet the checks.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from longspan.core import torch_private
from longspan.core.tape import NO_RESULT, Function, Recorder, Tape, share_memory

RECORD_AFTER = 3  # calls. Recording costs about what as many replays save
MOST_SIGNATURES = 1024
OPTION_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_tapes: dict[tuple[Any, ...], Tape] = {}
_calls: dict[tuple[Any, ...], int | None] = {}  # of each signature, before its tape. None if that was spoiled
_replays: dict[Callable[..., Any], int] = {}  # of each function, since it was last recorded
_is_suspended = contextvars.ContextVar("is_suspended", default=False)


def replayed(function: Function, in_place: bool = False) -> Function:
    """For a function that returns new tensors or None, and whose work on them is torch calls and `launch`.

    A function that works `in_place` may ask whether its tensors `share_memory`. A call in which they do has no tape.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_suspended.get() or torch_private.is_transforming():
            return function(*args, **kwargs)
        modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.is_autocast_enabled()
        words = [function, modes, tuple(kwargs)]
        tensors: list[Tensor] = []
        try:
            suits = _describe((*args, *kwargs.values()), words, tensors)
        except RuntimeError:  # a sparse tensor, or one of torch.func's, has no strides or no address
            suits = False
        if not suits or not tensors or (in_place and share_memory(*tensors)):
            return function(*args, **kwargs)
        if (tape := _tapes.get(signature := tuple(words))) is None:
            return _count_or_record(function, args, kwargs, signature)
        _replays[function] = _replays.get(function, 0) + 1
        if (results := tape(*tensors)) is None:
            return function(*args, **kwargs)
        return None if results is NO_RESULT else results

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # torch.compile limits its graphs by code object
    return cast(Function, functools.wraps(function)(call))


def replayed_in_place(function: Function) -> Function:
    return replayed(function, in_place=True)


def _describe(values: Iterable[Any], words: list[Any], tensors: list[Tensor]) -> bool:
    """Extend a signature and its list of tensors. False if a tape cannot serve these values."""
    for x in values:
        kind = type(x)
        if kind in PLAIN_TENSORS:
            if (not tensors and on_host(x)) or x.is_neg() or torch_private.is_zero_without_memory(x):
                return False
            words += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.requires_grad
            tensors.append(x)
        elif kind in OPTION_TYPES:
            words += kind, x if x or kind is not float else str(x)  # 1 equals 1.0 and True, and 0.0 equals -0.0
        elif kind is tuple or (isinstance(x, tuple) and hasattr(x, "_make")):
            words += kind, len(x)
            if not _describe(x, words, tensors):
                return False
        else:
            return False
    return True


def on_host(tensor: Tensor) -> bool:
    """Whether no kernel would take it. A function of its own, so that tests can pretend otherwise."""
    return tensor.is_cpu


def _count_or_record(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], signature: tuple[Any, ...]
) -> Any:
    """Replays since the last recording count as calls. So the layers that meet a cache's new length record at once."""
    if (calls := _calls.get(signature, 0)) is None:
        return function(*args, **kwargs)
    if len(_calls) >= MOST_SIGNATURES:
        forget()
    with suspended():  # the functions that this one calls need no tapes of their own
        _calls[signature] = calls + 1
        if calls + _replays.get(function, 0) < RECORD_AFTER:
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        args, values = _with_aliases((args, tuple(kwargs.values())), tensors)
        named = dict(zip(kwargs, values, strict=True))
        results, tape = Recorder(tensors).record(lambda: function(*args, **named))
    _replays[function] = 0
    if tape is None:
        _calls[signature] = None
    else:
        _tapes[signature] = tape
    return results


def _with_aliases(value: Any, aliases: list[Tensor]) -> Any:
    """Each tensor as an object of its own, since where this call gives one twice the next may give two."""
    if isinstance(value, Tensor):
        aliases.append(value[...] if value.requires_grad and torch.is_grad_enabled() else value.detach())
        return aliases[-1]
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_with_aliases(each, aliases) for each in value])
    return value


def forget() -> None:
    """Drop all tapes. Whoever changes a table of tiles at run time must call this."""
    for remembered in (_tapes, _calls, _replays):
        remembered.clear()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """This thread's calls take the long way."""
    before = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(before)
