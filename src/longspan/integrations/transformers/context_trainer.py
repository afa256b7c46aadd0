"""`context_group` under transformers' Trainer and its subclasses, which give every process a batch of its own.

In training, the ranks of a group load the same batches. Trainer counts their labels once for each rank and multiplies
the loss by the number of ranks, which cancels. In evaluation they load their own, and the group runs each in turn, so
that Trainer collects every prediction once. The wrappers change nothing for a model without a `context_group`.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer


@functools.cache  # once a process
def follow_trainers() -> None:
    for name, wrapper in (
        ("get_train_dataloader", _train_loader),
        ("get_total_train_batch_size", _batch_size),
        ("evaluation_loop", _evaluation_loop),
    ):
        setattr(Trainer, name, _with_a_group(getattr(Trainer, name), wrapper))


def _with_a_group(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(stock, trainer, *args, **kwargs)
        group = next(filter(None, (vars(module).get("context_group") for module in trainer.model.modules())), None)
        if group is None:
            return run()
        if trainer.get_tp_size() > 1:
            raise ValueError("under a Trainer, context_group does not work together with tensor parallelism")
        return wrapper(trainer, group.ranks, run)

    return method


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def _train_loader(trainer: Any, ranks: "dist.ProcessGroup", run: Callable[[], Any]) -> Any:
    """accelerate shards the data over the groups, in place of the processes."""
    members: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(members, own := tuple(dist.get_process_group_ranks(ranks)))
    accelerator = importlib.import_module("accelerate.accelerator")  # a loop of one's own needs no accelerate
    groups, stock = sorted(set(members)), accelerator.prepare_data_loader
    if len({len(group) for group in groups}) > 1:
        raise ValueError(f"under a Trainer, every context_group must have as many ranks, got {groups}")
    changes = {
        "num_processes": len(groups), "process_index": groups.index(own),
        "dispatch_batches": False, "torch_device_mesh": None,
    }  # fmt: skip
    with _replaced(accelerator, "prepare_data_loader", lambda *x, **named: stock(*x, **named | changes)):
        return run()


def _batch_size(trainer: Any, ranks: "dist.ProcessGroup", run: Callable[[], int]) -> int:
    return run() // ranks.size()


def _evaluation_loop(trainer: Any, ranks: "dist.ProcessGroup", run: Callable[[], Any]) -> Any:
    stock = trainer.prediction_step

    def in_turns(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        batches: list[Any] = [None] * ranks.size()
        dist.all_gather_object(
            batches, {name: x.cpu() if torch.is_tensor(x) else x for name, x in inputs.items()}, ranks
        )
        kept = None
        for rank, batch in enumerate(batches):
            result = stock(model, batch, *args, **kwargs)
            kept = result if rank == ranks.rank() else kept
        return kept

    with _replaced(trainer, "prediction_step", in_turns):
        return run()
