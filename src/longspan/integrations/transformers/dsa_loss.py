"""Carrying each layer's indexer loss out to the model's loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from longspan.integrations.transformers.surgery import forward_name

CAUSAL_LM_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "labels")
IGNORED_LABEL = -100


class Losses:
    """One call's indexer losses. A `device_map` or FSDP would hand a module its own copy of a bare list."""

    def __init__(self) -> None:
        self.each: list[Tensor] = []


class LossLayer(nn.Module):
    """Mixed into a family's decoder layer.

    transformers checkpoints `forward`, so the loss leaves it as a result, and `__call__` takes it off again.
    No state outlives a call, so one batch's recomputation cannot disturb another's.
    """

    def __call__(self, *args: Any, indexer_losses: Losses | None = None, **kwargs: Any) -> Any:
        if indexer_losses is None or self.get_submodule("self_attn").indexer is None:
            return super().__call__(*args, **kwargs)
        *results, loss = super().__call__(*args, with_indexer_loss=True, **kwargs)
        indexer_losses.each.append(loss)
        return tuple(results) if len(results) > 1 else results[0]

    def forward(self, *args: Any, with_indexer_loss: bool = False, **kwargs: Any) -> Any:
        if not with_indexer_loss:
            return super().forward(*args, **kwargs)
        losses = Losses()
        results = super().forward(*args, indexer_losses=losses, **kwargs)
        return *(results if isinstance(results, tuple) else (results,)), *losses.each


def set_weight(model: Any, weight: float) -> None:
    # A wrapper and not a hook, since older PEFT calls `forward` itself. `generate` and Trainer read its signature.
    if weight and not hasattr(model, "indexer_loss_weight"):
        name = forward_name(model)
        forward = getattr(model, name)
        setattr(model, name, functools.update_wrapper(functools.partial(_forward, model, forward), forward))
    if weight or hasattr(model, "indexer_loss_weight"):
        model.indexer_loss_weight = weight


def _forward(model: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(CAUSAL_LM_POSITIONAL, args, strict=False)) | kwargs
    labels, mask = given.get("labels"), given.get("attention_mask")
    if labels is None and model.indexer_loss_weight and model.training and torch.is_grad_enabled():
        raise ValueError(
            "the indexer loss needs labels to reach the model; Trainer's label smoothing and compute_loss_func "
            "keep them back. To train without it, patch with indexer_loss_weight=0"
        )
    if labels is None or not model.indexer_loss_weight:
        return forward(*args, **kwargs)

    losses = Losses()
    output = forward(*args, indexer_losses=losses, **kwargs)
    device = output[0].device
    real_tokens = (
        labels.numel() if mask is None else mask[:, -labels.shape[1] :].count_nonzero().clamp(min=1).to(device)
    )
    loss = sum(each.to(device) for each in losses.each) / real_tokens
    if (items := given.get("num_items_in_batch")) is not None:  # this batch's share of an accumulated step
        targets = labels[:, 1:] if given.get("shift_labels") is None else given["shift_labels"]
        loss = loss * ((targets != IGNORED_LABEL).sum() / items).to(device)
    total = output[0] + model.indexer_loss_weight * loss
    if isinstance(output, tuple):
        return total, *output[1:]
    if model.training:
        return dataclasses.replace(output, loss=total, aux_loss=loss)
    output = dataclasses.replace(output, loss=total)
    object.__setattr__(output, "aux_loss", loss)  # not an item too, which Trainer would take for a prediction
    return output
