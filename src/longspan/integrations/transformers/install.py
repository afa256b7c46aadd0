"""The steps of a patch, once its options are checked."""

import copy
import importlib
from typing import Any

import transformers

from longspan.integrations.transformers import causal_lm, plans
from longspan.integrations.transformers.families import FAMILIES
from longspan.integrations.transformers.llama import NAME
from longspan.integrations.transformers.surgery import run_first, run_last


def supported_type(model: Any) -> str:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model must be a transformers.PreTrainedModel (patch it before wrapping it), got {type(model).__name__}"
        )
    model_type = model.config.model_type
    if model_type not in FAMILIES:
        raise ValueError(f"longspan.patch does not support {model_type!r} models; it takes {', '.join(FAMILIES)}")
    stock = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    if not isinstance(model.base_model, stock):
        found = type(model.base_model)
        raise ValueError(
            f"longspan.patch needs transformers' own {stock.__name__}, got {found.__module__}.{found.__name__}"
        )
    return model_type


def install(model: Any, indexer_loss_weight: float, query_chunk_size: int | None, fused_loss: bool) -> None:
    """On an error, nothing has changed."""
    for option, value in (("indexer_loss_weight", indexer_loss_weight), ("fused_loss", fused_loss)):
        if value and not isinstance(model, transformers.GenerationMixin):
            raise ValueError(f"{option} needs a causal language model, got {type(model).__name__}")
    family = FAMILIES[model.config.model_type]
    module = importlib.import_module(f"{__package__}.{family.module}")
    module.install(model, *(indexer_loss_weight, query_chunk_size) if family.sparse else ())
    _name_the_attention(model)
    run_last(model.base_model, plans.count_tokens_of_other_stages)
    if not family.pipelines:
        run_first(model, plans.refuse_pipeline)
    causal_lm.set_options(model, indexer_loss_weight, fused_loss)
    model.longspan_patched = model.base_model.longspan_patched = True


def _name_the_attention(model: Any) -> None:
    """Trainers build a reference model with the name that they find in the config."""
    if model.config._attn_implementation != NAME:
        shared, own = model.config, copy.deepcopy(model.config)  # other models may hold the same object
        for module in model.modules():
            if vars(module).get("config") is shared:
                module.config = own
        own._attn_implementation = NAME
