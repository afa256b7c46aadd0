"""Which calls an adapter takes from a host's kernel: those that longspan has a kernel for, and those on the CPU.

No host has a kernel for the CPU. Each call is judged by its own tensors, since a model may be built on one
device and run on another.
"""

import functools
import logging
from collections.abc import Callable
from operator import index

import torch
from torch import Tensor

from longspan.choice import which_kernel
from longspan.ops.attention.api import attention
from longspan.ops.select.api import select_topk
from longspan.ops.sparse_mla.api import sparse_mla
from longspan.ops.swiglu.api import swiglu

# Raises if no kernel takes the call. Asking the portable one is enough, since no other takes more.
_ask = functools.partial(which_kernel, backend="triton")


def _ask_selector(rows: Callable[..., Tensor], heads: int, dim: int, topk: int) -> object:
    bounds = rows().int()
    return _ask(select_topk, rows(heads, dim), rows(dim), rows(heads).float(), bounds, bounds, topk)


# `rows(*sizes)` is a tensor of no tokens, with the call's device and dtype.
_REQUESTS: dict[str, Callable[..., object]] = {
    "attention": lambda rows, dim, value_dim: _ask(attention, rows(1, dim), rows(1, dim), rows(1, value_dim)),
    "select_topk": _ask_selector,
    "sparse_mla": lambda rows, dim, value_dim: _ask(
        sparse_mla, rows(1, dim), rows(1, dim), rows(1, 1).int(), scale=1.0, value_dim=value_dim
    ),
    "swiglu": lambda rows: _ask(swiglu, rows(2)),
}


def takes(operator: str, x: Tensor, *sizes: int) -> bool:
    """Whether longspan runs `operator` on `x`. `sizes` are those that its entry above names."""
    # `index` turns a traced size into a number, and guards the graph on it.
    return x.device.type == "cpu" or _has_kernel(operator, x.device, x.dtype, *[index(size) for size in sizes])


@torch.compiler.assume_constant_result  # Triton's driver cannot be traced
def _has_kernel(operator: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    try:
        _REQUESTS[operator](lambda *shape: torch.empty(0, *shape, device=device, dtype=dtype), *sizes)
    except (TypeError, ValueError) as refusal:
        _report_once(f"longspan leaves {operator} to the host, because {refusal}")
        return False
    return True


@functools.cache
def _report_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
