"""An operator as a torch.library op, made from one list of its arguments: the fields of its `Problem`.

Eager calls bypass the op, because the dispatcher costs more than a small kernel.
"""

import contextvars
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from longspan.core import torch_private
from longspan.core.kernels import Table
from longspan.core.replay import OPTION_TYPES, PLAIN_TENSORS, replayed
from longspan.core.tape import one_step

_POSITIONAL = inspect.Parameter.POSITIONAL_OR_KEYWORD

asking = contextvars.ContextVar("asking", default=False)  # whether `which_kernel` wants a call's problem, not its work


class Asked(BaseException):
    """Hands `which_kernel` an operator's tables and the checked call."""

    def __init__(self, problem: Any, forward: Table, backward: Table | None) -> None:
        self.problem, self.forward, self.backward = problem, forward, backward


class Op:
    """Registers `run` as `longspan::<name>`. `with_autograd` is its direct form for inputs that need gradients.

    `writes` names the arguments that it changes in place.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        signature: inspect.Signature | None = None,
        writes: tuple[str, ...] = (),
    ) -> None:
        if signature is not None:
            run.__signature__ = signature  # type: ignore[attr-defined]
        self.name, self.run = name, replayed(run, in_place=bool(writes))
        self.op = torch.library.custom_op(f"longspan::{name}", self.run, mutates_args=writes)
        self.op.register_fake(fake)
        self.with_autograd: Callable[..., Any] | None = None

    def set_autograd(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        self.op.register_autograd(backward, setup_context=save)

        def run_and_save(ctx: Any, *args: Any) -> Any:
            output = self.run(*args)
            save(ctx, args, output)
            return output

        methods = {"forward": staticmethod(run_and_save), "backward": staticmethod(backward)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)
        self.with_autograd = one_step(function.apply)

    def __call__(self, *args: Any) -> Any:
        dual = torch_private.may_have_tangents() and _has_tangent(args)
        results = self._route(args, dual)(*args)
        if dual and not _has_tangent(_as_tuple(results)):
            raise NotImplementedError(
                f"longspan's {self.name} has a forward-mode derivative only with backend='reference', in eager mode"
            )
        return results

    def _route(self, args: tuple[Any, ...], dual: bool) -> Any:
        if torch.compiler.is_compiling():
            return self.op
        tensors = [arg for arg in args if type(arg) not in OPTION_TYPES and isinstance(arg, Tensor)]
        if _needs_dispatcher(tensors) if torch_private.CAN_BYPASS_DISPATCHER else not dual:
            return self.op
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return self.with_autograd or self.op  # an op with no formula, such as a backward, raises if differentiated
        return self.run


def _needs_dispatcher(tensors: list[Tensor]) -> bool:
    if torch_private.is_recording():  # a tracer would not see a kernel, and would keep the reference's temporaries
        return True
    for x in tensors:  # a kernel reads memory, which holds the values of plain tensors only
        if type(x) not in PLAIN_TENSORS or x.is_meta or x.is_neg() or torch_private.is_zero_without_memory(x):
            return True
    return False


def _has_tangent(values: Iterable[Any]) -> bool:
    return any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results or ())


class Backward(NamedTuple):
    """How an operator is differentiated.

    `run(problem, ...)` names what else it reads in its parameters: `grad_x` is the gradient of the output `x`,
    and a plain `x` is that output itself, which is then saved. An output with no `grad_x` is not differentiable.
    """

    run: Callable[..., list[Tensor]]  # returns a gradient for each of `trained` that is not None
    kernels: Table
    trained: tuple[str, ...]  # fields of the problem
    outputs: tuple[str, ...]  # the names of all the operator's outputs


class Operator:
    """`run(problem)` as an op whose arguments are the problem's fields, tensors first.

    A field with a default is no argument: `run` fills it in for its kernels. `fake(problem)` allocates the outputs.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        kernels: Table,
        backward: Backward | None = None,
        writes: tuple[str, ...] = (),
    ) -> None:
        signature = inspect.signature(run)
        problem_type = signature.parameters["problem"].annotation
        self.fields = [
            inspect.Parameter(field, _POSITIONAL, annotation=problem_type.__annotations__[field])
            for field in problem_type._fields
            if field not in problem_type._field_defaults
        ]
        self.problem_type, self.count = problem_type, len(self.fields)
        self.kernels, self.backward_kernels = kernels, None if backward is None else backward.kernels
        self.op = Op(
            name,
            lambda *args: run(problem_type(*args)),
            lambda *args: fake(problem_type(*args)),
            signature.replace(parameters=self.fields),
            writes,
        )
        if backward is not None:
            formula = _Formula(self, backward)
            self.op.set_autograd(formula.save, formula.backward)

    def __call__(self, problem: Any) -> Any:
        self.answer_if_asked(problem)
        return self.op(*problem[: self.count])

    def answer_if_asked(self, problem: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and asking.get():
            raise Asked(problem, self.kernels, self.backward_kernels)


class _Formula:
    """The backward op, what is saved for it, and which input each of its gradients belongs to."""

    def __init__(self, operator: Operator, backward: Backward) -> None:
        read = list(inspect.signature(backward.run).parameters)[1:]
        names = [field.name for field in operator.fields]
        self.differentiable = [i for i, name in enumerate(backward.outputs) if f"grad_{name}" in read]
        self.saved = [i for i, name in enumerate(backward.outputs) if name in read]
        self.trained = [names.index(name) for name in backward.trained]
        self.tensors = sum(field.annotation in (Tensor, Tensor | None) for field in operator.fields)
        in_order = [f"grad_{backward.outputs[i]}" for i in self.differentiable] + [
            backward.outputs[i] for i in self.saved
        ]
        if read != in_order:
            raise TypeError(f"{operator.op.name}'s backward must take its problem and then {in_order}, got {read}")

        def run(*args: Any) -> list[Tensor]:
            return backward.run(operator.problem_type(*args[len(read) :]), *args[: len(read)])

        def fake(*args: Any) -> list[Tensor]:
            return [x.new_empty(x.shape) for i in self.trained if (x := args[len(read) + i]) is not None]

        leading = [inspect.Parameter(name, _POSITIONAL, annotation=Tensor) for name in read]
        signature = inspect.Signature(leading + operator.fields, return_annotation=list[Tensor])
        self.op = Op(f"{operator.op.name}_backward", run, fake, signature)

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = _as_tuple(output)
        ctx.save_for_backward(*[outputs[i] for i in self.saved], *inputs[: self.tensors])
        ctx.options = inputs[self.tensors :]
        if len(self.differentiable) == 1 < len(outputs):
            ctx.mark_non_differentiable(*[x for i, x in enumerate(outputs) if i not in self.differentiable])
            ctx.set_materialize_grads(False)  # or autograd would fill a copy of each of those with zeros

    def backward(self, ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        slots: list[Tensor | None] = [None] * (self.tensors + len(ctx.options))
        if upstream[self.differentiable[0]] is not None:
            saved = ctx.saved_tensors
            gradients = self.op(*[upstream[i] for i in self.differentiable], *saved, *ctx.options)
            present = [i for i in self.trained if saved[len(self.saved) + i] is not None]
            for slot, gradient in zip(present, gradients, strict=True):
                slots[slot] = gradient
        return tuple(slots)
