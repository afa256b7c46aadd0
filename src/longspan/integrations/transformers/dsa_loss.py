"""Weighing each layer's indexer loss, and making sure that a backward pass trains on it.

With `labels`, the model adds it to its own loss. But many trainers compute a loss of their own from the logits or
the hidden states, and know nothing of ours. For them, `_Carry` ties it to the layer's output.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from longspan.integrations.transformers.context import Share
from longspan.integrations.transformers.inputs import can_read, uses_float16

_ADVICE = "pass labels and use the output's loss, or add indexer_loss_weight * output.aux_loss to yours"


class Losses:
    """Collects one call's indexer losses from the layers.

    It is a plain class because a `device_map` or FSDP gives each layer its own copy of a dict or a dataclass.
    """

    shares: Tensor  # [batch, length]: each token's weight in the loss
    share: Share | None = None  # this process's tokens, if it has only some

    def __init__(self, counted: Tensor | None = None, items: Tensor | float | None = None) -> None:
        self.counted = counted  # [batch, length]: the tokens that the language loss counts, if known
        self.items = items  # how many it counts in the whole step, if known
        self.in_loss = counted is not None  # whether the model adds it to its own loss
        self.weight = 0.0
        self.step: Step | None = None
        self.by_layer: dict[int, Tensor] = {}

    def add(self, attention: Any, hidden: Tensor, by_token: Tensor) -> Tensor:
        """Record one layer's loss, and return the layer's output tied to it."""
        loss = (by_token * self.shares.to(by_token.device)).sum()
        if self.share is not None:
            loss = self.share.summed(loss)
        if not torch.compiler.is_compiling():
            hidden, loss = _Carry.apply(hidden, loss, self, attention.indexer)
        elif not self.in_loss:
            hidden, loss = _carry_outside_the_graph(hidden, loss, self, attention.indexer)
        else:
            hidden, loss = _RequireLoss.apply(hidden, loss)
        self.by_layer.setdefault(attention.layer_idx, loss)  # an outer checkpoint runs this twice
        return hidden

    def total(self, device: torch.device) -> Tensor:
        return torch.stack([loss.to(device) for loss in self.by_layer.values()]).sum()


@dataclass
class Step:
    """What a Trainer knows of the micro-batch that it is running."""

    counted: Tensor | None  # as in `Losses`
    items: Tensor | float | None
    share: float  # what it multiplies a loss by, to allow for gradient accumulation and for the number of processes
    loss_scale: float | None  # that of its float16 gradient scaler, if it has one
    calls: list[Losses] = field(default_factory=list)  # the model's calls so far, for the log


def losses_for_call(base: Any, losses: Losses | None, starts: Tensor, ends: Tensor, items: Any) -> Losses | None:
    """The `Losses` for the layers to fill, or None if this call needs none.

    `starts` and `ends` are the tokens' ranges, `[batch, length]`. `items` is the call's `num_items_in_batch`.
    """
    training = base.training and torch.is_grad_enabled()
    if not base.indexer_loss_weight or not (training or (losses is not None and losses.counted is not None)):
        return None
    losses = losses or Losses(None, items)
    losses.weight = base.indexer_loss_weight
    if training:
        _check_trainable(base)
        if (step := base.trainer_step) is not None:
            losses.step = step
            step.calls.append(losses)
            if step.items is not None:
                losses.counted, losses.items = step.counted, step.items
    losses.shares = _shares(losses, starts, ends > starts)
    return losses


def _check_trainable(base: Any) -> None:
    trained = [name for name, parameter in base.named_parameters() if parameter.requires_grad]
    may_be_a_teacher = not trained and base.trainer_step is None  # a wholly frozen model, which no Trainer trains
    if not may_be_a_teacher and not any(".indexer." in name for name in trained):
        raise ValueError(
            "indexer_loss_weight is positive, but every indexer is frozen. Unfreeze them, give their linear "
            "layers an adapter, or patch with indexer_loss_weight=0"
        )


def _shares(losses: Losses, starts: Tensor, real: Tensor) -> Tensor:
    """Each token's weight in the indexer loss.

    A document's real tokens share equally the weight that the document has in the language loss. The sum over a step
    is then the same however the step is cut into micro-batches.
    """

    def in_document(flags: Tensor) -> Tensor:
        """For each token, how many of its document's real tokens have the flag."""
        first = starts.flatten() - starts[:, :1].expand_as(starts).flatten()  # within its row
        place = first.clamp(0, real.shape[1] - 1).view_as(real).long()
        return torch.zeros_like(place).scatter_add(1, place, (flags & real).long()).gather(1, place)

    if losses.counted is None and losses.step is None:
        return real / _divisor(losses.items, real)
    mean = real / in_document(real).clamp(min=1)
    if losses.counted is None:  # trainers that count no tokens weigh sequences alike
        return mean / mean.sum().clamp(min=1)
    counted = losses.counted.to(real.device)
    if counted.dim() != 2 or counted.shape[0] != real.shape[0]:
        raise ValueError(f"the indexer loss needs labels of shape {list(real.shape)}, got {list(counted.shape)}")
    counted = pad(counted, (real.shape[1] - counted.shape[1], 0))  # an adapter may put tokens of its own in front
    return mean * in_document(counted) / _divisor(losses.items, counted)


def _divisor(items: Tensor | float | None, flags: Tensor) -> Tensor:
    count = flags.sum() if items is None else torch.as_tensor(items, device=flags.device).reshape(())
    return count.where(count > 0, 1)


class _Carry(torch.autograd.Function):
    """Passes a layer's output and loss on unchanged.

    If a backward pass reaches the output but not the loss, this supplies the gradient that the loss would have had.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, losses: Losses, indexer: nn.Module) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.indexer, ctx.float16, ctx.device = indexer, uses_float16(hidden), loss.device
        ctx.weight, ctx.normalised = losses.weight, losses.items is not None
        ctx.factors = None if losses.step is None else (losses.step.share, losses.step.loss_scale)
        return hidden.detach(), loss.detach()

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor | None, grad_loss: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_loss is None and grad_hidden is not None:
            share, loss_scale = ctx.factors or (1.0, None)
            if ctx.float16 and loss_scale is None:
                raise ValueError(f"the indexer loss cannot see the loss scale of this float16 step; {_ADVICE}")
            if ctx.factors is None and not ctx.normalised and _has_gradients(ctx.indexer):
                raise ValueError(
                    "gradients are being accumulated, and the indexer loss cannot see this batch's share of the step. "
                    f"Pass the step's token count as num_items_in_batch; or {_ADVICE}"
                )
            grad_loss = torch.full((), ctx.weight * share * (loss_scale or 1.0), device=ctx.device)
        return grad_hidden, grad_loss, None, None


class _RequireLoss(torch.autograd.Function):
    """Stands in for `_Carry` under torch.compile, where a missing gradient arrives as zero and cannot be supplied.

    It refuses a backward pass that left the loss out.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        return hidden.clone(), loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, grad_loss: Tensor) -> tuple[Tensor, Tensor]:
        return grad_hidden, _checked_gradient(grad_hidden, grad_loss)


@torch.library.custom_op("longspan_transformers::checked_gradient", mutates_args=())
def _checked_gradient(grad_hidden: Tensor, grad_loss: Tensor) -> Tensor:
    if can_read(grad_loss) and not grad_loss.any() and grad_hidden.any():
        raise ValueError(
            "under torch.compile, a call with labels trains the indexers through the output's loss, which this "
            "backward pass left out. Use that loss, or pass no labels"
        )
    return grad_loss.clone()


_checked_gradient.register_fake(lambda grad_hidden, grad_loss: torch.empty_like(grad_loss))


def _has_gradients(module: nn.Module) -> bool:
    gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
    return any((x.to_local() if hasattr(x, "to_local") else x).any() for x in gradients)


class TokenLosses:
    """Where an attention layer leaves its loss, `[batch, length]`."""

    value: Tensor


@torch.compiler.disable(reason="the indexer loss needs labels to reach the model's own loss inside one graph")
def _carry_outside_the_graph(*args: Any) -> tuple[Tensor, Tensor]:
    """`_Carry` must run eagerly to see that a gradient is missing."""
    return _Carry.apply(*args)
