"""`patch`: longspan's operators inside one transformers model. transformers is imported on the first call."""

import importlib
from typing import TypeVar

from torch import nn

from longspan.core.checks import check_int, checked_float

__all__ = ["patch"]

RELEASE = "5.27"
SPARSE = ("glm_moe_dsa", "deepseek_v32")
LLAMA_STYLE = (
    "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe",
    "gemma", "gemma2", "gemma3_text", "phi3", "olmo2", "granite", "smollm3", "glm4", "cohere",
)  # fmt: skip
MODEL_TYPES = (*SPARSE, "gpt_oss", *LLAMA_STYLE)

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, indexer_loss_weight: float = 0.0, query_chunk_size: int | None = None) -> Model:
    """Make a transformers model run on longspan's operators, in place, with its weights as they are.

    Other models are untouched. Patching again only replaces the options.

    Args:
        indexer_loss_weight: for DSA models. If positive, a call with `labels` adds this multiple of
            the indexer loss to `loss`, and returns the indexer loss itself as `aux_loss`, which in
            evaluation is an attribute of the output but not one of its items.
        query_chunk_size: for DSA models, the most rows that the selector scores at once.

    Returns:
        `model`.
    """
    model_type = _supported_type(model)
    weight = checked_float("indexer_loss_weight", indexer_loss_weight)
    if weight < 0:
        raise ValueError(f"indexer_loss_weight must not be negative, got {weight}")
    if query_chunk_size is not None:
        check_int("query_chunk_size", query_chunk_size, 1)

    family = importlib.import_module(f"{__name__}.{'llama' if model_type in LLAMA_STYLE else model_type}")
    if model_type in SPARSE:
        family.install(model, weight, query_chunk_size)
    elif weight or query_chunk_size is not None:
        raise ValueError(f"indexer_loss_weight and query_chunk_size are for {' and '.join(SPARSE)}, got {model_type}")
    else:
        family.install(model)
    return model


def _supported_type(model: nn.Module) -> str:
    import transformers

    if transformers.__version__.split(".")[:2] != RELEASE.split("."):
        raise RuntimeError(
            f"longspan.patch supports transformers {RELEASE}.x, found {transformers.__version__}; "
            f'install it with `pip install "transformers=={RELEASE}.*"`'
        )
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model must be a transformers.PreTrainedModel (patch it before wrapping it), got {type(model).__name__}"
        )
    model_type = model.config.model_type
    if model_type not in MODEL_TYPES:
        raise ValueError(f"longspan.patch does not support {model_type!r} models; it takes {', '.join(MODEL_TYPES)}")
    stock = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    if not isinstance(model.base_model, stock):
        found = type(model.base_model)
        raise ValueError(
            f"longspan.patch needs transformers' own {stock.__name__}, got {found.__module__}.{found.__name__}"
        )
    return model_type
