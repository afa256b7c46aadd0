"""Changing one model's modules in place, in ways that survive `copy.deepcopy` and pickling."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from longspan.core.torch_private import forward_hooks, forward_pre_hooks


def replace_classes(model: nn.Module, *replacements: type[nn.Module]) -> None:
    """Each replacement's last base is a stock class, whose modules it takes over. On an error, nothing has changed."""
    changes: list[tuple[Any, type[nn.Module]]] = []
    for replacement in replacements:
        stock = replacement.__bases__[-1]
        for name, module in model.named_modules():
            if not isinstance(module, stock) or isinstance(module, replacement):
                continue
            own, (*mixins, last) = type(module), type(module).__bases__
            if own is stock:
                changes.append((module, replacement))
            elif last is stock and [mixin.__name__ for mixin in mixins] == ["FSDPModule"]:  # made by `fully_shard`
                members = {key: value for key, value in vars(own).items() if key != "forward"}
                changes.append((module, type(own.__name__, (*mixins, replacement), members)))
            else:
                raise ValueError(f"{name} must be a plain {stock.__name__}, got {own.__name__}")
    for module, replacement in changes:
        name = forward_name(module)  # a stock `forward` that is stored on the instance would hide the new class's
        if name in vars(module):
            old, new = type(module).forward.__get__(module), replacement.forward.__get__(module)
            vars(module)[name] = _rebound(vars(module)[name], old, new)
        module.__class__ = replacement


def _rebound(forward: Any, old: Any, new: Any) -> Any:
    """`forward` with `new` in place of `old`, also inside the closures with which tensor parallelism wraps it."""
    if inspect.ismethod(forward):
        return new if forward == old else forward
    if inspect.isfunction(forward):
        for name, cell in zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True):
            if name == "original_forward":
                cell.cell_contents = _rebound(cell.cell_contents, old, new)
    return forward


def forward_name(module: nn.Module) -> str:
    """The attribute that holds a module's real `forward`, which a `device_map` moves aside to put in its own."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def has_call_hooks(module: object) -> bool:
    """PEFT adds such hooks for the time of one call, to tell a module which rows and tokens each adapter has."""
    return isinstance(module, nn.Module) and any(forward_pre_hooks(part) for part in module.modules())


def is_intercepted(module: nn.Module) -> bool:
    """Whether something runs ahead of the module or a part of it, as sharding, offloading and some adapters do."""
    return has_call_hooks(module) or any(
        "forward" in vars(part) or type(part).__module__.startswith("torch.distributed") for part in module.modules()
    )


def is_bare_linear(module: nn.Module) -> bool:
    """Whether calling the module does nothing but multiply by its `weight`."""
    if type(module) is not nn.Linear or module.bias is not None or type(module.weight) not in (nn.Parameter, Tensor):
        return False
    return not ("forward" in vars(module) or forward_pre_hooks(module) or forward_hooks(module))


def run_first(module: nn.Module, hook: Callable[..., Any]) -> None:
    """`hook(module, args, kwargs)` rewrites each call's arguments. It is added once."""
    if hook not in forward_pre_hooks(module):
        module.register_forward_pre_hook(hook, with_kwargs=True)


def run_last(module: nn.Module, hook: Callable[..., Any], with_kwargs: bool = False) -> None:
    """`hook(module, args, [kwargs,] output)` follows each call. It is added once."""
    if hook not in forward_hooks(module):
        module.register_forward_hook(hook, with_kwargs=with_kwargs)
