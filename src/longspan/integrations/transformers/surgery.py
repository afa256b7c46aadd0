"""Changing one model's modules in place, in ways that survive `copy.deepcopy` and pickling."""

from collections.abc import Callable
from typing import Any

from torch import nn


def replace_classes(model: nn.Module, *replacements: type[nn.Module]) -> None:
    """Give each module the replacement whose last base is its class. On an error, nothing has changed."""
    changes = []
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
        module.__class__ = replacement
        if "_old_forward" in vars(module):  # where a `device_map` keeps the method that its own forward calls
            vars(module)["_old_forward"] = replacement.forward.__get__(module)


def run_first(module: nn.Module, hook: Callable[..., Any]) -> None:
    """`hook(module, args, kwargs)` rewrites each call's arguments. It is added once."""
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook, with_kwargs=True)
