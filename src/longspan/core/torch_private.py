"""Every private name of torch that longspan uses, each with a slower way round for a torch that lacks it."""

import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


_mode_count = _find("torch._C", "_len_torch_dispatch_stack")
_modes = _find("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")
_CHECKPOINT_MODES = tuple(_find("torch.utils.checkpoint", f"_{x}TorchDispatchMode") for x in ("Caching", "Cached"))
_assert_async = _find("torch", "_assert_async")
_resolve_group = _find("torch.distributed.distributed_c10d", "_resolve_process_group")
_named_groups: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

is_zero_without_memory: Callable[[Tensor], bool] = getattr(Tensor, "_is_zerotensor", None)  # type: ignore[assignment]
# Whether `is_recording` and `is_zero_without_memory` work. If not, every call must go through the dispatcher.
CAN_BYPASS_DISPATCHER = None not in (_mode_count, _modes, *_CHECKPOINT_MODES, is_zero_without_memory)
# Keeps a function out of compiled graphs. The public decorator would import the compiler along with longspan.
outside_graphs = _find("torch._compile", "_disable_dynamo") or torch.compiler.disable


def is_recording() -> bool:
    """Whether a tracer or selective checkpointing is on. Modes that only watch, such as FLOP counters, do not count."""
    return _mode_count() > 0 and any(mode.is_infra_mode() or isinstance(mode, _CHECKPOINT_MODES) for mode in _modes())


def is_transforming() -> bool:
    """Whether a call may have to go through the dispatcher, whatever its tensors are."""
    return not CAN_BYPASS_DISPATCHER or is_recording() or may_have_tangents()


def may_have_tangents() -> bool:
    """False outside forward-mode differentiation, where no tensor needs to be looked at."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def break_graph(reason: str) -> None:
    """While `torch.compile` traces: end the graph here, or raise with `reason` under `fullgraph=True`."""
    if hasattr(torch._dynamo, "graph_break"):
        torch._dynamo.graph_break(msg=reason)
    else:
        torch.compiler.disable(lambda: None, reason=reason)()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail if `condition` is false, without waiting for its value."""
    if _assert_async is not None:
        _assert_async(condition, message)
    elif not condition:
        raise RuntimeError(message)


def name_of_group(group: Any) -> str:
    """A process group as a string, which an op can take as an argument."""
    if _resolve_group is None:
        _named_groups[group.group_name] = group
    return group.group_name


def group_named(name: str) -> Any:
    return _named_groups[name] if _resolve_group is None else _resolve_group(name)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Only `longspan.patch` reads a module's hooks, and torch has no other way to."""
    return list(module._forward_hooks.values())


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())
