"""Argument checks. Each error names the argument, what was expected and what came."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from longspan.core.torch_private import break_graph

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int32, torch.int64)
FLOAT32_MAX = torch.finfo(torch.float32).max
_numpy = sys.modules.get("numpy")  # torch has loaded it, if it is installed
_NUMPY_TYPES = () if _numpy is None else (_numpy.generic, _numpy.ndarray)


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str] | None,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    *,
    or_cpu: bool = False,
) -> None:
    """In `shape`, a number is a required size and a word names a free one."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if shape is not None and not _fits(value.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(value.shape)}")
    if device is not None and value.device != device and not (or_cpu and value.device.type == "cpu"):
        also = " or the CPU" if or_cpu else ""
        raise ValueError(f"{name} must be on device {device}{also}, got {value.device}")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for axis, want in enumerate(shape):
        if type(want) is not str and want != sizes[axis]:
            return False
    return True


def check_not_empty(name: str, value: Tensor, *axes: int) -> None:
    """Token axes may be empty; head and feature axes may not."""
    for axis in axes:
        if value.shape[axis] == 0:
            raise ValueError(f"{name} must have a positive size on axis {axis}, got shape {list(value.shape)}")


def plain(name: str, value: Any, readable: torch.dtype | None = None) -> Any:
    """A numpy scalar as the Python value that it stands for. Other values pass unchanged.

    `torch.compile` can read only an int64 scalar as an int and a float64 one as a float. `readable` is whichever of
    the two this argument allows; any other dtype breaks the graph.
    """
    if not isinstance(value, _NUMPY_TYPES) or value.ndim != 0:
        return value
    if torch.compiler.is_dynamo_compiling() and torch.as_tensor(value).dtype != readable:
        break_graph(f"{name} is a numpy scalar that a graph cannot depend on. Pass a Python bool, int or float.")
    return value.item()


def check_int(name: str, value: object, minimum: int) -> int:
    """Returns it as a Python int, which callers must use: a numpy one would wrap around, and ops refuse it."""
    number = value if type(value) is int else plain(name, value, torch.int64)
    if isinstance(number, bool) or not isinstance(number, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__} {value!r}")
    if number < minimum:
        expected = "a positive int" if minimum == 1 else f"an int of at least {minimum}"
        raise ValueError(f"{name} must be {expected}, got {number}")
    return cast(int, number)


def check_flag(name: str, value: object) -> bool:
    """Returns it as a Python bool."""
    flag = value if type(value) is bool else plain(name, value)
    if not isinstance(flag, bool):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__} {value!r}")
    return flag


def checked_float(name: str, value: float, *, positive: bool = False) -> float:
    if type(value) is not float:
        number = plain(name, value, torch.float64)
        if isinstance(number, bool) or not isinstance(number, numbers.Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__} {value!r}")
        value = float(number)
    if not -FLOAT32_MAX <= value <= FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    if positive and value <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return value
