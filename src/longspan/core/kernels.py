"""Tables of kernels, and the choice among a table's rows."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from longspan.core import tape

Reason = Callable[[Any], str | None]  # looks at a problem, and says why not; None if nothing speaks against it


class Kernel(NamedTuple):
    """A row of a table. Its module is imported on first use, since that loads Triton."""

    module: str  # in the operator's folder
    backend: str
    limits: tuple[Reason, ...] = ()  # calls that it cannot take; asking for its backend by name then raises
    gives_way: Reason | None = None  # calls that it leaves to a later row, whichever backend is asked for


REFERENCE = Kernel("reference", "reference")


class Choice(NamedTuple):
    """What runs one direction of a call."""

    kernel: str  # its module in the operator's folder, such as "hopper_forward" or "reference"
    backend: str  # "hopper", "triton" or "reference"
    passed_over: dict[str, str]  # why each kernel ahead of it in the table does not run


class Table:
    """An operator's kernels for one direction, the preferred first. The last row never gives way.

    `backend="triton"` chooses among the portable rows, and `backend="hopper"` among all of them: a step with no
    Hopper kernel, such as decoding, runs a portable one. A problem has a `backend` and a `device`. `also` has the
    limits of a backend that may be named though it has no row here.
    """

    def __init__(
        self, operator: str, package: str, *kernels: Kernel, also: dict[str, tuple[Reason, ...]] | None = None
    ) -> None:
        self.operator, self.package, self.kernels = operator, package, kernels
        self.nameable = (*kernels, *(Kernel("", *each) for each in (also or {}).items()))

    def choose(self, problem: Any) -> Kernel:
        kernel, passed_over = self._search(problem)
        if kernel is not REFERENCE:
            return kernel
        tape.spoil()  # a reference reads values, and torch's global settings
        if passed_over:
            _warn_once(f"longspan.{self.operator} falls back to its slow reference: {[*passed_over.values()][-1]}")
        return kernel

    def module_for(self, problem: Any) -> Any:
        return _imported(self.package, self.choose(problem).module)

    def explain(self, problem: Any) -> Choice:
        kernel, passed_over = self._search(problem)
        return Choice(kernel.module, kernel.backend, passed_over)

    def _search(self, problem: Any) -> tuple[Kernel, dict[str, str]]:
        backend, passed_over = problem.backend, dict[str, str]()
        if wants_reference(backend, problem.device):
            return REFERENCE, passed_over
        if backend is not None:
            self._check_named(backend, problem)
        for kernel in self.kernels:
            if backend == "triton" and kernel.backend != "triton":
                reason: str | None = "backend='triton' asks for a portable kernel"
            else:
                reason = _obstacle(kernel, problem) or (kernel.gives_way(problem) if kernel.gives_way else None)
            if reason is None:
                return kernel, passed_over
            passed_over[kernel.module] = reason
        if backend is not None:
            raise self._refusal(backend, passed_over[self.kernels[-1].module])
        return REFERENCE, passed_over

    def _check_named(self, backend: str, problem: Any) -> None:
        reason: str | None = "it has no such kernels"
        for kernel in self.nameable:
            if kernel.backend == backend and (reason := _obstacle(kernel, problem)) is None:
                return
        raise self._refusal(backend, reason)

    def _refusal(self, backend: str, reason: str | None) -> ValueError:
        return ValueError(f"{self.operator} cannot run on backend={backend!r}: {reason}")


def wants_reference(backend: str | None, device: torch.device) -> bool:
    """True when the choice needs no look at Triton, which then stays unloaded."""
    return backend == "reference" or (backend is None and device.type == "cpu")


def is_deterministic(problem: Any) -> bool:
    """Whether the call, or torch's global switch, asks for repeatable gradients."""
    return problem.deterministic or torch.are_deterministic_algorithms_enabled()


def adds_in_any_order(problem: Any) -> str | None:
    """The `gives_way` of a kernel that sums with float atomics."""
    return "its sums are not repeatable, and the call is deterministic" if is_deterministic(problem) else None


def _obstacle(kernel: Kernel, problem: Any) -> str | None:
    for limit in kernel.limits:
        if (reason := limit(problem)) is not None:
            return reason
    return None


@functools.cache
def _imported(package: str, module: str) -> Any:
    return importlib.import_module(f"{package}.{module}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
