"""Changing one model's modules in place, in ways that survive `copy.deepcopy` and pickling."""

from collections.abc import Callable
from typing import Any

from torch import nn


def replace_classes(model: nn.Module, *replacements: type[nn.Module]) -> None:
    """Give each module the replacement whose last base is its class. On an error, nothing has changed."""
    changes: list[tuple[Any, type[nn.Module]]] = []
    for replacement in replacements:
        stock = replacement.__bases__[-1]
        for name, module in model.named_modules():
            if type(module) is stock:
                changes.append((module, replacement))
            elif isinstance(module, stock) and not isinstance(module, replacement):
                raise ValueError(
                    f"{name} must be a plain {stock.__name__}, got {type(module).__name__}; patch before sharding"
                )
    for module, replacement in changes:
        name = forward_name(module)
        if vars(module).get(name) == type(module).forward.__get__(module):
            vars(module)[name] = replacement.forward.__get__(module)
        module.__class__ = replacement


def forward_name(module: nn.Module) -> str:
    """Where a module's own forward is. A `device_map` moves it aside, and binds it to `forward` when removed."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def run_first(module: nn.Module, hook: Callable[..., Any]) -> None:
    """`hook(module, args, kwargs)` rewrites each call's arguments. It is added once."""
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook, with_kwargs=True)
