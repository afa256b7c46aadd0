"""The indexer loss under transformers' Trainer and its subclasses, TRL's among them.

To weigh that loss, the model needs the step's labels and token count. A subclass that computes the language loss
itself passes neither, and callbacks do not get them. So this wraps `Trainer.training_step`, and `Trainer.log` to
report the loss. The wrappers change nothing for a model without the indexer loss.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import Trainer

from longspan.integrations.transformers.dsa_loss import Step
from longspan.integrations.transformers.inputs import next_tokens


@functools.cache  # once a process
def follow_trainers() -> None:
    stock_step, stock_log = Trainer.training_step, Trainer.log

    @functools.wraps(stock_step)
    def training_step(trainer: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        bases = [x for x in trainer.model.modules() if "trainer_step" in vars(x) and x.indexer_loss_weight]
        if not bases:
            return stock_step(trainer, model, inputs, num_items_in_batch)
        step = _step_of(trainer, inputs, num_items_in_batch)
        for base in bases:
            base.trainer_step = step
        try:
            loss = stock_step(trainer, model, inputs, num_items_in_batch)
        finally:
            for base in bases:
                base.trainer_step = None
        total, steps = vars(trainer.state).get("_indexer_loss", (torch.zeros((), device=loss.device), 0.0))
        total = total + step.share * sum(losses.total(loss.device).detach() for losses in step.calls)
        # The running sum lives on the state, which starts afresh in each run and saves only its declared fields.
        trainer.state._indexer_loss = total, steps + 1 / trainer.current_gradient_accumulation_steps
        return loss

    @functools.wraps(stock_log)
    def log(trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "_indexer_loss" in vars(trainer.state):
            total, steps = vars(trainer.state).pop("_indexer_loss")
            logs["indexer_loss"] = trainer.accelerator.reduce(total, "mean").item() / steps
        stock_log(trainer, logs, *args, **kwargs)

    Trainer.training_step, Trainer.log = training_step, log


def _step_of(trainer: Any, inputs: Any, items: Any) -> Step:
    if trainer.args.n_gpu > 1:
        raise ValueError("the indexer loss does not work under nn.DataParallel; start the trainer with torchrun")
    scaler = trainer.accelerator.scaler
    loss_scale = None if scaler is None else scaler.get_scale()
    if items is None or not isinstance(inputs, Mapping) or inputs.get("labels") is None:
        return Step(None, None, 1 / trainer.current_gradient_accumulation_steps, loss_scale)
    # `items` then counts every rank's tokens, and the ranks' gradients are averaged.
    ranks = trainer.accelerator.num_processes // trainer.get_tp_size()
    return Step(
        next_tokens(inputs) != -100, items, ranks if trainer.args.average_tokens_across_devices else 1, loss_scale
    )
