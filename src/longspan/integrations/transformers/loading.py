"""Patching every model that asks for `attn_implementation="longspan"`.

A registered attention function never sees the whole model, which `patch` needs. So this wraps the two methods that
can leave a model with that name: the last step of its constructor, and `set_attn_implementation`. transformers also
hands the name down to a multimodal model's towers, from which it is taken back.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from longspan.integrations.transformers.dense import NAME
from longspan.integrations.transformers.families import FAMILIES


@functools.cache  # once a process
def patch_on_load(patch: Callable[[Any], Any]) -> None:
    def then_patch(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapped(model: Any, *args: Any, **kwargs: Any) -> None:
            method(model, *args, **kwargs)
            if model.config._attn_implementation == NAME and not hasattr(model, "longspan_patched"):
                patch(model)

        return wrapped

    stock_init, stock_set = PreTrainedModel.__init__, PreTrainedModel.set_attn_implementation

    @functools.wraps(stock_init)
    def init(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        for tower in _tower_configs(config):
            if tower._attn_implementation == NAME:
                tower._attn_implementation = None  # the tower is built later, and takes its default
        stock_init(model, config, *args, **kwargs)

    @functools.wraps(stock_set)
    def set_for_text(model: Any, *args: Any, **kwargs: Any) -> None:
        before = [(tower, tower._attn_implementation) for tower in _tower_configs(model.config)]
        stock_set(model, *args, **kwargs)
        for tower, name in before:
            if tower._attn_implementation == NAME:
                tower._attn_implementation = name

    PreTrainedModel.__init__, PreTrainedModel.post_init = init, then_patch(PreTrainedModel.post_init)
    PreTrainedModel.set_attn_implementation = then_patch(set_for_text)


def _tower_configs(config: Any) -> list[Any]:
    if getattr(config, "model_type", None) not in FAMILIES:
        return []
    towers = (getattr(config, name) for name in config.sub_configs if name != "text_config")
    return [tower for tower in towers if tower is not None]
