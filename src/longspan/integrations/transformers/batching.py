"""Letting transformers' continuous batching run a patched model. `batching_step.py` is the attention itself.

Its manager takes only transformers' own attention: it would refuse longspan's, or swap it for FlashAttention. It also
makes block tables only for FlashAttention. So two of its methods are wrapped, for patched models alone.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers.generation import continuous_batching
from transformers.generation.continuous_batching import ContinuousBatchingManager

from longspan.core.pages import PAGE_SIZES
from longspan.integrations.transformers.batching_cache import holds_latents
from longspan.integrations.transformers.dense import NAME
from longspan.integrations.transformers.families import NEWEST_TESTED, decoder_of, family_of, installed_release
from longspan.integrations.transformers.releases import verify_batching

TABLE_TOKENS = 2**15  # of a request, if nothing says how long they are. Longer ones decode without a block table


@functools.cache  # once a process
def follow_managers() -> None:
    stock_init = ContinuousBatchingManager.__init__
    stock_switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if stock_switch is None:  # a later release, whose manager will refuse the model
        return

    @functools.wraps(stock_switch)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(model, "longspan_patched"):
            _check_model(model)
        else:
            stock_switch(manager, model, *args, **kwargs)

    @functools.wraps(stock_init)
    def init(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(model, "longspan_patched"):
            _init_with_tables(stock_init, inspect.signature(stock_init).bind(manager, model, *args, **kwargs).arguments)
        else:
            stock_init(manager, model, *args, **kwargs)

    ContinuousBatchingManager.__init__, ContinuousBatchingManager.switch_to_cb_friendly_attn = init, switch


def _init_with_tables(stock_init: Callable[..., None], given: dict[str, Any]) -> None:
    settings = copy.copy(given["continuous_batching_config"])
    width = _table_width(given["model"].config, settings, given.get("workload_hints"))
    settings.max_blocks_per_request = 0  # or it would warn that there is no block table
    stock_init(**given | {"continuous_batching_config": settings})
    given["self"].continuous_batching_config.max_blocks_per_request = width


def _table_width(config: Any, settings: Any, hints: Any) -> int:
    """0 for no block table, which transformers makes only if every layer has pages."""
    size = settings.page_size if hasattr(settings, "page_size") else settings.block_size
    if (kinds := getattr(config, "layer_types", None)) is None:
        sliding = getattr(config, "sliding_window", None) is not None
    else:
        sliding = "sliding_attention" in kinds
    if sliding or holds_latents(config) or size not in PAGE_SIZES:
        return 0
    if settings.max_blocks_per_request is not None:
        return settings.max_blocks_per_request
    known = hints is not None and hints.max_generated_length > 0
    return (hints.max_prompt_length + hints.max_generated_length if known else TABLE_TOKENS) // size + 2


def _check_model(model: Any) -> None:
    """Refusals come now, because the manager's thread only logs what a step raises."""
    config = model.config
    if family_of(config).sparse:
        raise ValueError(
            f"continuous batching does not work with {config.model_type}: its cache has no place for an indexer's "
            "keys. Use generate"
        )
    if config._attn_implementation != NAME:
        raise ValueError(
            f"a patched model's continuous batching needs attn_implementation={NAME!r}, "
            f"got {config._attn_implementation!r}; call longspan.patch again"
        )
    if decoder_of(model).context_group is not None:
        raise ValueError("context_group cannot fill or read a cache; to generate, patch the model again without it")
    if holds_latents(config):
        if not hasattr(continuous_batching.cache, "MLACacheAllocator"):
            raise RuntimeError(f"continuous batching of {config.model_type}'s latents needs transformers 5.25 or newer")
    elif getattr(config, "v_head_dim", None) not in (None, getattr(config, "head_dim", None)):
        raise ValueError(
            f"continuous batching's cache needs keys and values of one size, got head_dim={config.head_dim} "
            f"and v_head_dim={config.v_head_dim}"
        )
    if installed_release()[:2] > NEWEST_TESTED and not hasattr(model, "longspan_on_trial"):
        verify_batching()
