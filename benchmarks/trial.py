"""What a benchmark case hands to the timer."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

OURS = "longspan"
# Plain PyTorch, written here for lack of a kernel to compare with. Any other contender is a peer.
BASELINES = CHUNKED_TOPK, CHUNKED_GATHER, EAGER = "chunked + torch.topk", "chunked PyTorch", "eager"


@dataclass
class Trial:
    """One computation, and the contenders that perform it."""

    step: str  # "forward", "backward", ...
    contenders: dict[str, Callable[[], Any]]
    check: Callable[[str, Any], None]  # raises if the named contender's result is wrong
    work: float  # FLOPs on the allowed pairs, or the least bytes moved
    ceiling: Literal["bf16 matmul", "fp8 matmul", "copy"] = "bf16 matmul"
    clock: Literal["events", "graph", "wall", "once"] = "events"  # "once": the checked call is the timed one
    note: str = ""  # something else that was measured
    facts: dict[str, float] = field(default_factory=dict)  # for the report: a model's vocabulary and resident memory


def rivals(names: Iterable[str]) -> list[str]:
    """The peers and baselines among these contenders."""
    return [name for name in names if not name.startswith(OURS)]


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16, grad: bool = False) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=grad)


def assert_rows_close(name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 0.03) -> None:
    """Each row within `tolerance` of its own norm, or of the typical row's where it is smaller."""
    size = expected.float().norm(dim=-1)
    error = ((actual.float() - expected.float()).norm(dim=-1) / size.clamp(min=size.mean())).max()
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong: a row's relative error is {error:.3g}")


def backward_of(out: torch.Tensor, inputs: list[torch.Tensor], upstream: torch.Tensor) -> Callable[[], Any]:
    return lambda: torch.autograd.grad(out, inputs, upstream, retain_graph=True)


def lazy_backward_of(
    forward: Callable[[], torch.Tensor], inputs: list[torch.Tensor], upstream: torch.Tensor
) -> Callable[[], Any]:
    """The first call runs `forward` too, so a contender that is left out costs nothing."""
    out = functools.cache(forward)
    return lambda: backward_of(out(), inputs, upstream)()
