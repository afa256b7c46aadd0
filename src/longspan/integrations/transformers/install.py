"""The steps of a patch. What differs between families comes from their entries in `families.py`."""

import copy
import importlib
from typing import Any

import transformers

from longspan.integrations.transformers import causal_lm, context, norms, plans
from longspan.integrations.transformers.dense import NAME
from longspan.integrations.transformers.families import FAMILIES, REFUSED, Options, decoder_of, family_name, family_of
from longspan.integrations.transformers.surgery import run_first, run_last


def supported_type(model: Any) -> str:
    """The model's key in `FAMILIES`. Raises for a model that `patch` does not take."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model must be a transformers.PreTrainedModel (patch it before wrapping it), got {type(model).__name__}"
        )
    model_type = family_name(model.config)
    for name, reason in REFUSED.items():
        if model_type.startswith(name):
            raise ValueError(f"longspan.patch does not support {name!r} models: {reason}")
    if model_type not in FAMILIES:
        raise ValueError(f"longspan.patch does not support {model_type!r} models; it takes {', '.join(FAMILIES)}")
    text_type = model_type if FAMILIES[model_type].towers is None else f"{model_type}_text"
    for part, kind in ((model.base_model, model.config.model_type), (decoder_of(model), text_type)):
        if not isinstance(part, stock := _stock_class(kind)):
            found = type(part)
            raise ValueError(
                f"longspan.patch needs transformers' own {stock.__name__}, got {found.__module__}.{found.__name__}"
            )
    return model_type


def _stock_class(model_type: str) -> type:
    return transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model_type]]


def check_options_fit(model: Any, options: Options) -> None:
    model_type = model.config.model_type
    sparse = family_of(model.config).sparse
    if not sparse and (options.indexer_loss_weight or options.query_chunk_size is not None):
        raise ValueError(
            f"indexer_loss_weight and query_chunk_size are for models that have an indexer, got {model_type}"
        )
    if not sparse and options.indexer_stage != "sparse":
        raise ValueError(f"indexer_stage is for models that have an indexer, got {model_type}")
    for option in ("indexer_loss_weight", "fused_loss"):
        if getattr(options, option) and not isinstance(model, transformers.GenerationMixin):
            raise ValueError(f"{option} needs a causal language model, got {type(model).__name__}")
    if options.batch_invariant:
        _check_fixed_rope(getattr(decoder_of(model).config, "rope_parameters", None) or {})


def _check_fixed_rope(parameters: dict[str, Any]) -> None:
    """A config has one set of RoPE's parameters, or one for each type of layer."""
    for one in (parameters, *(x for x in parameters.values() if isinstance(x, dict))):
        if (kind := one.get("rope_type", "")) == "longrope" or "dynamic" in kind:
            raise ValueError(
                f"batch_invariant needs RoPE that does not follow a call's longest row, got rope_type {kind!r}"
            )


def patch_model(model: Any, options: Options) -> None:
    """Only the first step can raise, and it does so before it changes the model."""
    family, decoder = family_of(model.config), decoder_of(model)
    importlib.import_module(family.module, __package__).patch_layers(model, options)
    if family.llama_norm:
        norms.fuse_norms(decoder, _stock_class(decoder.config.model_type))
    _name_the_attention(model)
    decoder.batch_invariant = options.batch_invariant
    context.set_group(model.base_model, options.context_group)
    run_last(decoder, plans.count_tokens_of_other_stages)
    if not family.pipelines:
        run_first(model, plans.refuse_pipeline)
    if isinstance(model, transformers.GenerationMixin):
        causal_lm.set_loss_options(model, options)
    # Importing Trainer takes seconds, so only the options that must follow it do.
    if options.indexer_loss_weight:
        importlib.import_module(".trainer", __package__).follow_trainers()
    if options.context_group is not None:
        importlib.import_module(".context_trainer", __package__).follow_trainers()
    model.longspan_patched = model.base_model.longspan_patched = decoder.longspan_patched = True


def _name_the_attention(model: Any) -> None:
    """The name selects our attention and mask functions. Trainers also copy it into the reference models they build."""
    shared = model.config, decoder_of(model).config
    if any(config._attn_implementation != NAME for config in shared):
        copies: dict[int, Any] = {}
        own, text = copy.deepcopy(shared, copies)  # other models may hold the same objects
        for module in model.modules():
            if id(vars(module).get("config")) in copies:
                module.config = copies[id(module.config)]
        own._attn_implementation = {"": NAME, "text_config": NAME}  # the towers keep theirs
        text._attn_implementation = NAME
