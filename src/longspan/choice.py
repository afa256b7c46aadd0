"""Asking which kernels a call would run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from longspan import paged
from longspan.core import replay
from longspan.core.kernels import Choice
from longspan.core.operator import Asked, asking
from longspan.core.torch_private import outside_graphs
from longspan.ops.attention.api import attention, range_attention
from longspan.ops.indexer_loss.api import indexer_loss
from longspan.ops.quantize.api import quantize_fp8
from longspan.ops.select.api import select_topk
from longspan.ops.sparse_attention.api import sparse_attention
from longspan.ops.sparse_mla.api import sparse_mla
from longspan.ops.swiglu.api import swiglu, swiglu7

OPERATORS = (
    attention,
    range_attention,
    select_topk,
    quantize_fp8,
    sparse_mla,
    sparse_attention,
    indexer_loss,
    swiglu,
    swiglu7,
)
PAGED = tuple(getattr(paged, name) for name in paged.__all__)


class Choices(NamedTuple):
    forward: Choice
    backward: Choice | None  # None for an operator that has no gradients


@outside_graphs
def which_kernel(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Choices:
    """Which kernels the eager call `operator(*args, **kwargs)` would run. None of them is compiled or run.

    Arguments are checked as by the call, so a named backend that cannot take it raises.

    Args:
        operator: one of longspan's operators, such as `longspan.attention`.
        args: its positional arguments.
        kwargs: its keywords.

    Returns:
        `forward` and `backward`, which is None for an operator without gradients. Each has the `kernel`'s name,
        its `backend`, and in `passed_over` the reason against each kernel that would have been preferred.
    """
    if operator not in OPERATORS + PAGED:
        names = ", ".join([each.__name__ for each in OPERATORS] + [f"paged.{each.__name__}" for each in PAGED])
        raise TypeError(f"operator must be one of longspan's {names}, got {operator!r}")
    before = asking.set(True)
    try:
        with replay.suspended():
            operator(*args, **kwargs)
    except Asked as asked:
        problem, forward, backward = asked.problem, asked.forward, asked.backward
    finally:
        asking.reset(before)
    return Choices(forward.explain(problem), None if backward is None else backward.explain(problem))
