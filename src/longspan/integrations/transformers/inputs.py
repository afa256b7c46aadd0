"""Reading the arguments of a model's call, and refusing those that longspan cannot honour."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from longspan.integrations.transformers import plans

POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")


def checked_arguments(config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of a base model's call, by name."""
    plans.check_no_context_parallelism()
    given = dict(zip(POSITIONAL[: len(args)], args, strict=True)) | kwargs
    if (offsets := given.get("kwargs", {}).get("cu_seq_lens_q")) is not None:  # a pipeline stage nests its keywords
        given["cu_seq_lens_q"] = offsets
    if given.get("output_attentions", config.output_attentions):
        raise ValueError("output_attentions is not supported: longspan never forms the queries x keys weights")
    if given.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError("is_causal=False is not supported: a patched model's attention is causal")
    if isinstance(mask := given.get("attention_mask"), Tensor):
        _check_mask(mask, tokens_of(given), cache_of(given))
    return given


def _check_mask(mask: Tensor, tokens: Tensor, cache: Any) -> None:
    batch, length = tokens.shape[:2]
    if mask.dim() != 2:
        raise unsupported_mask(mask)
    if cache is not None:  # a static cache keeps its length on the GPU, so any long enough mask passes
        length = max(length, mask.shape[1]) if cache.is_compileable else length + cache.get_seq_length()
    if mask.shape[0] != batch or mask.shape[1] != length:
        raise ValueError(f"attention_mask must have shape {[batch, length]}, got {list(mask.shape)}")


def unsupported_mask(mask: object) -> ValueError:
    if mask is None:  # accelerate's context-parallel hooks remove it on the way to the layer
        return ValueError(f"a hook has removed an attention layer's mask; {plans.CONTEXT_PARALLELISM}")
    found = f"a {mask.dim()}D mask of shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    return ValueError(
        f"attention_mask must be a 2D padding mask [batch, tokens], got {found}; "
        "mark packed documents with position_ids or cu_seq_lens_q"
    )


def check_slots(held: int, expected: int) -> None:
    """A layer has fewer keys than the mask expects if it is checkpointed, since transformers then hides the cache."""
    if held != expected:
        raise ValueError("a checkpointed layer cannot read a cache; call model.eval() or pass none")


def has_lora_variant(module: nn.Module, *kinds: str) -> bool:
    """Whether PEFT has put one of these variants of LoRA on a module."""
    variants = [variant for part in module.modules() for variant in getattr(part, "lora_variant", {}).values()]
    return any(type(variant).__name__.startswith(kinds) for variant in variants)


def check_dropout(probability: float) -> None:
    if probability:
        raise ValueError(f"attention dropout is not supported: attention_dropout must be 0, got {probability}")


def tokens_of(given: dict[str, Any]) -> Tensor:
    """The ids or the embeddings, whichever came: `[batch, length, ...]`."""
    for name in ("input_ids", "inputs_embeds"):
        if given.get(name) is not None:
            return given[name]
    raise ValueError("give either input_ids or inputs_embeds, got neither")


def cache_of(given: dict[str, Any]) -> Any:
    return given.get("past_key_values") if given.get("cache") is None else given["cache"]


def cache_in(output: Any) -> Any:
    """The cache that a base model returns, if it does."""
    return output[1] if len(output) > 1 and hasattr(output[1], "get_mask_sizes") else None


def next_tokens(given: Mapping[str, Any]) -> Tensor:
    """Each position's target, from a call's `labels` or `shift_labels`."""
    if given.get("shift_labels") is not None:
        return given["shift_labels"]
    return torch.nn.functional.pad(given["labels"][..., 1:], (0, 1), value=given.get("ignore_index", -100))


def can_read(x: Tensor) -> bool:
    """Whether Python may look at a tensor's values now."""
    return not (torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take `x`."""
    lowered = not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if lowered else x.dtype


def for_matmul(x: Tensor) -> Tensor:
    return x if (dtype := matmul_dtype(x)) == x.dtype else x.to(dtype)


def uses_float16(x: Tensor) -> bool:
    return matmul_dtype(x) == torch.float16
