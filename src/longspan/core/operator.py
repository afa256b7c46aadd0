"""A torch.library op that eager calls bypass, because the dispatcher costs more than a small kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Operator:
    """Registers `forward` as `longspan::<name>`. Its first argument must be a tensor."""

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        fake: Callable[..., Any],
        setup_context: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self.forward = forward
        self.op = torch.library.custom_op(f"longspan::{name}", forward, mutates_args=())
        self.op.register_fake(fake)
        self.with_autograd: Callable[..., Any] | None = None
        if setup_context is not None and backward is not None:
            self.op.register_autograd(backward, setup_context=setup_context)

            def forward_and_save(ctx: Any, *args: Any) -> Any:
                output = forward(*args)
                setup_context(ctx, args, output)
                return output

            methods = {
                "forward": staticmethod(forward_and_save),
                "backward": staticmethod(once_differentiable(backward)),
            }
            function: Any = type(name, (torch.autograd.Function,), methods)
            self.with_autograd = function.apply

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or type(args[0]) not in _PLAIN or args[0].is_meta:
            return self.op(*args)
        if self.with_autograd is not None and torch.is_grad_enabled():
            for arg in args:
                if isinstance(arg, torch.Tensor) and arg.requires_grad:
                    return self.with_autograd(*args)
        return self.forward(*args)
