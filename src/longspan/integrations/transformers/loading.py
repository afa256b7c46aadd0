"""Patching every model that asks for `attn_implementation="longspan"`.

A registered attention function never sees the whole model, which `patch` needs. So this wraps the two methods that
can leave a model with that name: the last step of its constructor, and `set_attn_implementation`.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from longspan.integrations.transformers.dense import NAME


@functools.cache  # once a process
def patch_on_load(patch: Callable[[Any], Any]) -> None:
    def then_patch(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapped(model: Any, *args: Any, **kwargs: Any) -> None:
            method(model, *args, **kwargs)
            if model.config._attn_implementation == NAME and not hasattr(model, "longspan_patched"):
                patch(model)

        return wrapped

    PreTrainedModel.post_init = then_patch(PreTrainedModel.post_init)
    PreTrainedModel.set_attn_implementation = then_patch(PreTrainedModel.set_attn_implementation)
