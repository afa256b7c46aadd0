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

from longspan.ops.attention import library as attention
from longspan.ops.select import library as select
from longspan.ops.sparse_mla import library as sparse_mla
from longspan.ops.swiglu import library as swiglu

# Each asks an operator for its portable kernel, which takes whatever any of its kernels takes.
# `rows(*sizes)` is a tensor of no tokens, with the call's device and dtype.
_REQUESTS: dict[str, Callable[..., str]] = {
    "attention": lambda rows, dim, value_dim: attention.backend_for(rows(1, dim), rows(1, value_dim), 1.0, "triton"),
    "select_topk": lambda rows, heads, dim, topk: select.backend_for(rows(heads, dim), rows(dim), topk, "triton"),
    "sparse_mla": lambda rows, dim, value_dim: sparse_mla.backend_for(
        rows(1, dim), rows(1, dim), rows(1, 1), value_dim, "triton"
    ),
    "swiglu": lambda rows: swiglu.backend_for(rows(2), "triton"),
}


def takes(operator: str, x: Tensor, *sizes: int) -> bool:
    """Whether longspan runs `operator` on `x`. `sizes` are those that its entry above names."""
    # `index` turns a traced size into a number, and guards the graph on it.
    return x.device.type == "cpu" or _has_kernel(operator, x.device, x.dtype, *[index(size) for size in sizes])


@torch.compiler.assume_constant_result  # Triton's driver cannot be traced
def _has_kernel(operator: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    try:
        _REQUESTS[operator](lambda *shape: torch.empty(0, *shape, device=device, dtype=dtype), *sizes)
    except ValueError as refusal:
        _report_once(f"longspan leaves {operator} to the host, because {refusal}")
        return False
    return True


@functools.cache
def _report_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
