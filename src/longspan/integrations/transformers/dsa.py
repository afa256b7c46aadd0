"""What patching GLM and DeepSeek-V3.2 have in common."""

from typing import Any

from transformers import GenerationMixin

from longspan.integrations.transformers import dsa_layout, dsa_loss
from longspan.integrations.transformers.surgery import replace_classes, run_first


def install(
    attention: type[Any], layer: type[Any], model: Any, loss_weight: float, query_chunk_size: int | None
) -> None:
    if loss_weight and not isinstance(model, GenerationMixin):
        raise ValueError(f"indexer_loss_weight needs a causal language model, got {type(model).__name__}")
    replace_classes(model, attention, layer)
    for module in model.modules():
        if isinstance(module, attention):
            module.query_chunk_size = query_chunk_size
    run_first(model.base_model, dsa_layout.read_call)
    dsa_loss.set_weight(model, loss_weight)
