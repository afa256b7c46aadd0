"""What a patched model must know of the parallel plan that it runs under."""

from typing import Any

import torch
from torch import Tensor, nn

CONTEXT_PARALLELISM = (
    "context parallelism through torch's context_parallel or accelerate is not supported: it exchanges keys "
    "inside scaled_dot_product_attention, which a patched model does not call"
)


def check_no_context_parallelism() -> None:
    """torch's `context_parallel` shows itself by replacing `scaled_dot_product_attention` while it is active."""
    if str(torch.nn.functional.scaled_dot_product_attention.__module__).startswith("torch.distributed"):
        raise ValueError(CONTEXT_PARALLELISM)


def is_pipelined(model: nn.Module) -> bool:
    return hasattr(model, "_pp_stage")


def has_absent_layers(base: Any) -> bool:
    """A pipeline stage has placeholders for the other stages' layers."""
    return any(isinstance(layer, nn.Identity) for layer in base.layers)


def refuse_pipeline(model: Any, args: Any, kwargs: Any) -> None:
    """Runs on the outer model, so that every stage raises before it starts to wait for another."""
    if is_pipelined(model):
        raise ValueError(
            f"pipeline parallelism is not supported for {model.config.model_type} models: a stage hands on only the "
            "hidden states, and their layers or towers need more"
        )


def tensor_parallel_mesh(projection: nn.Module) -> Any:
    """The ranks among which tensor parallelism has divided a projection's heads."""
    for parameter in projection.parameters():
        if (mesh := getattr(parameter, "device_mesh", None)) is not None:
            return mesh if mesh.ndim == 1 else mesh["tp"]
    raise ValueError("kv_b_proj has only some of the heads, and tensor parallelism needs its weight to be a DTensor")


def with_summed_gradient(x: Tensor, mesh: Any) -> Tensor:
    """`x` unchanged. In the backward pass its gradient is summed over `mesh`, whose ranks each have some heads."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    return DTensor.from_local(x, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def count_tokens_of_other_stages(base: Any, args: Any, output: Any) -> None:
    """A hook that keeps a cache's length right under pipeline parallelism.

    A stage fills only its own layers of the cache, but transformers sizes masks by the cache's first layer. So each
    of the other stages' layers gets one placeholder number for each token.
    """
    absent = [index for index, layer in enumerate(base.layers) if isinstance(layer, nn.Identity)]
    if absent and len(output) > 1 and hasattr(cache := output[1], "get_mask_sizes"):
        marks = output[0].new_zeros(output[0].shape[0], 1, output[0].shape[1], 1)
        for index in absent:
            cache.update(marks, marks, index)
