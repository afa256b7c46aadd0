"""What patching GLM and DeepSeek-V3.2 have in common."""

from typing import Any

from longspan.integrations.transformers import dsa_layout
from longspan.integrations.transformers.surgery import replace_classes, run_first


def install(
    attention: type[Any], layer: type[Any], model: Any, loss_weight: float, query_chunk_size: int | None
) -> None:
    replace_classes(model, attention, layer)
    for module in model.modules():
        if isinstance(module, attention):
            module.query_chunk_size = query_chunk_size
    run_first(model.base_model, dsa_layout.read_call)
    model.base_model.indexer_loss_weight, model.base_model.trainer_step = loss_weight, None
    if loss_weight:
        from longspan.integrations.transformers.trainer import follow_trainers

        follow_trainers()
