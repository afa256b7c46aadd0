"""A torch.library op that eager calls bypass, because the dispatcher costs more than a small kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

_PLAIN = (Tensor, torch.nn.Parameter)


def _recording() -> bool:
    """Whether a tracer or selective checkpointing is on. Both would miss kernels, and keep the reference's scratch.

    Modes that only watch, such as FLOP counters, go on seeing the operations inside.
    """
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        mode.is_infra_mode() or isinstance(mode, (_CachingTorchDispatchMode, _CachedTorchDispatchMode))
        for mode in _get_current_dispatch_mode_stack()
    )


def _has_tangent(values: Any) -> bool:
    return any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tree_leaves(values))


class Operator:
    """Registers `forward` as `longspan::<name>`."""

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        fake: Callable[..., Any],
        setup_context: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self.name, self.forward = name, forward
        self.op = torch.library.custom_op(f"longspan::{name}", forward, mutates_args=())
        self.op.register_fake(fake)
        self.with_autograd: Callable[..., Any] | None = None
        if setup_context is not None and backward is not None:
            self.op.register_autograd(backward, setup_context=setup_context)

            def forward_and_save(ctx: Any, *args: Any) -> Any:
                output = forward(*args)
                setup_context(ctx, args, output)
                return output

            methods = {"forward": staticmethod(forward_and_save), "backward": staticmethod(backward)}
            function: Any = type(name, (torch.autograd.Function,), methods)
            self.with_autograd = function.apply

    def __call__(self, *args: Any) -> Any:
        results = self._route(args)(*args)
        if forward_ad._current_level >= 0 and _has_tangent(args) and not _has_tangent(results):
            raise NotImplementedError(
                f"longspan's {self.name} has a forward-mode derivative only with backend='reference', in eager mode"
            )
        return results

    def _route(self, args: tuple[Any, ...]) -> Any:
        if torch.compiler.is_compiling() or _recording():
            return self.op
        trained = False
        for arg in args:
            if isinstance(arg, Tensor):
                # The memory of these, if they have any, does not hold their values. The dispatcher resolves them.
                if type(arg) not in _PLAIN or arg.is_meta or arg.is_neg() or arg._is_zerotensor():
                    return self.op
                trained = trained or arg.requires_grad
        if trained and torch.is_grad_enabled():
            return self.with_autograd or self.op  # an op with no formula, such as a backward, raises if differentiated
        return self.forward
