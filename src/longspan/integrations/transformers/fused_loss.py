"""The language loss, from one chunk of logits at a time.

The model's own head makes each chunk, so it may be tied, adapted, quantised or sharded.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss

from longspan.integrations.transformers.context import Targets
from longspan.integrations.transformers.families import decoder_of, family_of
from longspan.integrations.transformers.inputs import has_lora_variant, next_tokens, uses_float16

CHUNK_TOKENS = 4096  # smaller chunks are slower, since each one adds to the whole of the head's gradient
LEAST_CHUNKS = 8  # so that a short batch never holds all of its logits either

Chunks = list[tuple[Tensor, Tensor]]  # hidden states and their targets


def forward_without_logits(
    model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the stock forward, with a head that returns the summed loss in place of the logits.

    The head is thus called once and in its usual place, as the hooks of FSDP and DeepSpeed need.
    """
    if model.loss_function is not ForCausalLMLoss:
        raise ValueError(f"fused_loss computes transformers' cross-entropy, but loss_function is {model.loss_function}")
    targets, ignored = next_tokens(kwargs), kwargs.get("ignore_index", -100)
    head, sums = model.get_output_embeddings(), []
    if has_lora_variant(head, "ALora"):
        raise ValueError("fused_loss cuts rows into chunks, so the head cannot have aLoRA, which counts their tokens")
    project, replaced = head.forward, "forward" in vars(head)
    decoder = decoder_of(model)
    finish = functools.partial(family_of(model.config).final_logits, decoder.config)

    shared = None if decoder.context_group is None else Targets(targets)
    if shared is not None:
        if not isinstance(kept := kwargs.get("logits_to_keep", 0), int) or kept:
            raise ValueError("with context_group, a call with labels cannot have logits_to_keep")
        kwargs = kwargs | {"context_targets": shared}

    def head_returning_loss(hidden: Tensor, **options: Any) -> Tensor:
        shape = hidden.shape[:-1] if shared is None else shared.share.shape
        if targets.numel() != shape.numel():
            raise ValueError(f"labels must have shape {list(shape)}, got {list(targets.shape)}")
        own = targets.to(hidden.device).reshape(shape)
        own = own if shared is None else shared.share.own(own, ignored)
        trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
        loss = _summed_loss(lambda x: finish(project(x, **options)), hidden, own, ignored, trained)
        sums.append(loss if shared is None else shared.share.summed(loss))
        return sums[0].reshape(1, 1, 1)

    head.forward = head_returning_loss
    try:
        output = forward(*args, **kwargs | {"labels": None})
    finally:
        if replaced or torch.compiler.is_compiling():  # torch.compile cannot trace the `del`
            head.forward = project
        else:
            del head.forward

    total = sums[0] + 0 * output.logits.sum().to(sums[0].device)  # FSDP waits for a gradient of the head's output
    if (items := kwargs.get("num_items_in_batch")) is None:
        items = (targets != ignored).sum().to(total.device)
        loss = total / items.clamp(min=1) + torch.where(items > 0, 0.0, torch.nan)  # as stock: NaN, zero gradients
    else:
        loss = total / torch.as_tensor(items, device=total.device)
    if getattr(output, "aux_loss", None) is not None:
        owner = model if hasattr(model, "router_aux_loss_coef") else decoder.config
        loss = loss + owner.router_aux_loss_coef * torch.as_tensor(output.aux_loss, device=loss.device)
    return dataclasses.replace(output, loss=loss, logits=None)


def _cut_rows(hidden: Tensor, targets: Tensor) -> Chunks:
    """Cut along the length, so that an adapter chosen by row still finds its rows."""
    length, rows = targets.shape[-1], targets.shape[:-1].numel()
    size = max(min(CHUNK_TOKENS // rows, -(-length // LEAST_CHUNKS)), 1)
    return list(zip(hidden.split(size, -2), targets.split(size, -1), strict=True))


def _summed_loss(
    logits_of: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, ignored: int, trained: list[Tensor]
) -> Tensor:
    needs_gradients = torch.is_grad_enabled() and (hidden.requires_grad or bool(trained))
    if needs_gradients and not torch.compiler.is_compiling() and not uses_float16(hidden):
        return _EarlyGradients.apply(logits_of, targets, ignored, hidden, *trained)

    # Otherwise the backward pass makes each chunk's logits again. torch.compile cannot trace gradients taken inside
    # a forward pass, and in float16 they would underflow without the loss scale, which is not known yet.
    def chunk_loss(part: Tensor, own: Tensor) -> Tensor:
        logits = logits_of(part).flatten(0, -2).float()
        return cross_entropy(logits, own.flatten().to(logits.device), ignore_index=ignored, reduction="sum")

    return torch.stack(
        [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in _cut_rows(hidden, targets)]
    ).sum()


class _EarlyGradients(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while it has the logits. The backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, logits_of: Callable[[Tensor], Tensor], targets: Tensor, ignored: int, hidden: Tensor, *trained: Tensor
    ) -> Tensor:
        losses, grad_parts = [], []
        sums: list[Tensor | None] = [None] * len(trained)  # in float32; None for an adapter that is not in use
        for part, own in _cut_rows(hidden.detach(), targets):
            with torch.enable_grad():
                logits = logits_of(part := part.detach().requires_grad_())
            losses.append((result := _loss_and_gradient(logits.detach(), own.to(logits.device), ignored))[0])
            grad_part, *gradients = torch.autograd.grad(logits, [part, *trained], result[1], allow_unused=True)
            grad_parts.append(grad_part)
            sums = [_added(total, gradient) for total, gradient in zip(sums, gradients, strict=True)]
            del logits, result, gradients
        ctx.save_for_backward(torch.cat(grad_parts, -2), *sums)
        return torch.stack(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(x if x is None else x * upstream.to(x.device) for x in ctx.saved_tensors)


def _added(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return total
    if total is None:
        return gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    return total.add_(gradient)


def _loss_and_gradient(logits: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy and its gradient, in half the passes over memory that autograd takes."""
    counted, places = (targets != ignored)[..., None], targets.where(targets != ignored, 0)[..., None]
    log_shares = logits.log_softmax(-1, dtype=torch.float32)
    picked = log_shares.gather(-1, places)
    gradient = torch.exp(log_shares, out=torch.empty_like(logits))
    gradient.scatter_(-1, places, picked.expm1().to(gradient.dtype)).masked_fill_(~counted, 0)
    return -picked.where(counted, 0).sum(), gradient
