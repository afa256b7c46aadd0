"""Patching every model that asks for `attn_implementation="longspan"`.

transformers' attention interface names a function and tells it nothing of the model, so the two methods
after which a model can have that name are wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from longspan.integrations.transformers.llama import NAME


@functools.cache  # once a process
def register(patch: Callable[[Any], Any]) -> None:
    def then_patch(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapped(model: Any, *args: Any, **kwargs: Any) -> None:
            method(model, *args, **kwargs)
            if model.config._attn_implementation == NAME and not hasattr(model, "longspan_patched"):
                patch(model)

        return wrapped

    PreTrainedModel.post_init = then_patch(PreTrainedModel.post_init)
    PreTrainedModel.set_attn_implementation = then_patch(PreTrainedModel.set_attn_implementation)
