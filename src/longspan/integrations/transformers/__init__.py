"""`patch` and `register`: longspan's operators inside transformers models. transformers is imported on first use.

Start reading at `families.py`, the table of models, and `install.py`, the steps of a patch. A dense family gets its
attention from `dense.py`. A family with DeepSeek Sparse Attention (DSA) gets it from `dsa_attention.py`.
Continuous batching begins in `batching.py`.
"""

from typing import Literal, TypeVar

from torch import nn

from longspan.core.checks import check_flag, check_int, checked_float
from longspan.integrations.transformers.families import FAMILIES, Options
from longspan.parallel.sharding import Group, checked_group

__all__ = ["patch", "register"]

MODEL_TYPES = tuple(FAMILIES)
SPARSE = tuple(name for name, family in FAMILIES.items() if family.sparse)
LLAMA_STYLE = tuple(name for name, family in FAMILIES.items() if not family.has_own_code)

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model,
    *,
    indexer_loss_weight: float = 0.0,
    query_chunk_size: int | None = None,
    fused_loss: bool = False,
    indexer_stage: Literal["sparse", "dense"] = "sparse",
    context_group: Group = None,
    batch_invariant: bool = False,
) -> Model:
    """Make a transformers model run on longspan's operators, in place, with its weights as they are.

    Other models are untouched. Patching again only replaces the options. It also calls `register`, so a
    model that is later built from this one's config is patched too.

    Args:
        model: a transformers model of a supported family, not a wrapper around one such as PEFT's or DDP's.
        indexer_loss_weight: for DSA models. If positive, every training step trains the indexers on this
            multiple of the indexer loss. The output's `aux_loss` is that loss itself, and a call with
            `labels` adds the multiple to `loss`.
        query_chunk_size: for DSA models, the most rows that the selector scores at once.
        fused_loss: a call with `labels` forms the logits a chunk at a time, and returns `logits=None`.
        indexer_stage: for DSA models. `"dense"` is the indexers' warm-up: attention reads every causal key, and
            the indexer loss covers them all.
        context_group: a process group or a one-dimensional `DeviceMesh`. Its ranks pass the same whole batch, and
            each computes a share of the tokens. The loss is fused, and the ranks' mean gradient is the true one.
        batch_invariant: attention gives a token the same bits in training, in prefill and in decoding, in any batch.
            The model's matrix products, norms, experts and linear attention are the caller's to make invariant.

    Returns:
        `model`.
    """
    from longspan.integrations.transformers import install, releases

    model_type = install.supported_type(model)
    weight = checked_float("indexer_loss_weight", indexer_loss_weight)
    if weight < 0:
        raise ValueError(f"indexer_loss_weight must not be negative, got {weight}")
    if query_chunk_size is not None:
        query_chunk_size = check_int("query_chunk_size", query_chunk_size, 1)
    if not isinstance(indexer_stage, str) or indexer_stage not in ("sparse", "dense"):
        raise ValueError(f"indexer_stage must be 'sparse' or 'dense', got {indexer_stage!r}")
    ranks = None if context_group is None else checked_group(context_group, "context_group")
    fused_loss, batch_invariant = check_flag("fused_loss", fused_loss), check_flag("batch_invariant", batch_invariant)
    options = Options(weight, query_chunk_size, fused_loss, indexer_stage, ranks, batch_invariant)

    install.check_options_fit(model, options)
    releases.check_release(model_type)
    register()
    install.patch_model(model, options)
    return model


def register() -> None:
    """Make `attn_implementation="longspan"` give a patched model, with `patch`'s default options.

    This reaches the models that a trainer builds for itself. No other model changes.
    """
    from longspan.integrations.transformers import batching, loading

    loading.patch_on_load(patch)
    batching.follow_managers()
