"""Wrapping a causal language model's `forward`, for the options that change its `loss`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import modeling_outputs

from longspan.integrations.transformers import fused_loss, plans
from longspan.integrations.transformers.dsa_loss import Losses
from longspan.integrations.transformers.families import Options
from longspan.integrations.transformers.inputs import next_tokens
from longspan.integrations.transformers.surgery import forward_name, run_first

LABELS = 5  # the earliest place of `labels` among the positional arguments of `forward`
_WITH_AUX_LOSS = {  # for each kind of output that has no `aux_loss`, one that does
    "CausalLMOutputWithPast": "MoeCausalLMOutputWithPast",
    "MultimodalCausalLMOutputWithPast": "MultimodalMoeCausalLMOutputWithPast",
}


def set_loss_options(model: Any, options: Options) -> None:
    was_wrapped = hasattr(model, "indexer_loss_weight")
    fused = options.fused_loss or options.context_group is not None
    if not (was_wrapped or options.indexer_loss_weight or fused):
        return
    if not was_wrapped or _is_stripped(model):
        # A hook would not do, since older PEFT calls `forward` directly. The wrapper keeps the signature, which
        # `generate` and Trainer read.
        name = forward_name(model)
        forward = getattr(model, name)
        wrapper = functools.partial(_forward_with_losses, model, forward)
        setattr(model, name, functools.update_wrapper(wrapper, forward))
        run_first(model, _check_not_stripped)
    model.indexer_loss_weight, model.fused_loss = options.indexer_loss_weight, fused


def _is_stripped(model: Any) -> bool:
    """Whether `forward` has lost our wrapper, as in accelerate's `unwrap_model(keep_fp32_wrapper=False)` after TRL."""
    return getattr(vars(model).get("forward"), "__func__", None) is inspect.unwrap(type(model).forward)


def _check_not_stripped(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or not (model.indexer_loss_weight or model.fused_loss):
        return
    if (kwargs.get("labels") is not None or len(args) > LABELS) and _is_stripped(model):
        raise ValueError(
            "the model's forward has lost its wrappers, as after unwrap_model(keep_fp32_wrapper=False), and with them "
            "fused_loss and the indexer loss; call longspan.patch with those options again"
        )


def _forward_with_losses(model: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("fused_lm_head"):  # TRL has replaced `forward`, and computes the language loss itself
        return forward(*args, **kwargs)
    if len(args) > LABELS:
        names = list(inspect.signature(type(model).forward).parameters)[1 + LABELS :]
        args, kwargs = args[:LABELS], kwargs | dict(zip(names, args[LABELS:], strict=False))
    labelled = kwargs.get("labels") is not None
    if not labelled and not (model.indexer_loss_weight and model.training):
        return forward(*args, **kwargs)
    if labelled and plans.is_pipelined(model) and (model.fused_loss or model.indexer_loss_weight):
        raise ValueError("fused_loss and the indexer loss do not work under pipeline parallelism, which has no loss")

    as_tuple = not (model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"])
    kwargs["return_dict"] = True
    if model.indexer_loss_weight:
        counted = next_tokens(kwargs) != kwargs.get("ignore_index", -100) if labelled else None
        losses = kwargs["indexer_losses"] = Losses(counted, kwargs.get("num_items_in_batch"))
    if labelled and model.fused_loss:
        output = fused_loss.forward_without_logits(model, forward, args, kwargs)
    else:
        output = forward(*args, **kwargs)
    if model.indexer_loss_weight and losses.by_layer:
        output = _with_indexer_loss(model, output, losses.total(output[0].device), as_item=labelled and not as_tuple)
    return output.to_tuple() if as_tuple else output


def _with_indexer_loss(model: Any, output: Any, loss: Any, as_item: bool) -> Any:
    if output.loss is not None:
        output = dataclasses.replace(output, loss=output.loss + model.indexer_loss_weight * loss)
    elif getattr(output, "aux_loss", None) is not None:
        raise ValueError(
            "aux_loss cannot hold both the routers' loss and the indexer loss; pass labels, which add both"
        )
    if (wider := _WITH_AUX_LOSS.get(type(output).__name__)) is not None:
        output = getattr(modeling_outputs, wider)(**output)
    if as_item and model.training and hasattr(output, "aux_loss"):
        return dataclasses.replace(output, aux_loss=loss)
    # Set an attribute only. As one of the output's items, it would come before the logits, where Trainer would
    # take it for a prediction.
    object.__setattr__(output, "aux_loss", loss)
    return output
